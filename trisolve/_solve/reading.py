"""Reading a user's matrix where its set-up will run: on the host, or on the back end's GPU.

A GPU only notices that a triangle has a fault. The host then reads it too, and names that.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from .._backends.base import Backend
from .._backends.choose import copy_of, ops_for
from .._backends.cuda.positions import Positions, cut, inspected, transposed_csr
from .._data.arrays import on_device, to_host
from .._data.formats import FLOAT64, numeric, promote
from .._data.indexing import index_dtype
from .._data.maps import EntryMap, sorted_positions
from .._data.sparsity import Census, Sparsity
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
from .._types import Array, DType, Matrix, SparseMatrix
from ..kernels.cpu.jit import import_late


class Source(NamedTuple):
    """A as ``canonical`` has it, and the dtype that it was given in. It may share A's arrays."""

    data: Array
    indices: Array
    indptr: Array
    dtype: DType
    # The rest is for one that a GPU has read. The first two are as in ``Positions``.
    census: Census | None = None
    sides: Array | None = None
    is_as_listed: bool = False  # Whether it was given as just these entries, in this order.

    def moved(self, move: Callable[[Array], Array]) -> "Source":
        data, indices, indptr = map(move, self[:3])
        return Source(data, indices, indptr, self.dtype, self.census)

    def fetched_by(self, backend: Backend) -> "Source":
        """In that memory. A GPU's kernels take the index dtypes that its own reading gives."""
        if backend.name == "cpu" or on_device(self.indices):
            return self.moved(backend.fetched)
        indices, indptr = np.asarray(self.indices, np.int32), np.asarray(self.indptr, np.int64)
        return self._replace(indices=indices, indptr=indptr).moved(backend.fetched)

    def copied(self) -> "Source":
        arrays = copy_of(self.data), self.indices.copy(), self.indptr.copy()
        return Source(*arrays, self.dtype, self.census)

    def has_positions_of(self, other: "Source") -> bool:
        pairs = zip(self[1:3], other[1:3], strict=True)
        return len(self.indices) == len(other.indices) and all((a == b).all() for a, b in pairs)

    def has_values_of(self, other: "Source") -> bool:
        """Bit for bit, for one that has as many and lies in the same memory."""
        if (self.dtype, self.data.dtype) != (other.dtype, other.data.dtype):
            return False
        return bool(ops_for(self.data).equal([(self.data.view("i4"), other.data.view("i4"))]))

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

    def to_matrix(self) -> SparseMatrix:
        """The matrix of SciPy or of CuPy, where it lies."""
        if not on_device(self.data):
            return self.to_scipy()
        index, n = index_dtype(len(self.data)), len(self.indptr) - 1
        arrays = self.data, *(array.astype(index, copy=False) for array in self[1:3])
        matrix = import_late("cupyx.scipy.sparse").csr_matrix(arrays, shape=(n, n))
        matrix.has_canonical_format = True
        return matrix

    def flipped(self, transpose: bool, conjugate: bool) -> "Source":
        """Its transpose, conjugate or adjoint. On a GPU, it must be as ``fetched_by`` gives it."""
        (data, indices, indptr), ops = self[:3], ops_for(self.data)
        if transpose and not on_device(data):
            indptr, indices, data = arrays_of(self.to_scipy().T.tocsr())
        elif transpose and data.size:
            indptr, indices, offsets = transposed_csr(self)
            data = ops.gather(data, EntryMap(offsets), data.dtype)
        return Source(
            ops.convert(data, data.dtype, conjugate=conjugate), indices, indptr, self.dtype
        )


def is_read_on_gpu(A: Matrix, backend: Backend) -> bool:
    is_listed = is_sparse(A) and A.format in INDEX_ARRAYS and not has_few_entries(A)
    return is_listed and backend.sets_up(A)


def _on_gpu(A: Any, backend: Backend, name: str, counts_nonzeros: bool) -> Source | None:
    """A on the back end's GPU, unless the host is to read it."""
    if not is_read_on_gpu(A, backend):
        return None
    given, dtype = numeric(A.dtype, name), working_dtype(numeric(A.dtype, name))
    data = backend.fetched(as_array(A.data, f"{name}.data"))
    data = backend.packed(data, dtype) if data.ndim == 1 else data

    def inspect(indptr: Array, indices: Array) -> Positions | None:
        values = data if counts_nonzeros else None
        return inspected(backend.fetched(indptr), backend.fetched(indices), values)

    fits = A.format != "coo" and (len(A.indptr), data.shape) == (A.shape[0] + 1, A.indices.shape)
    found = inspect(A.indptr, A.indices) if fits else None
    is_as_listed = bool(found and A.format == "csr" and len(found.indices) == len(data))
    if not (found and A.format == "csr"):
        if found:
            *arrays, offsets = transposed_csr(found)
            entries: EntryMap | None = EntryMap(offsets)
        else:  # A broken index is named here.
            *arrays, entries = sorted_positions(*positions(A, name, backend.fetched), A.shape[0])
        data = backend.gather(data, entries, dtype) if entries else data[: len(arrays[1])]
        found = inspect(*arrays)
    assert found
    if not (size := len(found.indices)):
        return None
    return Source(data[:size], found.indices, found.indptr, given, *found[2:], is_as_listed)


def read_matrix(A: Matrix, backend: Backend) -> Source:
    """A matrix from ``as_matrix``. Call it inside ``backend.active()``."""
    if found := _on_gpu(A, backend, "A", counts_nonzeros=False):
        return found
    indptr, indices, data = arrays_of(canonical(A))
    return Source(data, indices, indptr, numeric(A.dtype, "A"))


def _cut(
    matrix: Source, lower: bool | None, flags: tuple[bool, bool, bool], persistent: bool
) -> Triangle | None:
    """What ``triangle_of`` gives; None where that would raise, or search for an order."""
    (unit, check, reorder), data, census = flags, matrix.data, matrix.census
    assert census
    if lower is None:
        lower = not census.above or bool(census.below and not census.nonzero_above)
    n = len(matrix.indptr) - 1
    is_singular = not unit and census.nonzero_on_diagonal < n
    has_other = check and (census.nonzero_above if lower else census.nonzero_below)
    if is_singular or has_other or (reorder and census.below and census.above):
        return None
    if not unit and not (census.above if lower else census.below):
        return Triangle(Sparsity(matrix.indptr, matrix.indices, lower), data, matrix.dtype)
    (sparsity,), sources = cut(matrix, [lower], persistent, unit)
    data = ops_for(data).gather(data, EntryMap(sources), data.dtype)
    return Triangle(sparsity, data, matrix.dtype)


def read_triangle(
    A: Matrix,
    backend: Backend,
    lower: bool | None,
    unit: bool,
    check: bool,
    name: str = "A",
    reorder: bool = False,
    persistent: bool = True,
) -> Triangle:
    """``triangle_of``, for this back end. Call it inside ``backend.active()``.

    It may share A's arrays on a GPU, or unless ``persistent``. With that, positions that a GPU cuts
    need no copy.
    """
    check_sides(lower, check, reorder)
    found = _on_gpu(A, backend, name, counts_nonzeros=True)
    triangle = found and _cut(found, lower, (unit, check, reorder), persistent)
    return triangle or triangle_of(A, lower, unit, check, name, reorder, persistent)
