"""How far an incomplete LU or SSOR is from undoing A, from one application of it."""

import math
from collections.abc import Callable

import numpy as np

from .._backends.choose import ops_for
from .._backends.cuda import probes
from .._data.arrays import like, on_device, to_host
from .._data.formats import FLOAT64, component, promote
from .._data.noise import with_random_signs
from .._data.validation import working_dtype
from .._factor.equilibration import NOT_MUCH_LARGER, units_of
from .._factor.faults import Cause, FactorError
from .._factor.recipe import Recipe
from .._factor.symbolic import Structure
from .._solve.reading import Source
from .._types import Array, DType

Apply = Callable[[Array], Array]
_SUSPECT = 100  # A higher estimate by an earlier matrix's probe may only show a change of units.


def _has_roots(structure: Structure) -> bool:
    """Whether each factor has only the root of a pivot."""
    return structure.recipe.method == "ssor"


def probe_of(source: Source, structure: Structure, pivots: Callable[[], Array]) -> Array:
    """A vector of random signs in the unknowns' own units, where A lies.

    Without a scaling those come from the pivots, since A's own diagonal may be zero or mere noise.
    """
    orders, scales = structure.frame
    if scales:
        return with_random_signs(like(source.data, scales[1]))
    own = to_host(pivots()).astype(promote(source.data.dtype, FLOAT64), copy=False)
    own = own[to_host(orders[1].rank)] if orders else own
    with np.errstate(all="ignore"):
        own = own * own if _has_roots(structure) else own
        return like(source.data, with_random_signs(units_of(source.moved(to_host), own)))


def _root_mean(total: float, count: int) -> float:
    return math.inf if math.isnan(total) else math.sqrt(total / count)


def size_of(error: Array, probe: Array) -> float:
    """The root mean square of error / probe; Inf for a NaN."""
    squares = (error / probe).view(FLOAT64)
    squares *= squares  # A dot product would wake BLAS's threads, which then spin beside ours.
    return _root_mean(float(squares.sum()), len(probe))


@np.errstate(all="ignore")
def _instability(solve: Apply, source: Source, z: Array) -> float:
    """The size of M A z - z, in the units of z. It is 0 for exact factors."""
    if on_device(z):
        return _root_mean(probes.squared_error(solve(probes.product(source, z)), z), len(z))
    ops, dtype = ops_for(z), source.data.dtype
    x = solve(ops.convert(source.to_scipy() @ z, dtype))
    return size_of(ops.packed(x, promote(dtype, FLOAT64)) - z, z)


def most_instability(dtype: DType) -> float:
    """Past this, rounding in that dtype makes solvers such as bicgstab report a false success."""
    return 1e9 if component(working_dtype(dtype)) == FLOAT64 else 1e4


def refuse_unstable(found: float, dtype: DType, recipe: Recipe) -> None:
    """Raise if factors of this dtype and instability are of no use."""
    if found > most_instability(dtype):
        raise FactorError(
            f"the factors of {recipe.title} are unstable: M @ A is off by a factor of {found:.0e} "
            "on a test vector",
            Cause.UNSTABLE if found > most_instability(FLOAT64) else Cause.UNSTABLE_IN_SINGLE,
        )


def estimate(
    solve: Apply,
    source: Source,
    structure: Structure,
    pivots: Callable[[], Array],
    kept: Array | None,
) -> tuple[float, Array]:
    """The instability, and its probe: one that was kept if it can serve, else a new one.

    A GPU takes the units from the pivots alone, and learns with the result whether they will do.
    """
    if kept is not None:
        found = _instability(solve, source, like(source.data, kept))
        if found <= _SUSPECT:
            return found, kept
    orders, scales = structure.frame
    if on_device(source.data) and not scales:
        own = like(source.data, pivots()), orders and like(source.data, orders[1].rank)
        probe, is_fair = probes.probe_by_pivots(
            source, *own, _has_roots(structure), NOT_MUCH_LARGER
        )
        found = _instability(solve, source, probe)
        if is_fair:
            return found, probe
    return _instability(solve, source, probe := probe_of(source, structure, pivots)), probe
