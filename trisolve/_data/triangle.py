"""From a user's matrix to a triangle, or to the reason why it is none."""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp
from numpy.linalg import LinAlgError

from .._types import Array, DType, HostArray, Matrix
from ..kernels.cpu import triangles
from ..kernels.cpu.listings import is_triangle
from .arrays import packed
from .formats import numeric
from .reorder import is_permuted_triangle, permuted, triangular_order
from .sparsity import Permutation, Sparsity, entry_at
from .validation import canonical, few_entries, first_missing, index_arrays

PATTERN = "the pattern"  # The name of a matrix whose values do not count.


@dataclass(frozen=True)
class Triangle:
    """A value for each position of a sparsity, in the same memory."""

    sparsity: Sparsity
    data: Array
    dtype: DType  # Of the user's matrix; it decides how results promote.

    @property
    def n(self) -> int:
        return self.sparsity.n

    def to_scipy(self, copy: bool = True) -> sp.csr_array:
        return self.sparsity.to_scipy(self.data, copy)


def arrays_of(matrix: sp.csr_array) -> tuple[HostArray, ...]:
    """The arrays of CSR, ready for a kernel."""
    return *index_arrays(matrix), packed(matrix.data, matrix.dtype)


def cut_triangle(
    matrix: sp.csr_array, lower: bool, dtype: DType, copy: bool = True
) -> tuple[Triangle, int]:
    """One triangle of canonical CSR, whose diagonal may still hold zeros; see ``triangles.cut``.

    Without ``copy``, it may take over the matrix's arrays.
    """
    if is_triangle(*index_arrays(matrix), lower):
        data = matrix.data.copy() if copy else packed(matrix.data, matrix.dtype)
        return Triangle(Sparsity.of(matrix, lower, copy), data, dtype), -1
    n, room = matrix.shape[0], matrix.nnz + matrix.shape[0]
    part = np.empty(n + 1, np.int64), np.empty(room, np.int32), np.empty(room, matrix.dtype)
    wrong_side = triangles.cut(arrays_of(matrix), lower, part)
    for array in part[1:]:
        array.resize(part[0][-1], refcheck=False)
    return Triangle(Sparsity(part[0], part[1], lower), part[2], dtype), wrong_side


def _is_permutation(matrix: sp.csr_array) -> bool:
    n, columns = matrix.shape[0], matrix.indices[matrix.data != 0]
    return len(columns) == first_missing(columns) == n and bool((matrix.sum(axis=1) == 1).all())


def _reorder_remedy(call: str) -> str:
    return (
        f"It is a triangle in another order of the unknowns; use {call}, reorder=True), "
        "with any unit_diagonal= that you gave and without lower="
    )


def _factor_remedy(matrix: sp.csr_array, is_other: bool, name: str) -> str:
    """``_remedy`` for an L or a U. ``is_other`` says that it is the other triangle."""
    if is_other:
        return (
            "It is the other triangle; pass the lower factor as L and the upper one as U, or for "
            "the one factor of R^H R, pass R.T.conj() as L"
        )
    if _is_permutation(matrix):
        return "It is a permutation P; leave it out, and pass perm=P @ numpy.arange(n)"
    unpack = (
        "For an LU that is packed into one matrix W, pass scipy.sparse.tril(W), "
        "scipy.sparse.triu(W) and unit_diagonal=True, with perm=(rows, None) if it pivoted. For a "
        "Cholesky factor in W, pass tril(W) if it is the lower one, and triu(W).T.conj() if it is "
        "the upper, as cho_factor's is. For the L of scipy.linalg.ldl, pass L[perm]"
    )
    if is_permuted_triangle(matrix):
        return f"{_reorder_remedy(f'TriangularSolver({name}')}. {unpack}"
    return unpack


def _remedy(matrix: sp.csr_array, lower: bool, name: str) -> str:
    """The advice for a matrix that has a nonzero outside the triangle asked for."""
    is_other = cut_triangle(matrix, not lower, matrix.dtype)[1] < 0
    if name in ("L", "U"):
        return _factor_remedy(matrix, is_other, name)
    if is_other:
        return f"It is the other triangle, which takes lower={not lower}"
    if is_permuted_triangle(matrix):
        return _reorder_remedy("Pattern(A" if name == PATTERN else f"TriangularSolver({name}")
    cut = "the triangle you mean (scipy.sparse.tril or triu)"
    if name == PATTERN:
        return f"Stored zeros count, so drop any with A.eliminate_zeros(). Otherwise pass {cut}"
    return f"Pass {cut}, or name it with lower= and ignore the other with check_triangular=False"


def _checked_cut(
    matrix: sp.csr_array, lower: bool | None, check: bool, dtype: DType, name: str, copy: bool
) -> Triangle:
    """The triangle asked for; by default the one with nonzeros, or else with stored zeros."""
    n = matrix.shape[0]
    if lower is None and is_triangle(*index_arrays(matrix), False):
        lower = matrix.nnz == n
    triangle, wrong_side = cut_triangle(matrix, lower is not False, dtype, copy)
    if lower is None and (wrong_side >= 0 or triangle.sparsity.nnz == n):
        upper = cut_triangle(matrix, False, dtype)
        if upper[1] < 0 and upper[0].sparsity.nnz > n:
            triangle, wrong_side = upper
    if check and wrong_side >= 0:
        lower = triangle.sparsity.lower
        value = "stored" if name == PATTERN else matrix.data[wrong_side]
        raise LinAlgError(
            f"{name} is not {'lower' if lower else 'upper'} triangular: entry "
            f"{entry_at(matrix, wrong_side)} is {value}. {_remedy(matrix, lower, name)}"
        )
    return triangle


def singular(row: int, name: str = "A") -> LinAlgError:
    remedies = {"L": "pass unit_diagonal=True to from_factors", "U": "add the identity"}
    remedy = remedies.get(name, "pass unit_diagonal=True")
    fault = "missing. Store it" if name == PATTERN else "zero or missing. Give it a nonzero value"
    return LinAlgError(
        f"{name} is singular: the diagonal of row {row} is {fault}, "
        f"or {remedy} if the diagonal stands for ones"
    )


def check_sides(lower: bool | None, check: bool, reorder: bool) -> None:
    """Refuse options that contradict each other on which triangle is meant."""
    if reorder and (lower is not None or not check):
        raise ValueError(
            "reorder=True finds the triangle by itself and uses every entry; "
            "leave out lower= and check_triangular="
        )
    if lower is None and not check:
        raise ValueError(
            "with check_triangular=False the triangle cannot be detected; "
            "pass lower=True or lower=False"
        )


def triangle_of(
    A: Matrix,
    lower: bool | None,
    unit: bool,
    check: bool,
    name: str = "A",
    reorder: bool = False,
    copy: bool = True,
) -> Triangle:
    """The triangle of a matrix from ``as_matrix``. Without ``copy`` it may share A's arrays."""
    check_sides(lower, check, reorder)
    if not unit and (few := few_entries(A, name)) is not None:
        raise singular(first_missing(few.row[few.row == few.col]), name)
    matrix, dtype = canonical(A, name), numeric(A.dtype, name)
    if reorder and (order := triangular_order(matrix)) is not None:
        permutation = Permutation.of(order)
        cut = cut_triangle(permuted(matrix, permutation), True, dtype)[0]
        triangle = replace(cut, sparsity=cut.sparsity.in_order(permutation))
    else:
        is_converted = getattr(A, "format", None) == "csc"  # Then its arrays are new, and fit.
        triangle = _checked_cut(
            matrix, lower, check, dtype, name, (copy or unit) and not is_converted
        )
    if unit:
        triangle.data[triangle.sparsity.diagonal_offsets] = 1
    elif np.count_nonzero(zeros := triangle.data == 0):  # It is quicker than to find the diagonal.
        zeros = zeros[triangle.sparsity.diagonal_offsets]
        if zeros.any():
            raise singular(int(triangle.sparsity.by_rows_of_a(zeros).argmax()), name)
    return triangle


def check_size(sparsity: Sparsity, n: int) -> None:
    if n != sparsity.n:
        raise ValueError(
            f"the new matrix has {n} rows and the solver {sparsity.n}; build a new solver"
        )


def outside_pattern(entry: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"entry {entry} of the new matrix is outside the pattern that was analysed; "
        "build a new solver"
    )
