"""From a user's matrix to a method's factors, or to an error that says what to try instead."""

import sys
import warnings
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.linalg import LinAlgError
from scipy.linalg import LinAlgWarning

from .._backends.base import Answer, Backend
from .._backends.choose import backend_at, ops_for
from .._data.arrays import array_module, on_device, to_host
from .._data.maps import EntryMap
from .._data.sparsity import Sparsity, entry_at, rows_of
from .._data.triangle import Triangle, cut_triangle
from .._data.validation import few_entries, first_missing, working_dtype
from .._solve.reading import Source, read_matrix
from .._types import Array, DType, Matrix
from .equilibration import equilibrated
from .factor_map import FactorMap, ignored
from .methods import METHODS, BreakdownError, check_finite, out_of_range
from .recipe import Recipe
from .structure import structure_of
from .task import NO_CHECKS, Checks, Packing, Task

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


def source_of(A: Matrix, recipe: Recipe, backend: Backend) -> Source:
    """A in the form that the methods read, and where they do. It may share A's arrays."""
    if (few := few_entries(A)) is not None:
        _refuse_empty(few, recipe.reads_lower)
    source = read_matrix(A, backend_at(None) if recipe.needs_host else backend)
    if not source.data.size:  # The kernels read a first value, whether they need it or not.
        _refuse_empty(source.to_scipy().tocoo())
    return source


def warn(message: str) -> None:
    """Warn of a call that is legal but almost surely a mistake, at the user's own line."""
    depth = 1
    while sys._getframe(depth).f_globals.get("__name__", "").startswith("trisolve."):
        depth += 1
    warnings.warn(message, LinAlgWarning, stacklevel=depth + 1)


def warn_if_unread(source: Source, recipe: Recipe, is_read: Answer) -> None:
    """Warn if all of A's nonzeros off the diagonal lie in the triangle that ``lower`` ignores.

    Nearly always the factor map's probe settles it: ``is_read`` says whether that is a nonzero.
    """
    if (side := recipe.reads_lower) is None or is_read:
        return
    nonzero = (source.in_double() != 0) & (source.indices != rows_of(source))
    if nonzero.any() and not (nonzero & ~ignored(source, side)).any():
        warn(
            f"A's nonzeros off the diagonal all lie in the triangle that lower={side} ignores, so "
            f"M is only a diagonal; build it with lower={not side}, or pass A.T.conj()"
        )


def _unpacked(sparsity: Sparsity) -> Packing:
    slots = array_module(sparsity.indices).arange(sparsity.nnz, dtype=sparsity.offset_dtype)
    return Packing(slots, np.empty(0, int), persistent=False)


def _finished(sparsity: Sparsity, data: Array, dtype: DType, factor_map: FactorMap) -> Triangle:
    """The factor in A's own dtype, or in float32 if that is narrower."""
    ops, dtype, offsets = ops_for(data), working_dtype(dtype), sparsity.diagonal_offsets
    data = ops.packed(data, dtype)
    if ops.has_nonfinite(data) or ops.has_zero(ops.gather(data, EntryMap(offsets), dtype)):
        data, offsets = to_host(data), to_host(offsets)
        broken = ~np.isfinite(data)
        broken[offsets[data[offsets] == 0]] = True
        row = entry_at(sparsity, int(broken.argmax()))[0]
        raise out_of_range(factor_map.row(row), dtype)
    return Triangle(sparsity, data, dtype)


def _attempt(
    source: Source, factor_map: FactorMap, recipe: Recipe, scale: bool, checks: Checks = NO_CHECKS
) -> Factors:
    method = METHODS[recipe.method]
    packings = _unpacked(factor_map.lower), _unpacked(factor_map.upper)
    task = Task(source, source.in_double(), factor_map, packings, recipe, checks)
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
    """The error for a breakdown, with a remedy that was tried here. A plainer fault raises.

    It works on the host.
    """
    if on_device(source.data):
        source, factor_map = source.moved(to_host), factor_map.on_host()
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
    whole = source_of(matrix, plain, backend_at(None))._replace(dtype=source.dtype)
    structure = structure_of(whole, plain, None, hermitian=False)
    ilu0_works = _works(whole, FactorMap.of(whole, structure, plain), plain)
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


def factorise(
    source: Source, factor_map: FactorMap, recipe: Recipe, scale: bool, checks: Checks = NO_CHECKS
) -> Factors:
    """Return the factors where A lies, each in its sparsity's order."""
    try:
        factors = _attempt(source, factor_map, recipe, scale, checks)
    except BreakdownError as error:
        raise explained(error, source, factor_map, recipe, scale) from None
    if recipe.precision is None:
        return factors
    return factors._replace(underflows=_underflows(factors, source, factor_map, recipe))
