"""The emulator can fail: each fault, planted in a copy of the shipped source, is caught."""

import re

import numpy as np
import patterns
import pytest
from numpy.testing import assert_array_equal
from oracle import all_ones, assert_stable, widened

pytestmark = pytest.mark.cuda_tools

SEEDS = range(8)


def many_tiles(solve):
    A, b = patterns.triangle("random", 6000), patterns.numbers(6000)
    assert_stable(A, solve(A, b), b)


def chain_in(dtype):
    def check(solve):
        x = solve(patterns.counting(200), np.ones(200, dtype), precision=dtype)
        assert_array_equal(widened(x), np.arange(1, 201))

    return check


def sentinel_in_b(solve):
    assert np.isnan(solve(patterns.counting(9), all_ones("float64", (9,)))).all()


def complex_chain(solve):
    A, b = patterns.triangle("chain", 200, is_complex=True), patterns.numbers(200)
    assert_stable(A, solve(A, b), b)


def without(comment):
    return rf"__sync\w+\(\);\s*// {comment}", "// "


WIDENED = r"bits_of\(value\) == Word<T>\(~0ull\)", "bits_of(converted<float>(value)) == ~0u"
FAULTS = {
    "work by blockIdx": (
        (r"atomicAdd\(ticket, 1ull\) \+ 1", "blockIdx.x + gridDim.x * turns"),
        (r"X \*near, int count\)", "X *near, int count, u64 turns)"),
        (
            r"for \(;;\) \{\s*(const Claim work = [^;]*)\);",
            r"for (u64 turns = 0;; ++turns) {\1, turns);",
        ),
        many_tiles,
    ),
    "float16 tested after widening": (WIDENED, chain_in("float16")),
    "bfloat16 tested after widening": (WIDENED, chain_in("bfloat16")),
    "the sentinel stored as it is": ((r"escaped\((converted<X>\(value\))\)", r"\1"), sentinel_in_b),
    "no barrier before the refill": (without("No warp is still at work"), many_tiles),
    "no barrier after the refill": (without("No warp can see a value"), many_tiles),
    "no refill": ((r"unsolve\(near \+ at\);", ";"), many_tiles),
    "only the real half tested": ((r" \|\| is_nan_exact\(value.im\)", ""), complex_chain),
}


def planting(edits):
    def plant(source):
        if not re.search(r"#define KERNEL (planned|direct)_", source):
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
        except (AssertionError, KernelError) as error:
            return [error]
    return []


@pytest.mark.parametrize("path", ["planned", "direct"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(emulated, fault, path):
    *edits, check = FAULTS[fault]
    solve = getattr(emulated, path)
    check(solve)
    with emulated.emulator.planted(planting(edits)):
        assert failures(emulated, check, solve)


def test_a_missing_barrier_after_staging_is_caught(emulated):
    with emulated.emulator.planted(planting([without("The tile's rows and slices are staged")])):
        assert failures(emulated, many_tiles, emulated.planned)


@pytest.mark.parametrize("check", [many_tiles, sentinel_in_b, complex_chain])
def test_the_shipped_source_passes_under_every_seed(emulated, check):
    assert not failures(emulated, check, emulated.planned)
