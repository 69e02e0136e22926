"""Maps from the entries as a caller lists them to those of a triangle or of a plan."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from ..kernels.cpu import triangles
from ..kernels.cpu.gather import FIRST_SUM, ONE, ZERO
from ..kernels.cpu.jit import Array
from .sparsity import Sparsity


class EntryMap(NamedTuple):
    """Where each value comes from. Its arrays have one dtype, and None stands for the identity.

    A source is an offset into the caller's values, or ``ZERO``, or ``ONE``, or ``FIRST_SUM - s``
    for the sum of the duplicates at ``members[starts[s] : starts[s + 1]]``.
    """

    sources: Any
    starts: Any = None
    members: Any = None

    def moved(self, move: Callable[[Array], Any]) -> "EntryMap":
        return EntryMap(*(None if array is None else move(array) for array in self))


def composed(first: EntryMap | None, sources: Array | None) -> EntryMap | None:
    """The map that takes ``sources``, which are offsets or ``ZERO``, from the result of another."""
    if sources is None:
        return first
    if first is None:
        return EntryMap(sources)
    taken = first.sources[sources]
    taken[sources < 0] = ZERO
    return first._replace(sources=taken)


def _collected(offsets: Array, targets: Array, size: int) -> EntryMap:
    """Result t is the sum of the values at the ``offsets`` whose target is t, in their order."""
    dtype = sp.get_index_dtype(maxval=offsets.max(initial=0) - FIRST_SUM)
    sources, counts = np.full(size, ZERO, dtype), np.bincount(targets, minlength=size)
    sources[targets] = offsets
    if not (sums := np.flatnonzero(counts > 1)).size:
        return EntryMap(sources)
    sources[sums] = FIRST_SUM - np.arange(len(sums))
    repeated = counts[targets] > 1
    members = offsets[repeated][np.argsort(targets[repeated], kind="stable")]
    return EntryMap(sources, np.r_[0, np.cumsum(counts[sums])].astype(dtype), members.astype(dtype))


def located(sparsity: Sparsity, rows: Array, columns: Array) -> Array:
    """The offset in the triangle of each of these entries of A; -1 if it has none."""
    if (rank := sparsity.rank) is not None:
        rows, columns = rank[rows], rank[columns]
    targets = np.empty(len(rows), np.int64)
    triangles.locate(sparsity.indptr, sparsity.indices, rows, columns, targets)
    return targets


def map_onto(sparsity: Sparsity, targets: Array, unit: bool) -> EntryMap:
    """From ``located`` entries to the triangle's. Those that the caller lacks are zeros."""
    inside = targets >= 0
    if unit:
        is_diagonal = np.zeros(sparsity.nnz, bool)
        is_diagonal[sparsity.diagonal_offsets] = True
        inside &= ~is_diagonal[targets]
    entries = _collected(np.flatnonzero(inside), targets[inside], sparsity.nnz)
    if unit:
        entries.sources[is_diagonal] = ONE
    return entries


def map_of_strays(stray: Array, rows: Array, columns: Array) -> tuple[EntryMap, Array]:
    """From the entries that are marked to their distinct positions, which it also returns."""
    offsets = np.flatnonzero(stray)
    keys = rows[offsets].astype(np.int64) << 32 | columns[offsets]
    keys, targets = np.unique(keys, return_inverse=True)
    return _collected(offsets, targets, len(keys)), np.c_[divmod(keys, 1 << 32)]
