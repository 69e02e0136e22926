"""The planned CPU solve: x[i] = round((b[i] - sum_j a[i, j] x[j]) / a[i, i]). Overwrites x.

``tiles`` and ``encode`` describe the plan. b is in the arithmetic's format and x in ``precision``.
x may be b. Both are row-major and flattened, and have the few columns of ``width``.
"""

from ..._types import Array
from .elements import Width, by_rows
from .encode import CHAIN, END, LONG, NODE, PACK, SHORT, SPREAD, STENCIL, STRIP, kind_at
from .intrinsics import keep_loops_rolled, word
from .jit import helper, kernel
from .lanes import constant, prefetch_lanes
from .slices import (
    prefetch_columns,
    solve_chain,
    solve_long,
    solve_node,
    solve_pack,
    solve_short,
    solve_stencil,
    solve_strip,
)
from .tickets import NONE_LEFT, mark_done, take_ticket
from .tiles import BASE, CODE, LINES, VALUES

# How many cache lines ahead b and x are prefetched. A call for one tile has no work to hide its
# first lines behind, so it asks for fewer.
LINES_AHEAD, LINES_AHEAD_IN_ONE = 256, 128


@helper
def _prefetch_line(lines: Array, line: int, last: int, b: Array, x: Array) -> int:
    """Never past the ``last``: another thread may be writing to the lines of the next tile."""
    if line <= last:
        prefetch_lanes(b, word(lines, line), True)
        prefetch_lanes(x, word(lines, line), True)
    return line + 1


@helper
def _solve_in_turn(
    tiles: Array,
    first: int,
    stop: int,
    lines: Array,
    code: Array,
    values: Array,
    b: Array,
    x: Array,
) -> None:
    """Each kind of slice has a loop of its own, in which it has the registers to itself."""
    start, final = tiles[first, LINES], tiles[stop, LINES] - 1
    ahead = LINES_AHEAD if stop - first > 1 else LINES_AHEAD_IN_ONE
    for line in range(start, min(start + ahead, final)):
        _prefetch_line(lines, line, final, b, x)
    for nth in range(first, stop):
        tile = code, values, b, x, tiles[nth, BASE]
        at, v, line = tiles[nth, CODE], tiles[nth, VALUES], tiles[nth, LINES] + ahead
        last_row, last = -1, constant(b, 0, 1)
        while kind_at(code, at) != END:
            while kind_at(code, at) == STENCIL:
                line = _prefetch_line(lines, line, final, b, x)
                at, v = solve_stencil(tile, at, v)
            while kind_at(code, at) == PACK or kind_at(code, at) == SPREAD:
                line = _prefetch_line(lines, line, final, b, x)
                if kind_at(code, at) == SPREAD:
                    prefetch_columns(tile, at)
                at, v = solve_pack(tile, at, v)
            while kind_at(code, at) == LONG:
                at, v = solve_long(tile, at, v)
            while kind_at(code, at) == SHORT:
                at, v, last_row, last = solve_short(tile, at, v, last_row, last)
            if kind_at(code, at) > STENCIL:
                while kind_at(code, at) == STRIP:
                    line = _prefetch_line(lines, line, final, b, x)
                    at, v = solve_strip(tile, at, v)
                while kind_at(code, at) == NODE:
                    at, v = solve_node(tile, at, v)
                while kind_at(code, at) == CHAIN:
                    at, v = solve_chain(tile, at, v)


@kernel
def solve_tiles(
    tickets: Array,
    progress: Array,
    tiles: Array,
    lines: Array,
    code: Array,
    values: Array,
    flat_b: Array,
    flat_x: Array,
    width: Width,
) -> bool:
    """Solve the tile tickets[0, t] for each ticket t that this thread gets; see ``tickets``.

    Returns True once no ticket is left, or False if the next has not become ready for a while. With
    an empty ``progress`` it solves every tile in turn. The table's last line says where they end.
    """
    keep_loops_rolled()
    b, x = by_rows(flat_b, width), by_rows(flat_x, width)
    first, stop, ticket, seen = 0, len(tiles) - 1, 0, 0
    while True:
        if progress.size:
            ticket, seen = take_ticket(progress, tickets[1], seen)
            if ticket < 0:
                return ticket == NONE_LEFT
            first = word(tickets, ticket)
            stop = first + 1
        _solve_in_turn(tiles, first, stop, lines, code, values, b, x)
        if not progress.size:
            return True
        mark_done(progress, ticket)
