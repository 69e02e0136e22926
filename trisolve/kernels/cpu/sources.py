"""Reading a CPU plan's code back, to find where each of its values comes from; see ``encode``."""

import numpy as np

from ..._types import Array
from .encode import CHAIN, END, LONG, NODE, PACK, SPREAD, STRIP, is_run, kind_at, length_at
from .intrinsics import keep_loops_rolled, keep_loops_scalar, word
from .jit import helper, kernel
from .lanes import WIDTH
from .ordering import off_diagonal
from .tiles import BASE, CODE

Found = tuple[Array, bool | None]  # Room for the result; and True if it is by entry, or else None.


@helper
def _put(result: Array, by_entry: bool | None, value: int, entry: int) -> None:
    if by_entry is None:
        result[np.uint64(value)] = entry
    else:
        result[np.uint64(entry)] = value


@helper
def _row_sources(
    indptr: Array, indices: Array, lower: bool, row: int, runs: int, found: Found, out: int
) -> int:
    begin, end = off_diagonal(indptr, row, lower)
    j, loose = 0, out + runs * WIDTH
    to = loose
    while j < end - begin:
        entry = begin + j if lower else end - 1 - j
        low = entry if lower else entry + 1 - WIDTH
        if out < loose and is_run(indices, low, end - begin - j):
            for i in range(WIDTH):
                _put(found[0], found[1], out + i, low + i)
            out, j = out + WIDTH, j + WIDTH
        else:
            _put(found[0], found[1], to, entry)
            to, j = to + 1, j + 1
    _put(found[0], found[1], to, end if lower else begin - 1)
    return to + 1


@helper
def _lane_sources(indptr: Array, lower: bool, row: int, length: int, found: Found, out: int) -> int:
    """Returns how many of the lane's values, before its diagonal, are the row's own."""
    begin, end = off_diagonal(indptr, row, lower)
    for j in range(end - begin):
        _put(found[0], found[1], out + j * WIDTH, begin + j if lower else end - 1 - j)
    _put(found[0], found[1], out + length * WIDTH, end if lower else begin - 1)
    return end - begin


@kernel
def find_sources(
    indptr: Array, indices: Array, lower: bool, tiles: Array, code: Array, found: Found
) -> None:
    """Each value's offset in the triangle, with padding left as it is; or else ``Plan.slots``.

    Of the lanes that repeat a row, the slots have the last, which is the last to store its x.
    """
    keep_loops_scalar()
    keep_loops_rolled()
    out, spare = 0, indices.size
    for tile in range(len(tiles) - 1):
        base, at = tiles[tile, BASE], tiles[tile, CODE]
        while kind_at(code, at) != END:
            kind, length, first = kind_at(code, at), length_at(code, at), base + word(code, at + 1)
            if kind <= LONG or kind == CHAIN:
                runs = word(code, at + 2) if kind == LONG else 0
                for nth in range(length if kind == CHAIN else 1):
                    row = first + nth if lower else first - nth
                    out = _row_sources(indptr, indices, lower, row, runs, found, out)
                at += 3 if kind == CHAIN else 2 + (kind == LONG) + runs + length
            elif kind == NODE:
                rows = word(code, at + 2)
                for j in range(length + rows):
                    for nth in range(max(j - length, 0), rows):
                        entry = word(indptr, first + nth if lower else first - nth + 1)
                        _put(found[0], found[1], out, entry + j if lower else entry - 1 - j)
                        out += 1
                at += 3 + length
            else:
                for lane in range(WIDTH):
                    row = first + lane if kind == STRIP else base + word(code, at + 1 + lane)
                    used = _lane_sources(indptr, lower, row, length, found, out + lane)
                    is_last = kind == STRIP or lane + 1 == WIDTH
                    repeats = not is_last and row == base + word(code, at + 2 + lane)
                    for j in range(0 if repeats else used, length + repeats if found[1] else 0):
                        _put(found[0], found[1], out + lane + j * WIDTH, spare)
                        spare += 1
                out += (length + 1) * WIDTH
                at += 1 + (1 if kind == STRIP else WIDTH)
                at += length * WIDTH if kind in (PACK, SPREAD) else length
