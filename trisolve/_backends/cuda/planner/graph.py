"""A triangle as a graph of chains, sorted into stages.

A *chain* is up to a warp of rows, each needing the one before it. A chain's *stage* is the length
of the longest path of chains that ends in it, so chains of one stage are independent. In the plain
graph each row is a chain of its own, and stages are the usual levels.
"""

from typing import NamedTuple

import numpy as np

from ...._data.sparsity import Sparsity
from ...._types import Array
from ....kernels.cpu.intrinsics import word
from ....kernels.cpu.jit import kernel
from ....kernels.cpu.ordering import dependency_order, levels_of, off_diagonal
from .layout import BATCH, TILE_ENTRIES, WARP

LONGEST_CHAINED_ROW = TILE_ENTRIES // WARP  # So that any chain fits a tile.


class Graph(NamedTuple):
    indptr: Array
    indices: Array
    lower: bool
    heads: Array  # Each chain's first row, in dependency order.
    successor: Array  # By row: the next of its chain, or -1.
    stage: Array  # By row.
    outer: Array  # By row: its entries in the columns of other chains.
    log_lanes: Array  # By row: log2 of the lanes that take those in one batch, up to a warp.
    stages: int

    @property
    def chained(self) -> bool:
        return len(self.heads) < len(self.stage)


@kernel
def _find_chains(plain: Graph, head: Array, successor: Array, stage: Array, outer: Array) -> None:
    """Append each row to the chain of its latest dependency, unless that would hold the chain up.

    So its other dependencies must come before the chain's head: in level, in stage, and in the
    order of their own heads, which thereby stays a dependency order.
    """
    n, indices, levels = head.size, plain.indices, plain.stage
    for turn in range(n):
        row = turn if plain.lower else n - 1 - turn
        begin, end = off_diagonal(plain.indptr, row, plain.lower)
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
                or (word(head, other) < first) != plain.lower
            ):
                joins = False
                break
        if joins:
            head[row], stage[row], successor[latest] = first, stage[first], row
            outer[row] -= links


@kernel
def _find_lanes(outer: Array, log_lanes: Array) -> None:
    for row in range(outer.size):
        doublings = 0
        for lanes in 1, 2, 4, 8, 16:
            doublings += outer[row] > lanes * BATCH
        log_lanes[row] = doublings


def _graph(
    of: Sparsity | Graph, heads: Array, successor: Array, stage: Array, outer: Array
) -> Graph:
    log_lanes, stages = np.empty(len(outer), np.int8), int(stage.max(initial=-1)) + 1
    _find_lanes(outer, log_lanes)
    return Graph(of.indptr, of.indices, of.lower, heads, successor, stage, outer, log_lanes, stages)


def plain_graph(sparsity: Sparsity) -> Graph:
    n, indptr = sparsity.n, sparsity.indptr
    levels, outer = levels_of(*sparsity.csr, n), np.empty(n, np.int32)
    np.subtract(indptr[1:], indptr[:-1], out=outer, casting="unsafe")
    outer -= 1
    heads, successor = dependency_order(n, sparsity.lower), np.full(n, -1, np.int32)
    return _graph(sparsity, heads, successor, levels, outer)


def chained_graph(plain: Graph, most_stages: float) -> Graph | None:
    """None if chains leave more stages than that."""
    head, successor, stage = (np.empty_like(plain.stage) for _ in range(3))
    outer = plain.outer.copy()
    _find_chains(plain, head, successor, stage, outer)
    if stage.max(initial=0) + 1 > most_stages:
        return None
    heads = plain.heads[head[plain.heads] == plain.heads]
    return _graph(plain, heads, successor, stage, outer)
