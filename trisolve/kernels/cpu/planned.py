"""The planned CPU solve: x[i] = round((b[i] - sum_j a[i, j] x[j]) / a[i, i]). Overwrites x.

``encode`` describes the plan. b is in the arithmetic's format and x in ``precision``.
"""

from .encode import BASE, CODE, FIRST, LONG, PACK, ROWS, SHORT, SPREAD, VALUES
from .intrinsics import prefetch, word
from .jit import Array, helper, kernel
from .lanes import (
    WIDTH,
    constant,
    divided,
    gather,
    has_nan,
    load,
    minus_product,
    peek,
    plus_lanes,
    publish,
    scatter,
    unless_padding,
)
from .team import TICKET, advance, open_tile, wait_for

# How far ahead the plan is prefetched. The processor's own prefetcher loses its two streams among
# the scattered reads of x.
ENTRIES_AHEAD = 256
COLUMNS_AHEAD = 128  # How far ahead a spread pack prefetches x.


@helper
def _wait_for_slice(code: Array, at: int, base: int, x: Array) -> None:
    kind, length = word(code, at) & 3, word(code, at) >> 2
    lanes = WIDTH if kind >= PACK else 1
    columns = at + 1 + lanes
    if kind == LONG:
        runs = word(code, columns)
        for i in range(runs * WIDTH):
            wait_for(x, base + word(code, columns + 1 + i // WIDTH) + i % WIDTH)
        columns += 1 + runs
    for i in range(length * lanes):
        if word(code, columns + i) != word(code, at + 1 + (i & (lanes - 1))):
            wait_for(x, base + word(code, columns + i))


@kernel
def solve_vector(
    tiles: Array, code: Array, values: Array, b: Array, x: Array, team: Array | None
) -> None:
    """Solve for one right-hand side, alone or as one of a team that all make this call.

    A team computes each slice without looking for the sentinel. The sentinel is a NaN, so a slice
    that read one ends as NaN; only then does it wait, bit for bit, and start again.
    """
    count = tiles.shape[0] - 1
    tile = -1
    while True:
        tile = tile + 1 if team is None else advance(team, TICKET)
        if tile >= count:
            break
        if team is not None:
            open_tile(team, tile, x, tiles[tile, FIRST], tiles[tile, ROWS])
        at, stop, v = tiles[tile, CODE], tiles[tile + 1, CODE], tiles[tile, VALUES]
        base, ahead = tiles[tile, BASE], tiles[tile + 1, FIRST]
        waited = last_row = -1
        last = constant(b, 0, 1)
        while at < stop:
            header = word(code, at)
            length = header >> 2
            if header & 3 >= PACK:
                prefetch(b, ahead)
                prefetch(x, ahead)
                ahead += WIDTH
                c, w = at + 1 + WIDTH, v
                totals = gather(b, base, code, at + 1, b, None)
                prefetch(values, w + ENTRIES_AHEAD)
                if header & 3 == SPREAD:
                    for later in range(
                        c + COLUMNS_AHEAD, min(c + COLUMNS_AHEAD + length * WIDTH, stop)
                    ):
                        prefetch(x, base + word(code, later))
                for _ in range(length):
                    prefetch(values, w + ENTRIES_AHEAD + WIDTH)
                    prefetch(code, c + 2 * ENTRIES_AHEAD)
                    found = unless_padding(gather(x, base, code, c, b, team), code, c, at + 1)
                    totals = minus_product(totals, load(values, w, b, WIDTH), found)
                    c += WIDTH
                    w += WIDTH
                if team is None or not has_nan(totals) or waited == at:
                    scatter(x, base, code, at + 1, divided(totals, load(values, w, b, WIDTH)), team)
                    at, v = c, w + WIDTH
                    continue
            else:
                row = base + word(code, at + 1)
                total = load(b, row, b, 1)
                c, w = at + 2, v
                if header & 3 != SHORT:
                    totals = constant(b, 0, WIDTH)
                    for _ in range(word(code, c)):
                        c += 1
                        prefetch(values, w + ENTRIES_AHEAD)
                        found = peek(x, base + word(code, c), b, WIDTH, team)
                        totals = minus_product(totals, load(values, w, b, WIDTH), found)
                        w += WIDTH
                    c += 1
                    while length > WIDTH:
                        prefetch(values, w + ENTRIES_AHEAD)
                        prefetch(code, c + 2 * ENTRIES_AHEAD)
                        found = gather(x, base, code, c, b, team)
                        totals = minus_product(totals, load(values, w, b, WIDTH), found)
                        c, w, length = c + WIDTH, w + WIDTH, length - WIDTH
                    total = plus_lanes(total, totals)
                if length > 0:
                    while length > 1:
                        one = peek(x, base + word(code, c), b, 1, team)
                        total = minus_product(total, load(values, w, b, 1), one)
                        c, w, length = c + 1, w + 1, length - 1
                    # Along a chain, the nearest column is still in a register.
                    if base + word(code, c) != last_row:
                        last_row = base + word(code, c)
                        last = peek(x, last_row, b, 1, team)
                    total = minus_product(total, load(values, w, b, 1), last)
                    c, w = c + 1, w + 1
                if team is None or not has_nan(total) or waited == at:
                    last = publish(x, row, divided(total, load(values, w, b, 1)), team)
                    at, v, last_row = c, w + 1, row
                    continue
            if team is not None:
                _wait_for_slice(code, at, base, x)
                waited, last_row = at, -1
