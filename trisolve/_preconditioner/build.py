"""A first build: the symbolic step, the analysis, and then an update like any other.

Each function is called through ``set_up``, which supplies the back end.
"""

from functools import partial

import numpy as np

from .._backends.base import Backend
from .._backends.choose import backend_at
from .._data.arrays import to_host
from .._data.options import Options
from .._data.sparsity import Sparsity
from .._data.triangle import Triangle
from .._factor.factor_map import FactorMap
from .._factor.factors import Factors, pivots_of
from .._factor.frame import Frame
from .._factor.prepared import symbolic_by_values
from .._factor.recipe import Recipe
from .._factor.symbolic import Structure, symbolic
from .._factor.validation import source_of
from .._solve.reading import Source, is_read_on_gpu
from .._types import Array, HostArray, Matrix
from .plans import Plans
from .update import Update, Updater


def from_matrix(
    A: Matrix, recipe: Recipe, ordering: str | HostArray | None, options: Options, backend: Backend
) -> Update:
    source = source_of(A, recipe, backend_at(None) if recipe.reads_values else backend)
    if recipe.reads_values:
        structure, factors = symbolic_by_values(source, recipe, ordering)
        return from_structure(structure, factors, source, options, backend, A)
    structure, source = symbolic(source, recipe, ordering), source._replace(sides=None)
    return from_structure(structure, None, source, options, backend)


def from_triangles(
    factors: Factors[Triangle], method: str, frame: Frame, options: Options, backend: Backend
) -> Update:
    """For a user's factors."""
    lower, upper, _ = factors.each(lambda triangle: triangle.sparsity)
    structure, data = Structure(Recipe(method), lower, upper, frame), factors.each(lambda t: t.data)
    return from_structure(structure, data, None, options, backend)


def from_lower(A: Matrix, structure: Structure, options: Options, backend: Backend) -> Update:
    """For SSOR that was stored without U's positions. They become A's, and the mirror of L's."""
    source, orders = source_of(A, structure.recipe, backend_at(None)), structure.frame.orders
    own = symbolic(source, structure.recipe, orders and orders[0].order).triangles[1]
    upper, lower = (part.to_scipy(np.ones(part.nnz, bool)) for part in (own, structure.lower))
    both = Sparsity.of(upper + lower.T.tocsr(), lower=False, copy=False)
    return from_structure(structure._replace(upper=both), None, source, options, backend)


def from_structure(
    structure: Structure,
    factors: Factors[Array] | None,
    source: Source | None,
    options: Options,
    backend: Backend,
    given: Matrix | None = None,
) -> Update:
    """Analyse a structure; then load the factors, or without any, factorise the matrix.

    The user's ``given`` matrix shows where new values will be read. The structure then goes there.
    """
    needs_host = structure.recipe.needs_host
    on_gpu = backend.sets_up(structure.lower) or (not needs_host and is_read_on_gpu(given, backend))
    structure = backend.kept(structure) if on_gpu else structure.moved(to_host)
    factoriser = backend if on_gpu and not needs_host else backend_at(None)
    updater = Updater(structure, plans := Plans(structure, options, backend), factoriser)
    if factors:
        last = structure.triangles[len(factors.parts) - 1]
        pivots = partial(pivots_of, last, factors.parts[-1])
        return Update(updater, plans.load(factors), source, pivots)
    assert source
    source = source.fetched_by(factoriser)
    factor_map = FactorMap.of(source, structure, factoriser, plans.solves, is_first=True)
    update = updater.factorise(source, source.times(factor_map.scales), factor_map)
    assert update
    return update
