"""How a preconditioner was made, and the checks of the keywords that say so."""

from numbers import Integral, Real
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from .._data.formats import FLOAT64, as_format
from .._data.options import as_flag
from .._types import DType


class Recipe(NamedTuple):
    method: str
    parameter: float | str = 0.0  # The shift or omega that was asked for.
    reads_lower: bool | None = None  # Which triangle stands for a Hermitian A; None for both.
    fill: int = 0
    modified: float = 0.0
    precision: DType | None = None  # Of the factorisation; None for double precision.

    @classmethod
    def checked(
        cls,
        method: str,
        parameter: object = None,
        lower: object = None,
        fill: object = 0,
        modified: object = 0,
        factor_precision: DTypeLike | None = None,
    ) -> "Recipe":
        if isinstance(fill, bool) or not isinstance(fill, Integral) or int(fill) < 0:
            raise ValueError(f"fill={fill!r} is not a level of fill; pass a whole number from 0 up")
        if not (isinstance(modified, Real) and 0 <= float(modified) <= 1):
            raise ValueError(f"modified={modified!r} is not a share; pass a number from 0 to 1")
        precision = None
        if factor_precision is not None:
            precision = as_format(factor_precision, "factor_precision")
        return cls(
            method,
            _PARAMETERS[method](parameter) if method in _PARAMETERS else 0.0,
            None if lower is None else as_flag(lower, "lower"),
            int(fill),
            float(modified),
            None if precision == FLOAT64 else precision,
        )

    @property
    def needs_host(self) -> bool:
        """Whether only the host can do the numeric step."""
        return bool(self.modified) or self.precision is not None

    @property
    def name(self) -> str:
        return f"{self.method}{self.fill}" if self.method in ("ic", "ilu") else self.method


def _as_shift(shift: object) -> float | str:
    if isinstance(shift, Real) and 0 <= float(shift) < np.inf:
        return float(shift)
    if isinstance(shift, str) and shift == "auto":
        return shift
    raise ValueError(f"shift={shift!r} is not a shift; pass 'auto' or a number from 0 up")


def _as_omega(omega: object) -> float:
    if isinstance(omega, Real) and 0 < float(omega) < 2:
        return float(omega)
    raise ValueError(f"omega={omega!r} is out of range; pass a number between 0 and 2")


_PARAMETERS = {"ic": _as_shift, "ssor": _as_omega}
