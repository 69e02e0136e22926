"""The rules by which ``preconditioner`` chooses. The manual states each of them in words."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._data.indexing import inverted
from .._factor.budget import Budget, OverBudgetError
from .._factor.equilibration import norms
from .._factor.faults import Cause, FactorError
from .._factor.prepared import Outcome, Prepared
from .._factor.recipe import Recipe
from .._factor.symbolic import symbolic
from .._solve.reading import Source
from .._types import HostArray
from .trial import Trial

MOST_TRIES = 6
# A try may have so many times A's entries, or these many if that is more.
TRY_FILL_RATIO, TRY_FILL_FLOOR = 40, 10**7
WORK_RATIO, WORK_FLOOR = 2 * 10**4, 10**10  # The same for the products of all the work together.
_BANDED_SHARE = 4  # Past a quarter of those entries, minimum degree is the better order.

# The first try.
_IC, _ILU = Recipe("ic", "auto"), Recipe("ilu")
_EASY = 0.9  # The rest of each row, or each column, over its diagonal. Below that, no fill pays.
_SMALL, _SMALL_DROP = 10**5, 0.003  # With so few entries, a step costs more than its entries do.
_DROPS = (60, 0.02), (150, 0.01), (500, 0.003), (np.inf, 0.001)  # By the bands.
_LONG_ROW = 30
_SAMPLES = 1000
_SHARE = 0.95
_SLACK = 1e-4  # How far a row may fall short of dominance, as a share of its diagonal.
_ROUNDING = 1e-10  # Far more than that of a sum of entries, as a share of their sizes.
_TINY_DIAGONAL = 1e-3  # As a share of its row's largest entry.

# The verdicts.
_GOOD, _WEAK, _POOR, _WILD = 0.02, 0.3, 3.0, 1e3  # Errors.
_STALLS, _GROWS = 0.95, 1.2  # An error over the one before.
_EXACT = 1e-10
_REPEATS, _CG_STEPS = 4, 6
_THIN = 2  # The factors' entries over A's, below which more are cheap; for an LU, twice that.


class Choice(NamedTuple):
    outcome: Outcome
    is_in_doubt: bool = False  # Whether the bounds ended the tries, and gmres may stall.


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


def _drop_times(recipe: Recipe, factor: float) -> Recipe:
    """With that multiple of its drop, to one digit."""
    return recipe._replace(drop=float(f"{_drop(recipe) * factor:.0e}"))


def _nearly_exact(recipe: Recipe) -> Recipe:
    """What follows unstable factors. The order with the least fill is then the best."""
    factor = 0.01 if recipe.ordering == "amd" else max(_drop(recipe), 0.01)
    return _drop_times(recipe._replace(ordering="amd"), factor)


class _Verdict(NamedTuple):
    error: float  # The instability.
    next: Recipe | None = None  # None if the factors will do.


class _IndefiniteError(Exception):
    """A Hermitian A has turned out not to be positive definite."""


def _judge_ic(source: Source, outcome: Outcome, is_dominant: bool) -> _Verdict:
    """cg copes with a few large eigenvalues, so only the first error counts."""
    structure, factors = outcome
    assert factors
    is_thin = 2 * structure.lower.nnz < _THIN * len(source.indices)
    if is_dominant and not is_thin:
        return _Verdict(0.0)
    trial = Trial(source, outcome)
    if not is_dominant and trial.finds_negative_curvature(_CG_STEPS):
        raise _IndefiniteError
    error, recipe = next(trial.errors()), structure.recipe._replace(modified=0.0)
    is_shifted = not is_dominant and (factors.report.shift or 0) > _drop(recipe) / 2
    if error > _POOR:
        return _Verdict(error, _drop_times(recipe, 0.03))
    if is_thin and (is_shifted or error > 1):
        return _Verdict(error, _drop_times(recipe, 0.1))
    if is_shifted and _drop(recipe) > _EXACT:  # Only factors that are all but exact need no shift.
        return _Verdict(error, recipe._replace(drop=_EXACT, ordering="amd"))
    return _Verdict(error)


def _judge_ilu(source: Source, outcome: Outcome, needs_matching: bool) -> _Verdict:
    structure, recipe, errors = outcome[0], outcome[0].recipe, []
    assert structure.upper
    for error in islice(Trial(source, outcome).errors(), _REPEATS):
        errors.append(error)
        if error < _GOOD:
            return _Verdict(errors[0])
        if error > _WILD:
            break
    lacks_matching = needs_matching and not recipe.matching
    if recipe.ordering == "amd" and (error if lacks_matching else errors[0]) > _WILD:
        return _Verdict(errors[0], recipe._replace(matching=not recipe.matching))
    if error > _POOR or error > _GROWS * errors[-2]:
        return _Verdict(errors[0], _nearly_exact(recipe))
    is_thin = structure.lower.nnz + structure.upper.nnz < 2 * _THIN * len(source.indices)
    is_weak = error > _WEAK or error > _STALLS * errors[-2]
    return _Verdict(errors[0], _drop_times(recipe, 0.1) if is_thin and is_weak else None)


class Chooser:
    """The tries for one matrix on the host, which share their products with the matching."""

    def __init__(self, source: Source) -> None:
        self._source, self._nnz = source, len(source.indices)
        self._products: float = max(WORK_RATIO * self._nnz, WORK_FLOOR)
        self._prepared: dict[tuple[str, bool], Prepared] = {}

    @contextmanager
    def _budget(self, entries: int = 0) -> Iterator[Budget]:
        """A budget for one step: half of the chooser's remaining products."""
        budget = Budget(entries, self._products / 2)
        try:
            yield budget
        finally:
            self._products = max(self._products - budget.spent, 0)

    def _matrix(self, recipe: Recipe) -> Prepared:
        if (key := (recipe.method, recipe.matching)) not in self._prepared:
            with self._budget() as budget:
                self._prepared[key] = Prepared(self._source, recipe, budget)
        return self._prepared[key]

    def _can_match(self) -> bool:
        """Whether the matching is found within its budget."""
        with suppress(OverBudgetError):
            return bool(self._matrix(_ILU._replace(matching=True)))
        return False

    def _without_fill(self, recipe: Recipe) -> Choice:
        recipe = recipe._replace(drop=None, ordering=None)
        if recipe.matching:  # It has been found, and paid for.
            return Choice((self._matrix(recipe).by_level(recipe, None), None))
        return Choice((symbolic(self._source, recipe, None), None))

    def _try(self, recipe: Recipe) -> Outcome:
        entries, prepared = max(TRY_FILL_RATIO * self._nnz, TRY_FILL_FLOOR), self._matrix(recipe)
        entries = entries if recipe.ordering == "amd" else entries // _BANDED_SHARE
        with self._budget(entries) as budget:
            return prepared.by_size(recipe, recipe.ordering, budget)

    def _after(self, last: Recipe, recipe: Recipe) -> Recipe:
        """A matching spoils a symmetric pattern, so minimum degree is first tried without it."""
        is_switch = last.ordering != recipe.ordering and recipe.matching
        is_symmetric = is_switch and self._matrix(_ILU).has_symmetric_pattern()
        return recipe._replace(matching=False) if is_symmetric else recipe

    def _follow(self, recipe: Recipe, judge: Callable[[Outcome], _Verdict]) -> Choice:
        """Try the recipe that each verdict names, and choose the last factors.

        Factors whose error is above ``_WILD`` replace earlier ones only if those are no better.
        """
        best: tuple[Outcome, _Verdict] | None = None
        opening, tried, too_full = recipe, list[Recipe](), 0.0
        while len(tried) < MOST_TRIES and _drop(recipe) > too_full and recipe not in tried:
            tried.append(recipe)
            try:
                outcome = self._try(recipe)
            except OverBudgetError:
                if recipe.ordering == "amd":
                    too_full, recipe = _drop(recipe), _drop_times(recipe, 10)
                following: Recipe | None = recipe._replace(ordering="amd")
            except FactorError as breakdown:
                if recipe.method == "ic":
                    raise _IndefiniteError from None
                following = _nearly_exact(recipe)
                if breakdown.cause is Cause.GROWTH and recipe.ordering == "amd":  # A wild error.
                    following = recipe._replace(matching=not recipe.matching)
            else:
                error, following = verdict = judge(outcome)
                if best is None or error <= max(best[1].error, _WILD):
                    best = outcome, verdict
            if following is None:
                break
            if following in tried and following.matching != recipe.matching:
                following = _nearly_exact(following)
            recipe = self._after(recipe, following)
        if best is None:
            return self._without_fill(opening)._replace(is_in_doubt=opening.method == "ilu")
        outcome, (error, following) = best
        recipe = outcome[0].recipe
        is_coarse = _drop(recipe) > max(_drop(opening), _DROPS[0][1])
        is_in_doubt = is_coarse or (following is not None and (too_full > 0 or error > _POOR))
        return Choice(outcome, is_in_doubt and recipe.method == "ilu")

    def _definite(self, prepared: Prepared, sizes: HostArray) -> Choice:
        """For a Hermitian A with a positive diagonal, and the 1-norms of its rows."""
        sums, most = (prepared.matrix @ np.ones(len(sizes))).real, (2 + _SLACK) * prepared.diagonal
        if sums.sum() < -_ROUNDING * sizes.sum():
            raise _IndefiniteError
        is_dominant, recipe = bool((sizes <= most).all()), _opening(prepared, _IC)
        has_smooth_errors = _drop(recipe) <= 0.01  # With few bands it has none to speak of.
        if is_dominant and has_smooth_errors and (sums + sizes <= most).all():
            recipe = _drop_times(recipe._replace(modified=_SHARE), 10 / 3)
        return self._follow(recipe, partial(_judge_ic, self._source, is_dominant=is_dominant))

    @np.errstate(all="ignore")
    def choose(self) -> Choice:
        source, hermitian = self._source, None
        ones, diagonal = np.ones(len(source.indptr) - 1), abs(source.to_scipy().diagonal())
        sizes = norms(source, ones, ones, adds=True)
        with suppress(FactorError):  # It is not Hermitian, or its diagonal is not positive.
            hermitian = self._matrix(_IC)
        if (sizes < (1 + _EASY) * diagonal).all(axis=1).any():
            return self._without_fill(_IC if hermitian else _ILU)
        if hermitian:
            with suppress(_IndefiniteError):
                return self._definite(hermitian, sizes[0])
        matching = not diagonal.all() or self._matrix(_ILU).diagonal.min() < _TINY_DIAGONAL
        recipe = _ILU._replace(matching=bool(matching) and self._can_match())
        recipe = _opening(self._matrix(recipe), recipe)
        recipe = _nearly_exact(recipe) if hermitian and not matching else recipe
        return self._follow(recipe, partial(_judge_ilu, source, needs_matching=bool(matching)))
