"""Whether an x solves A x = b, whatever the units of the rows and of the unknowns.

Two things must hold. Each row's residual is small beside that row's own terms; and it is small
beside b, since on a singular system a huge x passes the first test alone.

The terms are |A| |x| + |b|, which no change of units alters. But an x that is zero or dies away in
places would never pass by those, so a small unknown counts as large as the others, as far as A
shows that they share its units.
"""

import math
import sys
from functools import reduce
from typing import NamedTuple

from .._data.arrays import array_module
from .._types import Array, SparseMatrix

SLACK = 64  # Units that differ by less count as the same.
EXPLAINED = 1e-10  # A system that is this near to having a solution counts as having one.
ROUGHLY = 0.01  # The share of b that the rounding of x, or a loose tolerance, may leave.
MODEST = 1e4  # Terms up to so many times b are no sign of a singular system.
_RIVAL = 16  # Units that fit A this much worse than the others are not its own.
_WIDEST = 2.0**-500  # The ratio of two units, so that their products stay in range.
_TINY = sys.float_info.min
_FARTHEST = 2.0**-60  # How much further a small unknown is pursued, where the columns differ.


def largest(vector: Array) -> float:
    """The infinity norm. A NaN wins."""
    return float(abs(vector).max())


def share(vector: Array, sizes: Array) -> float:
    """The largest entry of |vector| / sizes, where 0 / 0 is 0."""
    return largest(vector / (sizes + _TINY))


def excess(error: float, allowed: float) -> float:
    """How many times an error is what is allowed. Zero always passes, and a NaN never does."""
    if error == 0:
        return 0.0
    return error / allowed if allowed and error == error else math.inf


def _sizes(A: SparseMatrix, without: Array) -> SparseMatrix:
    """|A| on the same index arrays, with zeros at these offsets."""
    matrix = type(A)((abs(A.data), A.indices, A.indptr), shape=A.shape)
    matrix.data[without], matrix.has_canonical_format = 0, True
    return matrix


def _relative(columns: Array) -> Array:
    """The smallest size over each; 1 for a zero."""
    xp = array_module(columns)
    least = xp.where(columns > 0, columns, math.inf).min()
    return xp.where(columns > 0, xp.maximum(least / columns, _WIDEST), 1.0)


class Units(NamedTuple):
    """A guess at the natural size of each unknown."""

    unknowns: Array
    rows: Array  # |A| times those.
    fit: float  # Near 1 if they are A's own; near 1e-6 if some are wrong by a factor of 1e6.
    counts: Array | float  # The weight of each entry when the size of x, or of b, is taken.

    def floor(self, x: Array) -> Array:
        """The size that each unknown may be taken to have, however small it is."""
        return self.unknowns * (self.fit * share(self.counts * x, self.unknowns))

    def size_of(self, b: Array) -> Array:
        """The size of all of b, at the scale of each row."""
        return self.rows * share(self.counts * b * (self.rows > 0), self.rows)


class Verdict(NamedTuple):
    """The sizes by which the residuals of one x are judged, a number for each row."""

    terms: Array  # |A| |x| + |b|, with the small unknowns raised.
    strict_terms: Array  # With them raised less, in case the guesses at their units are wrong.
    b: Array  # The size of b at that row's scale. It is |b| at least.
    growth: float  # How many times the terms exceed that.
    rtol: float

    def in_rows(self, residual: Array, strictly: bool = False) -> float:
        """The ``excess`` of the worst row."""
        terms = self.strict_terms if strictly else self.terms
        return excess(share(residual, terms), SLACK * self.rtol)

    def beside_b(self, residual: Array) -> float:
        """The ``excess`` of what is left of b."""
        allowed = min(MODEST * self.rtol, ROUGHLY) if self.growth <= MODEST else 0
        return excess(share(residual, self.b), max(self.rtol, allowed, EXPLAINED))

    def solves_rows(self, residual: Array, strictly: bool = False) -> bool:
        return self.in_rows(residual, strictly) <= 1

    def explains_b(self, residual: Array) -> bool:
        return self.beside_b(residual) <= 1

    @property
    def needs_exact_residual(self) -> bool:
        """Whether the rounding of a residual in float64 could deceive ``explains_b``."""
        return not self.growth * sys.float_info.epsilon <= max(self.rtol, EXPLAINED) / 4


class Judge:
    """Holds |A|, and the guesses at the unknowns' units that fit it.

    The unknowns may be all alike. The equations may be, so that an unknown is small where its
    column is large; that leaves out the diagonal, which may be a penalty. Or a row and its column
    may share a scale, as in a symmetric A.
    """

    def __init__(self, A: SparseMatrix, rows: Array, weights: Array) -> None:
        """For sorted CSR and each entry's row. ``weights`` undo any scaling of A's rows."""
        xp, n = array_module(weights), len(weights)
        offsets = xp.flatnonzero(rows == A.indices)
        self._diagonal = xp.zeros(n, A.dtype)
        self._diagonal[rows[offsets]] = A.data[offsets]
        own, self.sizes = abs(self._diagonal), _sizes(A, offsets[:0])
        transposed, couplings = self.sizes.T, _sizes(A, offsets).T

        def guess(unknowns: Array, counts: Array | float) -> Units:
            """Wrong units make a diagonal entry, or a whole column, tiny beside the rest."""
            sums = self.sizes @ unknowns
            reciprocals = (sums > 0) / (sums + _TINY)
            shares = (each * unknowns for each in (own * reciprocals, transposed @ reciprocals))
            fit = min(float(xp.where(each > 0, each, 1.0).min()) for each in shares)
            return Units(unknowns, sums, fit, counts)

        self.alike = guess(xp.ones(n), 1.0)
        guesses, is_coupled = [self.alike], (columns := couplings @ weights) > 0
        by_columns = _relative(xp.where(is_coupled, columns, own * weights))
        shared = _relative(own * weights) ** 0.5
        # An unknown that enters no other row says nothing of the size of the others.
        self._counts = xp.where(is_coupled, 1.0, _FARTHEST)
        self._margin: Array | None = None  # The factor on the floors, for ``strict_terms``.
        if (spread := min(float(by_columns.min()), float(shared.min()))) < 1 / _RIVAL:
            # A penalty looks like a small shared scale, and counts by its effect on the others.
            effects = couplings @ (weights * shared) / (own * weights * shared + _TINY)
            counts = xp.clip(_RIVAL * effects, _FARTHEST, 1)
            guesses += [guess(by_columns, self._counts), guess(shared, counts)]
            spreads = xp.where(is_coupled, _relative(columns).min(), spread)
            self._margin = xp.maximum(spreads, _FARTHEST)
        self.best = max(guesses, key=lambda units: units.fit)
        self._guesses = [units for units in guesses if _RIVAL * units.fit >= self.best.fit]

    def signs(self, x: Array) -> Array:
        """Those of the diagonal's terms. In a flow or a structure, they load x the most."""
        own = self._diagonal * x
        return array_module(x).where(own == 0, 1.0, own / abs(own))

    def verdict(self, x: Array, b: Array, rtol: float) -> Verdict:
        xp, x, b, counts = array_module(x), abs(x), abs(b), self._counts
        floor = reduce(xp.minimum, (units.floor(x) for units in self._guesses), x.max())
        terms = strict = self.sizes @ xp.maximum(x, floor) + b
        if self._margin is not None:
            strict = self.sizes @ xp.maximum(x, floor * self._margin) + b
        sizes = (units.size_of(b) for units in self._guesses)
        b = xp.maximum(reduce(xp.minimum, sizes, strict * share(counts * b, strict)), b)
        return Verdict(terms, strict, b, share(terms, b), rtol)
