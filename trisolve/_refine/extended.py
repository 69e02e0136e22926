"""A x = b with an x of as many digits as the iteration has found, and exact residuals.

Such an x is the exact sum of an iterate's ``parts``, of which each holds what rounding left of
those before it. Rounding x to float64 would leave a residual that hides an error as large as the
condition number times the roundoff.
"""

import math
import sys
from functools import reduce
from operator import add

import numpy as np

from .._data.noise import scattered
from .._types import Array
from .judge import largest
from .system import Column, Iterate, System

_NEGLIGIBLE = 2.0**-30  # The share of a correction's entry that x need not hold.
_MOST_PARTS = 40  # They span the range of float64.
_EXACT_PRODUCT = 2.0**-960  # No bit of a larger product lies below the smallest subnormal.


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum and its error, by Knuth's method."""
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


class ExtendedSystem(System):
    """An iterate's ``x`` is its first part, as the caller would get it."""

    def __init__(self, system: System) -> None:
        """It shares the arrays of the other."""
        vars(self).update(vars(system))

    def _of_parts(self, b: Column, *parts: Array) -> Iterate:
        return Iterate(self.representable(b, parts[0]), self.exact_residual(b, parts), parts)

    def iterate(self, b: Column, x: Array) -> Iterate:
        return self._of_parts(b, x)

    def corrected(self, b: Column, at: Iterate, correction: Array) -> Iterate:
        """The sum takes one more part if the last one has too few digits for the correction."""
        total = correction
        errors: list[Array] = []
        for part in reversed(at.parts):
            total, error = _two_sum(part, total)
            errors.insert(0, error)
        is_needed = (abs(errors[-1]) > _NEGLIGIBLE * abs(correction)).any()
        if len(errors) == _MOST_PARTS or not is_needed:
            errors.pop()
        return self._of_parts(b, total, *errors)

    def _is_unsolved(self, b: Column, at: Iterate, weights: Array | float, floor: float) -> Array:
        """Beside the worst row's, since there is no error at which a row is solved for good."""
        return (sizes := weights * abs(at.residual)) > floor * largest(sizes)

    def rounded(self, at: Iterate) -> Iterate:
        """``at.x`` alone, with its own residual."""
        rest = reduce(add, at.parts[1:], at.parts[0] - at.x)
        return Iterate(at.x, at.residual + self.multiply(rest))

    def rounding(self, at: Iterate) -> float:
        """The most by which ``at.x`` differs from the sum of the parts."""
        return largest(reduce(add, map(abs, at.parts[1:]), abs(at.parts[0] - at.x)))

    def residual_bound(self, at: Iterate) -> float:
        """The residual's 2-norm, and more than underflow can have taken from it, or from A or b."""
        return self.length(at.residual) + sys.float_info.min * max(largest(at.x), 1)

    def _smallest(self, scaled: Array, given: Array) -> float:
        """The smallest real or imaginary part, among those that were not zero before scaling."""
        scaled, given = (self._converted(array).view(np.float64) for array in (scaled, given))
        return float(self.xp.where(given == 0, math.inf, abs(scaled)).min())

    def solves_exactly(self, b: Column, at: Iterate) -> bool:
        """Whether ``at.x`` leaves no residual at all, and underflow had no part in that."""
        if largest(at.residual) != 0 or self.rounding(at) != 0:
            return False
        entry = self._smallest(self._scaled.data, self._backend.fetched(self._source.data))
        product = entry * min(self._smallest(at.x, at.x), 1)
        return min(product, self._smallest(b.values, b.given)) > _EXACT_PRODUCT

    def random_column(self) -> Column:
        """A right-hand side of scattered numbers in [-1, 1], the same in every call and memory."""
        return self.column(scattered(self._n, self.xp), rows_scaled=True)
