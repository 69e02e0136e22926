"""Checking, cutting, sorting and searching a matrix's positions: the launches of ``positions.cu``.

On the host, SciPy's conversions and the kernels of ``kernels/cpu`` do the same in a pass each.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._data.indexing import index_dtype, selected
from ..._data.sparsity import Census, Sparsity
from ..._types import DeviceArray
from .answers import Reply
from .arguments import format_of, indices_of
from .runtime import gpu_of
from .source import KernelSpec

_SPEC = KernelSpec("positions")
_SIDES = {True: 1, None: 0, False: -1}  # By which triangle is read, if only one.
# The indptr of two matrices, a factor for the second one's rows, and a constant.
Lengths = tuple[DeviceArray, DeviceArray, int, int]


class Positions(NamedTuple):
    """Sorted CSR, as the kernels take it."""

    indices: DeviceArray  # int32
    indptr: DeviceArray  # int64
    census: Census
    sides: DeviceArray  # Each row's entries on the diagonal and below it, which ``cut`` uses up.


def refuse_huge(entries: int) -> None:
    """The kernels count entries in 32 bits. No GPU has the room to set up more."""
    if entries >= 2**32:
        raise MemoryError(f"a GPU cannot set up {entries} entries; pass device='cpu'")


def add_up(counts: DeviceArray) -> DeviceArray:
    """Turn uint64 counts into their prefix sums, in place."""
    return counts.cumsum(out=counts)


def _readable(array: DeviceArray) -> DeviceArray:
    """An index array as contiguous int32 or int64. What is too large for that turns negative."""
    is_readable = array.dtype in (np.int32, np.int64) and array.flags.c_contiguous
    return array if is_readable else array.astype(np.int64)


def inspected(
    indptr: DeviceArray, indices: DeviceArray, values: DeviceArray | None = None
) -> Positions | None:
    """A user's arrays, whose ``indices`` it may share; None unless valid, sorted and distinct.

    They are 1-D. Without values, which are contiguous and as many as the indices, the census
    counts no nonzeros. It waits once.
    """
    refuse_huge(size := len(indices))
    gpu, n, indptr, indices = gpu_of(indices), len(indptr) - 1, *map(_readable, (indptr, indices))
    starts, words = gpu.cupy.ndarray(n + 1, np.int64), gpu.all_ones(7, np.uint32)
    columns = None if indices.dtype == np.int32 else gpu.cupy.ndarray(size, np.int32)
    given = *indices_of(indptr), *indices_of(indices), values
    own = format_of((indices if values is None else values).dtype), n, size, starts, columns
    sides = gpu.cupy.ndarray(n + 1, np.uint64)
    gpu.launch(_SPEC, "inspect", max(size, n + 1), *given, *own, sides, words)
    is_faulty, *counts = Reply(words).counts().tolist()
    used = (indices if columns is None else columns)[: sum(counts[:3])]
    return None if is_faulty else Positions(used, starts, Census(*counts), sides)


def cut(
    matrix: Any, sides: Sequence[bool], persistent: bool, unit: bool | None = None
) -> tuple[list[Sparsity], DeviceArray | None]:
    """The lower triangle of ``Positions``, the upper or both, each with its whole diagonal.

    For one triangle, ``unit`` asks for the sources of its values too, as in an ``EntryMap``.
    """
    gpu, n, census = gpu_of(matrix.indices), len(matrix.indptr) - 1, matrix.census
    csr, sums = (matrix.indptr, matrix.indices), add_up(matrix.sides)
    sizes = [n + (census.below if lower else census.above) for lower in sides]
    refuse_huge(max(sizes))
    kinds = [kind for size in sizes for kind in (((n + 1,), np.int64), ((size,), np.int32))]
    arrays = gpu.unpooled(kinds) if persistent else [gpu.cupy.ndarray(*kind) for kind in kinds]
    parts = {lower: arrays[2 * at : 2 * at + 2] for at, lower in enumerate(sides)}
    index = index_dtype(len(matrix.indices))
    sources = None if unit is None else gpu.cupy.ndarray(sizes[0], index)
    results = *parts.get(True, [None] * 2), *parts.get(False, [None] * 2), *indices_of(sources)
    gpu.launch(_SPEC, "cut", max(sizes), *csr, sums, n, int(bool(unit)), *results)
    return [Sparsity(indptr, indices, lower) for lower, (indptr, indices) in parts.items()], sources


def _by_number(numbers: DeviceArray, last: int = -1) -> DeviceArray:
    """Keys that hold the stable order of some int32, or of ``last`` minus each."""
    keys = (gpu := gpu_of(numbers)).cupy.ndarray(size := len(numbers), np.uint64)
    gpu.launch(_SPEC, "key_numbers", size, numbers, last, size, keys)
    keys.sort()
    return keys


def _listed(keys: DeviceArray, n: int, original: Sparsity | None = None) -> list[DeviceArray]:
    """CSR's indptr and indices from sorted keys, and for a transpose the offsets."""
    gpu, size = gpu_of(keys), len(keys)
    indptr, indices = gpu.cupy.ndarray(n + 1, np.int64), gpu.cupy.ndarray(size, np.int32)
    offsets = gpu.cupy.ndarray(size, index_dtype(size)) if original else None
    arguments = keys, n, size, original and original.indptr, indptr, indices, *indices_of(offsets)
    gpu.launch(_SPEC, "list_entries", max(size, n + 1), *arguments)
    return [indptr, indices, offsets]


def transposed_csr(matrix: Any) -> list[DeviceArray]:
    """The indptr and indices of sorted CSR's transpose, and each of its entries' offset here."""
    refuse_huge(len(matrix.indices))
    return _listed(_by_number(matrix.indices), len(matrix.indptr) - 1, matrix)


def transposed(sparsity: Sparsity) -> tuple[Sparsity, DeviceArray]:
    indptr, indices, offsets = transposed_csr(sparsity)
    return Sparsity(indptr, indices, not sparsity.lower, sparsity.permutation), offsets


def rearranged(
    matrix: Any, rank: DeviceArray | None, reads_lower: bool | None, fold: bool, merge: bool = False
) -> list[DeviceArray]:
    """The indptr and indices of the entries that are read, renumbered by ``rank`` if there is one.

    ``fold`` mirrors those that then lie above the diagonal, which may leave duplicates. To
    ``merge`` those costs a wait.
    """
    gpu, n, census = gpu_of(matrix.indices), len(matrix.indptr) - 1, matrix.census
    keys = gpu.cupy.ndarray(size := len(matrix.indices), np.uint64)
    arguments = matrix.indptr, matrix.indices, n, rank, _SIDES[reads_lower], int(fold), keys
    gpu.launch(_SPEC, "key_positions", size, *arguments)
    keys.sort()
    keys = keys[: census.read(reads_lower)]
    if merge:
        keys = gpu.cupy.concatenate([keys[:1], *selected(keys[1:] != keys[:-1], keys[1:])])
    return _listed(keys, n)[:2]


def sorted_rows(
    numbers: DeviceArray, lengths: Lengths | None = None, last: int = -1, ranks: bool = False
) -> tuple[DeviceArray, DeviceArray | None, DeviceArray | None]:
    """The rows in the stable order of their numbers, or of ``last`` minus each.

    With ``ranks`` the inverse follows; and with ``lengths``, the sums of those before each place.
    """
    gpu, n = gpu_of(numbers), len(numbers)
    rows, places = gpu.cupy.ndarray(n, np.int32), gpu.cupy.ndarray(n, np.int32) if ranks else None
    sums = gpu.cupy.ndarray(n + 1, np.uint64) if lengths else None
    own = *(lengths or (None, None, 0, 0)), rows, places, sums
    gpu.launch(_SPEC, "list_rows", n, _by_number(numbers, last), n, *own)
    return rows, places, add_up(sums) if lengths else None


def inverted(order: DeviceArray) -> DeviceArray:
    """The permutation that undoes this one."""
    inverse = (gpu := gpu_of(order)).cupy.ndarray(size := len(order), order.dtype)
    gpu.launch(_SPEC, "invert", size, *indices_of(order), size, inverse)
    return inverse


def locate(
    matrix: Any,
    parts: Sequence[Sparsity],
    flip: DeviceArray | None,
    is_fill: Sequence[DeviceArray],
    orders: Sequence[DeviceArray] | None,
    reads_lower: bool | None,
    counts: bool,
) -> tuple[DeviceArray, DeviceArray, int | None]:
    """The sources of L and U in sorted CSR, as in a ``Task``; all arrays lie on the GPU.

    If it ``counts``, it waits for the number of the matrix's entries that are among them.
    """
    gpu, index = gpu_of(matrix.indices), index_dtype(len(matrix.indices))
    below, above = (gpu.cupy.ndarray(part.nnz, index) for part in parts)
    hits = gpu.all_ones(1, np.uint32) if counts else None
    gpu.launch(
        _SPEC,
        "locate",
        max(len(below), len(above)),
        *(array for own in (matrix, *parts) for array in (own.indptr, own.indices)),
        *(parts[0].n, *indices_of(flip), *[*is_fill, None, None][:2]),
        *(orders or (None, None)),
        *(_SIDES[reads_lower], below, *indices_of(above), hits),
    )
    return below, above, int(Reply(hits).counts()[0]) if counts else None
