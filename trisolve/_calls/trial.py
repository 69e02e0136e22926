"""Trying factors on the host, as they are and with no plan, before they are chosen."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse.linalg import LinearOperator, gmres

from .._backends.base import Compressed
from .._backends.cpu.direct import DirectPlan
from .._data.arrays import real_dot
from .._data.indexing import inverted, taken
from .._data.noise import with_random_signs
from .._factor.factor_map import FactorMap
from .._factor.factorise import Factors, factorise
from .._factor.prepared import First
from .._factor.recipe import Recipe
from .._factor.symbolic import Structure
from .._preconditioner.stability import most_instability, pivots_of, probe_of, size_of
from .._solve.reading import Source
from .._types import HostArray

_RTOL, _RESTART, _CYCLES = 1e-8, 20, 15
_ROUNDING = 1e-10  # Far more than that of p^H A p, as a share of p^H diag(A) p.


class Trial:
    """A matrix and its factors. Vectors are in double precision, and may overflow."""

    def __init__(self, source: Source, structure: Structure, factors: Factors) -> None:
        self._matrix = source._replace(data=source.in_double()).to_scipy()
        self._factors, self._rows, self._scales = factors, structure.rows, structure.scales
        self._most_instability = most_instability(source.dtype)
        self._rank = None if structure.order is None else inverted(structure.order)
        lower, upper = Compressed.of(factors.lower.sparsity), factors.upper
        if upper:
            second = Compressed.of(upper.sparsity)
            self._probe = probe_of(source, structure, lambda: pivots_of(factors))
        else:
            second = lower._replace(by_rows=False, lower=False)
            self._probe = with_random_signs(1 / np.sqrt(self._matrix.diagonal().real))
        self._plans = DirectPlan(lower, 1), DirectPlan(second, 1)

    def solve(self, b: HostArray) -> HostArray:
        (lower, upper, _), (first, second), dtype = self._factors, self._plans, self._matrix.dtype
        x = np.multiply(b, self._scales[0] if self._scales else 1, dtype=dtype)
        x = x if self._rows is None else taken(x, self._rows)
        x = first.substitute(lower.data, x, dtype, x)
        if upper:
            x = second.substitute(upper.data, x, dtype, x)
        else:
            x = second.substitute(lower.data, x.conj(), dtype, x).conj()
        x = x if self._rank is None else taken(x, self._rank)
        return x * self._scales[1] if self._scales else x

    def helps(self) -> bool:
        """Whether SciPy's gmres converges with them. It gives up once it falls behind that pace."""
        if not next(self.errors()) < self._most_instability:
            return False
        A, x, b = self._matrix, None, self._matrix @ self._probe
        M, size = LinearOperator(A.shape, self.solve, dtype=A.dtype), np.linalg.norm(b)
        for cycle in range(1, _CYCLES + 1):
            x = gmres(A, b, x, rtol=_RTOL / 10, restart=_RESTART, maxiter=1, M=M)[0]
            left = np.linalg.norm(b - A @ x) / size
            if not _RTOL < left < _RTOL ** (cycle / _CYCLES):
                break
        return bool(left <= 10 * _RTOL)  # Rounding can stop a good M just short of it.

    def errors(self) -> Iterator[float]:
        """The instability; and then the same, as each error in turn takes the probe's place.

        Errors that grow show an eigenvalue of M A far from 1, however few rows it comes from.
        """
        error = self._probe
        while True:
            error = error - self.solve(self._matrix @ error)
            yield size_of(error, self._probe)

    def finds_negative_curvature(self, steps: int) -> bool:
        """Whether so many steps of cg meet a p with p^H A p < 0, which proves A indefinite."""
        A, diagonal = self._matrix, 1 / abs(self._probe) ** 2  # A's own, to a factor of 4.
        residual, last = A @ self._probe, 1.0
        direction = np.zeros_like(residual)
        for _ in range(steps):
            solved = self.solve(residual)
            size = real_dot(residual, solved)
            direction, last = solved + size / last * direction, size
            product = A @ direction
            if (curvature := real_dot(direction, product)) <= 0:
                return bool(curvature < -_ROUNDING * real_dot(direction, diagonal * direction))
            residual -= size / curvature * product
        return False


@np.errstate(all="ignore")
def helps(source: Source, recipe: Recipe, first: First) -> bool:
    """Whether the factors make gmres converge."""
    structure, factors = first
    factors = factors or factorise(source, FactorMap.of(source, structure, recipe), recipe, True)
    return Trial(source, structure, factors).helps()
