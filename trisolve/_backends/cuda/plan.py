"""A triangle's plans on a GPU, and the launch of the planned kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._data.formats import Route
from ..._data.triangle import Triangle
from ..base import Scaling
from .planner.choose import Candidate, for_columns
from .planner.cost import Estimate
from .planner.encode import Sources, lay_out
from .planner.layout import CACHE_LINE, Arrays
from .runtime import Gpu
from .scaling import format_of, raise_peaks, strided
from .source import Unit

Planner = Callable[[Triangle, int], Candidate]  # For so many columns at a time.
_INT32 = np.dtype(np.int32)


class Schedule(NamedTuple):
    """One candidate on the GPU. All but ``values`` depends on the pattern alone."""

    tiling: str
    levels: int
    estimate: Estimate
    sources: Sources
    pattern: Arrays
    values: tuple[Any, ...] = ()

    @classmethod
    def of(cls, gpu: Gpu, triangle: Triangle, candidate: Candidate) -> "Schedule":
        arrays, sources = lay_out(candidate.graph, candidate.cut)
        facts = candidate.tiling, candidate.levels, candidate.estimate
        return cls(*facts, sources, Arrays(*map(gpu.keep, arrays))).with_values(gpu, triangle)

    def with_values(self, gpu: Gpu, triangle: Triangle) -> "Schedule":
        return self._replace(values=tuple(map(gpu.keep, self.sources.values(triangle))))


class CudaPlan:
    """The schedule for one column, and from the first block that needs it, that for blocks."""

    def __init__(
        self, gpu: Gpu, triangle: Triangle, planner: Planner, schedules: dict[int, Schedule]
    ) -> None:
        self._gpu, self._triangle, self._planner = gpu, triangle, planner
        self.schedules = schedules  # By the columns that the planner was asked for.
        self._planned(1)

    def _planned(self, columns: int) -> Schedule:
        """Threads that race here each build the same schedule, and one is kept."""
        if columns not in self.schedules:
            candidate = self._planner(self._triangle, columns)
            self.schedules.setdefault(columns, Schedule.of(self._gpu, self._triangle, candidate))
        return self.schedules[columns]

    def with_values(self, triangle: Triangle) -> "CudaPlan":
        known = self.schedules.copy().items()
        schedules = {columns: old.with_values(self._gpu, triangle) for columns, old in known}
        return CudaPlan(self._gpu, triangle, self._planner, schedules)

    @property
    def info(self) -> dict[str, Any]:
        first, every = self.schedules[1], self.schedules.copy().values()
        return {
            "tiling": first.tiling,
            "levels": first.levels,
            "tiles": len(first.pattern.tiles) - 1,
            "padded_entries": sum(array.size for array in first.values),
            "value_bytes": sum(array.nbytes for array in first.values),
            "bytes": sum(array.nbytes for one in every for array in one.pattern + one.values),
        }

    def solve(self, scaling: Scaling, route: Route, b: Any, conjugate: bool) -> Any:
        """One memset and one launch; and one more launch where b's columns are normalised."""
        gpu, source = self._gpu, strided(b)
        n, k = source[-2], source[-1] << route.split
        schedule = self.schedules[1] if k == 1 else for_columns(self._planned, k)
        columns = schedule.estimate.columns
        groups, tiles = -(-k // columns), len(schedule.pattern.tiles) - 1

        # The peaks, the ticket and the x that is polled, each from the start of a cache line.
        ticket = -(-4 * k // CACHE_LINE) * CACHE_LINE
        size = ticket + CACHE_LINE + groups * columns * n * route.x.itemsize
        scratch = gpu.filled(-(-size // 4), _INT32, 0xFF)
        x = gpu.cupy.ndarray(b.shape, route.result)
        if route.normalise:
            raise_peaks(gpu, source, scaling.weights, scratch)
        gpu.kernel(Unit("planned", self._triangle.data.dtype, route.x, columns)).launch(
            min(schedule.estimate.blocks, tiles) * groups,
            *schedule.pattern,
            *schedule.values,
            tiles,
            *source[:-1],
            k,
            scaling.rows,
            scaling.columns,
            scratch if route.normalise else None,
            int(conjugate),
            x,
            format_of(route.result),
            scratch,
            ticket,
        )
        return x
