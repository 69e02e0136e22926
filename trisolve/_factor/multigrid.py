"""A rough solution of L x = b for a graph's Laplacian L, in work that is nearly linear.

It is multigrid by aggregation, with steps of flexible cg on every level, after Notay (2010).
"""

import numpy as np
import scipy.sparse as sp

from .._data.arrays import real_dot
from .._types import HostArray
from ..kernels.cpu.groups import pair_up
from .budget import Budget

_DAMPING = 0.7  # Of Jacobi's smoothing.
_FLAT = 1e-13  # With less curvature a direction is a constant, and only rounding errors are left.
_SET_UP_COST, _STEP_COST = 50, 12  # In products, for each edge and vertex of a level.


def _contracted(graph: sp.csr_array) -> tuple[sp.csr_array, HostArray]:
    """The graph of groups of about two vertices, and each vertex's group."""
    groups = np.full(graph.shape[0], -1, graph.indices.dtype)
    count, edges = pair_up(graph.indptr, graph.indices, graph.data, groups), graph.tocoo(copy=False)
    first, second = groups[edges.row], groups[edges.col]
    between = first != second
    ends = first[between], second[between]
    return sp.csr_array((edges.data[between], ends), (count, count)), groups


class Multigrid:
    """The levels for a symmetric graph with positive weights and no loops."""

    def __init__(self, graph: sp.csr_array, budget: Budget) -> None:
        self._graph, self._budget, self._size = graph, budget, graph.nnz + graph.shape[0]
        budget.spend(_SET_UP_COST * self._size)
        self._degrees = graph @ np.ones(graph.shape[0])
        self._smoother = _DAMPING / np.where(self._degrees > 0, self._degrees, np.inf)
        pairs, first = _contracted(graph)
        fours, second = _contracted(pairs)
        self._groups = second[first]
        self._coarser = Multigrid(fours, budget) if fours.nnz else None

    def _times(self, x: HostArray) -> HostArray:
        return self._degrees * x - self._graph @ x

    def _cycle(self, b: HostArray) -> HostArray:
        x = self._smoother * b
        if coarser := self._coarser:
            rest = np.bincount(self._groups, b - self._times(x))
            # Two steps on each level add up to linear work only if the levels shrink faster.
            x += coarser.solve(rest, 2 if 3 * coarser._size < self._size else 1)[self._groups]
        return x + self._smoother * (b - self._times(x))

    def solve(self, b: HostArray, steps: int) -> HostArray:
        """For a b that adds up to zero over each connected part of the graph."""
        x = direction = product = np.zeros_like(b)
        curvature = np.float64(1)
        for _ in range(steps):
            self._budget.spend(_STEP_COST * self._size)
            solved = self._cycle(b)
            direction = solved - real_dot(solved, product) / curvature * direction
            product = self._times(direction)
            curvature = real_dot(direction, product)
            if not curvature > _FLAT * real_dot(direction, self._degrees * direction):
                break
            length = real_dot(direction, b) / curvature
            x, b = x + length * direction, b - length * product
        return x
