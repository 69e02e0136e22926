"""Trying factors on the host, in double precision and with no plan, before they are chosen."""

from collections.abc import Iterator

import numpy as np

from .._backends.cpu.backend import CpuBackend
from .._data.arrays import real_dot
from .._data.noise import with_random_signs
from .._data.options import Options
from .._factor.prepared import Outcome
from .._krylov.loop import Loop
from .._krylov.methods import Form
from .._krylov.operands import Given, whole_matrix
from .._preconditioner.build import from_structure
from .._preconditioner.operator import Preconditioner
from .._preconditioner.stability import most_instability, probe_of, size_of
from .._solve.reading import Source
from .._types import HostArray

_OPTIONS = Options(precision=None, storage=None, scale=True, device="cpu", threads=1)
_RTOL, _RESTART, _CYCLES = 1e-8, 20, 15
_ROUNDING = 1e-10  # Far more than that of p^H A p, as a share of p^H diag(A) p.


def _length(vector: HostArray) -> np.float64:
    return np.sqrt(real_dot(vector, vector))


class Trial:
    """A matrix and its factors. Vectors are in double precision, and may overflow."""

    def __init__(self, source: Source, outcome: Outcome) -> None:
        self._source, self._backend = source, CpuBackend(1, packs=False)
        self._matrix = source._replace(data=source.in_double()).to_scipy()
        update = from_structure(*outcome, source, _OPTIONS, self._backend)
        self._M = Preconditioner(update._replace(source=None))  # So it is not refused as unstable.
        if update.factors.upper:
            self._probe = probe_of(source, outcome[0], update.pivots)
        else:
            self._probe = with_random_signs(1 / np.sqrt(self._matrix.diagonal().real))

    def _loop(self, form: Form) -> Loop:
        A = whole_matrix(self._backend, self._source, self._matrix.dtype)
        return Loop(Given(self._M, self._M.shape, self._backend).operands(A, (False, False)), form)

    @np.errstate(all="ignore")
    def helps(self) -> bool:
        """Whether gmres(20) converges with them. It gives up once it falls behind that pace."""
        if not next(self.errors()) < most_instability(self._M.dtype):
            return False
        loop = self._loop(Form("gmres", length=_RESTART, is_careful=True))
        residual = b = self._matrix @ self._probe
        x, size, left = np.zeros_like(b), _length(b), np.float64(1)
        for cycle in range(1, _CYCLES + 1):
            loop.start(residual, left * size)
            while not (loop.is_full or loop.is_broken or left * loop.size <= _RTOL / 10):
                loop.advance(_RESTART, _RTOL / 10 / left)
            x += loop.solution()
            left = _length(residual := b - self._matrix @ x) / size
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
        loop, b = self._loop(Form("cg")), self._matrix @ self._probe
        loop.start(b, _length(b))
        while loop.steps < steps and loop.size > 0 and not loop.is_broken:
            loop.advance(steps - loop.steps)
        p, diagonal = loop.direction, 1 / abs(self._probe) ** 2  # A's own, to a factor of 4.
        return bool(real_dot(p, self._matrix @ p) < -_ROUNDING * real_dot(p, diagonal * p))
