"""From a user's matrix to a method's factors, or to an error that says what to try instead."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np
import scipy.sparse as sp

from .._data.arrays import packed
from .._data.formats import FLOAT64, numeric, promote
from .._data.sparsity import Sparsity, entry_at, taken
from .._data.triangle import Triangle, arrays_of, cut_triangle
from .._data.validation import canonical, few_entries, working_dtype
from .._types import DType, HostArray
from .breakdown import BreakdownError, explained, refuse_empty
from .equilibration import equilibrated
from .ic import ic
from .ilu import ilu
from .listing import Listing, listing_of
from .numeric import Layout, Result, Source, Task, check_finite, out_of_range
from .recipe import Recipe
from .ssor import ssor
from .structure import structure_of


class Method(NamedTuple):
    run: Callable[[Task], Result]
    hermitian: bool  # Whether it reads one triangle's pattern, and U is always the adjoint of L.
    fills_layouts: bool  # Whether it writes to any layouts, and itself checks what it writes.


METHODS = {
    "ic": Method(ic, hermitian=True, fills_layouts=True),
    "ilu": Method(ilu, hermitian=False, fills_layouts=True),
    "ssor": Method(ssor, hermitian=False, fills_layouts=False),
}


class Factors(NamedTuple):
    lower: Triangle
    upper: Triangle | None  # None stands for the adjoint of the lower one.
    shift: float | None = None


def source_of(A: Any, recipe: Recipe) -> Source:
    """For a matrix from ``as_matrix``. It may share A's arrays."""
    if (few := few_entries(A)) is not None:
        refuse_empty(few, recipe.reads_lower)
    matrix = canonical(A)
    if not matrix.nnz:  # The kernels read a first value, whether they need it or not.
        refuse_empty(matrix.tocoo())
    indptr, indices, data = arrays_of(matrix)
    return Source(data, indices, indptr, numeric(A.dtype, "A"))


def _own_layout(sparsity: Sparsity) -> Layout:
    return Layout(np.arange(sparsity.nnz, dtype=sparsity.offset_dtype), np.empty(0, int))


def _finished(sparsity: Sparsity, data: HostArray, dtype: DType, listing: Listing) -> Triangle:
    """The factor in A's own dtype, or in float32 if that is narrower."""
    dtype, offsets = working_dtype(dtype), sparsity.diagonal_offsets
    data = data.astype(dtype, copy=False)
    if not (np.isfinite(data).all() and taken(data, offsets).all()):
        broken = ~np.isfinite(data)
        broken[offsets[data[offsets] == 0]] = True
        row = entry_at(sparsity, int(broken.argmax()))[0]
        raise out_of_range(listing.row(row), dtype)
    return Triangle(sparsity, data, dtype)


def _attempt(source: Source, listing: Listing, recipe: Recipe, scale: bool) -> Factors:
    method = METHODS[recipe.method]
    values = packed(source.data, promote(source.data.dtype, FLOAT64))
    layouts = _own_layout(listing.lower), _own_layout(listing.upper)
    task = Task(source, values, listing, layouts, recipe)
    with np.errstate(all="ignore"):  # _finished reports what left the range.
        if scale and recipe.precision is not None:
            lower, upper, shift = equilibrated(method.run, task, method.hermitian)
        else:
            lower, upper, shift = method.run(task)
        first = _finished(listing.lower, lower, source.dtype, listing)
        if method.hermitian or upper is None:
            return Factors(first, None, shift)
        return Factors(first, _finished(listing.upper, upper, source.dtype, listing), shift)


def _works(source: Source, listing: Listing, recipe: Recipe, scale: bool = False) -> bool:
    try:
        _attempt(source, listing, recipe, scale)
    except BreakdownError:
        return False
    return True


def explain(
    error: BreakdownError, source: Source, listing: Listing, recipe: Recipe, scale: bool
) -> NoReturn:
    """Raise for the cause of a breakdown, with a remedy that was tried on this matrix."""
    matrix, side = source.to_scipy(), recipe.reads_lower
    check_finite(matrix, side)
    if side is not None:
        half = cut_triangle(matrix, side, source.dtype)[0].to_scipy(copy=False)
        matrix = half + (sp.tril(half, -1) if side else sp.triu(half, 1)).T.conj()
    refuse_empty(matrix.tocoo())
    changes = {
        "with scale=True": (recipe, recipe.precision is not None),
        "without factor_precision": (recipe._replace(precision=None), scale),
        "with modified=0": (recipe._replace(modified=0.0), scale),
    }
    for change, (other, scaled) in changes.items():
        if (other != recipe or scaled > scale) and _works(source, listing, other, scaled):
            error.hint = f"It succeeds {change}"
            break
    plain = Recipe("ilu")
    whole = source_of(matrix, plain)._replace(dtype=source.dtype)
    structure = structure_of(matrix := whole.to_scipy(), plain, None, hermitian=False)
    ilu0_works = _works(whole, listing_of(matrix, structure, plain), plain)
    raise explained(error, ilu0_works, side is not None) from None


def factorise(source: Source, listing: Listing, recipe: Recipe, scale: bool) -> Factors:
    try:
        return _attempt(source, listing, recipe, scale)
    except BreakdownError as error:
        explain(error, source, listing, recipe, scale)
