"""One call of ``LinearSolver.solve``: its columns in turn, and its record."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from .._backends.choose import copy_of
from .._data.arrays import array_module, like
from .._data.formats import FLOAT64, component, promote
from .._data.options import as_count, as_tolerance, chosen
from .._krylov.methods import METHODS
from .._ladder.choice import Record
from .._ladder.upkeep import Upkeep
from .._refine.judge import largest
from .._refine.pursuit import Pursuit
from .._refine.tolerance import Equations, Tolerance
from .._types import Array, DType
from .report import Report, failure, not_finite

Callback = Callable[[Array], object]
FEWEST_STEPS, MOST_STEPS = 1000, 100_000  # The limits of the default ``maxiter``, which is 10 n.


class Settings(NamedTuple):
    """None stands for the default."""

    rtol: float | None
    maxiter: int | None
    method: str | None

    @classmethod
    def checked(cls, rtol: float | None, maxiter: int | None, method: str | None) -> "Settings":
        if method is not None:
            chosen(METHODS, method, "method")
        rtol = None if rtol is None else as_tolerance(rtol)
        return cls(rtol, None if maxiter is None else as_count(maxiter, "maxiter"), method)


class Solve:
    """Use it inside ``backend.active()``. ``x`` lies there, and has each column as far as it got.

    ``whole`` is the matrix that M is of, and A may be its transpose.
    """

    def __init__(
        self, A: Equations, whole: Equations, upkeep: Upkeep, settings: Settings, dtype: DType
    ) -> None:
        self._A, self._whole, self._upkeep, self._dtype = A, whole, upkeep, dtype
        rtol, maxiter, self._method = settings
        self._rtol = (1e-8 if component(dtype) == FLOAT64 else 1e-5) if rtol is None else rtol
        self._maxiter = maxiter or min(max(10 * len(A.sizes), FEWEST_STEPS), MOST_STEPS)
        self._history, self._methods, self._record = list[float](), list[str](), Record([], [])
        self._residual, self._reason = 0.0, "converged"

    @property
    def report(self) -> Report:
        method = self._methods[-1] if self._methods else "none"
        figures = len(self._history), self._residual, self._history
        return Report(
            method, *figures, self._record.recipes, self._reason, tuple(self._record.notes)
        )

    def run(self, b: Array, x0: Array | None, callback: Callback | None) -> str | None:
        """Solve for the user's arrays. If that fails, returns the error's message."""
        backend, wide = self._A.backend, promote(self._dtype, FLOAT64)
        given, b, x0 = b, backend.to_device(b), None if x0 is None else backend.to_device(x0)
        self.x, state = array_module(b).zeros(b.shape, self._dtype), np.geterr()
        places = [(slice(None), j)[: b.ndim] for j in range(b.size // len(b))]
        with np.errstate(all="ignore"):  # Inf and NaN end a solve in an error of its own.
            peaks = [largest(backend.convert(b[place], wide)) for place in places]
            has_guess = x0 is not None and not backend.has_nonfinite(backend.packed(x0, wide))
            checks = {"A": self._A.is_finite, "b": max(peaks) < math.inf and sum(peaks) >= 0}
            checks["x0"] = x0 is None or has_guess
            if not all(checks.values()):
                self._residual, self._reason = math.nan, "not finite"
                return not_finite(min(checks, key=checks.__getitem__))
            if x0 is not None and b.ndim > 1:  # Columns show their guess until their turn.
                backend.convert(x0, self._dtype, out=self.x)
                if backend.has_nonfinite(self.x):  # It has overflowed single precision.
                    self.x = array_module(b).zeros(b.shape, self._dtype)

            def watch(column: Array) -> None:
                backend.convert(column, self._dtype, out=self.x[place])
                with np.errstate(**state):
                    assert callback
                    callback(like(given, copy_of(self.x)))

            for j, (place, peak) in enumerate(zip(places, peaks, strict=True)):
                column = backend.convert(b[place], wide)
                guess = None if x0 is None else backend.convert(x0[place], wide)
                found = self._column(column, peak, guess, callback and watch, len(places) - j - 1)
                backend.convert(found, self._dtype, out=self.x[place])
                if self._reason != "converged":
                    return failure(
                        self.report, self._methods, self._rtol, j if b.ndim > 1 else None
                    )
        return None

    def _column(
        self, b: Array, peak: float, x0: Array | None, watch: Callback | None, future: int
    ) -> Array:
        if not peak:
            return array_module(b).zeros_like(b)
        tolerance = Tolerance(self._A, b, peak, self._rtol, self._dtype)
        pursuit = Pursuit(tolerance, x0, self._method, watch)
        pursue = partial(self._upkeep.pursue, pursuit, self._whole, self._maxiter, self._record)
        if not pursuit.is_over:
            pursue(future)
        if x0 is not None and pursuit.reason in ("singular", "single precision"):
            pursuit.start_over()
            pursue(future)
        best = pursuit.best if pursuit.is_over else tolerance.rounded(pursuit.best)
        best = best if best.plain < math.inf else tolerance.zero
        self._history += pursuit.history[:-1] + [best.plain] * bool(pursuit.history)
        self._methods = pursuit.methods or self._methods
        self._residual, self._reason = max(self._residual, best.plain), pursuit.reason
        return best.x
