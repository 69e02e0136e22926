"""A triangle's positions, without values: what plans are made from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._types import Array, HostArray
from ..kernels.cpu.triangles import transpose
from .arrays import like, on_device, packed, to_host
from .indexing import groups_of, index_dtype, inverted


def entry_at(matrix: sp.csr_array, offset: int) -> tuple[int, int]:
    """The row and column of the entry matrix.data[offset] of CSR."""
    return int((matrix.indptr <= offset).sum()) - 1, int(matrix.indices[offset])


def rows_of(matrix: sp.csr_array) -> Array:
    """The row of each entry of CSR."""
    return groups_of(matrix.indptr, len(matrix.indices))


class Census(NamedTuple):
    """How many entries a matrix has on each side of its diagonal, and how many are not zero."""

    below: int
    on_diagonal: int
    above: int
    nonzero_below: int
    nonzero_on_diagonal: int
    nonzero_above: int

    def read(self, reads_lower: bool | None) -> int:
        """The entries of one triangle, or for None of both."""
        below, above = self.below * (reads_lower is not False), self.above * (not reads_lower)
        return below + self.on_diagonal + above


class Permutation(NamedTuple):
    """Row i of a permuted array is row order[i] of the original; ``rank`` is the inverse."""

    order: Array
    rank: Array

    @classmethod
    def of(cls, order: HostArray) -> "Permutation":
        return cls(order, inverted(order))

    @property
    def inverse(self) -> "Permutation":
        return Permutation(self.rank, self.order)

    def along(self, move: Callable[[Array], Array]) -> "Permutation":
        """Moved if it lies on a GPU. One on the host stays there."""
        return Permutation(*map(move, self)) if on_device(self.order) else self


@dataclass(frozen=True, eq=False)
class Sparsity:
    """Sorted CSR in which each row holds its diagonal: last if ``lower``, else first.

    Its two arrays lie on the host or on a GPU. A permutation lies with them or on the host.
    """

    indptr: Array  # int64
    indices: Array  # int32
    lower: bool
    permutation: Permutation | None = None  # With one, the triangle is A[order][:, order].

    @classmethod
    def of(cls, matrix: sp.csr_array, lower: bool, copy: bool) -> "Sparsity":
        """The positions of a SciPy matrix that is already such a triangle."""
        indptr = matrix.indptr.astype(np.int64, copy=copy)
        indices = matrix.indices.astype(np.int32, copy=copy)
        return cls(packed(indptr, indptr.dtype), packed(indices, indices.dtype), lower)

    def in_order(self, permutation: Permutation | None) -> "Sparsity":
        """The same triangle, as that of a permuted A."""
        return Sparsity(self.indptr, self.indices, self.lower, permutation)

    def moved(self, move: Callable[[Array], Array]) -> "Sparsity":
        indptr, indices = move(self.indptr), move(self.indices)
        if indptr is self.indptr and indices is self.indices:
            return self
        return Sparsity(
            indptr, indices, self.lower, self.permutation and self.permutation.along(move)
        )

    def on_host(self) -> "Sparsity":
        return self.moved(to_host)

    @property
    def n(self) -> int:
        return len(self.indptr) - 1

    @property
    def nnz(self) -> int:
        return len(self.indices)

    @property
    def csr(self) -> tuple[Array, Array, bool]:
        """The arguments by which the planners' kernels take a triangle."""
        return self.indptr, self.indices, self.lower

    @property
    def offset_dtype(self) -> type[np.signedinteger]:
        return index_dtype(self.nnz)

    @property
    def diagonal_offsets(self) -> Array:
        return self.indptr[1:] - 1 if self.lower else self.indptr[:-1]

    @property
    def diagonal_sources(self) -> Array:
        """``diagonal_offsets`` in the dtype of a map, so that no other gather is compiled."""
        sources = self.indptr[1:] if self.lower else self.indptr[:-1]
        sources = sources.astype(self.offset_dtype)
        if self.lower:
            sources -= 1
        return sources

    def off_diagonal_counts(self) -> HostArray:
        return np.subtract(self.indptr[1:], self.indptr[:-1], dtype=np.int32) - 1

    def by_rows_of_a(self, array: Array) -> Array:
        """An array that has an item for each row of the triangle, in the order of A's rows."""
        return array[like(array, self.permutation.rank)] if self.permutation else array

    def entry(self, offset: int) -> tuple[int, int]:
        """The row and column in A."""
        row, column = entry_at(self, offset)
        if self.permutation:
            row, column = (int(self.permutation.order[own]) for own in (row, column))
        return row, column

    def to_scipy(self, data: Array, copy: bool = False) -> sp.csr_array:
        arrays = data, self.indices, self.indptr.astype(self.offset_dtype)
        return sp.csr_array(tuple(map(to_host, arrays)), shape=(self.n,) * 2, copy=copy)

    def transposed(self) -> tuple["Sparsity", Array]:
        """The transpose of one on the host, and for each of its entries the offset here.

        SciPy's conversion prefetches nothing, and takes up to twice as long.
        """
        arrays = np.zeros_like(self.indptr), np.empty_like(self.indices)
        transpose(
            self.indptr, self.indices, *arrays, offsets := np.empty(self.nnz, self.offset_dtype)
        )
        return Sparsity(*arrays, not self.lower, self.permutation), offsets
