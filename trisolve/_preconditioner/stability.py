"""How far an incomplete LU or SSOR is from undoing A, from one application of it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._backends.choose import ops_for
from .._backends.residual import exact_residual
from .._data.arrays import array_module, like, on_device
from .._data.formats import FLOAT64, component, promote
from .._data.noise import with_random_signs
from .._data.validation import working_dtype
from .._factor.equilibration import units_of
from .._factor.faults import Cause, FactorError
from .._factor.recipe import Recipe
from .._factor.symbolic import Structure
from .._solve.reading import Source
from .._types import Array, DType

Apply = Callable[[Array], Array]
_SUSPECT = 100  # A higher estimate by an earlier matrix's probe may only show a change of units.


def probe_of(source: Source, structure: Structure, pivots: Callable[[], Array]) -> Array:
    """A vector of random signs in the unknowns' own units, where A lies.

    Without a scaling those come from the pivots, since A's own diagonal may be zero or mere noise.
    """
    orders, scales = structure.frame
    if scales:
        return with_random_signs(like(source.data, scales[1]))
    own = like(source.data, pivots())
    own = ops_for(own).packed(own, promote(own.dtype, FLOAT64))
    own = own[like(own, orders[1].rank)] if orders else own
    with np.errstate(all="ignore"):
        own = own * own if structure.recipe.method == "ssor" else own  # Each factor has a root.
        return with_random_signs(units_of(source, own))


def _product(source: Source, z: Array) -> Array:
    """A z, in double precision."""
    if not on_device(z):
        return source.to_scipy() @ z
    values, xp = source.in_double(), array_module(z)
    minus = (-z).astype(values.dtype)
    return exact_residual(source.indptr, source.indices, values, [minus], xp.zeros_like(minus))


def size_of(error: Array, probe: Array) -> float:
    """The root mean square of error / probe; Inf for a NaN."""
    squares = (error / probe).view(FLOAT64)
    squares *= squares  # A dot product would wake BLAS's threads, which then spin beside ours.
    found = math.sqrt(float(squares.sum()) / len(probe))
    return math.inf if math.isnan(found) else found


@np.errstate(all="ignore")
def _instability(solve: Apply, source: Source, z: Array) -> float:
    """The size of M A z - z, in the units of z. It is 0 for exact factors."""
    ops, dtype = ops_for(z), source.data.dtype
    x = solve(ops.convert(_product(source, z), dtype))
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


def estimate(solve: Apply, source: Source, kept: Any, new_probe: Any) -> tuple[float, Array]:
    """The instability, and its probe: one that was kept if it can serve, else ``new_probe()``."""
    if kept is not None:
        found = _instability(solve, source, like(source.data, kept))
        if found <= _SUSPECT:
            return found, kept
    return _instability(solve, source, probe := new_probe()), probe
