"""A pattern's plans, and the maps that bring values to them. Each is built on first need.

Threads that race to build one each build the same, and one is kept: a lock would be left held in a
child that is forked meanwhile. Call everything inside ``backend.active()``.
"""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import cache
from typing import NamedTuple

from .._backends.base import Answer, ArrayOps, Backend, Plan
from .._backends.choose import ops_for, where_room
from .._backends.cpu.ops import HOST, HostOps
from .._data.arrays import moved, on_device
from .._data.maps import EntryMap, composed, looked_up
from .._data.progress import announce
from .._data.sparsity import Sparsity
from .._types import Array, DType
from ..kernels.cpu.triangles import mirrors


class Target(NamedTuple):
    """An order in which values are wanted."""

    key: Hashable
    # For each value, its offset in the pattern or ``ZERO``; None for the pattern's own order.
    sources: Callable[[], Array | None]


PATTERN_ORDER = Target("pattern", lambda: None)


class Gatherer:
    """Brings values from one order to any target, by one gather where they lie.

    ``to_pattern`` gives the map from their order to the pattern's; by default they are the same.
    Unless it ``keeps`` its maps, each is made for one use.
    """

    def __init__(
        self, to_pattern: Callable[[], EntryMap | None] = lambda: None, keeps: bool = True
    ) -> None:
        self._to_pattern, self._keeps = to_pattern, keeps
        self._maps: dict[tuple[Hashable, bool], EntryMap | None] = {}  # By target and memory.

    def has_map(self, ops: ArrayOps, target: Target) -> bool:
        return (target.key, isinstance(ops, HostOps)) in self._maps

    def map_to(self, ops: ArrayOps, target: Target) -> EntryMap | None:
        """The map to a target, in the memory that ``ops`` works in."""
        if (key := (target.key, isinstance(ops, HostOps))) not in self._maps:
            entries = composed(self._to_pattern(), target.sources())
            if not self._keeps:  # From the pool, since to free any other memory waits for the GPU.
                return moved(entries, ops.fetched)
            self._maps.setdefault(key, moved(entries, ops.persistent))
        return self._maps[key]

    def gather(
        self, ops: ArrayOps, values: Array, target: Target, dtype: DType, persistent: bool = False
    ) -> Array:
        """The values in the target's order; see ``ArrayOps.gather``."""
        return ops.gather(values, self.map_to(ops, target), dtype, persistent)


def for_setup(sparsity: Sparsity, backend: Backend) -> Sparsity:
    """The sparsity where this back end analyses it, in arrays that can be kept."""
    return backend.kept(sparsity) if backend.sets_up(sparsity) else sparsity.on_host()


class Analysis:
    """The plans of one sparsity on one back end, which every set of values shares.

    Plans, maps and rounded values are made where the sparsity lies, which is what ``ops`` is for.
    """

    def __init__(self, sparsity: Sparsity, backend: Backend) -> None:
        self.sparsity, self.backend = sparsity, backend
        self.ops: ArrayOps = backend if on_device(sparsity.indices) else HOST
        self._plans: dict[tuple[bool, int], Plan] = {}  # By direction and columns.
        self._first: tuple[Plan, Target] | None = None
        self.diagonal = Target("diagonal", lambda: sparsity.by_rows_of_a(sparsity.diagonal_sources))
        self.held: tuple[Sparsity, Array] | None = None  # A transpose that several steps share.

    def transposed(
        self, hold: bool = False, known: Sparsity | None = None
    ) -> tuple[Sparsity, Array]:
        """``Sparsity.transposed``. It is large, so whoever has it held clears ``held`` again.

        Positions that are ``known`` to be the transpose's are shared.
        """
        found = self.held or where_room(
            lambda own: ops_for(own.indices).transposed(own), self.sparsity
        )
        found = (known, found[1]) if known else found
        self.held = found if hold or self.held else None
        return found

    def is_transpose_of(self, other: Sparsity) -> Answer:
        """For one in the same memory. A GPU holds the transpose, which its factorisation needs."""
        if (own := self.sparsity).nnz != other.nnz:
            return False
        if not on_device(own.indices):
            return mirrors(*own.csr[:2], *other.csr[:2], other.indptr.copy())
        own = self.transposed(hold=True)[0].moved(self.ops.fetched)
        return self.ops.equal([(own.indptr, other.indptr), (own.indices, other.indices)])

    def adopt(self, plan: Plan, transposed: Plan | None) -> None:
        """Take the plan for one vector from elsewhere, and perhaps that of the transpose."""
        self._plans |= {(False, 1): plan} | ({(True, 1): transposed} if transposed else {})

    def plan(
        self, transpose: bool, k: int = 1, items: int = 1, once: bool = False, waits: bool = False
    ) -> tuple[Plan, Target]:
        """The plan for k right-hand sides, and the order of its values; see ``Backend.pick``.

        Unless the caller ``waits`` for its own stream anyway, planning keeps off that.
        """
        sparsity, backend = self.sparsity, self.backend
        # The triangle that is planned, and the offsets of its entries in the sparsity.
        triangle = cache(self.transposed) if transpose else lambda: (sparsity, None)

        def planned(columns: int) -> Plan:
            if (key := (transpose, columns)) not in self._plans:
                what = "the transpose of a triangle" if transpose else "a triangle"
                announce(sparsity.nnz, "planning %s for %s", what, backend.name)
                with nullcontext() if waits else backend.setup_stream():
                    own = triangle()[0]
                    plan = where_room(lambda t: backend.plan(t, backend.tile(t, columns)), own)
                    if on_device(own.indices):
                        backend.synchronize()  # From here on, any stream may read the plan.
                self._plans.setdefault(key, plan)
            return self._plans[key]

        plan = backend.pick(planned, k, items, once)
        return plan, Target(plan, lambda: looked_up(triangle()[1], plan.sources(triangle()[0])))

    @property
    def first(self) -> tuple[Plan, Target]:
        """The plan for one vector, untransposed. A solver always has values for it."""
        self._first = self._first or self.plan(False, waits=True)
        return self._first

    def for_solves(self, array: Array) -> Array:
        """A persistent array of the host or of the back end, in the back end's memory."""
        return array if on_device(array) else self.backend.persistent(array)


class Maps:
    """The maps between an analysis' own orders. Those who get new values keep and share them."""

    def __init__(self, analysis: Analysis, keeps: bool = True) -> None:
        def to_pattern() -> EntryMap:
            return EntryMap(analysis.first[0].slots(analysis.sparsity)[: analysis.sparsity.nnz])

        self.from_pattern, self.from_first = Gatherer(keeps=keeps), Gatherer(to_pattern, keeps)
