"""The one route from a matrix's values to factors in their plans: the first ones, and new ones."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from .._backends.base import Answer, Backend
from .._backends.choose import backend_at, where_room
from .._data.arrays import to_host
from .._factor.equilibration import is_equilibrated
from .._factor.factor_map import FactorMap
from .._factor.factors import Factors, pivots_of
from .._factor.numeric import factorise
from .._factor.prepared import scaled_anew
from .._factor.symbolic import Structure
from .._solve.input_map import Listing
from .._solve.reading import Source
from .._solve.values import Values
from .._types import Array, Matrix
from .known import KnownListing
from .plans import Plans


class Update(NamedTuple):
    """What a build, ``with_values`` or unpickling gives: all that a preconditioner is made from."""

    updater: "Updater"
    factors: Factors[Values]
    # For the estimate of instability: the matrix, if there is one, and what gives U's diagonal.
    source: Source | None
    pivots: Callable[[], Array]


@dataclass(eq=False)
class Updater:
    """What a preconditioner shares with those that ``with_values`` makes from it.

    Call everything inside ``plans.backend.active()``. Threads may race here as in ``Analysis``.
    """

    structure: Structure
    plans: Plans
    factoriser: Backend  # For a GPU's plans, it may be the host.
    known: KnownListing | None = None  # None until the first ``with_values``: a build keeps no map.
    probe: Array | None = None  # The last for which ``with_values`` found stable factors.

    def factorise(
        self, source: Source, scaled: Source, factor_map: FactorMap, is_known: Answer = True
    ) -> Update | None:
        """Factorise a matrix, given also with the frame's scaling; None unless ``is_known``."""
        options = self.plans.solves.options
        if factor_map.packing and not options.keeps(source.data.dtype):
            factor_map = factor_map._replace(packing=())  # It is from a matrix of another dtype.
        if not (factors := factorise(scaled, factor_map, options.scale, is_known)):
            return None
        last, packing = len(factors.parts) - 1, factor_map.packing
        slots = packing[last] if packing else None
        pivots = partial(pivots_of, factor_map.triangles[last], factors.parts[last], slots)
        return Update(self, self.plans.load(factors, is_packed=bool(packing)), source, pivots)

    def update(self, A: Matrix) -> Update:
        """Read a new matrix, and factorise it."""
        return where_room(lambda updater: updater._update_here(A), self)

    def on_host(self) -> "Updater":
        """One that leaves the numeric step to the host, as all that descend from it then do."""
        if self.factoriser.name == "cpu":
            return self
        return Updater(self.structure, self.plans, backend_at(None))

    def _update_here(self, A: Matrix) -> Update:
        """A GPU begins before it is sure that A has the known listing, as ``bool()`` would wait."""
        listing, known = Listing.of(A, self.plans.backend, self.factoriser), self.known
        if known and (same := known.input_map.recognises(listing)) is not False:  # noqa: SIM102
            if update := self._in_units(known.source(listing), known, same):
                return update
        known = KnownListing.of(listing, self.structure, self.plans.solves, self.factoriser)
        self.known = known
        update = self._in_units(known.source(listing), known, True)
        assert update
        return update

    def _in_units(self, source: Source, known: KnownListing, is_known: Answer) -> Update | None:
        """Factorise with the frame's scaling; or with a new one, if A's units have changed."""
        updater, factor_map = self, known.factor_map
        scaled = source.times(factor_map.scales)
        if factor_map.scales is not None and not is_equilibrated(scaled):
            if not is_known:
                return None
            frame = scaled_anew(source.moved(to_host), self.structure)
            factor_map = self.factoriser.kept(factor_map.rescaled(source, frame))
            structure = self.structure._replace(frame=frame)
            scaled = source.times(factor_map.scales)
            known = known._replace(factor_map=factor_map)
            updater = Updater(structure, self.plans, self.factoriser, known)
        return updater.factorise(source, scaled, factor_map, is_known)
