"""The candidates for a triangle's plan, and the choice among them."""

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple, Protocol, TypeVar

from ...._data.sparsity import Sparsity
from .cost import COSTS, Estimate, estimate
from .graph import Graph, chained_graph, plain_graph
from .layout import BLOCK_COLUMNS, CHAINED_TILE_ROWS, GROUP_COLUMNS, TILE_VALUES, WARP
from .steps import Cut, Limits, cut_steps, cut_tiles
from .tilings import TILINGS

WHOLE_CELLS_DIFFER = 0.8  # If they leave more than this share of the tiles, little changes.
MANY_GROUPS = 8
NARROW_LANES = 8  # Steps with fewer at work would leave many idle in a plan for BLOCK_COLUMNS too.
BLOCKS_PAY = 1.25  # A plan for wide blocks has a longer path, by about this much or more.
# Times this close count as equal. The model lets the path and the bulk overlap perfectly, on a
# large GPU, so it flatters the plan whose bulk is the greater.
TIE = 1.1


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
        """What candidates are compared by. The widest plans serve one group and many alike."""
        columns, time = self.estimate.columns, self.estimate.time
        if columns < BLOCK_COLUMNS:
            return time(columns)
        return math.sqrt(time(columns) * time(MANY_GROUPS * columns))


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


def for_columns(planned: Callable[[int], Planned], k: int, items: int = 1) -> Planned:
    """The plan for k right-hand sides of each item; ``planned`` gives one by its group's columns.

    While the critical path sets the time, they run side by side on the plan for one, which has the
    shortest path. Once their bulk does, lanes across them read the plan less often, and fill warps
    that the levels are too narrow for.
    """
    single = planned(1)
    least_bulk = single.estimate.path * (BLOCKS_PAY if k > BLOCK_COLUMNS // 2 else 1 / TIE)
    if k * items == 1 or single.estimate.bulk(k, items) <= least_bulk:
        return single
    narrow = single.estimate.lanes < NARROW_LANES
    wanted = min(k * items, GROUP_COLUMNS[-1] if narrow else BLOCK_COLUMNS)
    grouped = planned(next(columns for columns in GROUP_COLUMNS if columns >= wanted))
    wins = grouped.estimate.time(k, items) <= TIE * single.estimate.time(k, items)
    return grouped if wins else single
