"""Maps from the entries as a caller lists them to those of a triangle or of a plan."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._types import Array, HostArray
from ..kernels.cpu import triangles
from ..kernels.cpu.gather import FIRST_SUM, ONE, ZERO, gather
from .sparsity import Sparsity, inverted


class EntryMap(NamedTuple):
    """Where each value comes from. Its arrays have one dtype. The identity is no map: None.

    A source is an offset into the caller's values, or ``ZERO``, or ``ONE``, or ``FIRST_SUM - s``
    for the sum of the duplicates at ``members[starts[s] : starts[s + 1]]``.
    """

    sources: Array
    starts: Array | None = None
    members: Array | None = None

    def moved(self, move: Callable[[HostArray], Array]) -> "EntryMap":
        return EntryMap(move(self.sources), *(a if a is None else move(a) for a in self[1:]))


def looked_up(first: HostArray | None, sources: HostArray | None) -> HostArray | None:
    """first[sources], where ``ZERO`` stays ``ZERO`` and None is the identity."""
    if first is None or sources is None:
        return sources if first is None else first
    found = np.empty(len(sources), first.dtype)
    gather(first[None], sources, None, None, np.array([ZERO], first.dtype), found[None])
    return found


def composed(first: EntryMap | None, sources: HostArray | None) -> EntryMap | None:
    """The map that takes ``sources`` from the result of another."""
    if first is None:
        return None if sources is None else EntryMap(sources)
    return EntryMap(looked_up(first.sources, sources), *first[1:])


def spread(entries: EntryMap, offsets: HostArray | None) -> EntryMap:
    """The same map for values that lie at these offsets among others."""
    if offsets is None:
        return entries
    offsets = offsets.astype(sp.get_index_dtype(maxval=offsets.max(initial=0) - FIRST_SUM))
    sources, starts, members = entries.moved(lambda array: array.astype(offsets.dtype))
    sources[sources >= 0] = offsets[sources[sources >= 0]]
    return EntryMap(sources, starts, None if members is None else offsets[members])


def _summing_order(rows: HostArray, columns: HostArray) -> HostArray:
    """The entries as ``canonical`` adds them up, so that both ways give the same bits.

    SciPy groups them by rows, and then sorts each row in a way that is not stable.
    """
    order, indptr = np.argsort(rows, kind="stable"), np.r_[0, np.cumsum(np.bincount(rows))]
    matrix = sp.csr_array((order, columns[order], indptr))
    matrix.sort_indices()
    return matrix.data


def _collected(
    chosen: HostArray, targets: HostArray, size: int, rows: HostArray, columns: HostArray
) -> EntryMap:
    """Result t is the sum of the chosen entries whose target is t. Only those have a target."""
    offsets = np.flatnonzero(chosen)
    dtype = sp.get_index_dtype(maxval=offsets.max(initial=0) - FIRST_SUM)
    sources, counts = np.full(size, ZERO, dtype), np.bincount(targets, minlength=size)
    sources[targets] = offsets
    if not (sums := np.flatnonzero(counts > 1)).size:
        return EntryMap(sources)
    sources[sums] = FIRST_SUM - np.arange(len(sums))
    repeated = counts[targets] > 1
    members, turns = offsets[repeated], inverted(_summing_order(rows, columns))
    members = members[np.lexsort((turns[members], targets[repeated]))]
    return EntryMap(sources, np.r_[0, np.cumsum(counts[sums])].astype(dtype), members.astype(dtype))


def map_onto(
    pattern: Sparsity | sp.csr_array, rows: HostArray, columns: HostArray, unit: bool = False
) -> tuple[EntryMap, HostArray]:
    """The map from these entries of A to a pattern's, and a mask of those that the pattern lacks.

    Its other entries get zeros. With ``unit``, the diagonal of a triangle gets ones.
    """
    targets, at = np.empty(len(rows), np.int64), (rows, columns)
    if isinstance(pattern, Sparsity) and pattern.permutation:
        at = pattern.permutation.rank[rows], pattern.permutation.rank[columns]
    triangles.locate(pattern.indptr, pattern.indices, *at, targets)
    inside = (targets >= 0) & (rows != columns) if unit else targets >= 0
    entries = _collected(inside, targets[inside], len(pattern.indices), rows, columns)
    if unit:
        entries.sources[pattern.diagonal_offsets] = ONE
    return entries, targets < 0


def map_to_positions(
    chosen: HostArray, rows: HostArray, columns: HostArray
) -> tuple[EntryMap, HostArray]:
    """The map from the chosen entries to their distinct positions, and those as (row, column)."""
    keys = rows[chosen].astype(np.int64) << 32 | columns[chosen]
    keys, targets = np.unique(keys, return_inverse=True)
    return _collected(chosen, targets, len(keys), rows, columns), np.c_[divmod(keys, 1 << 32)]
