"""How far an incomplete LU or SSOR is from undoing A, from one application of it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._backends.choose import ops_for
from .._backends.residual import exact_residual
from .._data.arrays import array_module, like, on_device
from .._data.formats import FLOAT64, component, promote
from .._data.indexing import inverted
from .._data.maps import EntryMap
from .._data.noise import with_random_signs
from .._data.validation import working_dtype
from .._factor.equilibration import units_of
from .._factor.factorise import Factors
from .._factor.faults import Cause, FactorError
from .._factor.recipe import Recipe
from .._factor.symbolic import Structure
from .._solve.reading import Source
from .._solve.values import Values
from .._types import Array, DType

_SUSPECT = 100


def pivots_of(factors: Factors) -> Array:
    """U's diagonal, in double precision."""
    upper = factors.triangles[-1]
    entries = EntryMap(upper.sparsity.diagonal_sources)
    return ops_for(upper.data).gather(upper.data, entries, promote(upper.data.dtype, FLOAT64))


def probe_of(source: Source, structure: Structure, pivots: Callable[[], Array]) -> Array:
    """A vector of random signs in the unknowns' own units, where A lies.

    Without a scaling those come from the pivots, since A's own diagonal may be zero or mere noise.
    """
    if structure.scales:
        return with_random_signs(like(source.data, structure.scales[1]))
    own = like(source.data, pivots())
    own = own if structure.order is None else own[like(own, inverted(structure.order))]
    with np.errstate(all="ignore"):
        return with_random_signs(units_of(source, own))


def _times(source: Source, z: Array) -> Array:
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


class Probe(NamedTuple):
    """A vector z from ``probe_of``, and A z in A's dtype."""

    z: Array
    image: Array

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, source: Source, z: Array) -> "Probe":
        return cls(z, ops_for(z).convert(_times(source, z), source.data.dtype))

    @np.errstate(all="ignore")
    def instability(self, solve: Callable[[Array], Array]) -> float:
        """The size of M A z - z, in the units of z. It is 0 for exact factors."""
        x = ops_for(self.z).packed(solve(self.image), promote(self.image.dtype, FLOAT64))
        return size_of(x - self.z, self.z)


def _whole(pivots: Array, recipe: Recipe) -> Array:
    """Each of SSOR's factors has the root of a pivot."""
    return pivots * pivots if recipe.method == "ssor" else pivots


def first_probe(source: Source, structure: Structure, factors: Factors, recipe: Recipe) -> Probe:
    return Probe.of(source, probe_of(source, structure, lambda: _whole(pivots_of(factors), recipe)))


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


class Gauge:
    """Estimates the instability of new factors on one structure, by a probe that it keeps."""

    def __init__(self, structure: Structure, recipe: Recipe) -> None:
        self._structure, self._recipe = structure, recipe
        self._last: tuple[Array, float] | None = None  # A probe, and the first estimate by it.

    def estimate(self, solve: Callable[[Array], Array], source: Source, upper: Values) -> float:
        """A far higher estimate may only mean that the units have changed, so it is made again."""
        if last := self._last:
            found = Probe.of(source, like(source.data, last[0])).instability(solve)
            if found <= _SUSPECT * max(last[1], 1.0) or self._structure.scales:
                return found
        z = probe_of(source, self._structure, lambda: _whole(upper.diagonal(), self._recipe))
        found = Probe.of(source, z).instability(solve)
        self._last = ops_for(z).persistent(z), found
        return found
