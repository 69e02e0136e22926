"""Counting, sorting and looking up integers, in NumPy or CuPy arrays alike.

A result lies where the arguments do, and only a function that says so waits for a GPU.
"""

import numpy as np
from numpy.typing import DTypeLike

from .._types import Array, HostArray
from ..kernels.cpu.gather import take
from ..kernels.cpu.listings import compress
from .arrays import array_module, on_device, packed


def index_dtype(most: int) -> type[np.signedinteger]:
    """int32 if it holds this number, else int64."""
    return np.int32 if most < 2**31 else np.int64


def taken(vector: Array, offsets: Array) -> Array:
    """vector[offsets], for offsets that are known to be in range."""
    if on_device(vector):
        return vector.take(offsets)
    take(vector, offsets, result := np.empty(len(offsets), vector.dtype), None)
    return result


def selected(mask: Array, *vectors: Array) -> list[Array]:
    """vector[mask] for each. It waits once. CuPy's own fails from 2^31 true entries on."""
    if not on_device(mask):
        return [vector[mask] for vector in vectors]
    offsets = array_module(mask).flatnonzero(mask)
    return [vector.take(offsets) for vector in vectors]


def inverted(order: HostArray) -> HostArray:
    """The permutation that undoes one on the host."""
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order), dtype=order.dtype)
    return inverse


def stable_order(keys: Array) -> Array:
    """The order that sorts the keys, and leaves equal ones as they stand."""
    return keys.argsort(kind="stable").astype(index_dtype(len(keys)), copy=False)


def counts_of(keys: Array, size: int) -> Array:
    """How often each number from 0 to ``size`` - 1 occurs. CuPy's bincount would wait twice."""
    if not on_device(keys):
        return np.bincount(keys, minlength=size).astype(np.int32)
    xp = array_module(keys)
    xp.add.at(counts := xp.zeros(size, np.int32), keys, 1)
    return counts


def largest_of(sizes: Array, keys: Array, count: int) -> Array:
    """The largest magnitude that has each key from 0 to ``count`` - 1, or zero.

    Their bits are compared, since CuPy's ``maximum.at`` rounds float64 to float32.
    """
    xp, bits = array_module(sizes), f"u{sizes.itemsize}"
    xp.maximum.at(largest := xp.zeros(count, bits), keys, sizes.view(bits))
    return largest.view(sizes.dtype)


def starts_of(counts: Array, dtype: DTypeLike = np.int64) -> Array:
    """Where each of some groups begins if they follow each other, and then where the last ends."""
    starts = array_module(counts).zeros(len(counts) + 1, dtype)
    counts.cumsum(dtype=dtype, out=starts[1:])
    return starts


def starts_in(groups: HostArray, count: int) -> HostArray | None:
    """The inverse of ``groups_of``, on the host; None if the groups fall or are out of range."""
    starts = np.zeros(count + 1, np.promote_types(groups.dtype, index_dtype(len(groups))))
    return starts if compress(packed(groups, groups.dtype), starts) else None


def groups_of(starts: Array, size: int) -> Array:
    """The group of each of ``size`` items, as int32, from what ``starts_of`` gives."""
    if not on_device(starts):
        return np.repeat(np.arange(len(starts) - 1, dtype=np.int32), np.diff(starts))
    return counts_of(starts[1:-1], size + 1)[:-1].cumsum(dtype=np.int32)
