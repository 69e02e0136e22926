"""How values reach a plan: one gather through a map, in the memory where they live."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from .._backends.base import Plan, Values
from .._backends.cpu.values import HostValues
from .._data.arrays import on_device
from .._data.maps import EntryMap, composed
from .._types import DType
from .analysis import Analysis

_HOST = HostValues()


class Gatherer:
    """The maps from values in one order to an analysis' plans, each built on first need.

    That order is the sparsity's own, or the one that ``entries`` leads from, or that of the plan
    ``origin``. Threads may race here as in ``Analysis``.
    """

    def __init__(
        self, analysis: Analysis, entries: EntryMap | None = None, origin: Plan | None = None
    ) -> None:
        self.analysis, self._entries, self.origin = analysis, entries, origin
        # Most solvers never get new values, so their maps are dropped after use.
        self.keeps_maps = entries is not None or origin is not None
        self._maps: dict[tuple[Hashable, bool], EntryMap | None] = {}  # By target and memory.

    @property
    def has_sums(self) -> bool:
        return self._entries is not None and self._entries.starts is not None

    def home(self, values: Any) -> Values:
        """What works on values, which are the host's or the back end's, where they live."""
        return self.analysis.backend.values if on_device(values) else _HOST

    def _to_sparsity(self) -> EntryMap | None:
        if self.origin is None:
            return self._entries
        return EntryMap(self.analysis.places(self.origin)[0])

    def _gather(
        self, target: Hashable, sources: Callable[[], Any], values: Any, dtype: DType, lasting: bool
    ) -> Any:
        key = target, on_device(values)
        try:
            entries = self._maps[key]
        except KeyError:
            entries = composed(self._to_sparsity(), sources())
            if entries and on_device(values):
                entries = entries.moved(self.analysis.backend.persistent)
            if self.keeps_maps:
                entries = self._maps.setdefault(key, entries)
        return self.home(values).gather(values, entries, dtype, lasting)

    def for_plan(self, plan: Plan, values: Any, dtype: DType, lasting: bool) -> Any:
        if plan is self.origin:
            return values
        return self._gather(plan, partial(self.analysis.sources, plan), values, dtype, lasting)

    def for_sparsity(self, values: Any, dtype: DType) -> Any:
        """The values in the sparsity's order, in an array of their own."""
        taken = self._gather("sparsity", lambda: None, values, dtype, False)
        return taken.copy() if taken is values else taken

    def diagonal(self, values: Any) -> Any:
        """In the order of A's rows."""
        sparsity = self.analysis.sparsity

        def sources() -> Any:
            return sparsity.by_rows_of_a(sparsity.diagonal_offsets).astype(sparsity.offset_dtype)

        return self._gather("diagonal", sources, values, values.dtype, False)

    @property
    def arrays(self) -> list[Any]:
        maps = filter(None, [self._entries, *self._maps.copy().values()])
        return [array for entries in maps for array in entries]
