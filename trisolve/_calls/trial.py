"""Trying factors on the host, in double precision and with no plan, before they are chosen."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse.linalg import gmres

from .._backends.cpu.backend import CpuBackend
from .._data.arrays import real_dot
from .._data.noise import with_random_signs
from .._data.options import Options
from .._factor.prepared import Outcome
from .._preconditioner.build import from_structure
from .._preconditioner.operator import Preconditioner
from .._preconditioner.stability import most_instability, probe_of, size_of
from .._solve.reading import Source

_OPTIONS = Options(precision=None, storage=None, scale=True, device="cpu", threads=1)
_RTOL, _RESTART, _CYCLES = 1e-8, 20, 15
_ROUNDING = 1e-10  # Far more than that of p^H A p, as a share of p^H diag(A) p.


class Trial:
    """A matrix and its factors. Vectors are in double precision, and may overflow."""

    def __init__(self, source: Source, outcome: Outcome) -> None:
        self._matrix = source._replace(data=source.in_double()).to_scipy()
        update = from_structure(*outcome, source, _OPTIONS, CpuBackend(1, packs=False))
        self._M = Preconditioner(update._replace(source=None))  # So it is not refused as unstable.
        if update.factors.upper:
            self._probe = probe_of(source, outcome[0], update.pivots)
        else:
            self._probe = with_random_signs(1 / np.sqrt(self._matrix.diagonal().real))

    @np.errstate(all="ignore")
    def helps(self) -> bool:
        """Whether SciPy's gmres converges with them. It gives up once it falls behind that pace."""
        if not next(self.errors()) < most_instability(self._M.dtype):
            return False
        A, x, b = self._matrix, None, self._matrix @ self._probe
        size = np.linalg.norm(b)
        for cycle in range(1, _CYCLES + 1):
            x = gmres(A, b, x, rtol=_RTOL / 10, restart=_RESTART, maxiter=1, M=self._M)[0]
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
            error = error - self._M @ (self._matrix @ error)
            yield size_of(error, self._probe)

    def finds_negative_curvature(self, steps: int) -> bool:
        """Whether so many steps of cg meet a p with p^H A p < 0, which proves A indefinite."""
        A, diagonal = self._matrix, 1 / abs(self._probe) ** 2  # A's own, to a factor of 4.
        residual, last = A @ self._probe, 1.0
        direction = np.zeros_like(residual)
        for _ in range(steps):
            solved = self._M @ residual
            size = real_dot(residual, solved)
            direction, last = solved + size / last * direction, size
            product = A @ direction
            if (curvature := real_dot(direction, product)) <= 0:
                return bool(curvature < -_ROUNDING * real_dot(direction, diagonal * direction))
            residual -= size / curvature * product
        return False
