"""The approximate minimum degree order of a graph, after Amestoy, Davis and Duff (1996).

To eliminate a vertex joins its neighbours into a clique, which is kept as a list of them under the
vertex's number. So a vertex lists first its cliques, and then the neighbours that none of them has.
Vertices with the same list are merged, and the one that stays gets the weight of all.

A long list is not read each time that its vertex joins a clique, which would cost the square of its
length. The vertex rests: its degree remains an upper bound, and its list goes out of date. Each
vertex or clique in it that is gone leads, by its parents, to the clique that took its place.

``table`` has a row for each of the fields below, and a column for each vertex and one more.
"""

from numpy import uint64 as at_

from ..._types import Array
from .intrinsics import keep_loops_scalar, word
from .jit import helper, kernel
from .pauses import DONE, PAUSED

NONE = -1
# These start as zeros, but for the weight, the list's length and the degree.
WEIGHT, LENGTH, CLIQUES, DEGREE = range(4)  # A weight is 0 once its vertex is gone.
SIZE, MEMBERS, OUTSIDE = range(4, 7)  # A clique's weight, 0 if it is gone; and that not in the new.
COUNT, PIVOTS, HASH = range(7, 10)  # The vertices that go with a pivot; the pivots in turn.
MISSED = 10  # The cliques that it has joined since its list was last read.
# These start as NONE.
PARENT = 11  # The vertex that it was merged with, or the clique that took its clique in.
BY_DEGREE, NEXT, PREVIOUS = range(12, 15)  # Linked lists of the vertices of each degree.
BY_HASH, IN_NEW, MET, LISTED = range(15, 19)  # The last three hold who last marked it.
ANCESTOR, FIELDS = 19, 20  # A short cut along the parents.

_READS = 16  # A long list is read once its vertex has joined a clique for every so many entries.
_ENTRY_COST, _MEMBER_COST = 4, 30  # In products: for an entry of a list, and a member of a clique.


@helper
def _link(table: Array, vertex: int) -> None:
    degree = at_(table[DEGREE, at_(vertex)])
    first = table[NEXT, at_(vertex)] = table[BY_DEGREE, degree]
    table[PREVIOUS, at_(vertex)], table[BY_DEGREE, degree] = NONE, vertex
    table[PREVIOUS, first] = vertex  # NONE is the spare column.


@helper
def _unlink(table: Array, vertex: int) -> None:
    before, after = table[PREVIOUS, at_(vertex)], table[NEXT, at_(vertex)]
    table[PREVIOUS, after] = before
    if before == NONE:
        table[BY_DEGREE, at_(table[DEGREE, at_(vertex)])] = after
    else:
        table[NEXT, at_(before)] = after


@helper
def _compact(table: Array, places: Array, pool: Array, pivots: int) -> int:
    """Move the cliques that are left to the front of the pool, and return where they end."""
    top = 0
    for turn in range(pivots):
        clique = at_(table[PIVOTS, at_(turn)])
        begin, places[clique] = word(places, clique), top
        for at in range(begin, begin + table[MEMBERS, clique] * (table[SIZE, clique] > 0)):
            pool[at_(top)], top = pool[at_(at)], top + 1
    return top


@helper
def _collect(
    table: Array, pivot: int, listed: Array, begin: int, end: int, pool: Array, top: int
) -> int:
    """Add these vertices to the new clique, which ends at ``top``. Returns its new end."""
    for at in range(begin, end):
        vertex = word(listed, at)
        if table[WEIGHT, at_(vertex)] and table[IN_NEW, at_(vertex)] != pivot:
            table[IN_NEW, at_(vertex)], pool[at_(top)], top = pivot, vertex, top + 1
            table[SIZE, at_(pivot)] += table[WEIGHT, at_(vertex)]
            _unlink(table, vertex)
    return top


@helper
def _heir(table: Array, gone: int) -> int:
    """The vertex or clique that stands for one that may be gone, or NONE."""
    heir = gone
    while heir != NONE and not table[WEIGHT, at_(heir)] | table[SIZE, at_(heir)]:
        heir = word(table[PARENT if table[ANCESTOR, at_(heir)] == NONE else ANCESTOR], heir)
    while gone != heir:
        later = word(table[PARENT if table[ANCESTOR, at_(gone)] == NONE else ANCESTOR], gone)
        table[ANCESTOR, at_(gone)], gone = heir, later
    return heir


@helper
def _catch_up(table: Array, pivot: int, vertex: int, begin: int, lists: Array) -> None:
    """Bring the list of a vertex that has rested up to date, but for the pivot's new clique."""
    to = gap = begin
    for at in range(begin, begin + table[LENGTH, at_(vertex)]):
        other = word(lists, at)
        if table[WEIGHT, at_(other)]:
            lists[at_(to)], to = other, to + 1
            continue
        heir = _heir(table, other)
        if heir != pivot and table[SIZE, heir] and table[LISTED, heir] != vertex:
            lists[at_(to)] = lists[at_(gap)]
            lists[at_(gap)], table[LISTED, heir], to, gap = heir, vertex, to + 1, gap + 1
    for at in range(begin, gap):
        table[LISTED, at_(word(lists, at))] = NONE
    table[CLIQUES, at_(vertex)], table[LENGTH, at_(vertex)] = gap - begin, to - begin
    table[MISSED, at_(vertex)] = 0


@helper
def _prune(table: Array, pivot: int, vertex: int, begin: int, lists: Array) -> tuple[int, int]:
    """Put the new clique in a vertex's list, in place of all that it covers.

    Returns a bound on the weight of its other neighbours, and a hash of the list.
    """
    to, middle, degree, total = begin, begin + table[CLIQUES, at_(vertex)], 0, 0
    for at in range(begin, middle):
        clique = word(lists, at)
        if table[SIZE, at_(clique)] and table[OUTSIDE, at_(clique)]:
            lists[at_(to)], to, total = clique, to + 1, total + clique
            degree += table[OUTSIDE, at_(clique)]
        elif table[SIZE, at_(clique)]:
            table[SIZE, at_(clique)], table[PARENT, at_(clique)] = 0, pivot
    gap = to
    for at in range(middle, begin + table[LENGTH, at_(vertex)]):
        other = word(lists, at)
        if table[WEIGHT, at_(other)] and table[IN_NEW, at_(other)] != pivot:
            lists[at_(to)], to, total = other, to + 1, total + other
            degree += table[WEIGHT, at_(other)]
    lists[at_(to)] = lists[at_(gap)]  # There is room: it has lost the pivot, or one of its cliques.
    lists[at_(gap)] = pivot
    table[CLIQUES, at_(vertex)], table[LENGTH, at_(vertex)] = gap - begin + 1, to - begin + 1
    return degree, total


@helper
def _merge_twins(table: Array, vertex: int, starts: Array, lists: Array) -> int:
    """Merge the vertices that have the same list, from this one on in a chain of equal hashes.

    Returns how many entries it compared.
    """
    reads = 0
    while vertex != NONE:
        length, other = table[LENGTH, at_(vertex)], word(table[NEXT], vertex)
        later = other
        if table[WEIGHT, at_(vertex)] and other != NONE:
            for at in range(word(starts, vertex), word(starts, vertex) + length):
                table[LISTED, at_(word(lists, at))] = vertex
            while other != NONE:
                at = begin = word(starts, other)
                if table[WEIGHT, at_(other)] and table[LENGTH, at_(other)] == length:
                    while at < begin + length and table[LISTED, at_(word(lists, at))] == vertex:
                        at += 1
                if at == begin + length:
                    table[WEIGHT, at_(vertex)] += table[WEIGHT, at_(other)]
                    table[WEIGHT, at_(other)], table[PARENT, at_(other)] = 0, vertex
                other, reads = word(table[NEXT], other), reads + at - begin + 1
            for at in range(word(starts, vertex), word(starts, vertex) + length):
                table[LISTED, at_(word(lists, at))] = NONE
        vertex = later
    return reads


@kernel
def eliminate(
    state: tuple[int, int, int, int],
    allowance: int,
    long: int,
    starts: Array,
    lists: Array,
    table: Array,
    places: Array,
    pool: Array,
) -> tuple[tuple[int, int, int, int], int, int]:
    """Eliminate the vertices that have a weight. Those with more than ``long`` entries may rest.

    It pauses. Its state starts as zeros: the number of pivots, the weight that is left, where the
    pool's cliques end, and a bound on the least degree.

    ``lists`` is the graph, symmetric and without loops, and is overwritten. A clique's members are
    in ``pool`` at its place. The cliques never hold more than the graph did, so twice that and a
    place for each vertex is room enough.
    """
    keep_loops_scalar()
    n, (pivots, left, top, least), work = places.size, state, 0
    for vertex in range(0 if pivots else n):
        if table[WEIGHT, vertex]:
            _link(table, vertex)
            left += 1
    while left and work < allowance:
        while table[BY_DEGREE, at_(least)] == NONE:
            least += 1
        pivot = word(table[BY_DEGREE], least)
        _unlink(table, pivot)
        top = _compact(table, places, pool, pivots) if top + left > pool.size else top
        first, begin, reads = top, word(starts, pivot), word(table[LENGTH], pivot)
        if reads > long and table[MISSED, at_(pivot)]:
            _catch_up(table, pivot, pivot, begin, lists)
        count, table[WEIGHT, at_(pivot)] = word(table[WEIGHT], pivot), 0
        for at in range(begin, begin + table[LENGTH, at_(pivot)]):
            clique = word(lists, at)
            listed, low, high = lists, at, at + 1
            if at - begin < table[CLIQUES, at_(pivot)]:
                listed, low = pool, word(places, clique)
                high = low + table[MEMBERS, at_(clique)]
                table[SIZE, at_(clique)], table[PARENT, at_(clique)] = 0, pivot
            top, reads = _collect(table, pivot, listed, low, high, pool, top), reads + high - low

        for member in range(first, top):
            vertex = word(pool, member)
            begin, length = word(starts, vertex), word(table[LENGTH], vertex)
            if length > long:
                table[MISSED, at_(vertex)] += 1
                if _READS * table[MISSED, at_(vertex)] < length:
                    continue
                _catch_up(table, pivot, vertex, begin, lists)
            reads += length
            for at in range(begin, begin + table[CLIQUES, at_(vertex)]):
                clique = at_(word(lists, at))
                if table[MET, clique] != pivot:
                    table[MET, clique], table[OUTSIDE, clique] = pivot, table[SIZE, clique]
                table[OUTSIDE, clique] -= table[WEIGHT, at_(vertex)]
        for member in range(first, top):
            vertex = word(pool, member)
            if table[LENGTH, at_(vertex)] > long and table[MISSED, at_(vertex)]:
                continue
            degree, total = _prune(table, pivot, vertex, word(starts, vertex), lists)
            table[DEGREE, at_(vertex)] = min(degree, table[DEGREE, at_(vertex)])
            table[HASH, at_(vertex)] = bucket = at_(total) % at_(n)
            if degree:
                table[NEXT, at_(vertex)], table[BY_HASH, bucket] = table[BY_HASH, bucket], vertex
            else:  # It has no neighbour but the clique, so it can go now at no cost.
                table[SIZE, at_(pivot)] -= table[WEIGHT, at_(vertex)]
                count += table[WEIGHT, at_(vertex)]
                table[WEIGHT, at_(vertex)], table[PARENT, at_(vertex)] = 0, pivot
        for member in range(first, top):
            bucket = at_(table[HASH, at_(word(pool, member))])
            reads += _merge_twins(table, word(table[BY_HASH], bucket), starts, lists)
            table[BY_HASH, bucket] = NONE

        work += _ENTRY_COST * reads + _MEMBER_COST * (top - first + 1)
        left, end, top = left - count, top, first
        for member in range(first, end):
            vertex = word(pool, member)
            if table[WEIGHT, at_(vertex)]:
                degree = min(table[DEGREE, at_(vertex)] + table[SIZE, at_(pivot)], left)
                table[DEGREE, at_(vertex)] = degree = degree - table[WEIGHT, at_(vertex)]
                _link(table, vertex)
                pool[at_(top)], top, least = vertex, top + 1, min(least, degree)
        places[at_(pivot)], table[MEMBERS, at_(pivot)] = first, top - first
        table[DEGREE, at_(pivot)] = table[SIZE, at_(pivot)]  # It is exact, and stays.
        table[COUNT, at_(pivot)], table[PIVOTS, at_(pivots)], pivots = count, pivot, pivots + 1
    return (pivots, left, top, least), PAUSED if left else DONE, work


@kernel
def number(table: Array, pivots: int, ends: Array, order: Array) -> int:
    """Write the order so that each pivot follows the cliques that it took in, which keeps it local.

    Returns how many vertices that is. ``ends`` starts as zeros.
    """
    keep_loops_scalar()
    counts, parents, total = table[COUNT], table[PARENT], 0
    for turn in range(pivots):  # First it is the size of each subtree.
        pivot = table[PIVOTS, turn]
        ends[pivot] += counts[pivot]
        ends[parents[pivot]] += ends[pivot]
    total = ends[NONE]
    for turn in range(pivots - 1, -1, -1):  # Then where the next of its subtrees is to end.
        pivot = table[PIVOTS, turn]
        size, end = ends[pivot], ends[parents[pivot]]
        ends[parents[pivot]], ends[pivot] = end - size, end - counts[pivot]
        table[NEXT, pivot] = end - counts[pivot]
    for vertex in range(order.size):
        pivot = later = vertex
        while pivot != NONE and not counts[pivot]:
            pivot = word(parents, pivot)
        while later != pivot:  # No chain of merges is followed twice.
            parents[later], later = pivot, word(parents, later)
        if pivot != NONE:
            order[table[NEXT, pivot]] = vertex
            table[NEXT, pivot] += 1
    return total
