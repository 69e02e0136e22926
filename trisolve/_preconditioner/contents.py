"""All that a preconditioner is but for its options, and the stored form of that."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from .._data.indexing import inverted
from .._data.validation import as_permutation, canonical
from .._factor.factorise import Factors, Report
from .._factor.frame import Frame, Sides
from .._factor.methods import METHODS
from .._factor.orderings import ORDERINGS
from .._factor.recipe import Recipe
from .._factor.symbolic import Structure
from .._solve import pickling
from .._solve.pickling import damaged, validating
from .parts import as_scale

# The keys of a state, in the order of the fields that they hold.
_RECIPE = (
    *("method", "parameter", "reads_lower", "fill", "modified", "factor_precision"),
    *("drop", "matching"),
)
_REPORT = "shift", "underflows", "replaced_pivots", "instability"


class Contents(NamedTuple):
    factors: Factors
    recipe: Recipe
    frame: Frame
    structure: Structure | None = None  # By default that of the factors.


def dump(contents: Contents) -> dict[str, Any]:
    """For contents on the host, with their structure."""
    factors, recipe, frame, structure = contents
    assert structure
    spare = None if factors.upper else structure.upper  # SSOR may need a U again.
    return {
        "version": pickling.VERSION,
        "triangles": [own and pickling.dump_triangle(own) for own in factors[:2]],
        "upper_positions": spare and pickling.dump_positions(spare),
        **dict(zip(_REPORT, factors.report, strict=True)),
        **dict(zip((*_RECIPE, "ordering"), recipe, strict=True)),
        "factor_precision": None if recipe.precision is None else recipe.precision.name,
        "permutations": frame.orders,
        "equilibration": frame.scales,
        "is_fill": list(structure.is_fill),
        "pattern": structure.pattern,
    }


def _frame(state: dict[str, Any], n: int) -> Frame:
    if orders := state["permutations"]:
        rows, columns = (as_permutation(order, n, "an order") for order in orders)
        orders = rows, columns
    if scales := state["equilibration"]:
        rows, columns = (as_scale(side, "a scaling", n) for side in scales)
        scales = rows, columns
    return Frame.of(orders or None, scales or None)


def _pattern(stored: Sides, n: int) -> Sides | None:
    """None if it has an empty row, which no matrix that was factorised has."""
    indptr, indices = stored
    matrix = canonical(sp.csr_array((np.ones(len(indices), bool), indices, indptr), (n, n)))
    return (matrix.indptr, matrix.indices) if np.diff(matrix.indptr).all() else None


def load(state: dict[str, Any]) -> Contents:
    """The contents of a stored state, validated so that a damaged one reaches no kernel."""
    lower, upper = (stored and pickling.load_triangle(stored) for stored in state["triangles"])
    if upper and (upper.n, upper.dtype) != (lower.n, lower.dtype):
        raise damaged(f"L has {lower.n} rows of {lower.dtype} and U has {upper.n} of {upper.dtype}")
    spare = state["upper_positions"] and pickling.load_positions(state["upper_positions"])
    positions = upper.sparsity if upper else spare
    if not lower.sparsity.lower or (positions and (positions.lower or positions.n != lower.n)):
        raise damaged("its factors are not a lower and an upper triangle of one size")
    with validating():
        recipe, frame = Recipe.checked(*(state[key] for key in _RECIPE)), _frame(state, lower.n)
        pattern = state["pattern"] and _pattern(state["pattern"], lower.n)
    recipe = recipe._replace(ordering=state["ordering"])
    factors = Factors(lower, upper, Report(*(state[key] for key in _REPORT)))
    is_fill, structure = tuple(np.asarray(mask, bool) for mask in state["is_fill"]), None
    shapes = [triangle.data.shape for triangle in factors.triangles if recipe.fill]
    fits = [mask.shape for mask in is_fill] == shapes and recipe.ordering in (None, *ORDERINGS)
    if method := METHODS.get(recipe.method):
        fits &= not method.takes_packings or (not spare and method.hermitian == (upper is None))
        rows, order = map(inverted, frame.orders) if frame.orders else (None, None)
        if lower.n:
            fits &= bool(frame.scales) == (recipe.method == "ilu" and recipe.reads_values)
            fits &= bool(pattern) == (recipe.drop is not None)
            fits &= bool(frame.orders) if recipe.matching else Frame(frame.orders).is_symmetric
        if recipe.matching and order is not None and (order == np.arange(lower.n)).all():
            order = order if recipe.ordering else None
        matched = rows if recipe.matching else None
        structure = Structure(
            lower.sparsity, positions, order, is_fill, matched, frame.scales, pattern
        )
    if not fits:
        raise damaged(f"its factors are not those of {recipe.name}")
    return Contents(factors, recipe, frame, structure)
