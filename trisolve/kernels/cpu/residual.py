"""The residual with no rounding but the last: the counterpart of ``residual.cu``.

It is the arithmetic of double-double, with as many doubles as a row needs. Nothing is fused, so
every processor gives the same bits.
"""

import numpy as np

from ..._types import Array
from .intrinsics import word
from .jit import helper, kernel

# The most doubles in a sum. Each holds the rounding errors of the one before it, so in a row of a
# million terms these span the whole range of double precision.
LEVELS = 64


@helper
def _two_sum(a: float, b: float) -> tuple[float, float]:
    """The rounded sum and its error, by Knuth's method."""
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


@helper
def _halves(value: float) -> tuple[float, float]:
    """Two numbers of 26 bits that add up to this. Veltkamp's split would overflow from 2^996 on."""
    high = np.int64(np.float64(value).view(np.int64) + (1 << 26) & -1 << 27).view(np.float64)
    return high, value - high


@helper
def _two_product(a: float, b: float) -> tuple[float, float]:
    """The rounded product and its error, by Dekker's method."""
    (a_high, a_low), (b_high, b_low), product = _halves(a), _halves(b), a * b
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


@helper
def _add(levels: Array, depth: int, term: float) -> int:
    """Add to the sum of levels[:depth], and return its new depth. Inf and NaN stay in the first."""
    for k in range(depth):
        levels[k], term = _two_sum(levels[k], term)
    if abs(term) > 0 and depth < LEVELS:
        levels[depth] = term
        return depth + 1
    return depth


@helper
def _rounded(levels: Array, depth: int) -> float:
    """Levels may cancel, so they are added upwards until none changes the one before it."""
    for _ in range(LEVELS):
        changed = False
        for k in range(depth - 1, 0, -1):
            before = levels[k - 1]
            levels[k - 1], levels[k] = _two_sum(before, levels[k])
            changed |= levels[k - 1] != before
        if not (changed and abs(levels[0]) < np.inf):
            break
    return levels[0]


@kernel
def residual(
    indptr: Array,
    indices: Array,
    values: Array,
    parts: Array,
    b: Array,
    result: Array,
    width: int,
    levels: Array,
    first: int,
    stop: int,
) -> None:
    """result = b - A x in these rows, where x is the sum of the rows of ``parts``.

    A number is ``width`` doubles: two if it is complex. ``levels`` is scratch.
    """
    for row in range(first, stop):
        for half in range(width):
            levels[0], depth = b[row * width + half], 1
            for part in range(len(parts)):
                for own in range(width):
                    sign = 1.0 if own > half else -1.0  # i times i
                    for at in range(word(indptr, row), word(indptr, row + 1)):
                        x = parts[part, word(indices, at) * width + (own ^ half)]
                        product, error = _two_product(sign * values[at * width + own], x)
                        depth = _add(levels, _add(levels, depth, product), error)
            result[row * width + half] = _rounded(levels, depth)
