"""The error that users see for a factorisation that failed: its facts, and what to do instead.

The remedies follow from the cause and the keywords alone. The tests try each of them.
"""

import numpy as np
from numpy.linalg import LinAlgError

from .._backends.choose import backend_at
from .._data.formats import FLOAT64
from .._data.options import Options
from .._factor.faults import Cause, FactorError
from .._factor.recipe import REGULARISE, Recipe
from .._factor.validation import check_finite, hermitian_from, refuse_empty, source_of
from .._types import Matrix

_PIVOTING = "from_superlu(splu(A)), which pivots and takes CSC in float32 or wider"
_UNSTABLE = Cause.UNSTABLE, Cause.UNSTABLE_IN_SINGLE
_ONE_TRIANGLE = "If the triangle that is stored stands for a Hermitian matrix, pass lower="
_HINTS = {
    Cause.ONLY_LOWER: f"{_ONE_TRIANGLE}True",
    Cause.ONLY_UPPER: f"{_ONE_TRIANGLE}False",
    Cause.NOT_HERMITIAN: "Try ilu0(A), which needs no symmetry",
    Cause.NEGATIVE: "If it is negative definite, pass -A",
    Cause.RANGE: "If A's entries lie near the ends of that range, scale them toward 1",
    Cause.UNSTABLE_IN_SINGLE: "Pass A in double precision",
}


def _hint(cause: Cause, recipe: Recipe, options: Options) -> str | None:
    """A remedy that keeps to the method."""
    if cause is Cause.RANGE and recipe.precision is not None and not options.scale:
        return "Pass scale=True"
    if cause is Cause.PIVOT and recipe.method == "ic" and recipe.parameter != "auto":
        return "If A is positive definite, pass a larger shift or shift='auto'"
    if cause is Cause.PIVOT and recipe.method == "ilu" and not recipe.matching:
        return "If A's diagonal has zeros, pass matching=True to ilu"
    return _HINTS.get(cause)


def _suspects(cause: Cause, recipe: Recipe, options: Options) -> str:
    """The keywords of the call that can make a sound factorisation fail in this way."""
    is_numeric = cause in (Cause.PIVOT, Cause.RANGE, Cause.GROWTH, *_UNSTABLE)
    keywords = {
        "modified": is_numeric and recipe.modified,
        "factor_precision": is_numeric and recipe.precision is not None,
        "precision": cause in _UNSTABLE and options.precision not in (None, FLOAT64),
    }
    return " and ".join(name for name, is_suspect in keywords.items() if is_suspect)


@np.errstate(all="ignore")
def refuse_plain_faults(A: Matrix, recipe: Recipe) -> None:
    """Raise for a non-finite entry or an empty row, which a kernel reports as a breakdown."""
    matrix = source_of(A, recipe, backend_at(None)).to_scipy()
    check_finite(matrix, recipe.reads_lower)
    refuse_empty(hermitian_from(matrix, recipe.reads_lower).tocoo())


def explained(
    error: FactorError, A: Matrix, recipe: Recipe | None, options: Options, is_update: bool = False
) -> ValueError:
    """The error for a builder or ``with_values`` to raise. ``preconditioner`` has no recipe."""
    fault, cause = str(error), error.cause
    if cause is Cause.TOO_FULL:
        less = "a lower fill" if recipe and recipe.fill else "a larger drop"
        return ValueError(
            f"{fault}. Pass {less}, or an ordering that puts dense rows and columns last, as 'amd' "
            "does and 'rcm' tends to"
        )
    if cause not in _UNSTABLE:
        refuse_plain_faults(A, recipe or Recipe("ilu"))
    if recipe:
        suspects = _suspects(cause, recipe, options)
        hints = [suspects and f"Leave out {suspects}", _hint(cause, recipe, options)]
        whole = "" if recipe.reads_lower is None else " with both triangles in A"
        others = f"preconditioner(A){whole}; or if that fails too, {_PIVOTING}"
    else:
        hints, others = [], f"ilu with a smaller drop and ordering='amd', or {_PIVOTING}"
    keep = "Keep the old M, or build anew" if is_update and cause in _UNSTABLE else None
    lead = "Otherwise use" if any(hints) else "Use"
    sentences = fault, keep, *hints, f"{lead} {others}", f"If A is singular, {REGULARISE}"
    return LinAlgError(". ".join(filter(None, sentences)))
