"""Estimates of a matching's dual variables, from which its searches are short.

Along a flow the duals form a slope across the whole of A. Searches build such a slope one path at a
time, each with a pass over A; multigrid finds it at once. An estimate changes how much work the
matching takes, and never its cost.

Where a scaling makes A symmetric, that is the slope. Otherwise the first estimate fits
cost[i, j] = u[i] + v[j] by least squares. The later ones solve a smooth problem: row i is shared
among its columns in proportion to exp((v[j] - cost[i, j]) / temperature), and each column's shares
are to add up to 1. As it cools, that problem becomes the matching's own.
"""

from collections.abc import Iterator

import numpy as np
import scipy.sparse as sp

from .._data.sparsity import rows_of
from .._types import HostArray
from ..kernels.cpu.jit import import_late
from .budget import Budget
from .multigrid import Multigrid

_TEMPERATURES, _COOLING = 6, 4  # The first temperature is the error of the least squares.
_FIT_STEPS, _STEPS = 10, 6  # Of multigrid: for the least squares, and for a step of Newton's.
_NEWTON_STEPS, _HALVINGS = 6, 10
_SETTLED = 1e-4  # Newton's method ends once a step gains less than this for each row.
_STIFFENING = 0.075  # Times the weights; it gives a column with no share a finite step.
_SHARE_COST, _TREE_COST = 20, 40  # In products, for each entry.
_NO_VORTEX = 1e-6  # Far more than the rounding of the costs along a path.


def _solve(
    costs: sp.csr_array, weights: HostArray, b: HostArray, steps: int, budget: Budget
) -> HostArray:
    """The columns' part of the solution on the graph that joins each row to its columns."""
    half = sp.csr_array((weights, costs.indices, costs.indptr), costs.shape)
    none = sp.csr_array(costs.shape)
    graph = sp.block_array([[none, half], [half.T.tocsr(), none]], format="csr")
    return Multigrid(graph, budget).solve(b, steps)[costs.shape[0] :]


def _shares(costs: sp.csr_array, v: HostArray, temperature: float) -> tuple[float, HostArray]:
    """The convex function that the smooth problem minimises, and each entry's share of its row."""
    starts, lengths = costs.indptr[:-1], np.diff(costs.indptr)
    exponents = (v[costs.indices] - costs.data) / temperature
    largest = np.maximum.reduceat(exponents, starts)
    shares = np.exp(exponents - largest.repeat(lengths))
    sums = np.add.reduceat(shares, starts)
    return (largest + np.log(sums) - v / temperature).sum(), shares / sums.repeat(lengths)


def _settled(
    costs: sp.csr_array, weights: HostArray, v: HostArray, temperature: float, budget: Budget
) -> HostArray:
    """v after some steps of Newton's method, each halved until it gains."""
    n, (value, shares) = len(v), _shares(costs, v, temperature)
    for _ in range(_NEWTON_STEPS):
        lack = np.r_[np.zeros(n), 1 - np.bincount(costs.indices, shares, n)]
        step, before = (
            temperature * _solve(costs, shares + _STIFFENING * weights, lack, _STEPS, budget),
            value,
        )
        for _ in range(_HALVINGS):
            budget.spend(_SHARE_COST * costs.nnz)
            if (tried := _shares(costs, v + step, temperature))[0] < value:
                v, (value, shares) = v + step, tried
                break
            step /= 2
        if before - value < _SETTLED * n:
            break
    return v


def symmetrising(costs: sp.csr_array, budget: Budget) -> HostArray | None:
    """The duals v of the columns that make the costs symmetric, if there are such.

    There are for a flow without vortices. Unlike an estimate, they keep equal costs equal.
    """
    rows, n = rows_of(costs), costs.shape[0]
    if np.count_nonzero(rows == costs.indices) < n:  # The diagonal sets each column's level.
        return None
    budget.spend(_TREE_COST * costs.nnz)
    if not np.array_equal((mirrored := costs.T.tocsr()).indices, costs.indices):
        return None
    steps, root = (costs.data - mirrored.data) / 2, rows[costs.nnz // 2]
    parents = import_late("scipy.sparse.csgraph").breadth_first_order(costs, root)[1]
    slope, in_tree = np.zeros(n), parents[costs.indices] == rows
    slope[costs.indices[in_tree]] = steps[in_tree]
    parents = np.where(parents < 0, np.arange(n), parents)
    while ((ahead := parents[parents]) != parents).any():
        slope, parents = slope + slope[parents], ahead
    is_exact = (abs(slope[costs.indices] - slope[rows] - steps) < _NO_VORTEX).all()
    return slope + costs.diagonal() / 2 if is_exact else None


def estimates(costs: sp.csr_array, budget: Budget) -> Iterator[HostArray]:
    """Ever closer duals v of the columns, for costs with no empty row or column. Inf is none."""
    entries = costs.tocoo(copy=False)
    is_entry = entries.data < np.inf
    ends = entries.row[is_entry], entries.col[is_entry]
    costs = sp.csr_array((entries.data[is_entry], ends), costs.shape)
    n, rows, columns = costs.shape[0], rows_of(costs), costs.indices
    # A dense row or column would flatten the slope, unless all its entries together weigh little.
    weights = np.maximum(np.bincount(rows)[rows], np.bincount(columns)[columns]) ** -2.0
    weighted = weights * costs.data
    sums = np.r_[-np.bincount(rows, weighted, n), np.bincount(columns, weighted, n)]
    yield (v := _solve(costs, weights, sums, _FIT_STEPS, budget))
    errors = costs.data - v[columns]
    errors -= (np.bincount(rows, weights * errors) / np.bincount(rows, weights))[rows]
    temperature = np.sqrt(np.average(errors**2, weights=weights))
    for _ in range(_TEMPERATURES if temperature > 0 else 0):
        yield (v := _settled(costs, weights, v, temperature, budget))
        temperature /= _COOLING
