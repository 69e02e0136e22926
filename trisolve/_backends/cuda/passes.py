"""The planner's passes on a GPU: the launches of ``tilings.cu``, ``runs.cu`` and ``encode.cu``.

``planner/host.py`` and ``planner/encode.py`` have their references.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from ..._data.arrays import to_current_device
from ..._data.indexing import starts_of, taken
from ..._data.sparsity import Sparsity
from ..._types import DeviceArray, HostArray
from ..boxes import Space, box_counts, sample_of
from .answers import Reply
from .arguments import indices_of
from .paths import trace
from .planner.encode import tiles_and_steps
from .planner.graph import Chains, Graph, Section
from .planner.layout import ROW_BITS, SHALLOW_LEVELS, Arrays, Cut, Order, Runs
from .positions import add_up, refuse_huge, sorted_rows
from .runtime import Gpu
from .source import KernelSpec

_TILINGS, _RUNS, _ENCODE = map(KernelSpec, ("tilings", "runs", "encode"))
_AXES = 3
# The first download of a table of runs has one for so many entries. A grid has fewer than that.
_ENTRIES_PER_RUN = 32


def _last_stage(graph: Graph) -> int:
    return graph.stages - 1 if graph.is_reversed else -1


def _uploaded(offsets: HostArray) -> DeviceArray:
    return to_current_device(offsets.astype(np.uint32))


class DevicePasses:
    """The ``Passes`` for a sparsity on this GPU."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._empty = gpu, gpu.cupy.ndarray

    def _launch(self, spec: KernelSpec, name: str, threads: int, graph: Graph, *rest: Any) -> None:
        """Start a kernel that begins with GRAPH_PARAMETERS."""
        indptr, indices, lower = graph.sparsity.csr
        own = indptr, indices, graph.sparsity.n, int(lower), graph.log_slots, graph.space.levels
        chains = graph.chains[:3] if graph.chains else (None, None, None)
        self._gpu.launch(spec, name, threads, *own, _last_stage(graph), *chains, *rest)

    def distances(self, sparsity: Sparsity, offsets: HostArray) -> HostArray:
        refuse_huge(sparsity.nnz)  # This is a planner's first pass.
        found = self._empty(count := len(offsets), np.int32)
        arguments = *sparsity.csr[:2], sparsity.n, _uploaded(offsets), count, found
        self._gpu.launch(_TILINGS, "sample", count, *arguments)
        return Reply(found).read()

    def _survey(
        self, sparsity: Sparsity, space: DeviceArray, axes: int, rows: HostArray, found: DeviceArray
    ) -> list[HostArray]:
        """The longest rows of the first levels, the largest coordinates, and these rows' levels."""
        arguments = space, axes, sparsity.n, _uploaded(rows), len(rows), found
        self._gpu.launch(_TILINGS, "survey_levels", sparsity.n, sparsity.indptr, *arguments)
        longest, largest, levels = np.split(Reply(found).read(), np.cumsum([SHALLOW_LEVELS, _AXES]))
        return [longest[longest >= 0], largest[:axes], levels]

    def trace(self, sparsity: Sparsity, strides: list[int]) -> tuple[Space, HostArray]:
        n, rows, axes = sparsity.n, sample_of(sparsity.n), _AXES if strides else 1
        if n > 2**ROW_BITS:
            raise MemoryError(f"a GPU cannot plan {n} rows; pass a SciPy matrix")
        ticket, found, space = self._gpu.each_all_ones(
            (1, np.uint64), (SHALLOW_LEVELS + _AXES + len(rows), np.int32), (_AXES * n, np.int32)
        )
        trace(sparsity, strides, space, ticket)
        longest, largest, levels = self._survey(sparsity, space, axes, rows, found)
        coordinates = tuple(space[axis * n : (axis + 1) * n] for axis in range(axes))
        return Space.of(coordinates, largest.tolist(), levels), longest

    def longest(self, sparsity: Sparsity, space: Space) -> HostArray:
        found = self._gpu.all_ones(SHALLOW_LEVELS + _AXES, np.int32)
        return self._survey(sparsity, space.levels, 1, sample_of(0), found)[0]

    def section(self, graph: Graph, with_joins: bool) -> Section:
        if not (graph.may_have_boxes or with_joins):
            return Section()
        n, space = graph.sparsity.n, graph.space
        slots = 2 * min(n, space.extents[1] * space.extents[2]) if graph.may_have_boxes else 0
        counters, table, needs = self._gpu.each_all_ones(
            (3 + 2 * graph.stages * with_joins, np.uint32),
            (slots, np.int32),
            (n * with_joins, np.uint32),
        )
        points = *[*space.coordinates[1:], None, None][:2], space.middle, table, slots
        self._launch(_TILINGS, "section", graph.sparsity.nnz, graph, *points, needs, counters)
        counts = Reply(counters).counts()
        by_stage = (counts[3::2], counts[4::2]) if with_joins else ()
        return Section(*counts[:3].tolist(), *by_stage)

    def reversed_chains(self, graph: Graph, transpose: Sparsity) -> Chains:
        assert graph.chains
        order, head, outer = (self._empty(transpose.n, np.int32) for _ in range(3))
        arguments = *transpose.csr[:2], order, head, outer
        self._launch(_TILINGS, "reverse_chains", transpose.n, graph, *arguments)
        return Chains(order, head, outer, graph.chains.links)

    def _visit_boxes(self, space: Space, sides: tuple[int, int, int], *results: Any) -> None:
        n, counts = len(space.levels), box_counts(space, sides)
        arguments = *space.coordinates, n, *sides, *counts[1:], *results
        self._gpu.launch(_TILINGS, "cells_of_boxes", n, *arguments)

    def boxes(
        self, space: Space, sides: tuple[int, int, int], numbers: HostArray | None
    ) -> DeviceArray:
        own = None if numbers is None else to_current_device(numbers)
        self._visit_boxes(space, sides, own, cell := self._empty(len(space.levels), np.int32), None)
        return cell

    def filled_boxes(self, space: Space, sides: tuple[int, int, int]) -> int:
        size = prod(box_counts(space, sides))
        filled, marks = self._gpu.each_all_ones((1, np.uint32), (size, np.int32))
        self._visit_boxes(space, sides, marks, None, filled)
        return int(Reply(filled).counts()[0])

    def bands(
        self, graph: Graph, depth: int
    ) -> tuple[HostArray, Callable[[HostArray, int], DeviceArray]]:
        n, count = graph.sparsity.n, graph.stages // depth + 2
        keys, lanes, firsts = (self._empty(size, np.uint64) for size in (n, n + 1, count))
        self._launch(_TILINGS, "key_bands", n, graph, depth, keys)
        keys.sort()
        self._launch(_TILINGS, "count_lanes", n, graph, keys, lanes)
        self._gpu.launch(_TILINGS, "find_bands", count, keys, add_up(lanes), n, count, firsts)

        def cells_from(origins: HostArray, room: int) -> DeviceArray:
            cell, own = self._empty(n, np.int32), to_current_device(origins)
            self._launch(_TILINGS, "cells_of_bands", n, graph, keys, lanes, own, room, cell)
            return cell

        return Reply(firsts).read().astype(np.int64), cells_from

    def _by_level(self, graph: Graph) -> Order:
        lengths = graph.sparsity.indptr, graph.sparsity.indptr, 0, -1
        return Order(*sorted_rows(graph.space.levels, lengths, _last_stage(graph), ranks=True))

    def runs(self, graph: Graph, cell: DeviceArray | None) -> tuple[Order, Runs]:
        """How many runs there are comes with the first of them, which is mostly all."""
        n, nnz = graph.sparsity.n, graph.sparsity.nnz
        self._launch(_RUNS, "key_places", n, graph, cell, keys := self._empty(n, np.uint64))
        turns = keys.argsort(kind="stable")
        rows, places = self._empty(n, np.int32), self._empty(n, np.int32)
        sums, table = self._empty(n + 1, np.uint64), self._empty(n, np.uint64)
        self._launch(_RUNS, "mark_runs", n, graph, keys, turns, rows, places, sums, table)
        add_up(sums)
        if cell is not None:
            self._launch(_RUNS, "reach_back", nnz, graph, cell, places, sums, table)
        self._launch(_RUNS, "tabulate_runs", n, graph, keys, turns, sums, table)
        first, total = Reply(table[: nnz // _ENTRIES_PER_RUN + 1]), Reply(sums[n:])
        records = first.read()[: (count := int(total.read()[0]) >> 32)]
        if len(records) < count:
            records = np.concatenate([records, Reply(table[len(records) : count]).read()])
        fields, back = records.view(np.uint8).reshape(-1, 8).T[:5], records.view(np.uint16)[3::4]
        return Order(rows, places, sums), Runs.of(n, *fields, back)

    def lay_out(
        self, graph: Graph, cut: Cut, renamed: DeviceArray | None, levels: DeviceArray | None
    ) -> tuple[Arrays, DeviceArray, DeviceArray]:
        gpu, sparsity, chains = self._gpu, graph.sparsity, graph.chains
        rows, places, sums = cut.order or self._by_level(graph)
        n, size, count = sparsity.n, sparsity.nnz - sparsity.n, len(cut.tiles) - 1
        by_host = tiles_and_steps(cut)
        by_kernel: list[tuple[int, Any]] = [
            (n, np.int32),
            (n * (not cut.is_shallow), np.uint16),
            (n, np.int32),
            (n * graph.chained, np.uint32),
            (size - (chains.links if chains else 0), np.int32),
            (sparsity.nnz, sparsity.offset_dtype),
            (n * (levels is not None), np.int32),
        ]
        kinds = [*((own.shape, own.dtype) for own in by_host), *(((s,), d) for s, d in by_kernel)]
        *plan, sources, kept_levels = gpu.unpooled(kinds)
        (tiles, steps, *_, links, _), by_tile, by_age, outer_starts = plan, None, None, None
        tiles.set(by_host[0])
        if not cut.is_shallow:
            steps.set(by_host[1])
            by_tile = self._empty(n, np.uint64)
            gpu.launch(_ENCODE, "key_tiles", n, rows, n, tiles, count, by_tile)
            by_tile.sort()
        if chains or cut.has_long_rows:
            by_age = self._empty(size, np.uint64)
            self._launch(_ENCODE, "key_ages", size, graph, rows, sums, tiles, count, by_age)
            by_age.sort()
        if chains:
            outer_starts = starts_of(taken(chains.outer, rows))
            links.data.memset_async(0, links.nbytes, gpu.current_stream())
        given = rows, places, sums, outer_starts, by_tile, by_age, renamed, count
        results = tiles, *plan[2:], *indices_of(sources), levels, kept_levels
        self._launch(_ENCODE, "lay_out", sparsity.nnz, graph, *given, *results)
        return Arrays(*plan), sources, kept_levels
