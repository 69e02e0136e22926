"""A triangle as a graph of chains, sorted into stages.

A *chain* is up to a warp of rows, each needing the one before it. A chain's *stage* is the length
of the longest path of chains that ends in it, so chains of one stage are independent. In the plain
graph each row is a chain of its own, and stages are the usual levels.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from ...._data.arrays import array_module, like, moved, to_host
from ...._data.indexing import counts_of, stable_order, taken
from ...._data.sparsity import Sparsity, rows_of
from ...._types import Array
from ....kernels.cpu.ordering import dependency_order
from ...boxes import Space, find_space, find_strides
from .chains import find_chains
from .layout import BATCH, WARP

SpaceFinder: TypeAlias = Callable[[Sparsity, list[int]], Space]  # As ``find_space``.
RARE_PER_MILLE = 15


class Graph(NamedTuple):
    """Its arrays lie where the sparsity's do."""

    sparsity: Sparsity
    entry_rows: Array
    strides: list[int]
    space: Space  # Its first coordinate is the stage.
    order: Array  # The rows chain by chain, in dependency order.
    head: Array | None  # By row: the first of its chain. None in the plain graph.
    outer: Array  # By row: its entries in the columns of other chains.
    longest: int  # The most of those.
    log_slots: int  # Of the lanes that a warp has for each column.
    log_lanes: Array  # By row: log2 of the lanes that take those in one batch, up to the slots.

    @property
    def chained(self) -> bool:
        return self.head is not None

    @property
    def typical_log_lanes(self) -> int:
        """Of the lanes that take the average row's entries in one batch."""
        n, nnz = self.sparsity.n, self.sparsity.nnz
        return min((max(nnz - n - 1, 0) // (max(n, 1) * BATCH)).bit_length(), self.log_slots)

    @property
    def stage(self) -> Array:
        return self.space.levels

    @property
    def stages(self) -> int:
        return self.space.depth


def _log_lanes(outer: Array, log_slots: int) -> Array:
    most = like(outer, BATCH << np.arange(log_slots, dtype=np.int32))
    return array_module(outer).searchsorted(most, outer).astype(np.int32)


def plain_graph(sparsity: Sparsity, columns: int, space_finder: SpaceFinder) -> Graph:
    xp, n, strides = array_module(sparsity.indices), sparsity.n, find_strides(sparsity)
    order = dependency_order(n, sparsity.lower, xp)
    outer, log_slots = sparsity.off_diagonal_counts(), (WARP // columns).bit_length() - 1
    space, lanes = space_finder(sparsity, strides), _log_lanes(outer, log_slots)
    longest, rows = int(outer.max()) if n else 0, rows_of(sparsity)
    return Graph(sparsity, rows, strides, space, order, None, outer, longest, log_slots, lanes)


def reversed_graph(graph: Graph, transpose: Sparsity) -> Graph:
    """The graph of a triangle's transpose, with the same chains and stages in reverse."""
    rows, outer, head = rows_of(transpose), transpose.off_diagonal_counts(), graph.head
    if head is not None:
        xp, in_chain = array_module(head), taken(head, rows) == taken(head, transpose.indices)
        xp.add.at(outer := outer + 1, rows, -in_chain.astype(np.int32))  # The diagonal is in it.
        later = xp.minimum if transpose.lower else xp.maximum
        later.at(tails := head.copy(), head, xp.arange(transpose.n, dtype=np.int32))
        head = taken(tails, head)
    space = Space((graph.stages - 1 - graph.stage,), [graph.stages])
    order, longest = graph.order[::-1].copy(), int(outer.max()) if transpose.n else 0
    lanes = _log_lanes(outer, graph.log_slots)
    return Graph(transpose, rows, [], space, order, head, outer, longest, graph.log_slots, lanes)


def _is_promising(plain: Graph, most_stages: float) -> bool:
    """Whether chains may leave few stages. A row that needs two of the level before must start one.

    So such rows have to be absent from most levels, or be rare in the average level.
    """
    xp, level, rows = array_module(plain.stage), plain.stage, plain.entry_rows
    is_next = taken(level, rows) - taken(level, plain.sparsity.indices) == 1
    xp.add.at(needs := xp.zeros(len(level), np.int32), rows, is_next.astype(np.int32))
    xp.add.at(joins := xp.zeros(plain.stages, np.int32), level, (needs > 1).astype(np.int32))
    if 1 + int(xp.count_nonzero(joins)) <= most_stages:
        return True
    # In integers, so that no order of summation decides.
    per_mille = xp.multiply(joins, 1000, dtype=np.int64) // counts_of(level, plain.stages)
    return int(per_mille.sum()) <= RARE_PER_MILLE * plain.stages


def chained_graph(plain: Graph, most_stages: float) -> Graph | None:
    """None if chains leave more stages than that. The search is made only where it is promising."""
    if most_stages < 1 or not _is_promising(plain, most_stages):
        return None
    sparsity, move = plain.sparsity.on_host(), partial(like, plain.stage)
    head, successor, stage, outer = find_chains(sparsity, to_host(plain.stage))
    if stage.max() + 1 > most_stages:
        return None
    rows = dependency_order(sparsity.n, sparsity.lower)
    space = find_space(sparsity, plain.strides, stage, (rows[head[rows] == rows], successor))
    head, outer, longest = move(head), move(outer), int(outer.max())
    order = taken(plain.order, stable_order(taken(plain.order, taken(head, plain.order))))
    lanes = _log_lanes(outer, plain.log_slots)
    return plain._replace(
        space=moved(space, move),
        order=order,
        head=head,
        outer=outer,
        longest=longest,
        log_lanes=lanes,
    )
