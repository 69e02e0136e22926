"""One function for each kind of slice: x[i] = round((b[i] - sum_j a[i, j] x[j]) / a[i, i]).

``encode`` describes the slices. Each function takes where its slice begins in the code (``at``) and
in the values (``v``), and returns where it ends in both.
"""

from typing import Any

from ..._types import Array
from .encode import NODE_ROWS, length_at
from .intrinsics import forget_loads, is_wide, prefetch, word
from .jit import helper
from .lanes import (
    WIDTH,
    constant,
    cycled,
    divided,
    first_lanes,
    gather,
    joined_words,
    load,
    minus_product,
    plus_lanes,
    prefetch_lanes,
    publish,
    scatter,
    unless_padding,
    words,
)

Tile = tuple[Array, Array, Array, Array, int]  # The code, the values, b, x and the tile's base.

# How far ahead the plan is prefetched. The processor's own prefetcher loses its two streams among
# the scattered reads of x.
VALUES_AHEAD, CODE_AHEAD = 384, 512
COLUMNS_AHEAD = 128  # How far ahead a spread pack prefetches x.


@helper
def _next_values(values: Array, v: int, like: Array) -> Any:
    prefetch_lanes(values, v + VALUES_AHEAD, False)
    return load(values, v, like, WIDTH)


@helper
def solve_pack(tile: Tile, at: int, v: int) -> tuple[int, int]:
    code, values, b, x, base = tile
    rows, columns = at + 1, at + 1 + WIDTH
    prefetch(code, at + CODE_AHEAD)
    totals = gather(b, base, joined_words(code, rows), b)
    for _ in range(length_at(code, at)):
        if is_wide(code):
            prefetch(code, columns + CODE_AHEAD)
        found = unless_padding(gather(x, base, joined_words(code, columns), b), code, columns, rows)
        totals = minus_product(totals, _next_values(values, v, b), found)
        columns, v = columns + WIDTH, v + WIDTH
    totals = divided(totals, _next_values(values, v, b))
    forget_loads()  # Registers are short, so the rows are better loaded anew.
    scatter(x, base, words(code, rows, WIDTH), totals)
    return columns, v + WIDTH


@helper
def prefetch_columns(tile: Tile, at: int) -> None:
    """For a spread pack. Most of the words some way on are columns, and the others do no harm."""
    code, _, _, x, base = tile
    first = at + 1 + WIDTH + COLUMNS_AHEAD
    for later in range(first, min(first + length_at(code, at) * WIDTH, code.size)):
        prefetch(x, base + word(code, later))


@helper
def solve_stencil(tile: Tile, at: int, v: int) -> tuple[int, int]:
    code, values, b, x, base = tile
    rows, column = words(code, at + 1, WIDTH), at + 1 + WIDTH
    totals = gather(b, base, rows, b)
    prefetch(code, at + CODE_AHEAD)
    for _ in range(length_at(code, at)):
        found = gather(x, base - rows[0] + word(code, column), rows, b)
        totals = minus_product(totals, _next_values(values, v, b), found)
        column, v = column + 1, v + WIDTH
    scatter(x, base, rows, divided(totals, _next_values(values, v, b)))
    return column, v + WIDTH


@helper
def solve_strip(tile: Tile, at: int, v: int) -> tuple[int, int]:
    code, values, b, x, base = tile
    row, column = base + word(code, at + 1), at + 2
    totals = load(b, row, b, WIDTH)
    for _ in range(length_at(code, at)):
        found = load(x, base + word(code, column), b, WIDTH)
        totals = minus_product(totals, _next_values(values, v, b), found)
        column, v = column + 1, v + WIDTH
    publish(x, row, divided(totals, _next_values(values, v, b)))
    return column, v + WIDTH


@helper
def solve_chain(tile: Tile, at: int, v: int) -> tuple[int, int]:
    code, values, b, x, base = tile
    row, step = base + word(code, at + 1), word(code, at + 1) - word(code, at + 2)
    last = load(x, row - step, b, 1)
    for _ in range(length_at(code, at)):
        prefetch(values, v + VALUES_AHEAD)
        total = minus_product(load(b, row, b, 1), load(values, v, b, 1), last)
        last = publish(x, row, divided(total, load(values, v + 1, b, 1)))
        row, v = row + step, v + 2
    return at + 3, v


@helper
def _less_gathered(tile: Tile, totals: Any, at: int, v: int) -> Any:
    code, values, b, x, base = tile
    found = gather(x, base, joined_words(code, at), b)
    return minus_product(totals, _next_values(values, v, b), found)


@helper
def solve_long(tile: Tile, at: int, v: int) -> tuple[int, int]:
    """Each loop of unforeseen length costs a mispredicted branch, so a mask replaces one."""
    code, values, b, x, base = tile
    row, loose, runs = base + word(code, at + 1), length_at(code, at) - 1, word(code, at + 2)
    prefetch(code, at + CODE_AHEAD)
    totals, at = constant(b, 0, WIDTH), at + 3
    for _ in range(runs):
        found = load(x, base + word(code, at), b, WIDTH)
        totals = minus_product(totals, _next_values(values, v, b), found)
        at, v = at + 1, v + WIDTH
    step, stop = ((loose - 1) & WIDTH - 1) + 1, at + loose
    totals = first_lanes(_less_gathered(tile, totals, at, v), step, totals)
    at, v = at + step, v + step
    while at < stop:
        if is_wide(code):
            prefetch(code, at + CODE_AHEAD)
        totals, at, v = _less_gathered(tile, totals, at, v), at + WIDTH, v + WIDTH
    total = plus_lanes(load(b, row, b, 1), totals)
    total = minus_product(total, load(values, v, b, 1), load(x, base + word(code, at), b, 1))
    publish(x, row, divided(total, load(values, v + 1, b, 1)))
    return at + 1, v + 2


@helper
def _less_column(tile: Tile, totals: Any, at: int, v: int) -> Any:
    code, values, b, x, base = tile
    found = cycled(load(x, base + word(code, at), b, 1), 0, NODE_ROWS)
    return minus_product(totals, load(values, v, b, NODE_ROWS), found)


@helper
def solve_node(tile: Tile, at: int, v: int) -> tuple[int, int]:
    """A lane for each row. Those beyond the node's rows work on other values, and are not used."""
    code, values, b, x, base = tile
    row, rows = base + word(code, at + 1), word(code, at + 2)
    step, is_odd = 1 if word(code, at + 3) < word(code, at + 1) else -1, length_at(code, at) & 1
    prefetch(code, at + CODE_AHEAD)
    at, stop, even = at + 3, at + 3 + length_at(code, at), constant(b, 0, NODE_ROWS)
    odd = first_lanes(_less_column(tile, even, at, v), is_odd * NODE_ROWS, even)
    at, v = at + is_odd, v + is_odd * rows
    while at < stop:
        prefetch_lanes(values, v + VALUES_AHEAD, False)
        even, odd = _less_column(tile, even, at, v), _less_column(tile, odd, at + 1, v + rows)
        at, v = at + 2, v + 2 * rows
    totals = plus_lanes(even, odd)
    while rows:
        total = plus_lanes(load(b, row, b, 1), cycled(totals, 0, 1))
        solved = cycled(publish(x, row, divided(total, load(values, v, b, 1))), 0, NODE_ROWS)
        totals = cycled(minus_product(totals, load(values, v, b, NODE_ROWS), solved), 1, NODE_ROWS)
        row, rows, v = row + step, rows - 1, v + rows
    return at, v


@helper
def solve_short(tile: Tile, at: int, v: int, last_row: int, last: Any) -> tuple[int, int, int, Any]:
    """Also returns its row and x, which the next may take as ``last``."""
    code, values, b, x, base = tile
    row, left, at = base + word(code, at + 1), length_at(code, at), at + 2
    total = load(b, row, b, 1)
    if left > 0:
        while left > 1:
            found = load(x, base + word(code, at), b, 1)
            total = minus_product(total, load(values, v, b, 1), found)
            at, v, left = at + 1, v + 1, left - 1
        if base + word(code, at) != last_row:
            last = load(x, base + word(code, at), b, 1)
        total = minus_product(total, load(values, v, b, 1), last)
        at, v = at + 1, v + 1
    return at, v + 1, row, publish(x, row, divided(total, load(values, v, b, 1)))
