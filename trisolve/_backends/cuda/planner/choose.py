"""The candidates for a triangle's plan, and the choice among them."""

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple, Protocol, TypeVar

from ...._data.sparsity import Sparsity
from .cost import COSTS, Estimate, estimate
from .graph import Graph, chained_graph, plain_graph
from .layout import BLOCK_COLUMNS, CHAINED_TILE_ROWS, TILE_VALUES, WARP
from .steps import Cut, Limits, cut_steps, cut_tiles
from .tilings import TILINGS

WHOLE_CELLS_DIFFER = 0.8  # If they leave more than this share of the tiles, little changes.
WIDE_BLOCK = 64
BLOCKS_PAY = 1.25  # A plan for blocks has a longer path, by about this much or more.


class _Estimated(Protocol):
    @property
    def estimate(self) -> Estimate: ...


Planned = TypeVar("Planned", bound=_Estimated)


class Candidate(NamedTuple):
    tiling: str
    levels: int
    estimate: Estimate
    graph: Graph
    cut: Cut

    @property
    def time(self) -> float:
        """What candidates are compared by. One plan serves narrow and wide blocks alike."""
        if self.estimate.columns == 1:
            return self.estimate.time(1)
        return math.sqrt(self.estimate.time(BLOCK_COLUMNS) * self.estimate.time(WIDE_BLOCK))


def _cuts(graph: Graph, tiling: str, columns: int) -> Iterator[tuple[str, Cut]]:
    rows = CHAINED_TILE_ROWS if graph.chained else TILE_VALUES // columns
    limits = Limits(rows, (WARP // columns).bit_length() - 1, COSTS.lead(graph.chained))
    if (cells := TILINGS[tiling](graph, limits)) is None:
        return
    name, steps = f"chained {tiling}" if graph.chained else tiling, cut_steps(graph, *cells, limits)
    cut = cut_tiles(*steps, limits)
    yield name, cut
    if tiling != "levels" or columns > 1:
        # A cell that stays whole keeps its warps waiting for loads, but it saves hops and tiles.
        whole = cut_tiles(*steps, limits._replace(lead=0))
        if len(whole.tiles) < WHOLE_CELLS_DIFFER * len(cut.tiles):
            yield f"{name}, whole", whole


def _graphs(sparsity: Sparsity, columns: int) -> list[Graph]:
    """The plain graph comes last. Chains need all the lanes of a warp for their rows."""
    plain = plain_graph(sparsity)
    if columns == 1 and (chained := chained_graph(plain, COSTS.most_chained_stages(plain.stages))):
        return [chained, plain]
    return [plain]


def candidates(sparsity: Sparsity, columns: int) -> Iterator[Candidate]:
    graphs = _graphs(sparsity, columns)
    for graph, tiling in product(graphs, TILINGS):
        for name, cut in _cuts(graph, tiling, columns):
            yield Candidate(name, graphs[-1].stages, estimate(graph, cut, columns), graph, cut)


def choose(sparsity: Sparsity, columns: int) -> Candidate:
    """The candidate that the model finds fastest; of equals, the first.

    To save time, only the tiling that is best with chains is tried again without them.
    """
    graphs, tilings, best, time = _graphs(sparsity, columns), list(TILINGS), None, math.inf
    for graph in graphs:
        for tiling in tilings:
            if best and time <= best.estimate.floor(graph.stages):
                break
            for name, cut in _cuts(graph, tiling, columns):
                found = estimate(graph, cut, columns, limit=time)
                candidate = Candidate(name, graphs[-1].stages, found, graph, cut)
                if candidate.time < time:
                    best, time, winner = candidate, candidate.time, tiling
        tilings = [winner]
    assert best is not None  # Any graph has levels.
    return best


def for_columns(planned: Callable[[int], Planned], k: int) -> Planned:
    """The plan for k right-hand sides; ``planned`` gives the one that takes so many at a time.

    While the critical path sets the time, columns run side by side on the plan for one, which has
    the shortest path. Once their bulk does, a plan for blocks reads the matrix less often.
    """
    single = planned(1)
    if k <= BLOCK_COLUMNS // 2 or single.estimate.bulk(k) <= BLOCKS_PAY * single.estimate.path:
        return single
    return min(single, planned(BLOCK_COLUMNS), key=lambda plan: plan.estimate.time(k))
