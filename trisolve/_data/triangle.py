"""The host triangle that plans, transposes and pickles are made from."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.linalg import LinAlgError

from ..kernels.cpu import triangles
from ..kernels.cpu.jit import Array
from .arrays import packed
from .formats import DType, numeric
from .validation import canonical, few_entries, first_missing


@dataclass(frozen=True)
class Triangle:
    """Sorted CSR in which each row holds a nonzero diagonal: last if ``lower``, else first."""

    indptr: Array  # int64
    indices: Array  # int32
    data: Array
    lower: bool
    dtype: DType  # Of the user's matrix; it decides how results promote.

    @classmethod
    def of(cls, matrix: Any, lower: bool, dtype: DType, copy: bool) -> "Triangle":
        """From a SciPy matrix that is already such a triangle."""
        indptr = matrix.indptr.astype(np.int64, copy=copy)
        indices = matrix.indices.astype(np.int32, copy=copy)
        return cls(indptr, indices, matrix.data.copy() if copy else matrix.data, lower, dtype)

    @property
    def n(self) -> int:
        return len(self.indptr) - 1

    @property
    def diagonal_offsets(self) -> Array:
        return self.indptr[1:] - 1 if self.lower else self.indptr[:-1]

    @property
    def arrays(self) -> tuple[Array, Array, Array]:
        return self.indptr, self.indices, self.data

    def same_pattern(self, other: "Triangle") -> bool:
        return np.array_equal(self.indptr, other.indptr) and np.array_equal(
            self.indices, other.indices
        )

    def with_data(self, data: Array) -> "Triangle":
        return replace(self, data=data)

    def to_scipy(self, copy: bool = True) -> Any:
        indptr = self.indptr.astype(sp.get_index_dtype(maxval=len(self.indices)))
        return sp.csr_array((self.data, self.indices, indptr), shape=(self.n,) * 2, copy=copy)

    def transposed(self) -> "Triangle":
        return Triangle.of(
            self.to_scipy(copy=False).tocsc(), not self.lower, self.dtype, copy=False
        )


def entry_at(matrix: Any, offset: int) -> tuple[int, int]:
    """The row and column of the entry matrix.data[offset] of CSR."""
    return int(np.searchsorted(matrix.indptr, offset, "right")) - 1, int(matrix.indices[offset])


def rows_of(matrix: Any) -> Array:
    """The row of each entry of CSR."""
    return np.repeat(np.arange(len(matrix.indptr) - 1, dtype=np.int32), np.diff(matrix.indptr))


def arrays_of(matrix: Any) -> tuple[Array, ...]:
    """The arrays of CSR, ready for a kernel."""
    return tuple(packed(a, a.dtype) for a in (matrix.indptr, matrix.indices, matrix.data))


def _is_bare(matrix: Any, lower: bool) -> bool:
    """Whether every row ends, or begins, with its diagonal."""
    if not np.diff(matrix.indptr).all():
        return False
    offsets = matrix.indptr[1:] - 1 if lower else matrix.indptr[:-1]
    return np.array_equal(matrix.indices[offsets], np.arange(matrix.shape[0]))


def cut_triangle(matrix: Any, lower: bool, dtype: DType) -> tuple[Triangle, int]:
    """One triangle of canonical CSR, whose diagonal may still hold zeros; see ``triangles.cut``."""
    if _is_bare(matrix, lower):
        return Triangle.of(matrix, lower, dtype, copy=True), -1
    n, room = matrix.shape[0], matrix.nnz + matrix.shape[0]
    part = np.empty(n + 1, np.int64), np.empty(room, np.int32), np.empty(room, matrix.dtype)
    stray = triangles.cut(arrays_of(matrix), lower, part)
    for array in part[1:]:
        array.resize(part[0][-1], refcheck=False)
    return Triangle(*part, lower, dtype), stray


def _checked_cut(matrix: Any, lower: bool | None, check: bool, dtype: DType, name: str) -> Triangle:
    """The triangle asked for; by default the one with nonzeros, or else with stored zeros."""
    n = matrix.shape[0]
    if lower is None and _is_bare(matrix, False):
        lower = matrix.nnz == n
    triangle, stray = cut_triangle(matrix, lower is not False, dtype)
    if lower is None and (stray >= 0 or len(triangle.indices) == n):
        upper = cut_triangle(matrix, False, dtype)
        if upper[1] < 0 and len(upper[0].indices) > n:
            triangle, stray = upper
    if check and stray >= 0:
        remedy = "Pass the triangle you mean (scipy.sparse.tril or triu)"
        if name == "A":
            remedy += ", or name it with lower= and ignore the other with check_triangular=False"
            if cut_triangle(matrix, not triangle.lower, dtype)[1] < 0:
                remedy = f"It is the other triangle, which takes lower={not triangle.lower}"
        raise LinAlgError(
            f"{name} is not {'lower' if triangle.lower else 'upper'} triangular: entry "
            f"{entry_at(matrix, stray)} is {matrix.data[stray]}. {remedy}"
        )
    return triangle


def _singular(row: int, name: str) -> LinAlgError:
    remedy = "pass unit_diagonal=True" if name == "A" else "add the identity"
    return LinAlgError(
        f"{name} is singular: the diagonal of row {row} is zero or missing. "
        f"Give it a nonzero value, or {remedy} if the diagonal stands for ones"
    )


def triangle_of(A: Any, lower: bool | None, unit: bool, check: bool, name: str = "A") -> Triangle:
    """The triangle of a matrix from ``as_matrix``, in arrays of its own."""
    if lower is None and not check:
        raise ValueError(
            "with check_triangular=False the triangle cannot be detected; "
            "pass lower=True or lower=False"
        )
    if not unit and (few := few_entries(A, name)) is not None:
        raise _singular(first_missing(few.row[few.row == few.col]), name)
    triangle = _checked_cut(canonical(A, name), lower, check, numeric(A.dtype, name), name)
    if unit:
        triangle.data[triangle.diagonal_offsets] = 1
    elif (zeros := triangle.data[triangle.diagonal_offsets] == 0).any():
        raise _singular(int(zeros.argmax()), name)
    return triangle


def on_pattern_of(model: Triangle, triangle: Triangle) -> Triangle:
    """The triangle's values on the model's pattern: SciPy drops zeros, so patterns do drift."""
    if model.same_pattern(triangle):
        return triangle
    if triangle.n != model.n:
        raise ValueError(
            f"the new matrix has {triangle.n} rows and the solver {model.n}; build a new solver"
        )
    known, given = (rows_of(t).astype(np.int64) * t.n + t.indices for t in (model, triangle))
    offsets = np.minimum(np.searchsorted(known, given), len(known) - 1)
    inside = known[offsets] == given
    if (stray := ~inside & (triangle.data != 0)).any():
        raise ValueError(
            f"entry {entry_at(triangle, int(stray.argmax()))} of the new matrix is outside the "
            "pattern that was analysed; build a new solver"
        )
    data = np.zeros(len(known), triangle.data.dtype)
    data[offsets[inside]] = triangle.data[inside]
    return replace(model, data=data, dtype=triangle.dtype)
