"""Maps from the entries as a caller lists them to those of a triangle or of a plan."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from .._types import HostArray
from ..kernels.cpu import triangles
from ..kernels.cpu.gather import FIRST_SUM, ONE, ZERO
from .sparsity import Sparsity, inverted, taken


class EntryMap(NamedTuple):
    """Where each value comes from. Its arrays have one dtype, and None stands for the identity.

    A source is an offset into the caller's values, or ``ZERO``, or ``ONE``, or ``FIRST_SUM - s``
    for the sum of the duplicates at ``members[starts[s] : starts[s + 1]]``.
    """

    sources: Any
    starts: Any = None
    members: Any = None

    def moved(self, move: Callable[[HostArray], Any]) -> "EntryMap":
        return EntryMap(*(None if array is None else move(array) for array in self))


def composed(first: EntryMap | None, sources: HostArray | None) -> EntryMap | None:
    """The map that takes ``sources``, which are offsets or ``ZERO``, from the result of another."""
    if sources is None:
        return first
    if first is None:
        return EntryMap(sources)
    padded = np.concatenate([[ZERO], first.sources], dtype=first.sources.dtype)
    return first._replace(sources=taken(padded, sources - ZERO))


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


def located(sparsity: Sparsity, rows: HostArray, columns: HostArray) -> HostArray:
    """The offset in the triangle of each of these entries of A; -1 if it has none."""
    if (rank := sparsity.rank) is not None:
        rows, columns = rank[rows], rank[columns]
    targets = np.empty(len(rows), np.int64)
    triangles.locate(sparsity.indptr, sparsity.indices, rows, columns, targets)
    return targets


def map_onto(
    sparsity: Sparsity, rows: HostArray, columns: HostArray, unit: bool
) -> tuple[EntryMap, HostArray]:
    """From these entries to the triangle's, with zeros for the rest; and which of them it lacks."""
    targets = located(sparsity, rows, columns)
    inside = targets >= 0
    if unit:
        is_diagonal = np.zeros(sparsity.nnz, bool)
        is_diagonal[sparsity.diagonal_offsets] = True
        inside &= ~is_diagonal[targets]
    entries = _collected(inside, targets[inside], sparsity.nnz, rows, columns)
    if unit:
        entries.sources[is_diagonal] = ONE
    return entries, targets < 0


def map_of_strays(
    stray: HostArray, rows: HostArray, columns: HostArray
) -> tuple[EntryMap, HostArray]:
    """From the entries that are marked to their distinct positions, which it also returns."""
    keys = rows[stray].astype(np.int64) << 32 | columns[stray]
    keys, targets = np.unique(keys, return_inverse=True)
    return _collected(stray, targets, len(keys), rows, columns), np.c_[divmod(keys, 1 << 32)]
