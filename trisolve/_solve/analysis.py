"""The owner of a pattern: its plans, each built on first need and shared by every set of values."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from .._backends.base import Backend, BarePlan, FusedPlan, Plan, Scaling
from .._data.formats import Route
from .._data.maps import EntryMap, composed
from .._data.sparsity import Sparsity
from .._types import HostArray
from .pipeline import in_order_of, run

Bound = Callable[[Any, bool, Any], Any]  # (b, conjugate, out) -> x


class Analysis:
    """The plans of one sparsity on one back end. Call everything inside ``backend.active()``.

    Threads that race here each build the same plan and one is kept: a lock would be left held in a
    child that is forked meanwhile.
    """

    def __init__(self, sparsity: Sparsity, backend: Backend) -> None:
        self.sparsity, self.backend = sparsity, backend
        self._plans: tuple[dict[int, Plan], ...] = {}, {}  # By direction, and then by columns.
        self._unclaimed: dict[Plan, EntryMap | None] = {}  # The maps of plans with no values yet.

    def _directed(self, transpose: bool) -> tuple[Sparsity, EntryMap | None]:
        if not transpose:
            return self.sparsity, None
        sparsity, sources = self.sparsity.transposed()
        return sparsity, EntryMap(sources)

    def _planned(self, transpose: bool, columns: int) -> Plan:
        plans = self._plans[transpose]
        if columns not in plans:
            sparsity, entries = self._directed(transpose)
            plan = self.backend.plan(sparsity, columns)
            entries = composed(entries, plan.sources(sparsity))  # While the transpose is at hand.
            if plans.setdefault(columns, plan) is plan:
                self._unclaimed[plan] = entries
        return plans[columns]

    def plan(self, transpose: bool, k: int, items: int = 1, once: bool = False) -> Plan:
        """The plan for k right-hand sides; see ``Backend.pick``."""
        return self.backend.pick(partial(self._planned, transpose), k, items, once)

    def sources(self, plan: Plan) -> Any:
        """For each of the plan's values, its offset in the sparsity; None for the identity."""
        try:
            entries = self._unclaimed.pop(plan)
        except KeyError:
            sparsity, entries = self._directed(plan in [*self._plans[True].values()])
            entries = composed(entries, plan.sources(sparsity))
        return entries and entries.sources

    def places(self, plan: Plan) -> tuple[HostArray, int]:
        """For each entry of the sparsity, its offset among the plan's values; and their number."""
        sources = self.sources(plan)
        held = np.flatnonzero(sources >= 0)
        places = np.empty(self.sparsity.nnz, sp.get_index_dtype(maxval=len(sources)))
        places[sources[held]] = held
        return places, len(sources)

    def bound(self, plan: Plan, values: Any, scaling: Scaling, route: Route) -> Bound:
        """The solve with a plan and its values."""
        if isinstance(plan, FusedPlan):
            return partial(plan.solve, values, scaling, route)
        assert isinstance(plan, BarePlan)
        core = in_order_of(self.sparsity, self.backend, partial(plan.substitute, values))
        return partial(run, self.backend, core, scaling, route)

    @property
    def arrays(self) -> list[Any]:
        """Among them is every NumPy array that this holds."""
        plans = [plan for plans in self._plans for plan in plans.copy().values()]
        maps = filter(None, self._unclaimed.copy().values())
        parts = [self.sparsity.arrays, *(plan.host_arrays for plan in plans), *maps]
        return [array for part in parts for array in part]
