"""The serial steps of the direct kernel, which only its resident rows can shorten.

A row takes one step, after those that it needs. A tile starts when a block is free, and keeps that
block until its last row is solved. With blocks to spare, the count is the triangle's levels.
"""

import heapq

import numba
import numpy as np


@numba.njit
def _play(indptr, indices, lower, tile_rows, blocks):
    n = len(indptr) - 1
    solved, free = np.zeros(n, np.int64), [0] * blocks
    for first in range(0, n, tile_rows):
        start = end = heapq.heappop(free)
        for turn in range(first, min(first + tile_rows, n)):
            row, ready = turn if lower else n - 1 - turn, start
            for other in indices[indptr[row] : indptr[row + 1]]:
                ready = max(ready, solved[other])
            solved[row] = ready + 1
            end = max(end, ready + 1)
        heapq.heappush(free, end)
    return solved.max()


def serial_steps(matrix, lower, tile_rows, resident_blocks):
    return int(_play(matrix.indptr, matrix.indices, lower, tile_rows, resident_blocks))
