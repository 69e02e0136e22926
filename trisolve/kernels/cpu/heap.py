"""A binary heap of integers, least first, in an array with room for them all."""

import numpy as np

from ..._types import Array
from .intrinsics import word
from .jit import helper


@helper
def push(heap: Array, size: int, key: int) -> int:
    """Add a key to ``size`` others, and return the new size."""
    at = size
    while at > 0 and word(heap, (at - 1) >> 1) > key:
        heap[np.uint64(at)], at = word(heap, (at - 1) >> 1), (at - 1) >> 1
    heap[np.uint64(at)] = key
    return size + 1


@helper
def pop(heap: Array, size: int) -> int:
    """Take the least key, and leave ``size``. The hole sinks to a leaf, with no branch on a key."""
    least, at, child = word(heap, 0), 0, 1
    while child < size:
        child += word(heap, child + 1) < word(heap, child)
        heap[np.uint64(at)], at, child = word(heap, child), child, 2 * child + 1
    push(heap, at, word(heap, size))
    return least
