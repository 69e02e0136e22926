"""From a user's matrix to a method's factors, or to an error that says what to try instead."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from .._data.formats import numeric
from .._data.sparsity import entry_at
from .._data.triangle import Triangle, cut_triangle, on_pattern_of
from .._data.validation import canonical, few_entries
from .breakdown import BreakdownError, explained, refuse_empty
from .factors import Factors, Recipe
from .ic0 import ic0
from .ilu0 import ilu0
from .ssor import ssor

METHODS = {"ic0": ic0, "ilu0": ilu0, "ssor": ssor}


def _ilu0_works(matrix: Any) -> bool:
    try:
        ilu0(matrix, lambda lower: cut_triangle(matrix, lower, matrix.dtype)[0], Recipe("ilu0"))
    except BreakdownError:
        return False
    return True


def factorise(A: Any, recipe: Recipe, model: Factors | None = None) -> Factors:
    """Factorise a matrix from ``as_matrix``, on the pattern of a model if one is given."""
    side = recipe.reads_lower
    if (few := few_entries(A)) is not None:
        refuse_empty(few, side)
    matrix, dtype = canonical(A), numeric(A.dtype, "A")
    if side is not None:
        matrix = cut_triangle(matrix, side, dtype)[0].to_scipy(copy=False)
    if (wrong := ~np.isfinite(matrix.data)).any():
        offset = int(wrong.argmax())
        raise ValueError(
            f"entry {entry_at(matrix, offset)} of A is {matrix.data[offset]}; "
            "replace it, since a factorisation needs finite entries"
        )
    if side is False:
        matrix = matrix.T.conj().tocsr()

    def cut(lower: bool) -> Triangle:
        triangle = cut_triangle(matrix, lower, dtype)[0]
        pattern = model and (model.lower if lower else model.upper)
        return on_pattern_of(pattern.sparsity, triangle) if pattern else triangle

    with np.errstate(all="ignore"):  # finished reports what left the range.
        try:
            return METHODS[recipe.method](matrix, cut, recipe)
        except BreakdownError as error:
            breakdown = error
        whole = matrix if side is None else (matrix + sp.tril(matrix, -1).T.conj()).tocsr()
        refuse_empty(whole.tocoo())
        raise explained(breakdown, recipe.method != "ilu0" and _ilu0_works(whole), side is not None)
