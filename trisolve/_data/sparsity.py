"""A triangle's positions, without values: what plans are made from."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._types import Array, HostArray
from ..kernels.cpu.gather import take


def entry_at(matrix: sp.csr_array, offset: int) -> tuple[int, int]:
    """The row and column of the entry matrix.data[offset] of CSR."""
    return int(np.searchsorted(matrix.indptr, offset, "right")) - 1, int(matrix.indices[offset])


def rows_of(matrix: sp.csr_array) -> HostArray:
    """The row of each entry of CSR."""
    return np.repeat(np.arange(len(matrix.indptr) - 1, dtype=np.int32), np.diff(matrix.indptr))


def taken(vector: HostArray, offsets: HostArray) -> HostArray:
    """vector[offsets], for offsets that are known to be in range."""
    take(vector, offsets, result := np.empty(len(offsets), vector.dtype))
    return result


def inverted(order: HostArray) -> HostArray:
    """The permutation that undoes this one."""
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order), dtype=order.dtype)
    return inverse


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


@dataclass(frozen=True, eq=False)
class Sparsity:
    """Sorted CSR in which each row holds its diagonal: last if ``lower``, else first."""

    indptr: HostArray  # int64
    indices: HostArray  # int32
    lower: bool
    permutation: Permutation | None = None  # With one, the triangle is A[order][:, order].

    @classmethod
    def of(cls, matrix: sp.csr_array, lower: bool, copy: bool) -> "Sparsity":
        """The positions of a SciPy matrix that is already such a triangle."""
        indptr = matrix.indptr.astype(np.int64, copy=copy)
        return cls(indptr, matrix.indices.astype(np.int32, copy=copy), lower)

    def in_order(self, permutation: Permutation | None) -> "Sparsity":
        """The same triangle, as that of a permuted A."""
        return replace(self, permutation=permutation)

    @property
    def n(self) -> int:
        return len(self.indptr) - 1

    @property
    def nnz(self) -> int:
        return len(self.indices)

    @property
    def csr(self) -> tuple[HostArray, HostArray, bool]:
        """The arguments by which the planners' kernels take a triangle."""
        return self.indptr, self.indices, self.lower

    @property
    def offset_dtype(self) -> type[np.signedinteger]:
        return sp.get_index_dtype(maxval=self.nnz)

    @property
    def diagonal_offsets(self) -> HostArray:
        return self.indptr[1:] - 1 if self.lower else self.indptr[:-1]

    def by_rows_of_a(self, array: HostArray) -> HostArray:
        """An array that has an item for each row of the triangle, in the order of A's rows."""
        return array[self.permutation.rank] if self.permutation else array

    def diagonal_by_rows_of_a(self) -> HostArray:
        """The offsets of the diagonal, in the order of A's rows."""
        return self.by_rows_of_a(self.diagonal_offsets).astype(self.offset_dtype)

    def entry(self, offset: int) -> tuple[int, int]:
        """The row and column in A."""
        row, column = entry_at(self, offset)
        if self.permutation:
            row, column = self.permutation.order[[row, column]].tolist()
        return row, column

    def to_scipy(self, data: HostArray, copy: bool = False) -> sp.csr_array:
        arrays = data, self.indices, self.indptr.astype(self.offset_dtype)
        return sp.csr_array(arrays, shape=(self.n,) * 2, copy=copy)

    def transposed(self) -> tuple["Sparsity", HostArray]:
        """The transpose, and for each of its entries the offset here."""
        flipped = self.to_scipy(np.arange(self.nnz, dtype=self.offset_dtype)).tocsc()
        return Sparsity.of(flipped, not self.lower, False).in_order(self.permutation), flipped.data
