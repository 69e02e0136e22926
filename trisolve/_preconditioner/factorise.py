"""From a user's matrix to a method's factors, or to an error that says what to try instead."""

import warnings
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.linalg import LinAlgError
from scipy.linalg import LinAlgWarning

from .._data.arrays import packed
from .._data.formats import FLOAT64, numeric, promote
from .._data.sparsity import Sparsity, entry_at, rows_of, taken
from .._data.triangle import Triangle, arrays_of, cut_triangle
from .._data.validation import canonical, few_entries, first_missing, working_dtype
from .._types import DType, HostArray, Matrix
from .equilibration import equilibrated
from .methods import METHODS, BreakdownError, Packing, Source, Task, check_finite, out_of_range
from .recipe import Recipe
from .structure import FactorMap, ignored, structure_of

_REGULARISE = "factorise A + s * scipy.sparse.eye_array(n), for a small s > 0"


class Factors(NamedTuple):
    lower: Triangle
    upper: Triangle | None  # None stands for the adjoint of the lower one.
    shift: float | None = None
    underflows: int = 0  # The entries that ``factor_precision`` left zero.

    @property
    def triangles(self) -> list[Triangle]:
        return [self.lower, self.upper] if self.upper else [self.lower]


def _refuse_empty(entries: sp.coo_array, reads_lower: bool | None = None) -> None:
    """Raise for a row or a column of zeros, which no method copes with. No entry is a duplicate."""
    rows, columns = (index[entries.data != 0] for index in entries.coords)
    if reads_lower is not None:
        read = rows >= columns if reads_lower else rows <= columns
        rows = columns = np.concatenate([rows[read], columns[read]])
    for name, indices in ("row", rows), ("column", columns):
        if (empty := first_missing(indices)) < entries.shape[0]:
            raise LinAlgError(f"{name} {empty} of A is empty, so A is singular; {_REGULARISE}")


def source_of(A: Matrix, recipe: Recipe) -> Source:
    """A in the form that the methods read. It may share A's arrays."""
    if (few := few_entries(A)) is not None:
        _refuse_empty(few, recipe.reads_lower)
    matrix = canonical(A)
    if not matrix.nnz:  # The kernels read a first value, whether they need it or not.
        _refuse_empty(matrix.tocoo())
    indptr, indices, data = arrays_of(matrix)
    return Source(data, indices, indptr, numeric(A.dtype, "A"))


def warn_if_unread(source: Source, factor_map: FactorMap, recipe: Recipe) -> None:
    """Warn if all of A's nonzeros off the diagonal lie in the triangle that ``lower`` ignores.

    The warning points two calls above the caller's own.
    """
    if (side := recipe.reads_lower) is None or not factor_map.lower.n:
        return
    # Nearly always one entry settles it: the one after the diagonal in the first row of U.
    if factor_map.upper.indptr[1] > 1:
        offset = max(sources[1] for sources in factor_map.sources)
        if offset >= 0 and source.data[offset]:
            return
    nonzero = (source.data != 0) & (source.indices != rows_of(source))
    if nonzero.any() and ignored(source, side)[nonzero].all():
        warnings.warn(
            f"A's nonzeros off the diagonal all lie in the triangle that lower={side} ignores, so "
            f"M is only a diagonal; build it with lower={not side}, or pass A.T.conj()",
            LinAlgWarning,
            stacklevel=4,
        )


def _unpacked(sparsity: Sparsity) -> Packing:
    return Packing(np.arange(sparsity.nnz, dtype=sparsity.offset_dtype), np.empty(0, int))


def _finished(sparsity: Sparsity, data: HostArray, dtype: DType, factor_map: FactorMap) -> Triangle:
    """The factor in A's own dtype, or in float32 if that is narrower."""
    dtype, offsets = working_dtype(dtype), sparsity.diagonal_offsets
    data = data.astype(dtype, copy=False)
    if not (np.isfinite(data).all() and taken(data, offsets).all()):
        broken = ~np.isfinite(data)
        broken[offsets[data[offsets] == 0]] = True
        row = entry_at(sparsity, int(broken.argmax()))[0]
        raise out_of_range(factor_map.row(row), dtype)
    return Triangle(sparsity, data, dtype)


def _attempt(source: Source, factor_map: FactorMap, recipe: Recipe, scale: bool) -> Factors:
    method = METHODS[recipe.method]
    values = packed(source.data, promote(source.data.dtype, FLOAT64))
    packings = _unpacked(factor_map.lower), _unpacked(factor_map.upper)
    task = Task(source, values, factor_map, packings, recipe)
    with np.errstate(all="ignore"):  # _finished reports what left the range.
        if scale and recipe.precision is not None:
            lower, upper, shift = equilibrated(method.run, task, method.hermitian)
        else:
            lower, upper, shift = method.run(task)
        first = _finished(factor_map.lower, lower, source.dtype, factor_map)
        if method.hermitian or upper is None:
            return Factors(first, None, shift)
        return Factors(first, _finished(factor_map.upper, upper, source.dtype, factor_map), shift)


def _works(source: Source, factor_map: FactorMap, recipe: Recipe, scale: bool = False) -> bool:
    try:
        _attempt(source, factor_map, recipe, scale)
    except BreakdownError:
        return False
    return True


def explained(
    error: BreakdownError, source: Source, factor_map: FactorMap, recipe: Recipe, scale: bool
) -> LinAlgError:
    """The error for a breakdown, with a remedy that was tried here. A plainer fault raises."""
    matrix, side = source.to_scipy(), recipe.reads_lower
    check_finite(matrix, side)
    if side is not None:
        half = cut_triangle(matrix, side, source.dtype)[0].to_scipy(copy=False)
        matrix = half + (sp.tril(half, -1) if side else sp.triu(half, 1)).T.conj()
    _refuse_empty(matrix.tocoo())
    changes = {
        "with scale=True": (recipe, recipe.precision is not None),
        "without factor_precision": (recipe._replace(precision=None), scale),
        "with modified=0": (recipe._replace(modified=0.0), scale),
    }
    for change, (other, scaled) in changes.items():
        if (other != recipe or scaled > scale) and _works(source, factor_map, other, scaled):
            error.hint = f"It succeeds {change}"
            break
    plain = Recipe("ilu")
    whole = source_of(matrix, plain)._replace(dtype=source.dtype)
    structure = structure_of(matrix := whole.to_scipy(), plain, None, hermitian=False)
    ilu0_works = _works(whole, FactorMap.of(matrix, structure, plain), plain)
    advice = f"{error.hint}. Otherwise" if error.hint else "Instead"
    if side is not None:
        advice += ", with both triangles in A,"
    pivoting = (
        "from_superlu(splu(A)), which pivots and takes CSC in float32 or wider; "
        f"if A is singular, {_REGULARISE}"
    )
    return LinAlgError(f"{error.fault}. {advice} use {'ilu0(A)' if ilu0_works else pivoting}")


def _underflows(factors: Factors, source: Source, factor_map: FactorMap, recipe: Recipe) -> int:
    """Count the zeros of narrow factors that double precision, if it succeeds, does not have."""
    lost = [triangle.data == 0 for triangle in factors.triangles]
    if any(zeros.any() for zeros in lost):
        with suppress(BreakdownError):
            wide = recipe._replace(precision=None, parameter=factors.shift or 0.0)
            triangles = _attempt(source, factor_map, wide, scale=False).triangles
            lost = [zeros & (own.data != 0) for zeros, own in zip(lost, triangles, strict=True)]
    return sum(int(np.count_nonzero(zeros)) for zeros in lost)


def factorise(source: Source, factor_map: FactorMap, recipe: Recipe, scale: bool) -> Factors:
    """Return the factors on the host, each in its sparsity's order."""
    try:
        factors = _attempt(source, factor_map, recipe, scale)
    except BreakdownError as error:
        raise explained(error, source, factor_map, recipe, scale) from None
    if recipe.precision is None:
        return factors
    return factors._replace(underflows=_underflows(factors, source, factor_map, recipe))
