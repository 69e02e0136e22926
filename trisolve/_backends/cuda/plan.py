"""A triangle's plans on a GPU, and the launch of the planned kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..._data.formats import Route
from ..._data.triangle import Triangle
from ...kernels.cpu.jit import Array
from ..base import Scaling
from .planner.choose import Candidate, for_columns
from .planner.cost import Estimate
from .planner.encode import Sources, lay_out
from .planner.layout import CACHE_LINE, Arrays
from .runtime import Gpu
from .scaling import format_of, peak_finder, strided
from .source import KernelSpec

Planner = Callable[[Triangle, int], Candidate]  # For so many columns at a time.
Solve = Callable[[Any], Any]
MOST_SOLVES = 16  # The layouts of b for which a plan keeps its launches prepared.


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
        return cls(*facts, sources, Arrays(*map(gpu.persistent, arrays))).with_values(gpu, triangle)

    def with_values(self, gpu: Gpu, triangle: Triangle) -> "Schedule":
        return self._replace(values=tuple(map(gpu.persistent, self.sources.values(triangle))))


class CudaPlan:
    """The schedule for one column, and from the first block that needs it, that for blocks."""

    def __init__(
        self, gpu: Gpu, triangle: Triangle, planner: Planner, schedules: dict[int, Schedule]
    ) -> None:
        self._gpu, self._triangle, self._planner = gpu, triangle, planner
        self.schedules = schedules  # By the columns that the planner was asked for.
        self._solves: dict[tuple[Any, ...], Solve] = {}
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
    def host_arrays(self) -> list[Array]:
        sources = (array for one in self.schedules.copy().values() for array in one.sources)
        return [*self._triangle.arrays, *sources]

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

    def _prepared(self, scaling: Scaling, route: Route, b: Any, conjugate: bool) -> Solve:
        """One memset and one launch; and one more launch where b's columns are normalised."""
        gpu, shape, (*layout, n, k) = self._gpu, b.shape, strided(b)
        k <<= route.split
        schedule = for_columns(self._planned, k)
        columns = schedule.estimate.columns
        groups, tiles = -(-k // columns), len(schedule.pattern.tiles) - 1
        launch = gpu.kernel(
            KernelSpec("planned", self._triangle.data.dtype, route.x, columns)
        ).prepared(
            min(schedule.estimate.blocks, tiles) * groups,
            *(*schedule.pattern, *schedule.values, tiles, *layout, n, k),
            *(format_of(route.result), scaling.rows, scaling.columns, int(conjugate)),
        )
        # A cache line for the ticket, whole lines for the x that is polled, and then the peaks.
        lines = 1 + -(-groups * columns * n * route.x.itemsize // CACHE_LINE)
        size = lines * CACHE_LINE + 4 * k * route.normalise
        find_peaks = peak_finder(gpu, b, scaling.weights) if route.normalise else None
        empty, dtype = gpu.cupy.ndarray, route.result

        def solve(b: Any) -> Any:
            scratch, x, peaks = gpu.scratch(size), empty(shape, dtype), None
            if find_peaks:
                find_peaks(b, peaks := scratch + lines * CACHE_LINE)
            launch(b, x, scratch, peaks)
            return x

        return solve

    def solve(self, scaling: Scaling, route: Route, b: Any, conjugate: bool) -> Any:
        """A plan always gets the same scaling, and the same route for the same dtype."""
        key = b.dtype, b.shape, b.strides, conjugate
        if (solve := self._solves.get(key)) is None:
            if len(self._solves) >= MOST_SOLVES:
                self._solves.clear()
            solve = self._solves[key] = self._prepared(scaling, route, b, conjugate)
        return solve(b)
