"""The orders in which a matrix can be factorised. This finds them on the host."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._data.arrays import to_host
from .._data.progress import announce
from .._data.validation import as_permutation
from .._solve.reading import Source
from .._types import ArrayLike, HostArray
from ..kernels.cpu import minimum_degree
from ..kernels.cpu.jit import import_late
from .budget import Budget
from .colouring import COLOURINGS, coloured_on_host

_LONG_ROW = 256
_LONG_LIST, _LONG_RATIO = 64, 8  # A list is long above so many entries, and so many times the mean.
# Minimum degree may take so many products for each entry and vertex, or these many if that is more.
AMD_WORK_RATIO, AMD_WORK_FLOOR = 300, 10**8


def _reverse_cuthill_mckee(graph: sp.csr_array) -> HostArray:
    """SciPy's order. It sorts neighbours by insertion, so those of a hub are sorted beforehand."""
    announce(graph.nnz, "finding the rcm ordering")
    lengths = np.diff(graph.indptr)
    if (hubs := np.flatnonzero(lengths > _LONG_ROW)).size:
        graph, degrees = graph.copy(), lengths + graph.diagonal()  # As SciPy counts them.
        for hub in hubs:
            neighbours = graph.indices[graph.indptr[hub] : graph.indptr[hub + 1]]
            neighbours[:] = neighbours[np.argsort(degrees[neighbours], kind="stable")]
    csgraph = import_late("scipy.sparse.csgraph")
    return csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True).astype(np.int32)


class Elimination(NamedTuple):
    """An order, and the size of the exact Cholesky factor that it gives. Hubs count as full."""

    order: HostArray
    entries: float
    products: float

    @classmethod
    def of(cls, order: HostArray, counts: HostArray, below: HostArray) -> "Elimination":
        """For groups of so many columns, each with so many entries below its own block."""
        low, high = below.astype(float), (below + counts).astype(float)
        return cls(order, ((high**2 - low**2 + counts) / 2).sum(), ((high**3 - low**3) / 6).sum())


def by_minimum_degree(graph: sp.csr_array, budget: Budget) -> Elimination:
    """A hub would be in nearly every clique, so it is left out, and comes last.

    A graph with no small separators ends in a core that fills in whatever its order, and that would
    take quadratic work. So past a bound on the work, the vertices that are left go by their degree.
    """
    announce(graph.nnz, "finding the amd ordering")
    n, half = graph.shape[0], sp.tril(graph, -1, "csr")
    graph = half + half.T
    starts, lengths = graph.indptr.astype(np.int64), np.diff(graph.indptr)
    is_hub = lengths > 10 * np.sqrt(n)
    table = np.zeros((minimum_degree.FIELDS, n + 1), np.int32)
    table[minimum_degree.PARENT :] = minimum_degree.NONE
    table[minimum_degree.WEIGHT, :n], table[minimum_degree.LENGTH, :n] = ~is_hub, lengths
    table[minimum_degree.DEGREE, :n] = graph @ (~is_hub).astype(np.int32)
    lists, pool = graph.indices.astype(np.int32), np.empty(2 * graph.nnz + n, np.int32)
    long = max(_LONG_LIST, _LONG_RATIO * graph.nnz // n)
    arguments = long, starts, lists, table, np.empty(n, np.int64), pool
    most = max(AMD_WORK_RATIO * (graph.nnz + n), AMD_WORK_FLOOR)
    (pivots, *_), _ = budget.run(minimum_degree.eliminate, (0, 0, 0, 0), *arguments, most=most)
    core = np.flatnonzero(table[minimum_degree.WEIGHT])
    core = core[table[minimum_degree.DEGREE, core].argsort(kind="stable")]
    table[minimum_degree.COUNT, core] = table[minimum_degree.WEIGHT, core]
    table[minimum_degree.PIVOTS, pivots : pivots + len(core)] = core
    order = np.empty(n, np.int32)
    count = minimum_degree.number(table, pivots + len(core), np.zeros(n + 1, np.int32), order)
    order[count:] = np.flatnonzero(is_hub)
    fields = minimum_degree.COUNT, minimum_degree.DEGREE
    counts, below = (table[field, table[minimum_degree.PIVOTS, :pivots]] for field in fields)
    return Elimination.of(order, np.r_[counts, n - counts.sum()], np.r_[below + n - count, 0])


_FOR_LESS_FILL = {
    "rcm": _reverse_cuthill_mckee,
    "amd": lambda graph: by_minimum_degree(graph, Budget()).order,
}
ORDERINGS = *_FOR_LESS_FILL, *COLOURINGS


def as_ordering(ordering: str | ArrayLike | None, n: int) -> str | HostArray | None:
    remedy = f"pass None, {str(ORDERINGS)[1:-1]} or an array that holds each row's number once"
    if isinstance(ordering, str) and ordering not in ORDERINGS:
        raise ValueError(f"ordering={ordering!r} is not known; {remedy}")
    if ordering is None or isinstance(ordering, str):
        return ordering
    return as_permutation(ordering, n, "ordering", remedy)


def pattern_of(matrix: Source | sp.csr_array) -> sp.csr_array:
    """The positions of CSR, on the host and with values that are all True."""
    arrays = np.ones(len(matrix.indices), bool), to_host(matrix.indices), to_host(matrix.indptr)
    return sp.csr_array(arrays, shape=(len(matrix.indptr) - 1,) * 2)


def order_of(
    ordering: str | HostArray | None, pattern: sp.csr_array, symmetric: bool
) -> HostArray | None:
    """The order that ``as_ordering`` names, for canonical CSR whose values are all True."""
    if not isinstance(ordering, str):
        return ordering
    if not pattern.shape[0]:
        return np.empty(0, np.int32)
    if ordering in COLOURINGS:
        announce(pattern.nnz, "finding the %s ordering", ordering)
        return coloured_on_host(pattern, symmetric, by_blocks=ordering == "blocks")
    graph = pattern if symmetric else pattern + pattern.T
    return _FOR_LESS_FILL[ordering](graph)
