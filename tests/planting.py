"""Planting faults in a copy of the CUDA source, and looking for them under several schedules."""

import re

import numpy as np

SEEDS = range(8)


def without(comment):
    return rf"__sync\w+\(\);\s*// {comment}", "// "


def planting(edits, files="planned|direct"):
    def plant(source):
        if not re.search(rf"#define KERNEL ({files})_", source):
            return source
        for pattern, replacement in edits:
            source, count = re.subn(pattern, replacement, source)
            if count != 1:
                raise LookupError(f"{pattern} matches the source {count} times")
        return source

    return plant


def failures(device, check, solve):
    """Try seeds, under both NaN models, until one fails."""
    from emulator import KernelError

    for seed in SEEDS:
        device.emulator.reset(seed, canonical_nans=seed % 2 == 1)
        try:
            check(solve)
        except (AssertionError, KernelError, np.linalg.LinAlgError) as error:
            return [error]
    return []
