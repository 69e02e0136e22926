"""The candidates for a triangle's plan, and the choice among them."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, TypeVar

from ...._data.sparsity import Sparsity
from ...boxes import Space
from .chains import LONGEST_CHAINED_ROW, chained_graph
from .cost import COSTS, LAUNCH, TIE, Costs, Estimate, estimate, estimate_shallow
from .graph import Graph, Passes, plain_graph, reversed_graph
from .layout import (
    BATCH,
    BLOCK_COLUMNS,
    CHAINED_TILE_ROWS,
    GROUP_COLUMNS,
    SHALLOW_LEVELS,
    THREADS,
    TILE_ENTRIES,
    TILE_VALUES,
    Cut,
    Runs,
)
from .steps import Limits, cut_steps, cut_tiles
from .tilings import TILINGS, Cells, worth_trying

WHOLE_CELLS_DIFFER = 0.95  # If they leave more than this share of the tiles, little changes.
MANY_GROUPS = 8
# The stages that pass while a warp loads a step's entries, without chains and with them.
LEAD = {False: 5, True: 2}
CHAINS_PAY = 3  # A stage of chains has two waits and a round, so it must replace this many levels.
GRID_SLACK = 2.5  # Boxes that fit a grid come this near to the floor, and no tiling does better.
NARROW_LANES = 8  # Steps with fewer at work would leave many idle in a plan for BLOCK_COLUMNS too.
BLOCKS_PAY = 1.25  # A plan for wide blocks has a longer path, by about this much or more.
# A transpose has the same depth and entries, so its best plan takes about as long as the other's.
REVERSAL_SLACK = 1.25


class _Estimated(Protocol):
    @property
    def estimate(self) -> Estimate: ...


Planned = TypeVar("Planned", bound=_Estimated)


class Candidate(NamedTuple):
    tiling: str
    space: Space  # That of the plain graph; in a reversed candidate, of the other triangle.
    estimate: Estimate
    graph: Graph
    cut: Cut
    cells: Cells

    def is_good_enough(self, stages: int) -> bool:
        """Whether to try no further tiling of a graph with so many stages."""
        slack = GRID_SLACK if self.cells.fit_a_grid and stages == self.graph.stages else 1
        return self.estimate.time(self.estimate.columns) <= slack * self.estimate.floor(stages)

    @property
    def time(self) -> float:
        """What candidates are compared by. The widest plans serve one group and many alike."""
        columns, time = self.estimate.columns, self.estimate.time
        if columns < BLOCK_COLUMNS:
            return time(columns)
        return math.sqrt(time(columns) * time(MANY_GROUPS * columns))


def tiled(
    graph: Graph, tiling: str, columns: int, cells: Cells | None = None
) -> Iterator[tuple[str, Runs, Cut, Cells]]:
    """A tiling's cuts, each with its name, its runs and its cells, which may be given."""
    rows = CHAINED_TILE_ROWS if graph.chained else TILE_VALUES // columns
    limits = Limits(rows, LEAD[graph.chained], graph.sparsity.nnz > TILE_ENTRIES)
    if (cells := cells or TILINGS[tiling](graph, limits)) is None:
        return
    name = "chained " * graph.chained + tiling
    by_place, runs = graph.passes.runs(graph, cells.cell)
    cut = cut_tiles(by_place, steps := cut_steps(runs, graph.log_slots), limits)
    yield name, runs, cut, cells
    if tiling != "levels" or columns > 1:
        # A cell that stays whole keeps its warps waiting for loads, but it saves hops and tiles.
        whole = cut_tiles(by_place, steps, limits._replace(lead=0))
        if len(whole.tiles) < WHOLE_CELLS_DIFFER * len(cut.tiles):
            yield f"{name}, whole", runs, whole, cells


def tiled_candidates(
    graph: Graph, tiling: str, space: Space, columns: int, cells: Cells | None = None
) -> list[Candidate]:
    """Those with whole cells come first."""
    return [
        Candidate(name, space, estimate(runs, cut, graph.sparsity.nnz, columns), graph, cut, own)
        for name, runs, cut, own in tiled(graph, tiling, columns, cells)
    ][::-1]


def shallow(plain: Graph, columns: int, costs: Costs = COSTS) -> Candidate:
    """The plan with no tiles. Each row gets the lanes that take an average one in one batch."""
    nnz, log_lanes, longest = plain.sparsity.nnz, plain.typical_log_lanes, plain.longest
    assert longest is not None
    cut = Cut.shallow(plain.sparsity.n, log_lanes)
    found = estimate_shallow(cut, -(-longest // (BATCH << log_lanes)), nnz, columns, costs)
    return Candidate("shallow", plain.space, found, plain, cut, Cells(None))


def may_be_shallow(plain: Graph, columns: int) -> bool:
    """Whether there are few levels, and the average one fills a block."""
    fills_blocks = plain.sparsity.n * columns >= THREADS * max(plain.stages, 1)
    return fills_blocks and plain.stages <= SHALLOW_LEVELS and plain.sparsity.nnz <= TILE_ENTRIES


def graphs(plain: Graph, columns: int) -> list[Graph]:
    """The plain graph comes last. Chains need all the lanes of a warp for their rows."""
    most_stages = plain.stages / CHAINS_PAY
    plain = plain._replace(section=plain.passes.section(plain, columns == 1 and most_stages >= 1))
    return [chained, plain] if (chained := chained_graph(plain, most_stages)) else [plain]


def choose(sparsity: Sparsity, columns: int, passes: Passes) -> Candidate:
    """The candidate that the model finds fastest; of equals, the first tiling, with whole cells.

    To save time, no tiles are tried if a shallow plan's hops hide behind its bulk or its launch.
    After chains, only one tiling is tried without them; and boxes only if they were the best.
    """
    plain, best = plain_graph(sparsity, columns, passes), None
    if may_be_shallow(plain, columns):
        best = shallow(plain, columns)
        if best.estimate.path <= max(best.estimate.bulk(columns), LAUNCH):
            return best
    for graph in graphs(plain, columns):
        chained = best.tiling if best and best.graph.chained else None
        for tiling in worth_trying(graph)[bool(chained and "boxes" not in chained) :]:
            if best and best.is_good_enough(graph.stages):
                break
            for candidate in (found := tiled_candidates(graph, tiling, plain.space, columns)):
                if best is None or candidate.time < best.time:
                    best = candidate
            if chained and found:
                break
    assert best is not None  # Any graph has levels.
    return best


def reversed_candidate(given: Candidate, transpose: Sparsity) -> Candidate | None:
    """The same cells and stages in reverse, for a triangle's transpose; None if they suit it badly.

    That is where its rows are far longer than the triangle's own.
    """
    graph = reversed_graph(given.graph, transpose, given.cut.is_shallow)
    columns, may_be_too_long = given.estimate.columns, transpose.n > LONGEST_CHAINED_ROW
    if given.cut.is_shallow:
        found = [shallow(graph, columns)]
    elif graph.chains and may_be_too_long and graph.chains.outer.max() > LONGEST_CHAINED_ROW:
        return None
    else:
        tiling = next(name for name in TILINGS if name in given.tiling)
        found = tiled_candidates(graph, tiling, given.space, columns, Cells(given.cells.cell))
    best = min(found, key=lambda candidate: candidate.time)
    return best if best.time <= REVERSAL_SLACK * given.time else None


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
