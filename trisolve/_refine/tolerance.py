"""The test that ``linsolve`` puts an x to, from its true residual in double precision.

The residual must be within ``rtol`` of b in the 2-norm, as it is and with each row over its size;
and every row must be solved, as in ``refine``. One pass over A shows all that. Where the rows or
the unknowns may differ widely in their units, or x is huge, the judge then has the last word.
"""

import math
import sys
from typing import NamedTuple

import numpy as np

from .._backends.base import Backend
from .._backends.machine import WholeMatrix
from .._data.arrays import array_module
from .._factor.validation import hermitian_tolerance
from .._krylov.operands import whole_matrix
from .._solve.reading import Source
from .._types import Array, DType, Mode
from .doubt import doubt
from .judge import EXPLAINED, MODEST, SLACK, excess, largest
from .system import System

_EPS = sys.float_info.epsilon
MOST_ROUNDING = 0.25  # The share of b that the rounding of x may leave, in the scaled norm.
_EVEN = 100  # Rows whose sizes differ by less need no weights while they are iterated on.
_HEAVIEST = 1e140  # Of those weights, so that their squares stay in range.


class Equations:
    """A, or its transpose or adjoint, with what solves learn of it. Use it inside ``active()``."""

    def __init__(self, backend: Backend, source: Source, mode: Mode = (False, False)) -> None:
        self.backend, self.source, self.mode = backend, source.flipped(*mode), mode
        self._matrices, self._systems = dict[DType, WholeMatrix](), dict[DType, System]()
        self.sizes, survey = self.matrix(source.data.dtype).survey()
        self.is_finite = survey.skew == survey.skew and survey.largest_row < math.inf
        self.spread = survey.largest_row * survey.over_smallest_row
        self.largest_row = survey.largest_row
        # Units that differ would show as rows of different sizes, or as a small diagonal.
        self.is_plain = survey.largest_row * survey.over_smallest_diagonal <= MODEST
        noise = hermitian_tolerance(source.dtype) / math.sqrt(len(source.data) + 1)
        self.is_hermitian = abs(survey.skew) <= noise * survey.couplings
        self.is_empty: Array | None = None  # For each row, unless none is.
        if survey.over_smallest_row * sys.float_info.min >= 1:  # An empty row has no scale.
            self.is_empty, xp = self.sizes == sys.float_info.min, array_module(self.sizes)
            self.sizes = xp.where(self.is_empty, survey.largest_row, self.sizes)
            backend.synchronize()  # Another stream may be the next to read them.

    def matrix(self, dtype: DType) -> WholeMatrix:
        if dtype not in self._matrices:
            self._matrices[dtype] = whole_matrix(self.backend, self.source, dtype)
        return self._matrices[dtype]

    def negated_product(self, x: Array, dtype: DType) -> Array:
        """-A x, for an x in double precision and the matrix in this dtype."""
        zero = array_module(x).zeros_like(x)
        return self.matrix(dtype).measure(self.sizes, x, zero, (1.0, 1.0))[0]

    def system(self, dtype: DType) -> System:
        if dtype not in self._systems:
            self._systems[dtype] = System(self.source, dtype, self.backend)
        return self._systems[dtype]


class Judged(NamedTuple):
    """An x in double precision, with its residual. The sizes are relative to those of b."""

    x: Array
    residual: Array
    plain: float  # The residual's 2-norm.
    scaled: float  # The same with each row over its size.
    norm: float  # The same with weights that bound both.
    shortfall: float  # How many times too large the residual is, for the norms or in some row.
    roundings: float = math.inf  # The same over what rounding to double precision may leave.
    growth: float = 1.0  # The terms of A x.
    is_clear: bool = False  # Whether the judge could have no objection, if it meets the tolerance.


def _length(vector: Array) -> float:
    return math.sqrt(float((abs(vector) ** 2).sum()))


class Tolerance:
    """That of one right-hand side, which is finite and in double precision. x has ``dtype``.

    ``peak`` is b's largest size. If the rows are uneven, ``by_rows`` are the weights of the scaled
    norm, and ``weights`` those of one that bounds both.
    """

    def __init__(self, A: Equations, b: Array, peak: float, rtol: float, dtype: DType) -> None:
        self.A, self.b, self.peak, self.rtol, self.dtype = A, b, peak, rtol, dtype
        self.weights = self.by_rows = None
        xp, scaled_peak = array_module(b), peak / A.largest_row
        if A.spread > _EVEN:
            scaled_peak = largest(scaled := b / A.sizes)
        self._units = 1 / max(peak, sys.float_info.min), 1 / max(scaled_peak, sys.float_info.min)
        if A.spread > _EVEN:
            ratio = _length(b * self._units[0]) / (_length(scaled * self._units[1]) or 1)
            sizes = A.sizes * self._units[0] / self._units[1]
            self.by_rows = xp.minimum(ratio / sizes, _HEAVIEST)
            self.weights = xp.hypot(1.0, self.by_rows)
        norm = 1 if self.weights is None else math.sqrt(2)
        self.zero = Judged(xp.zeros_like(b), b, 1.0, 1.0, norm, math.inf)

    def judged(self, x: Array) -> Judged:
        A, rtol = self.A, self.rtol
        residual, norms = A.matrix(self.dtype).measure(A.sizes, x, self.b, self._units)
        if not (sum(norms) < math.inf and norms.scaled_b):
            return Judged(x, residual, math.inf, math.inf, math.inf, math.inf)
        plain, scaled = math.sqrt(norms.r / norms.b), math.sqrt(norms.scaled_r / norms.scaled_b)
        row = norms.largest_scaled_r / norms.largest_x if norms.largest_x else math.inf
        growths = math.sqrt(norms.terms / norms.b), math.sqrt(norms.scaled_terms / norms.scaled_b)
        roundings = max(
            excess(error, max(rtol, 2 * _EPS * growth))
            for error, growth in zip((plain, scaled, row), (*growths, 4), strict=True)
        )
        is_clear = norms.largest_share <= SLACK * rtol and _EPS * max(growths) <= rtol / 4
        norm = plain if self.weights is None else math.hypot(plain, scaled)
        shortfall = excess(max(plain, scaled, row), rtol)
        figures = plain, scaled, norm, shortfall, roundings, max(growths)
        return Judged(x, residual, *figures, is_clear and A.is_plain)

    def doubt(self, at: Judged) -> float:
        """How many times too large the judge finds a residual that meets the tolerance."""
        if at.is_clear:
            return 0.0
        system = self.A.system(self.b.dtype)
        b = system.column(self.b)
        return doubt(system, b, system.start(b, at.x), self.rtol)

    @property
    def is_unbalanced(self) -> bool:
        """Whether each column of A adds up to zero and b does not, so that no x can pass.

        That is the commonest system with no solution, and iterations are slow to show it.
        """
        b = self.b * self._units[0]
        least = abs(b.sum().item()) / math.sqrt(len(b))  # Of any residual's 2-norm.
        allowed = max(self.rtol, EXPLAINED) * _length(b)
        return least > allowed and self.A.system(self.b.dtype).has_balanced_columns()

    def rounded(self, at: Judged) -> Judged:
        """x as the caller would get it."""
        if self.dtype == at.x.dtype:
            return at
        convert = self.A.backend.convert
        return self.judged(convert(convert(at.x, self.dtype), at.x.dtype))

    def is_lost_in_rounding(self, at: Judged, rounded: Judged) -> bool:
        """Whether single precision cannot stand for a right x, which misses the tolerance there.

        It is then out of range, or leaves much of b. Or it is little but a vector that A would take
        to zero if its entries were rounded otherwise; for a Hermitian A, x^H A x shows that.
        """
        if not rounded.scaled < max(MOST_ROUNDING, 2 * self.rtol):
            return True
        if rounded.shortfall <= 1 or not self.A.is_hermitian:
            return False
        energy, terms = (at.x.conj() * self.b).sum(), (abs(at.x) ** 2 * self.A.sizes).sum()
        return bool(abs(energy) < float(np.finfo(self.dtype).eps) / 4 * terms)
