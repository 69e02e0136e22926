"""The search for chains. It is sequential, so it runs on the host."""

from functools import partial

import numpy as np

from ...._data.arrays import like, moved, to_host
from ...._data.indexing import taken
from ...._types import Array
from ....kernels.cpu.intrinsics import word
from ....kernels.cpu.jit import kernel
from ....kernels.cpu.ordering import dependency_order, off_diagonal, sorted_by
from ...boxes import find_space
from .graph import Chains, Graph
from .layout import TILE_ENTRIES, WARP

LONGEST_CHAINED_ROW = TILE_ENTRIES // WARP  # So that any chain fits a tile.
RARE_PER_MILLE = 15


@kernel
def _search(
    indptr: Array,
    indices: Array,
    lower: bool,
    levels: Array,
    head: Array,
    successor: Array,
    stage: Array,
    outer: Array,
) -> None:
    """Append each row to the chain of its latest dependency, unless that would hold the chain up.

    So its other dependencies must come before the chain's head: in level, in stage, and in the
    order of their own heads, which thereby stays a dependency order. The last four arrays are by
    row: the first of its chain; the next, or -1; its stage; and its entries, less its links.
    """
    n = head.size
    for turn in range(n):
        row = turn if lower else n - 1 - turn
        begin, end = off_diagonal(indptr, row, lower)
        level, latest, own_stage = word(levels, row), row, 0
        for at in range(begin, end):
            other = word(indices, at)
            own_stage = max(own_stage, word(stage, other) + 1)
            if word(levels, other) == level - 1:
                latest = other
        head[row], stage[row], successor[row] = row, own_stage, -1
        first = word(head, latest)
        longest = max(end - begin, word(outer, first))
        if latest == row or word(successor, latest) >= 0 or longest > LONGEST_CHAINED_ROW:
            continue
        links, joins = 0, level - word(levels, first) < WARP
        for at in range(begin, end):
            other = word(indices, at)
            if word(head, other) == first:
                links += 1
            elif (
                word(levels, other) >= word(levels, first)
                or word(stage, other) >= word(stage, first)
                or (word(head, other) < first) != lower
            ):
                joins = False
                break
        if joins:
            head[row], stage[row], successor[latest] = first, stage[first], row
            outer[row] -= links


def _is_promising(plain: Graph, most_stages: float) -> bool:
    """Whether chains may leave few stages. A row that needs two of the level before must start one.

    So such rows have to be absent from most levels, or be rare in the average level.
    """
    sizes, joins = plain.section.sizes, plain.section.joins
    if sizes is None or joins is None:
        return False
    if 1 + np.count_nonzero(joins) <= most_stages:
        return True
    return int((1000 * joins.astype(np.int64) // sizes).sum()) <= RARE_PER_MILLE * plain.stages


def chained_graph(plain: Graph, most_stages: float) -> Graph | None:
    """None if chains leave more stages than that. The search is made only where it is promising."""
    if not _is_promising(plain, most_stages):
        return None
    sparsity, levels = plain.sparsity.on_host(), plain.space.levels
    n, outer = sparsity.n, sparsity.off_diagonal_counts()
    head, successor, stage = (np.empty_like(outer) for _ in range(3))
    _search(*sparsity.csr, to_host(levels), head, successor, stage, outer)
    if stage.max() + 1 > most_stages:
        return None
    rows = dependency_order(n, sparsity.lower)
    space = find_space(sparsity, plain.strides, stage, (rows[head[rows] == rows], successor))
    order, links = sorted_by(rows, taken(rows, head)), sparsity.nnz - n - int(outer.sum())
    space, chains = moved((space, Chains(order, head, outer, links)), partial(like, levels))
    chained = plain._replace(space=space, longest=None, chains=chains)
    return chained._replace(section=plain.passes.section(chained, with_joins=False))
