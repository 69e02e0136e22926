"""One function for each kind of slice: x[i] = round((b[i] - sum_j a[i, j] x[j]) / a[i, i]).

``encode`` describes the slices. Each function takes where its slice begins in the code (``at``) and
in the values (``v``), and returns where it ends in both.
"""

from typing import Any

from ..._types import Array
from .encode import LONG, kind_at, length_at
from .intrinsics import forget_loads, is_wide, prefetch, word
from .jit import helper
from .lanes import (
    WIDTH,
    constant,
    divided,
    gather,
    joined_words,
    load,
    minus_product,
    plus_lanes,
    publish,
    scatter,
    unless_padding,
    words,
)

Tile = tuple[Array, Array, Array, Array, int]  # The code, the values, b, x and the tile's base.

# How far ahead the plan is prefetched. The processor's own prefetcher loses its two streams among
# the scattered reads of x.
VALUES_AHEAD, CODE_AHEAD = 256, 512
COLUMNS_AHEAD = 128  # How far ahead a spread pack prefetches x.


@helper
def _next_values(values: Array, v: int, like: Array) -> Any:
    prefetch(values, v + VALUES_AHEAD)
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
    scatter(x, base, words(code, rows), totals)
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
    rows, column = words(code, at + 1), at + 1 + WIDTH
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
def _sum_long(tile: Tile, at: int, v: int, left: int) -> tuple[Any, int, int, int]:
    """Minus the products that fill vectors. Also returns how many columns are ``left``."""
    code, values, b, x, base = tile
    totals = constant(b, 0, WIDTH)
    for _ in range(word(code, at)):
        at += 1
        found = load(x, base + word(code, at), b, WIDTH)
        totals = minus_product(totals, _next_values(values, v, b), found)
        v += WIDTH
    at += 1
    while left > WIDTH:
        prefetch(code, at + CODE_AHEAD)
        found = gather(x, base, joined_words(code, at), b)
        totals = minus_product(totals, _next_values(values, v, b), found)
        at, v, left = at + WIDTH, v + WIDTH, left - WIDTH
    return totals, at, v, left


@helper
def solve_row(tile: Tile, at: int, v: int, last_row: int, last: Any) -> tuple[int, int, int, Any]:
    """``SHORT`` or ``LONG``. Also returns its row and x, which the next may take as ``last``."""
    code, values, b, x, base = tile
    is_long, left = kind_at(code, at) == LONG, length_at(code, at)
    row, at = base + word(code, at + 1), at + 2
    total = load(b, row, b, 1)
    if is_long:
        totals, at, v, left = _sum_long(tile, at, v, left)
        total = plus_lanes(total, totals)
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
