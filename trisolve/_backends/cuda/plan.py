"""A plan on a GPU, and the launch of the planned kernel."""

import math
from collections.abc import Callable
from typing import Any

from ..._data.formats import Route
from ..._data.sparsity import Sparsity
from ..._types import HostArray
from ..base import FusedPlan, Scaling
from .arguments import Items, extent, format_of, strided
from .planner.choose import Candidate
from .planner.encode import lay_out
from .planner.layout import CACHE_LINE, Arrays
from .runtime import Gpu
from .scaling import peak_finder
from .source import KernelSpec

Solve = Callable[[Any, Scaling, Any, Any], Any]  # (values, scaling, b, out) -> x
MOST_SOLVES = 16  # The layouts of b for which a plan keeps its launches prepared.


class CudaPlan(FusedPlan):
    def __init__(self, gpu: Gpu, sparsity: Sparsity, candidate: Candidate, sleeps: bool) -> None:
        self._gpu, self.estimate, self._sleeps = gpu, candidate.estimate, sleeps
        arrays, self._sources = lay_out(candidate.graph, candidate.cut)
        if sparsity.order is not None:  # The kernel reaches b and x through `rows` anyway.
            arrays = arrays._replace(rows=sparsity.order[arrays.rows])
        self._arrays, self._tiles = Arrays(*map(gpu.persistent, arrays)), len(arrays.tiles) - 1
        self._info = {"tiling": candidate.tiling, "levels": candidate.levels, "tiles": self._tiles}
        self._solves: dict[tuple[Any, ...], Solve] = {}

    def sources(self, sparsity: Sparsity) -> HostArray:
        return self._sources

    @property
    def arrays(self) -> list[Any]:
        return [*self._arrays]

    @property
    def host_arrays(self) -> list[HostArray]:
        return [self._sources]

    @property
    def info(self) -> dict[str, Any]:
        return self._info

    def _prepared(self, values: Any, route: Route, b: Any, conjugate: bool, out: Any) -> Solve:
        """One memset and one launch; and one more launch where b's columns are normalised."""
        gpu, shape, batch, dtype = self._gpu, b.shape, b.shape[:-2], route.result
        (n, width), columns = extent(b), self.estimate.columns
        k, items = width << route.split, math.prod(batch)
        groups = self.estimate.groups(k, items)
        own_values, own_b = Items.of(values, batch, 1), Items.of(b, batch, 2)
        x_layout = format_of(dtype), width * dtype.itemsize, dtype.itemsize
        spec = KernelSpec("planned", values.dtype, route.x, columns, self._sleeps)
        launch = gpu.kernel(spec).prepared(
            min(self.estimate.blocks, self._tiles) * groups,
            *(*self._arrays, self._tiles, values.shape[-1] - n, own_values.stride),
            *(*strided(b), own_b.stride, *(x_layout if out is None else strided(out))),
            *(n, k, k * items, int(conjugate)),
        )
        # A cache line for the ticket, whole lines for the x that is polled, and then the peaks.
        lines = 1 + -(-groups * columns * n * route.x.itemsize // CACHE_LINE)
        size = lines * CACHE_LINE + 4 * k * route.normalise
        find_peaks = peak_finder(gpu, b) if route.normalise else None
        cupy = gpu.cupy

        def solve(values: Any, scaling: Scaling, b: Any, out: Any) -> Any:
            scratch, peaks = gpu.scratch(size), None
            x = cupy.ndarray(shape, dtype) if out is None else out
            tables = (own_values.table(cupy), own_b.table(cupy)) if batch else (None, None)
            if find_peaks:
                find_peaks(b, scaling.weights, peaks := scratch + lines * CACHE_LINE)
            launch(values, b, x, scratch, peaks, scaling.rows, scaling.columns, *tables)
            return x

        return solve

    def solve(
        self, values: Any, scaling: Scaling, route: Route, b: Any, conjugate: bool, out: Any
    ) -> Any:
        target = None if out is None else out.strides
        key = values.dtype, values.shape, route, b.dtype, b.shape, b.strides, conjugate, target
        if (solve := self._solves.get(key)) is None:
            if len(self._solves) >= MOST_SOLVES:
                self._solves.clear()
            solve = self._solves[key] = self._prepared(values, route, b, conjugate, out)
        return solve(values, scaling, b, out)
