"""How a preconditioner was made, and the checks of the keywords that say so."""

from numbers import Integral, Real
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from .._data.formats import FLOAT64, as_format
from .._data.options import as_flag
from .._types import DType
from .frame import Frame

TINY_PIVOT = 1e-8
# shift="auto" tries these in turn. Past the last, the factor would be little more than a diagonal.
AUTO_SHIFTS = (0.0, *(0.001 * 2**doublings for doublings in range(21)))
# The remedy for a singular A, whatever the recipe.
REGULARISE = "factorise A + s * scipy.sparse.eye_array(n), for a small s > 0"


class Recipe(NamedTuple):
    method: str
    parameter: float | str = 0.0  # The shift or omega that was asked for.
    reads_lower: bool | None = None  # Which triangle stands for a Hermitian A; None for both.
    fill: int = 0
    modified: float = 0.0
    precision: DType | None = None  # Of the factorisation; None for double precision.
    drop: float | None = None
    matching: bool = False
    ordering: str | None = None  # Its name, if it has one. The frame has the order.

    @classmethod
    def checked(
        cls,
        method: str,
        parameter: object = None,
        lower: object = None,
        fill: object = 0,
        modified: object = 0,
        factor_precision: DTypeLike | None = None,
        drop: object = None,
        matching: object = False,
    ) -> "Recipe":
        if isinstance(fill, bool) or not isinstance(fill, Integral) or int(fill) < 0:
            raise ValueError(f"fill={fill!r} is not a level of fill; pass a whole number from 0 up")
        if not (isinstance(modified, Real) and 0 <= float(modified) <= 1):
            raise ValueError(f"modified={modified!r} is not a share; pass a number from 0 to 1")
        if drop is not None and fill:
            raise ValueError(
                f"drop={drop!r} keeps entries by their size and fill={fill} by their level; "
                "pass only one of them"
            )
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
            None if drop is None else _as_drop(drop),
            as_flag(matching, "matching"),
        )

    @property
    def is_given(self) -> bool:
        """Whether the factors came from the user, and not from a matrix."""
        return self.method not in ("ic", "ilu", "ssor")

    @property
    def is_hermitian(self) -> bool:
        """Whether it reads one triangle's pattern, and U is always the adjoint of L."""
        return self.method == "ic"

    @property
    def is_plain_elimination(self) -> bool:
        """Whether the factors are what a back end's ``factorise`` writes, with no step after it."""
        return self.method != "ssor" and self.precision is None

    @property
    def shifts(self) -> tuple[float, ...]:
        """Those to try, in turn."""
        return AUTO_SHIFTS if isinstance(self.parameter, str) else (self.parameter,)

    @property
    def reads_values(self) -> bool:
        """Whether the structure depends on the first matrix's values, which the host then reads."""
        return self.drop is not None or self.matching

    @property
    def floor(self) -> tuple[float, float]:
        """In a row whose largest entry is 1: the least pivot, and what replaces a smaller one."""
        return min(self.drop or 0.0, TINY_PIVOT), min(self.drop or 0.0, 1.0)

    @property
    def needs_host(self) -> bool:
        """Whether only the host can do the numeric step."""
        return self.precision is not None

    @property
    def may_be_unstable(self) -> bool:
        """Whether its factors are tested. ``ic`` breaks down where the others would grow."""
        return self.method in ("ilu", "ssor")

    @property
    def name(self) -> str:
        has_level = self.method in ("ic", "ilu") and self.drop is None
        return f"{self.method}{self.fill}" if has_level else self.method

    @property
    def title(self) -> str:
        """Its name in an error."""
        if self.method == "ssor":
            return "SSOR"
        return f"{self.method.upper()}({self.fill if self.drop is None else f'drop={self.drop:g}'})"

    def call(self, frame: Frame | None = None, **options: object) -> str:
        """The call that builds it, with the keywords that do not have their defaults."""
        keywords = {
            "fill": self.fill or None,
            "drop": self.drop,
            "matching": self.matching or None,
            "ordering": self.ordering,
            "shift": self.parameter if self.method == "ic" and self.parameter != "auto" else None,
            "omega": self.parameter if self.method == "ssor" else None,
            "modified": self.modified or None,
            "lower": self.reads_lower,
            "factor_precision": None if self.precision is None else self.precision.name,
        } | options
        given = [f"{key}={value!r}" for key, value in keywords.items() if value is not None]
        if frame and frame.orders and not self.ordering:  # A matching alone moves no column.
            order = frame.orders[1].order
            if not self.matching or (order != np.arange(len(order))).any():
                given.append("ordering=M.perm_c.argsort()")
        return f"{self.method}({', '.join(['A', *given])})"


def _as_drop(drop: object) -> float:
    if isinstance(drop, Real) and not isinstance(drop, bool) and 0 <= float(drop) < np.inf:
        return float(drop)
    raise ValueError(f"drop={drop!r} is not a size; pass a number from 0 up, such as 1e-3")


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
