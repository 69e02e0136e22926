"""A plan on a GPU, and the launch of the planned kernel."""

from typing import Any

from ..._data.arrays import Layout, like, on_device
from ..._data.indexing import inverted
from ..._data.sparsity import Sparsity
from ..._types import Array, DeviceArray, Out
from ..base import Call, Plan, PlanSolve, Scaling
from . import positions
from .arguments import Items, extent, strided
from .ops import peak_finder
from .planner.choose import Candidate
from .planner.layout import CACHE_LINE, Arrays
from .runtime import Gpu
from .source import KernelSpec


class CudaPlan(Plan):
    """A plan whose kernel does all of a solve, on b and ``out`` as they lie."""

    def __init__(self, gpu: Gpu, sparsity: Sparsity, candidate: Candidate) -> None:
        self._gpu, self.estimate = gpu, candidate.estimate
        graph, space, cut = candidate.graph, candidate.space, candidate.cut
        # The kernel reaches b and x through `rows` anyway, so it can follow any order there.
        renamed = sparsity.permutation and like(space.levels, sparsity.permutation.order)
        # A factorisation follows L's levels, and L's plan is never a reversed one.
        levels = None if graph.is_reversed else space.levels
        arrays, self._sources, self.levels = graph.passes.lay_out(graph, cut, renamed, levels)
        self._arrays = arrays if on_device(arrays.rows) else Arrays(*gpu.all_persistent(arrays))
        self._shallow, self._log_lanes = cut.is_shallow, cut.log_lanes
        # What tickets are taken for. A shallow plan has one for each block that its rows fill.
        self._tiles = self.estimate.blocks if cut.is_shallow else len(cut.tiles) - 1
        self._info = {"tiling": candidate.tiling, "levels": space.depth, "tiles": self._tiles}

    @property
    def for_setup(self) -> tuple[Array, ...]:
        return self._sources, self.levels

    @property
    def info(self) -> dict[str, Any]:
        return self._info

    def sources(self, sparsity: Sparsity) -> Array:
        return self._sources

    def slots(self, sparsity: Sparsity) -> Array:
        """It has no padding."""
        return (positions.inverted if on_device(self._sources) else inverted)(self._sources)

    def bind(self, values: Layout, scaling: Scaling, call: Call) -> PlanSolve:
        """A solve is one memset and one launch; and one more launch to normalise b's columns."""
        gpu, cupy, route, shape = self._gpu, self._gpu.cupy, call.route, call.b.shape
        n, batch, columns = extent(call.b)[0], shape[:-2], self.estimate.columns
        groups = self.estimate.groups(call.k, call.items)
        value_items, b_items = Items.of(values, batch, 1), Items.of(call.b, batch, 2)
        is_scaled = route.normalise or not (scaling.rows is scaling.columns is None)
        is_conjugated = call.conjugate and route.x.kind == "c"
        converts = is_scaled or is_conjugated or not call.b.dtype == call.x.dtype == route.x
        spec = KernelSpec("planned", values.dtype, route.x, columns, self._shallow, converts)
        launch = gpu.kernel(spec).bind(
            min(self.estimate.blocks, self._tiles) * groups,
            **self._arrays._asdict(),
            **strided(call.b, "b_"),
            **strided(call.x, "x_"),
            b_shifts=scaling.rows,
            x_shifts=scaling.columns,
            tile_count=self._tiles,
            log_lanes=self._log_lanes,
            diagonal_start=values.shape[-1] - n,
            value_stride=value_items.stride,
            b_item_stride=b_items.stride,
            n=n,
            k=call.k,
            count=call.k * call.items,
            conjugate=int(call.conjugate),
        )
        # A cache line for the ticket, whole lines for the x that is polled, and then the peaks.
        lines = 1 + -(-groups * columns * n * route.x.itemsize // CACHE_LINE)
        size = lines * CACHE_LINE + 4 * call.k * route.normalise
        offsets = value_items.offsets, b_items.offsets
        find_peaks = peak_finder(gpu, call.b) if route.normalise else None

        def solve(values: DeviceArray, b: DeviceArray, out: Out) -> DeviceArray:
            scratch, peaks = gpu.allocate(size), None
            gpu.fill_with_sentinel(scratch, size)
            x = cupy.ndarray(shape, route.result) if out is None else out
            tables = map(gpu.table, offsets) if batch else (None, None)
            if find_peaks:
                find_peaks(b, scaling.weights, peaks := scratch + lines * CACHE_LINE)
            launch(values, b, x, scratch, peaks, *tables)
            return x

        return solve
