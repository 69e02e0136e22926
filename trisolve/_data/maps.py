"""Maps from the entries as a caller lists them to those of a triangle or of a plan.

A map is made on a GPU if one of the arrays that it is made from lies there.
"""

from itertools import starmap
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._types import Array, HostArray
from ..kernels.cpu import triangles
from ..kernels.cpu.gather import FIRST_SUM, ONE, ZERO, gather
from .arrays import array_module, like, moved, on_device
from .indexing import counts_of, index_dtype, inverted, selected, stable_order, starts_of
from .sparsity import Sparsity, rows_of


class EntryMap(NamedTuple):
    """Where each value comes from. Its arrays have one dtype. The identity is no map: None.

    A source is an offset into the caller's values, or ``ZERO``, or ``ONE``, or ``FIRST_SUM - s``
    for the sum of the duplicates at ``members[starts[s] : starts[s + 1]]``.
    """

    sources: Array
    starts: Array | None = None
    members: Array | None = None


def looked_up(first: Array | None, sources: Array | None) -> Array | None:
    """first[sources], where ``ZERO`` stays ``ZERO`` and None is the identity."""
    if first is None or sources is None:
        return sources if first is None else first
    if on_device(first) or on_device(sources):
        first, sources = (like(first if on_device(first) else sources, a) for a in (first, sources))
        return array_module(first).where(sources < 0, ZERO, first.take(sources))
    found = np.empty(len(sources), first.dtype)
    gather(first[None], sources, None, None, np.array([ZERO], first.dtype), found[None])
    return found


def composed(first: EntryMap | None, sources: Array | None) -> EntryMap | None:
    """The map that takes ``sources`` from the result of another."""
    if first is None:
        return None if sources is None else EntryMap(sources)
    return EntryMap(looked_up(first.sources, sources), *first[1:])


def spread(entries: EntryMap, offsets: HostArray | None) -> EntryMap:
    """The same map for values that lie at these offsets among others."""
    if offsets is None:
        return entries
    offsets = offsets.astype(index_dtype(offsets.max(initial=0) - FIRST_SUM))
    sources, starts, members = moved(entries, lambda array: array.astype(offsets.dtype))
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


def _collected(offsets: Array, targets: Array, size: int, rows: Array, columns: Array) -> EntryMap:
    """Result t is the sum of the entries at these offsets whose target is t.

    On a GPU, duplicates add up in the order in which they are listed.
    """
    xp, dtype = array_module(offsets), index_dtype(len(rows) - FIRST_SUM)
    sources, counts = xp.full(size, ZERO, dtype), counts_of(targets, size)
    sources[targets] = offsets = offsets.astype(dtype, copy=False)  # A sum's source is set below.
    if not (sums := xp.flatnonzero(counts > 1)).size:
        return EntryMap(sources)
    sources[sums] = FIRST_SUM - xp.arange(len(sums), dtype=dtype)
    repeated = xp.flatnonzero(counts[targets] > 1)
    if not on_device(offsets):
        repeated = repeated[np.argsort(inverted(_summing_order(rows, columns))[offsets[repeated]])]
    members = offsets[repeated[stable_order(targets[repeated])]]
    return EntryMap(sources, starts_of(counts[sums], dtype), members)


def _keys(rows: Array, columns: Array) -> Array:
    """A number for each position, which rises as sorted CSR lists them."""
    keys = array_module(rows).left_shift(rows, 32, dtype=np.int64)
    keys |= columns
    return keys


def located(matrix: Sparsity | sp.csr_array, *places: tuple[Array, Array]) -> list[Array]:
    """For each pair of rows and columns, their offsets in sorted CSR or ``ZERO``.

    On the host no row may be empty.
    """
    if not on_device(matrix.indices):
        found = [np.empty(len(rows), np.int64) for rows, _ in places]
        for place, offsets in zip(places, found, strict=True):
            triangles.locate(matrix.indptr, matrix.indices, *place, offsets)
        return found
    xp, own, found = array_module(matrix.indices), _keys(rows_of(matrix), matrix.indices), []
    for wanted in starmap(_keys, places):
        offsets = xp.searchsorted(own[:-1], wanted).astype(index_dtype(len(own)))
        found.append(xp.where(own.take(offsets) == wanted, offsets, ZERO))
    return found


def map_onto(
    pattern: Sparsity | sp.csr_array, rows: Array, columns: Array, unit: bool = False
) -> tuple[EntryMap, Array]:
    """The map from these entries of A to a pattern's, and a mask of those that the pattern lacks.

    All lie in one memory. The pattern's other entries get zeros. With ``unit``, the diagonal of a
    triangle gets ones.
    """
    at = rows, columns
    if isinstance(pattern, Sparsity) and pattern.permutation:
        rank = like(rows, pattern.permutation.rank)
        at = rank[rows], rank[columns]
    (targets,) = located(pattern, at)
    inside = array_module(rows).flatnonzero(
        (targets >= 0) & (rows != columns) if unit else targets >= 0
    )
    entries = _collected(inside, targets[inside], len(pattern.indices), rows, columns)
    if unit:
        entries.sources[pattern.diagonal_offsets] = ONE
    return entries, targets < 0


def map_to_positions(
    offsets: Array | None, rows: Array, columns: Array
) -> tuple[EntryMap, tuple[Array, Array]]:
    """The map from some entries, by default all, to their distinct positions; and those."""
    xp = array_module(rows)
    keys = _keys(rows, columns) if offsets is None else _keys(rows[offsets], columns[offsets])
    order = stable_order(keys)
    keys, is_new = keys[order], xp.ones(len(order), bool)
    is_new[1:] = keys[1:] != keys[:-1]
    del keys
    offsets = order if offsets is None else offsets[order]
    (firsts,), targets = selected(is_new, offsets), is_new.cumsum(dtype=order.dtype) - 1
    return _collected(offsets, targets, len(firsts), rows, columns), (rows[firsts], columns[firsts])


def sorted_positions(rows: Array, columns: Array, n: int) -> tuple[Array, Array, EntryMap | None]:
    """The indptr and indices of some entries' distinct positions, and the map to those."""
    xp, same_row, entries = array_module(rows), rows[1:] == rows[:-1], None
    if not ((rows[1:] > rows[:-1]) | (same_row & (columns[1:] > columns[:-1]))).all():
        entries, (rows, columns) = map_to_positions(None, rows, columns)
    return xp.searchsorted(rows, xp.arange(n + 1, dtype=rows.dtype)), columns, entries


def map_to_sums(groups: Array, count: int) -> EntryMap:
    """The map that adds up values by their groups, from 0 to ``count`` - 1, each in its order."""
    xp, dtype = array_module(groups), index_dtype(max(len(groups), count - FIRST_SUM))
    sizes, members = counts_of(groups, count), stable_order(groups).astype(dtype, copy=False)
    sources = xp.where(sizes > 0, FIRST_SUM - xp.arange(count, dtype=dtype), ZERO)
    return EntryMap(sources, starts_of(sizes, dtype), members)
