"""Reading A for a factorisation, and refusing one that no method or shift could cope with."""

from functools import cache

import numpy as np
import scipy.sparse as sp
from numpy.linalg import LinAlgError

from .._backends.base import Answer, Backend
from .._backends.choose import backend_at, ops_for
from .._data.formats import limits, own_format
from .._data.maps import EntryMap
from .._data.sparsity import entry_at, rows_of
from .._data.triangle import arrays_of, cut_triangle
from .._data.validation import few_entries, first_missing
from .._solve.reading import Source, read_matrix
from .._types import Array, DType, HostArray, Matrix
from ..kernels.cpu import triangles
from .faults import Cause, FactorError
from .recipe import REGULARISE, Recipe


def refuse_empty(entries: sp.coo_array, reads_lower: bool | None = None) -> None:
    """Raise for a row or a column of zeros, which no method copes with. No entry is a duplicate."""
    rows, columns = (index[entries.data != 0] for index in entries.coords)
    if reads_lower is not None:
        read = rows >= columns if reads_lower else rows <= columns
        rows = columns = np.concatenate([rows[read], columns[read]])
    for name, indices in ("row", rows), ("column", columns):
        if (empty := first_missing(indices)) < entries.shape[0]:
            raise LinAlgError(f"{name} {empty} of A is empty, so A is singular; {REGULARISE}")


def source_of(A: Matrix, recipe: Recipe, backend: Backend) -> Source:
    """A in the form that the methods read, and where they do. It may share A's arrays."""
    if (few := few_entries(A)) is not None:
        refuse_empty(few, recipe.reads_lower)
    source = read_matrix(A, backend_at(None) if recipe.needs_host else backend)
    if not source.data.size:  # The kernels read a first value, whether they need it or not.
        refuse_empty(source.to_scipy().tocoo())
    return source


def ignored(matrix: Source | sp.csr_array, reads_lower: bool) -> Array:
    """Which entries of CSR lie in the triangle that is not read."""
    rows = rows_of(matrix)
    return matrix.indices > rows if reads_lower else matrix.indices < rows


def has_nonzero(data: Array, offsets: Array) -> Answer:
    """Whether there is a nonzero at one of these offsets, of which some may be ``ZERO``."""
    if not offsets.size:
        return False
    return (ops := ops_for(data)).has_nonzero(ops.gather(data, EntryMap(offsets), data.dtype))


def refuse_unread(source: Source, side: bool) -> None:
    """Raise if all of A's nonzeros off the diagonal lie in the triangle that ``lower`` ignores."""
    nonzero = (source.in_double() != 0) & (source.indices != rows_of(source))
    if nonzero.any() and not (nonzero & ~ignored(source, side)).any():
        raise LinAlgError(
            f"A's nonzeros off the diagonal all lie in the triangle that lower={side} ignores, so "
            f"M would be a diagonal; build it with lower={not side}, or pass A.T.conj()"
        )


def check_finite(matrix: sp.csr_array, reads_lower: bool | None) -> None:
    wrong = ~np.isfinite(matrix.data)
    if reads_lower is not None:
        wrong &= ~ignored(matrix, reads_lower)
    if wrong.any():
        offset = int(wrong.argmax())
        raise ValueError(
            f"entry {entry_at(matrix, offset)} of A is {matrix.data[offset]}; "
            "replace it, since a factorisation needs finite entries"
        )


def hermitian_from(matrix: sp.csr_array, reads_lower: bool | None) -> sp.csr_array:
    """The whole matrix that one triangle stands for, with its stored zeros."""
    if reads_lower is None:
        return matrix
    half = (sp.tril if reads_lower else sp.triu)(matrix, format="coo")
    (rows, columns), off = half.coords, half.row != half.col
    positions = np.r_[rows, columns[off]], np.r_[columns, rows[off]]
    return sp.csr_array((np.r_[half.data, half.data[off].conj()], positions), matrix.shape)


def asymmetry(matrix: sp.csr_array, allowance: HostArray) -> tuple[int, int]:
    """An (i, j) with |a[i, j] - conj(a[j, i])| > allowance[i] allowance[j], or (-1, -1)."""
    return triangles.find_asymmetry(arrays_of(matrix), allowance, matrix.indptr.copy())


@cache
def hermitian_tolerance(dtype: DType) -> float:
    """How far a Hermitian A's triangles may differ: assembly leaves rounding errors."""
    return float(limits(own_format(dtype)).eps) ** (2 / 3)


def _check_hermitian(matrix: sp.csr_array, diagonal: HostArray, tolerance: float) -> None:
    i, j = asymmetry(matrix, np.sqrt(tolerance * np.abs(diagonal), dtype=float))
    if i < 0:
        return
    cause = Cause.NOT_HERMITIAN
    if i != j and cut_triangle(matrix, i > j, matrix.dtype)[1] < 0:
        cause = Cause.ONLY_LOWER if i > j else Cause.ONLY_UPPER
    fault = f"A is not Hermitian in row {i}: entry {i, j} is {matrix[i, j]} and the conjugate of"
    raise FactorError(f"{fault} entry {j, i} is {np.conj(matrix[j, i])}", cause)


def refuse_incurable(source: Source, recipe: Recipe) -> HostArray:
    """Raise unless A is finite, Hermitian and positive on its diagonal, which it returns."""
    matrix, side = source.to_scipy(), recipe.reads_lower
    check_finite(matrix, side)
    diagonal = matrix.diagonal()
    compared = matrix if side is None else sp.diags_array(diagonal, format="csr")
    _check_hermitian(compared, diagonal, hermitian_tolerance(source.dtype))
    if (wrong := diagonal.real <= 0).any():
        raise FactorError(
            f"A is not positive definite: the diagonal of row {wrong.argmax()} is "
            f"{diagonal.real[wrong.argmax()]}, and no shift cures that",
            Cause.NEGATIVE if (diagonal.real < 0).all() else Cause.DIAGONAL,
        )
    return diagonal.real.astype(np.float64)
