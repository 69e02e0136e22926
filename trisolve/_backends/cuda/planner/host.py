"""The planner's passes in NumPy. They are also the reference for the GPU's."""

from collections.abc import Callable

import numpy as np

from ...._data.indexing import counts_of, largest_of, stable_order, starts_of, taken
from ...._data.sparsity import Sparsity, rows_of
from ...._types import Array, HostArray
from ...boxes import Space, boxes_of, cross_section, distances_of, find_space
from .encode import lay_out
from .graph import Chains, Graph, Section
from .layout import Arrays, Cut
from .rows import log_lanes_of, order_of, outer_of, stages_of
from .runs import sort_into_runs


class HostPasses:
    """The ``Passes`` for a sparsity on the host."""

    distances = staticmethod(distances_of)
    runs = staticmethod(sort_into_runs)

    def trace(self, sparsity: Sparsity, strides: list[int]) -> tuple[Space, HostArray]:
        return (space := find_space(sparsity, strides)), self.longest(sparsity, space)

    def longest(self, sparsity: Sparsity, space: Space) -> HostArray:
        return largest_of(sparsity.off_diagonal_counts(), space.levels, space.depth)

    def section(self, graph: Graph, with_joins: bool) -> Section:
        found, level = Section(), graph.space.levels
        if graph.may_have_boxes:
            middle, points = cross_section(graph.space)
            lanes = 1 << log_lanes_of(graph, outer_of(graph)[middle])
            found = Section(len(middle), points, int(lanes.sum()))
        if not with_joins:
            return found
        rows = rows_of(graph.sparsity)
        is_next = taken(level, rows) - taken(level, graph.sparsity.indices) == 1
        joins = counts_of(level[counts_of(rows[is_next], len(level)) > 1], graph.stages)
        return found._replace(sizes=counts_of(level, graph.stages), joins=joins)

    def reversed_chains(self, graph: Graph, transpose: Sparsity) -> Chains:
        assert graph.chains
        (order, head, _, links), rows = graph.chains, rows_of(transpose)
        outer = counts_of(rows[taken(head, rows) != taken(head, transpose.indices)], transpose.n)
        later = np.minimum if transpose.lower else np.maximum
        later.at(tails := head.copy(), head, np.arange(transpose.n, dtype=np.int32))
        return Chains(order[::-1].copy(), taken(tails, head), outer, links)

    def boxes(
        self, space: Space, sides: tuple[int, int, int], numbers: HostArray | None
    ) -> HostArray:
        return boxes_of(space, sides) if numbers is None else taken(numbers, boxes_of(space, sides))

    def filled_boxes(self, space: Space, sides: tuple[int, int, int]) -> int:
        return int(np.count_nonzero(np.bincount(boxes_of(space, sides))))

    def bands(
        self, graph: Graph, depth: int
    ) -> tuple[HostArray, Callable[[HostArray, int], HostArray]]:
        band, order = stages_of(graph) // depth, order_of(graph)
        rows = taken(order, stable_order(taken(band, order)))
        lanes_before = starts_of(1 << log_lanes_of(graph, taken(outer_of(graph), rows)))
        band = taken(band, rows)

        def cells_from(origins: HostArray, room: int) -> HostArray:
            cell = np.empty_like(band)
            cell[rows] = (lanes_before[:-1] + taken(origins, band)) // room
            return taken(cell, graph.chains.head) if graph.chains else cell

        return lanes_before[band.searchsorted(np.arange(graph.stages // depth + 2))], cells_from

    def lay_out(
        self, graph: Graph, cut: Cut, renamed: HostArray | None, levels: HostArray | None
    ) -> tuple[Arrays, HostArray, Array]:
        arrays, sources = lay_out(graph, cut)
        rows = arrays.rows if renamed is None else renamed[arrays.rows]
        return arrays._replace(rows=rows), sources, levels


HOST_PASSES = HostPasses()
