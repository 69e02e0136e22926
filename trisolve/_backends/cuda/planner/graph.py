"""A triangle as a graph of chains, sorted into stages.

A *chain* is up to a warp of rows, each needing the one before it. A chain's *stage* is the length
of the longest path of chains that ends in it, so chains of one stage are independent. In the plain
graph each row is a chain of its own, and stages are the usual levels.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from ...._data.sparsity import Sparsity
from ...._types import Array, HostArray
from ...boxes import Space, find_strides
from .layout import BATCH, WARP, Arrays, Cut, Order, Runs


class Chains(NamedTuple):
    order: Array  # The rows chain by chain, in dependency order.
    head: Array  # By row: the first of its chain.
    outer: Array  # By row: its entries in the columns of other chains.
    links: int  # The other entries off the diagonal, in all.


class Section(NamedTuple):
    """What the tilings and the search for chains ask of a graph. What neither needs is zero."""

    rows: int = 0  # Of a typical stage.
    points: int = 0  # The distinct ones that those rows lie on.
    lanes: int = 0  # Of those rows.
    sizes: HostArray | None = None  # By stage: its rows,
    joins: HostArray | None = None  # and those that need two of the stage before.


class Graph(NamedTuple):
    """Its arrays lie where the sparsity's do."""

    passes: "Passes"
    sparsity: Sparsity
    strides: list[int]
    space: Space  # Its first coordinate is the stage.
    log_slots: int  # Of the lanes that a warp has for each column.
    # The most entries off the diagonal that a row has, by level. A GPU stops at SHALLOW_LEVELS.
    longest: HostArray | None
    chains: Chains | None = None
    section: Section = Section()
    is_reversed: bool = False  # Whether its stages, and any cells, count down from the last.

    @property
    def chained(self) -> bool:
        return self.chains is not None

    @property
    def typical_log_lanes(self) -> int:
        """Of the lanes that take the average row's entries in one batch."""
        n, nnz = self.sparsity.n, self.sparsity.nnz
        return min((max(nnz - n - 1, 0) // (max(n, 1) * BATCH)).bit_length(), self.log_slots)

    @property
    def stages(self) -> int:
        return self.space.depth

    @property
    def may_have_boxes(self) -> bool:
        return self.stages > 2 and bool(self.strides)


class Passes(Protocol):
    """The planner's work on every row or entry, in one memory. Both give the same bits.

    A row's *lanes* are the power of two that takes its outer entries in one batch, up to the slots.
    """

    def distances(self, sparsity: Sparsity, offsets: HostArray) -> HostArray:
        """How far these entries lie from the diagonal."""

    def trace(self, sparsity: Sparsity, strides: list[int]) -> tuple[Space, HostArray]:
        """The space of the plain graph, and that graph's ``longest``."""

    def longest(self, sparsity: Sparsity, space: Space) -> HostArray:
        """A graph's ``longest``, for a space that need not be this sparsity's own."""

    def section(self, graph: Graph, with_joins: bool) -> Section: ...

    def reversed_chains(self, graph: Graph, transpose: Sparsity) -> Chains: ...

    def boxes(self, space: Space, sides: tuple[int, int, int], numbers: HostArray | None) -> Array:
        """Each row's box as ``boxes_of`` gives it; or that box's number, if there are any."""

    def filled_boxes(self, space: Space, sides: tuple[int, int, int]) -> int:
        """How many boxes have a row."""

    def bands(
        self, graph: Graph, depth: int
    ) -> tuple[HostArray, Callable[[HostArray, int], Array]]:
        """Sort the rows into bands of so many stages, and count the lanes before each band.

        There are ``stages // depth + 2`` of those counts. Given an origin for each band and a
        room, the function gives each row's cell: (the lanes before its chain + origin) // room.
        """

    def runs(self, graph: Graph, cell: Array | None) -> tuple[Order, Runs]:
        """The order of a tiled plan, and its runs. None is one cell."""

    def lay_out(
        self, graph: Graph, cut: Cut, renamed: Array | None, levels: Array | None
    ) -> tuple[Arrays, Array, Array]:
        """A plan's arrays, with each row i as renamed[i]; its values' sources; and the levels.

        A GPU's lie outside the pool. Other streams may read them once this one has been waited for.
        """


def plain_graph(sparsity: Sparsity, columns: int, passes: Passes) -> Graph:
    strides = find_strides(sparsity, passes.distances)
    space, longest = passes.trace(sparsity, strides)
    return Graph(passes, sparsity, strides, space, (WARP // columns).bit_length() - 1, longest)


def reversed_graph(graph: Graph, transpose: Sparsity, is_shallow: bool) -> Graph:
    """The graph of a triangle's transpose, with the same chains and stages in reverse."""
    passes, space = graph.passes, graph.space
    longest = passes.longest(transpose, space)[::-1] if is_shallow else None
    chains = passes.reversed_chains(graph, transpose) if graph.chained else None
    return Graph(passes, transpose, [], space, graph.log_slots, longest, chains, is_reversed=True)
