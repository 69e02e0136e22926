"""Taking values through a map, and comparing indices: the counterpart of ``values.cu``."""

import numpy as np

from ..._types import Array
from .elements import Width
from .intrinsics import prefetch, word
from .jit import kernel

ZERO, ONE, FIRST_SUM = -1, -2, -3  # The sources that are not offsets; see ``EntryMap``.
AHEAD = 512  # Even within a tile, a plan jumps about too much for the processor's own prefetcher.


@kernel
def gather(
    values: Array,
    sources: Array,
    starts: Array | None,
    members: Array | None,
    constants: Array,
    result: Array,
) -> None:
    """result[i, t] = values[i, sources[t]]. ``constants`` is a zero and a one."""
    for item in range(len(result)):
        given, taken = values[item], result[item]
        for at in range(sources.size):
            prefetch(given, word(sources, min(at + AHEAD, sources.size - 1)))
            source = word(sources, at)
            if source >= 0:
                taken[at] = given[np.uint64(source)]
            elif source > FIRST_SUM:
                taken[at] = constants[ZERO - source]
            elif starts is not None and members is not None:
                first = word(starts, FIRST_SUM - source)
                taken[at] = given[word(members, first)]
                for member in range(first + 1, word(starts, FIRST_SUM - source + 1)):
                    taken[at] += given[word(members, member)]


@kernel
def take(block: Array, offsets: Array, result: Array, width: Width) -> None:
    """result = block[offsets], for flattened rows. NumPy would widen and check the offsets."""
    k = 1 if width is None else len(width)
    for at in range(offsets.size):
        for j in range(k):
            result[np.uint64(at * k + j)] = block[np.uint64(word(offsets, at) * k + j)]


@kernel
def differ(first: Array, second: Array) -> bool:
    """For integer arrays of one size, in one pass and with no array of results."""
    found = False
    for at in range(first.size):
        found |= first[at] != second[at]
    return found
