"""A binary heap of integers, least first, in an array with room for them all.

With ``keys``, it is keys[item] that is compared, and that must not change while the item waits.
"""

import numpy as np

from ..._types import Array
from .intrinsics import word
from .jit import helper


@helper
def _less(first: int, second: int, keys: Array | None) -> bool:
    if keys is None:
        return first < second
    return keys[np.uint64(first)] < keys[np.uint64(second)]


@helper
def push(heap: Array, size: int, item: int, keys: Array | None) -> int:
    """Add an item to ``size`` others, and return the new size."""
    at = size
    while at > 0 and _less(item, word(heap, (at - 1) >> 1), keys):
        heap[np.uint64(at)], at = word(heap, (at - 1) >> 1), (at - 1) >> 1
    heap[np.uint64(at)] = item
    return size + 1


@helper
def pop(heap: Array, size: int, keys: Array | None) -> int:
    """Take the least item, and leave ``size``. The hole sinks to a leaf, with no branch."""
    least, at, child = word(heap, 0), 0, 1
    while child < size:
        child += _less(word(heap, child + 1), word(heap, child), keys)
        heap[np.uint64(at)], at, child = word(heap, child), child, 2 * child + 1
    push(heap, at, word(heap, size), keys)
    return least
