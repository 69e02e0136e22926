"""A first build: the symbolic step, the analysis, and then an update like any other.

Each function takes the back end last, and is called through ``set_up``.
"""

from functools import partial

from .._backends.base import Backend
from .._backends.choose import backend_at
from .._data.arrays import to_host
from .._data.options import Options
from .._data.triangle import Triangle, check_size
from .._factor.factors import Factors, pivots_of
from .._factor.frame import Frame
from .._factor.prepared import Outcome, symbolic_by_values
from .._factor.recipe import Recipe
from .._factor.symbolic import Structure, symbolic, with_upper_of
from .._factor.validation import source_of
from .._solve.reading import Source, is_read_on_gpu
from .._types import Array, HostArray, Matrix
from .plans import Plans
from .update import Update, Updater


def from_matrix(
    A: Matrix, recipe: Recipe, ordering: str | HostArray | None, options: Options, backend: Backend
) -> Update:
    if recipe.reads_values:
        source = source_of(A, recipe, backend_at(None))
        return from_outcome(
            A, source, symbolic_by_values(source, recipe, ordering), options, backend
        )
    source = source_of(A, recipe, backend)
    return from_structure(symbolic(source, recipe, ordering), None, source, options, backend)


def from_outcome(
    A: Matrix, source: Source, outcome: Outcome, options: Options, backend: Backend
) -> Update:
    """For what the host has found from A's values. It goes where A's successors will be read."""
    structure, factors = outcome
    is_on_gpu = not structure.recipe.needs_host and is_read_on_gpu(A, backend)
    move = backend.fetched if is_on_gpu else to_host
    return from_structure(structure.moved(move), factors, source, options, backend)


def from_triangles(
    factors: Factors[Triangle], method: str, frame: Frame, options: Options, backend: Backend
) -> Update:
    """For a user's factors."""
    lower, upper, _ = factors.each(lambda triangle: triangle.sparsity)
    structure, data = Structure(Recipe(method), lower, upper, frame), factors.each(lambda t: t.data)
    return from_structure(structure, data, None, options, backend)


def from_lower(A: Matrix, structure: Structure, options: Options, backend: Backend) -> Update:
    """For SSOR that was stored without the positions of U, which it now takes from A."""
    check_size(structure.lower, A.shape[0])
    source = source_of(A, structure.recipe, backend_at(None))
    return from_structure(with_upper_of(source, structure), None, source, options, backend)


def from_structure(
    structure: Structure,
    factors: Factors[Array] | None,
    source: Source | None,
    options: Options,
    backend: Backend,
) -> Update:
    """Analyse a structure; then load the factors, or without any, factorise the matrix."""
    on_gpu = backend.sets_up(structure.lower)
    structure = backend.kept(structure) if on_gpu else structure.moved(to_host)
    factoriser = backend if on_gpu and not structure.recipe.needs_host else backend_at(None)
    updater = Updater(structure, plans := Plans(structure, options, backend), factoriser)
    if factors:
        last = structure.triangles[len(factors.parts) - 1]
        pivots = partial(pivots_of, last, factors.parts[-1])
        return Update(updater, plans.load(factors), source, pivots)
    assert source
    source = source.moved(factoriser.fetched)
    factor_map = plans.factor_map(structure, source, factoriser)
    update = updater.factorise(source, source.times(factor_map.scales), factor_map)
    assert update
    return update
