"""The rules by which ``preconditioner`` chooses. The manual states each of them in words."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._data.indexing import inverted
from .._solve.reading import Source
from .._types import HostArray
from .dropping import Budget, TooFullError
from .first import First, Prepared, first_step
from .methods import BreakdownError
from .recipe import Recipe
from .trial import Trial
from .units import norms

MOST_TRIES = 6
# A try may have so many times A's entries, and take so many times as many products; or these many.
FILL_RATIO, FILL_FLOOR = 40, 10**7
WORK_RATIO, WORK_FLOOR = 10**4, 10**10
_BANDED_SHARE = 4  # Past a quarter of those entries, minimum degree is the better order.

# The first try.
_EASY = 0.9  # The rest of each row, or each column, over its diagonal. Below that, no fill pays.
_SMALL, _SMALL_DROP = 10**5, 0.003  # With so few entries, a step costs more than its entries do.
_DROPS = (60, 0.02), (250, 0.01), (1000, 0.003), (np.inf, 0.001)  # By the most bands.
_LONG_ROW = 30
_SAMPLES = 1000
_SHARE = 0.95
_SLACK = 1e-4  # How far a row may fall short of dominance, as a share of its diagonal.
_ROUNDING = 1e-10  # Far more than that of a sum of entries, as a share of their sizes.
_TINY_DIAGONAL = 1e-3  # As a share of its row's largest entry.

# The verdicts.
_GOOD, _WEAK, _POOR, _WILD = 0.02, 0.3, 3.0, 1e3  # Errors.
_STALLS, _GROWS = 0.95, 1.2  # An error over the one before.
_REPEATS, _CG_STEPS = 4, 6
_THIN = 2  # The factors' entries over A's, below which more are cheap; for an LU, twice that.


class Choice(NamedTuple):
    recipe: Recipe
    first: First


def _band(matrix: sp.csr_array, order: HostArray | None) -> float:
    """How far from the diagonal the outer quarter of the other entries begins, from a sample."""
    offsets = (np.arange(_SAMPLES) * (np.sqrt(5) - 1) / 2 % 1 * len(matrix.indices)).astype(int)
    offsets.sort()
    ends = matrix.indptr.searchsorted(offsets, "right") - 1, matrix.indices[offsets]
    rows, columns = ends if order is None else inverted(order)[np.array(ends)]
    distances = np.sort(abs(rows - columns)[rows != columns])
    return float(distances[3 * len(distances) // 4]) if distances.size else 1.0


def _opening(prepared: Prepared, recipe: Recipe) -> Recipe:
    """The order and the drop of the first try.

    A numbering as local as that of a cubic grid stays. The more bands an error must cross, the
    more it costs, and the slower the factors fill: so a long, thin graph gets a small drop.
    """
    matrix = prepared.matrix
    n, ordering = matrix.shape[0], None
    if matrix.nnz < _SMALL:
        return recipe._replace(drop=_SMALL_DROP, ordering="rcm")
    if (band := _band(matrix, None)) > 2 * n ** (2 / 3):
        band, ordering = _band(matrix, prepared.order("rcm")), "rcm"
    drop = next(drop for most, drop in _DROPS if n <= most * band)
    drop = min(drop, 0.01) if matrix.nnz > _LONG_ROW * n else drop  # Its entries are smaller.
    return recipe._replace(drop=drop, ordering=ordering)


def _drop(recipe: Recipe) -> float:
    assert recipe.drop is not None
    return recipe.drop


def _times(recipe: Recipe, factor: float) -> Recipe:
    """With that multiple of its drop, to one digit."""
    return recipe._replace(drop=float(f"{_drop(recipe) * factor:.0e}"))


def _nearly_exact(recipe: Recipe) -> Recipe:
    """What follows unstable factors. The order with the least fill is then the best."""
    factor = 0.01 if recipe.ordering == "amd" else max(_drop(recipe), 0.01)
    return _times(recipe._replace(ordering="amd"), factor)


def _budget(recipe: Recipe, nnz: int) -> Budget:
    entries = max(FILL_RATIO * nnz, FILL_FLOOR)
    entries = entries if recipe.ordering == "amd" else entries // _BANDED_SHARE
    return Budget(entries, max(WORK_RATIO * nnz, WORK_FLOOR))


class _Verdict(NamedTuple):
    error: float  # The instability.
    next: Recipe | None  # None if the factors will do.


class _IndefiniteError(Exception):
    """A Hermitian A has turned out not to be positive definite."""


def _judge_ic(source: Source, choice: Choice, is_dominant: bool) -> _Verdict:
    """cg copes with a few large eigenvalues, so only the first error counts."""
    recipe, (structure, factors) = choice
    assert factors
    is_thin = 2 * structure.lower.nnz < _THIN * len(source.indices)
    if is_dominant and not is_thin:
        return _Verdict(0.0, None)
    trial = Trial(source, structure, factors)
    if not is_dominant and trial.finds_negative_curvature(_CG_STEPS):
        raise _IndefiniteError
    error = next(trial.errors())
    is_weak = error > 1 or (factors.report.shift or 0) > _drop(recipe)
    following = _times(recipe._replace(modified=0.0), 0.03 if error > _POOR else 0.1)
    return _Verdict(error, following if error > _POOR or (is_thin and is_weak) else None)


def _judge_ilu(source: Source, choice: Choice) -> _Verdict:
    recipe, (structure, factors) = choice
    assert factors and structure.upper
    errors = []
    for error in islice(Trial(source, structure, factors).errors(), _REPEATS):
        errors.append(error)
        if error < _GOOD:
            return _Verdict(errors[0], None)
        if error > _WILD:
            break
    if errors[0] > _WILD and recipe.ordering == "amd":
        return _Verdict(errors[0], recipe._replace(matching=not recipe.matching))
    if error > _POOR or error > _GROWS * errors[-2]:
        return _Verdict(errors[0], _nearly_exact(recipe))
    is_thin = structure.lower.nnz + structure.upper.nnz < 2 * _THIN * len(source.indices)
    is_weak = error > _WEAK or error > _STALLS * errors[-2]
    return _Verdict(errors[0], _times(recipe, 0.1) if is_thin and is_weak else None)


def _without_fill(source: Source, recipe: Recipe) -> Choice:
    return Choice(recipe, first_step(source, recipe, None))


def _tried(
    source: Source,
    prepared: Callable[[bool], Prepared],
    recipe: Recipe | None,
    judge: Callable[[Choice], _Verdict],
) -> Choice:
    """Follow the verdicts from a first recipe. The last factors count, unless they are wilder."""
    assert recipe
    plain, nnz = recipe._replace(drop=None, ordering=None), len(source.indices)
    best: Choice | None = None
    least, tried = np.inf, list[Recipe]()
    while recipe and recipe not in tried and len(tried) < MOST_TRIES:
        tried.append(recipe)
        try:
            first = prepared(recipe.matching).by_size(recipe, recipe.ordering, _budget(recipe, nnz))
        except TooFullError:
            recipe = (
                _times(recipe, 10) if recipe.ordering == "amd" else recipe._replace(ordering="amd")
            )
            if best and best.recipe.ordering == "amd" and _drop(recipe) >= _drop(best.recipe):
                break
            continue
        except BreakdownError:
            if recipe.method == "ic":
                raise _IndefiniteError from None
            recipe = _nearly_exact(recipe)
            continue
        error, following = judge(choice := Choice(recipe, first))
        if max(error, _WILD) <= least:
            best, least = choice, max(error, _WILD)
        recipe = following and (following if following not in tried else _nearly_exact(following))
    return best or _without_fill(source, plain)


def _definite(source: Source, prepared: Prepared, sizes: HostArray) -> Choice:
    """For a Hermitian A with a positive diagonal, and the 1-norms of its rows."""
    matrix, diagonal = prepared.matrix, prepared.diagonal
    sums = (matrix @ np.ones(len(diagonal))).real
    if sums.sum() < -_ROUNDING * sizes.sum():
        raise _IndefiniteError
    is_dominant = bool((sizes <= (2 + _SLACK) * diagonal).all())
    is_diffusion = is_dominant and (sums + sizes <= (2 + _SLACK) * diagonal).all()
    recipe = _opening(prepared, Recipe("ic", "auto"))
    if is_diffusion and recipe.drop != _DROPS[0][1]:  # Few bands have no smooth errors to speak of.
        recipe = recipe._replace(modified=_SHARE)
    judge = partial(_judge_ic, source, is_dominant=is_dominant)
    return _tried(source, lambda _: prepared, recipe, judge)


@np.errstate(all="ignore")
def choose(source: Source) -> Choice:
    """For a matrix on the host."""
    ones, diagonal = np.ones(len(source.indptr) - 1), abs(source.to_scipy().diagonal())
    sizes = norms(source, ones, ones, adds=True)
    is_easy = bool((sizes < (1 + _EASY) * diagonal).all(axis=1).any())
    hermitian, is_indefinite = None, False
    with suppress(BreakdownError):  # It is not Hermitian, or its diagonal is not positive.
        hermitian = Prepared(source, Recipe("ic"))
    if is_easy:
        return _without_fill(source, Recipe("ic", "auto") if hermitian else Recipe("ilu"))
    try:
        if hermitian:
            return _definite(source, hermitian, sizes[0])
    except _IndefiniteError:
        hermitian, is_indefinite = None, True

    @cache
    def prepared(matching: bool) -> Prepared:
        return Prepared(source, Recipe("ilu", matching=matching))

    matching = not diagonal.all()
    matching = matching or bool(prepared(False).diagonal.min() < _TINY_DIAGONAL)
    recipe = _opening(prepared(matching), Recipe("ilu", matching=matching))
    recipe = _nearly_exact(recipe) if is_indefinite and not matching else recipe
    return _tried(source, prepared, recipe, partial(_judge_ilu, source))
