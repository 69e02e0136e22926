"""Orders of the unknowns. A method then factorises A[order][:, order], and knows no more of it."""

from typing import Any

import numpy as np

from .._data.validation import as_permutation
from .._types import HostArray
from ..kernels.cpu import symbolic
from ..kernels.cpu.jit import import_late
from ..kernels.cpu.ordering import sorted_by

_LONG_ROW = 256


def _reverse_cuthill_mckee(graph: Any) -> HostArray:
    """SciPy sorts a vertex's neighbours by insertion, so those of a hub are sorted beforehand."""
    lengths = np.diff(graph.indptr)
    if (hubs := np.flatnonzero(lengths > _LONG_ROW)).size:
        degrees = lengths + graph.diagonal()  # As SciPy counts them.
        for hub in hubs:
            neighbours = graph.indices[graph.indptr[hub] : graph.indptr[hub + 1]]
            neighbours[:] = neighbours[np.argsort(degrees[neighbours], kind="stable")]
    csgraph = import_late("scipy.sparse.csgraph")
    return csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True).astype(np.int32)


def _multicolor(graph: Any) -> HostArray:
    n = graph.shape[0]
    colours = np.empty(n, np.int32)
    symbolic.colour(graph.indptr, graph.indices, colours, np.full(n + 1, -1, np.int32))
    return sorted_by(np.arange(n, dtype=np.int32), colours)


ORDERINGS = {"rcm": _reverse_cuthill_mckee, "multicolor": _multicolor}


def as_ordering(ordering: Any, n: int) -> str | HostArray | None:
    remedy = "pass None, 'rcm', 'multicolor' or an array that holds each row's number once"
    if isinstance(ordering, str) and ordering not in ORDERINGS:
        raise ValueError(f"ordering={ordering!r} is not known; {remedy}")
    if ordering is None or isinstance(ordering, str):
        return ordering
    return as_permutation(ordering, n, "ordering", remedy)


def order_of(ordering: str | HostArray | None, pattern: Any, symmetric: bool) -> HostArray | None:
    """For a result of ``as_ordering``, and canonical CSR whose values are all True.

    A ``symmetric`` pattern may be left with unsorted rows.
    """
    if not isinstance(ordering, str):
        return ordering
    if not pattern.shape[0]:
        return np.empty(0, np.int32)
    return ORDERINGS[ordering](pattern if symmetric else pattern + pattern.T)
