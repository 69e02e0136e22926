"""The stored form of a preconditioner: its structure and its factors, in plain types."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from .._data.indexing import inverted
from .._data.triangle import Triangle
from .._data.validation import as_permutation, canonical
from .._factor.factors import Factors, Report
from .._factor.frame import Frame, Sides
from .._factor.orderings import ORDERINGS
from .._factor.recipe import Recipe
from .._factor.symbolic import Structure
from .._solve import pickling
from .._solve.pickling import damaged, validating
from .._types import HostArray
from .parts import as_scale

# The keys of a state, in the order of the fields that they hold.
_RECIPE = (
    *("method", "parameter", "reads_lower", "fill", "modified", "factor_precision"),
    *("drop", "matching"),
)
_REPORT = "shift", "underflows", "replaced_pivots", "instability"


def dump(structure: Structure, factors: Factors[Triangle]) -> dict[str, Any]:
    """For a structure and factors on the host."""
    recipe, (orders, scales) = structure.recipe, structure.frame
    spare = None if factors.upper else structure.upper  # SSOR may need a U again.
    return {
        "version": pickling.VERSION,
        "triangles": [own and pickling.dump_triangle(own) for own in factors[:2]],
        "upper_positions": spare and pickling.dump_positions(spare),
        **dict(zip(_REPORT, factors.report, strict=True)),
        **dict(zip((*_RECIPE, "ordering"), recipe, strict=True)),
        "factor_precision": None if recipe.precision is None else recipe.precision.name,
        "permutations": orders and (orders[0].rank, orders[1].rank),
        "equilibration": scales,
        "is_fill": list(structure.is_fill),
        "pattern": structure.pattern,
    }


def _frame(state: dict[str, Any], n: int) -> Frame:
    if orders := state["permutations"]:
        rows, columns = (inverted(as_permutation(rank, n, "an order")) for rank in orders)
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


def load(state: dict[str, Any]) -> tuple[Structure, Factors[HostArray]]:
    """What a stored state holds, validated so that a damaged one reaches no kernel."""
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
    report = Report(*(state[key] for key in _REPORT))
    factors = Factors(lower.data, upper.data if upper else None, report)
    is_fill = tuple(np.asarray(mask, bool) for mask in state["is_fill"])
    shapes = [data.shape for data in factors.parts if recipe.fill]
    fits = [mask.shape for mask in is_fill] == shapes and recipe.ordering in (None, *ORDERINGS)
    fits &= recipe.method == "ssor" or not spare
    if not recipe.is_given:
        fits &= recipe.method == "ssor" or recipe.is_hermitian == (upper is None)
        if lower.n:
            fits &= bool(frame.scales) == (recipe.method == "ilu" and recipe.reads_values)
            fits &= bool(pattern) == (recipe.drop is not None)
            fits &= bool(frame.orders) if recipe.matching else Frame(frame.orders).is_symmetric
    if not fits:
        raise damaged(f"its factors are not those of {recipe.name}")
    return Structure(recipe, lower.sparsity, positions, frame, is_fill, pattern), factors
