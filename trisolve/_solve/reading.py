"""Reading a user's matrix where its set-up will run: on the host, or on the back end's GPU.

A GPU only notices that a triangle has a fault. The host then reads it too, and names that.
"""

from collections.abc import Callable
from typing import NamedTuple

import scipy.sparse as sp

from .._backends.base import Backend
from .._backends.choose import ops_for
from .._data.arrays import array_module, to_host
from .._data.formats import FLOAT64, numeric, promote
from .._data.maps import EntryMap
from .._data.positions import cut_positions, sorted_positions
from .._data.sparsity import rows_of
from .._data.triangle import Triangle, arrays_of, check_sides, triangle_of
from .._data.validation import (
    INDEX_ARRAYS,
    canonical,
    has_few_entries,
    is_sparse,
    positions,
    working_dtype,
)
from .._data.vectors import as_array
from .._types import Array, DType, Matrix
from ..kernels.cpu.gather import ONE


class Source(NamedTuple):
    """A as ``canonical`` has it, and the dtype that it was given in. It may share A's arrays."""

    data: Array
    indices: Array
    indptr: Array
    dtype: DType
    rows: Array | None = None  # As in a ``Sparsity``.

    def moved(self, move: Callable[[Array], Array]) -> "Source":
        data, indices, indptr = map(move, self[:3])
        rows = self.rows if indices is self.indices else None
        return Source(data, indices, indptr, self.dtype, rows)

    def times(self, factors: Array | None) -> "Source":
        """With each value multiplied by its factor, if there are any, in the same dtype."""
        if factors is None:
            return self
        data = ops_for(self.data).convert(self.data, self.data.dtype, factors=factors)
        return self._replace(data=data)

    def in_double(self) -> Array:
        """The values, where they lie."""
        return ops_for(self.data).packed(self.data, promote(self.data.dtype, FLOAT64))

    def to_scipy(self) -> sp.csr_array:
        return sp.csr_array(self.moved(to_host)[:3], shape=(len(self.indptr) - 1,) * 2)


def is_read_on_gpu(A: Matrix, backend: Backend) -> bool:
    is_listed = is_sparse(A) and A.format in INDEX_ARRAYS and not has_few_entries(A)
    return is_listed and backend.sets_up(A)


def _on_gpu(A: Matrix, backend: Backend, name: str) -> Source | None:
    """A on the back end's GPU, unless the host is to read it."""
    if not is_read_on_gpu(A, backend):
        return None
    data = as_array(A.data, f"{name}.data")
    rows, columns = positions(A, name, backend.fetched)
    if not len(rows):
        return None
    data, dtype = backend.fetched(data)[: len(rows)], working_dtype(numeric(A.dtype, name))
    found, entries = sorted_positions(rows, columns, A.shape[0])
    data = backend.gather(data, entries, dtype) if entries else backend.packed(data, dtype)
    return Source(data, dtype=numeric(A.dtype, name), **found)


def read_matrix(A: Matrix, backend: Backend) -> Source:
    """A matrix from ``as_matrix``. Call it inside ``backend.active()``."""
    if found := _on_gpu(A, backend, "A"):
        return found
    indptr, indices, data = arrays_of(canonical(A))
    return Source(data, indices, indptr, numeric(A.dtype, "A"))


def _cut(matrix: Source, lower: bool | None, flags: tuple[bool, bool, bool]) -> Triangle | None:
    """What ``triangle_of`` gives; None where that would raise, or search for an order."""
    (unit, check, reorder), data, backend = flags, matrix.data, ops_for(matrix.data)
    sides = {True: matrix.indices < rows_of(matrix), False: matrix.indices > rows_of(matrix)}
    stored = {side: bool(mask.any()) for side, mask in sides.items()}
    if reorder and all(stored.values()):
        return None

    def has_nonzero(side: bool) -> bool:
        if not stored[side]:
            return False
        entries = EntryMap(array_module(data).flatnonzero(sides[side]))
        return bool(backend.has_nonzero(backend.gather(data, entries, data.dtype)))

    if lower is None:
        lower = not stored[False] or (stored[True] and not has_nonzero(False))
    if check and has_nonzero(not lower):
        return None
    sparsity, find_sources = cut_positions(matrix, lower)
    sources, diagonal = find_sources(), sparsity.diagonal_offsets
    if unit:
        sources[diagonal] = ONE
    elif backend.has_zero(backend.gather(data, EntryMap(sources[diagonal]), data.dtype)):
        return None
    return Triangle(sparsity, backend.gather(data, EntryMap(sources), data.dtype), matrix.dtype)


def read_triangle(
    A: Matrix,
    backend: Backend,
    lower: bool | None,
    unit: bool,
    check: bool,
    name: str = "A",
    reorder: bool = False,
) -> Triangle:
    """``triangle_of``, for this back end. Call it inside ``backend.active()``."""
    check_sides(lower, check, reorder)
    triangle = (found := _on_gpu(A, backend, name)) and _cut(found, lower, (unit, check, reorder))
    return triangle or triangle_of(A, lower, unit, check, name, reorder)
