"""The ladder's rungs below ``splu``: which recipe each one has for a matrix, and building that."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import scipy.sparse as sp

from .._backends.choose import set_up
from .._data.arrays import to_host
from .._data.formats import FLOAT32
from .._data.options import Options
from .._factor.budget import OverBudgetError
from .._factor.faults import Cause, FactorError
from .._factor.recipe import Recipe
from .._krylov.operands import Given
from .._preconditioner.build import from_matrix, from_structure
from .._preconditioner.operator import Preconditioner
from .._types import Array
from .rungs import ALL_BUT_EXACT, FINE, NEARLY_EXACT, NO_FILL, RUNGS
from .subject import IC, ILU, MATCHED, Subject
from .traits import is_local

_MODIFIED = 0.97
_CACHED = 250_000  # The entries of A up to which it and its factors fit a processor's cache.
_WILD = 1e3  # The instability from which a Krylov method seldom converges.
_OVERRUN = 10  # A coarse drop is given up at so many times its forecast entries or products,
_TRIFLE = 10**6  # if those are more than this.
_ORDERS_FOR_GPU = {3: None, 2: "blocks", 0: "multicolor"}  # By the dimensions of A's grid.


def inverse_diagonal(subject: Subject) -> Given:
    inverse = 1 / subject.diagonal
    if subject.A.is_hermitian and inverse.dtype.kind == "c":
        inverse = inverse.real.copy()
    if subject.A.backend.has_nonfinite(inverse):
        raise FactorError("it has a zero", Cause.DIAGONAL)
    return subject.given(inverse, is_diagonal=True)


def diagonal_operator(subject: Subject, inverse: Array) -> Preconditioner:
    matrix = sp.diags_array(1 / to_host(inverse), format="csr")
    build = partial(from_matrix, matrix, ILU, None, subject.options)
    return set_up(subject.A.backend, build, Preconditioner)


def refactorised(subject: Subject, old: Given, is_own: bool) -> Given:
    source = subject.source(False, old.is_negated) if is_own else subject.A.source
    return subject.given(old.M.with_values(source.to_matrix()), is_negated=old.is_negated)


def _options_for(subject: Subject, recipe: Recipe) -> Options:
    """The CPU reads large factors faster in single precision, and modified ones lose nothing.

    Those are off by percents anyway, and their rows are even. A singular A needs its tiny shift.
    """
    is_large = subject.nnz >= _CACHED and not subject.on_gpu
    if recipe.modified and is_large and subject.takes_any and not subject.traits.is_floating:
        return replace(subject.options, storage=FLOAT32)
    return subject.options


def built(subject: Subject, recipe: Recipe, rung: int) -> Preconditioner:
    """Raises ``OverBudgetError`` for factors that are too dear."""
    backend, options = subject.A.backend, _options_for(subject, recipe)
    if recipe.drop is None:
        A = subject.source(False, recipe.is_hermitian and subject.traits.sign < 0).to_matrix()
        build = partial(from_matrix, A, recipe, recipe.ordering, options)
        return set_up(backend, build, Preconditioner)
    prepared, most = subject.prepared(recipe), _OVERRUN * subject.nnz if rung <= FINE else np.inf
    limits = (max(own * most, _TRIFLE) for own in (RUNGS[rung].fill, RUNGS[rung].price))
    with subject.budget(*limits) as budget:
        outcome = prepared.by_size(recipe, recipe.ordering, budget)
    A = subject.A.source.to_matrix()
    build = partial(from_structure, *outcome, prepared.source, options, given=A)
    return set_up(backend, build, Preconditioner)


def _completed(subject: Subject, recipe: Recipe, rung: int) -> Recipe:
    """With the rung's drop, and the order and the modification that suit A there."""
    traits, ordering = subject.traits, "amd" if rung > FINE else None
    # A zero on the diagonal needs the rows before it to fill it, so such an A keeps its order.
    if rung == NO_FILL and subject.on_gpu and not traits.has_zero:
        ordering = _ORDERS_FOR_GPU[traits.dimensions]
    elif NO_FILL < rung <= FINE:
        matrix = subject.prepared(recipe).matrix if recipe.matching else subject.source(True)
        ordering = None if is_local(matrix) else "rcm"
    is_smooth = traits.is_diffusion and not subject.is_indefinite
    modified = _MODIFIED * (is_smooth and ordering not in ("amd", "multicolor"))
    return recipe._replace(drop=RUNGS[rung].drop, ordering=ordering, modified=modified)


def _cholesky(subject: Subject, rung: int) -> Preconditioner:
    """The least automatic shift hides small eigenvalues, and some factors need far less.

    Those are the factors of a dominant A, which may be singular, and all but exact ones.
    """
    traits, recipe = subject.traits, _completed(subject, IC, rung)
    automatic = None
    if not (traits.is_floating and traits.is_dominant):
        automatic = built(subject, recipe, rung)
        if not (automatic.shift and (traits.is_dominant or rung == ALL_BUT_EXACT)):
            return automatic
    tiny = 1e-10 if traits.is_dominant else 1e-8
    tiny = max(tiny, 4 * float(np.finfo(subject.A.source.data.dtype).eps))
    try:
        return built(subject, recipe._replace(parameter=float(f"{tiny:.0e}")), rung)
    except FactorError:
        if rung == ALL_BUT_EXACT:
            raise
        return automatic or built(subject, recipe, rung)


def _for_lu(subject: Subject, rung: int) -> Iterator[Recipe]:
    """A matching spoils a saddle point's symmetric pattern, which matters to minimum degree."""
    if rung == NO_FILL or not subject.is_weak():
        yield ILU
    elif rung < NEARLY_EXACT:
        yield MATCHED
    else:
        is_saddle = subject.traits.has_zero and not (subject.is_small or subject.is_lopsided())
        yield from (ILU, MATCHED) if is_saddle else (MATCHED, ILU)


def _stable(subject: Subject, recipe: Recipe, rung: int) -> Given:
    M = built(subject, _completed(subject, recipe, rung), rung)
    if (instability := M._factors.report.instability or 0) > _WILD:
        raise FactorError(f"its instability is {instability:.0e}", Cause.UNSTABLE)
    return subject.given(M)


def factors(subject: Subject, rung: int) -> Given:
    """Raises the error of the last recipe that it tried."""
    if subject.suits_cholesky:
        try:
            return subject.given(_cholesky(subject, rung), is_negated=subject.traits.sign < 0)
        except FactorError:
            subject.is_indefinite = True
    *first, last = _for_lu(subject, rung)
    for recipe in first:
        with suppress(FactorError, OverBudgetError):
            return _stable(subject, recipe, rung)
    return _stable(subject, last, rung)
