"""The stored form of a preconditioner; see ``_solve.pickling``."""

from typing import Any, NamedTuple

import numpy as np

from .._data.sparsity import inverted
from .._data.validation import as_permutation
from .._solve.pickling import damaged, dump_triangle, load_triangle, validating
from .._types import HostArray
from .factorise import METHODS, Factors
from .recipe import Recipe

Permutations = tuple[HostArray, HostArray] | None  # perm_r and perm_c, as SuperLU means them.


class Contents(NamedTuple):
    """All that a preconditioner is, but for its options."""

    factors: Factors
    recipe: Recipe
    permutations: Permutations = None
    is_fill: tuple[HostArray, ...] = ()  # As in ``Structure``.


def permutations_of(order: HostArray | None) -> Permutations:
    return None if order is None else (rank := inverted(order), rank)


def dump(contents: Contents) -> dict[str, Any]:
    (lower, upper, shift), recipe, permutations, is_fill = contents
    return {
        "triangles": [dump_triangle(lower), upper and dump_triangle(upper)],
        "shift": shift,
        "method": recipe.method,
        "parameter": recipe.parameter,
        "permutations": permutations,
        "reads_lower": recipe.reads_lower,
        "fill": recipe.fill,
        "is_fill": list(is_fill),
        "modified": recipe.modified,
        "factor_precision": None if recipe.precision is None else recipe.precision.name,
    }


def _factors(state: dict[str, Any]) -> Factors:
    lower, upper = (stored and load_triangle(stored) for stored in state["triangles"])
    if upper and (upper.n, upper.dtype) != (lower.n, lower.dtype):
        raise damaged(f"L has {lower.n} rows of {lower.dtype} and U has {upper.n} of {upper.dtype}")
    if not lower.sparsity.lower or (upper and upper.sparsity.lower):
        raise damaged("its factors are not a lower and an upper triangle")
    return Factors(lower, upper, state["shift"])


def load(state: dict[str, Any]) -> Contents:
    factors, orders = _factors(state), state["permutations"]
    keys = "method", "parameter", "reads_lower", "fill", "modified", "factor_precision"
    with validating():
        recipe = Recipe.checked(*(state[key] for key in keys))
        if orders:
            rows, columns = (as_permutation(order, factors.lower.n, "an order") for order in orders)
            orders = rows, columns
    is_fill = tuple(np.asarray(mask, bool) for mask in state["is_fill"])
    shapes = [factor.data.shape for factor in factors[:2] if factor and recipe.fill]
    fits = [mask.shape for mask in is_fill] == shapes
    if method := METHODS.get(recipe.method):
        fits &= not method.fills_layouts or method.hermitian == (factors.upper is None)
        fits &= not orders or np.array_equal(*orders)
    if not fits:
        raise damaged(f"its factors are not those of {recipe.name}")
    return Contents(factors, recipe, orders or None, is_fill)
