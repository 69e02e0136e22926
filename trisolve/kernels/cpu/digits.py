"""Arithmetic of a narrower format, in double precision that is rounded after each operation.

For a sum, product, quotient or root of real numbers that gives the format's own result, since
double precision has more than twice the digits of any of them. ``digits`` is None for no rounding,
or the format's eps, smallest normal number and largest number.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from .jit import helper

Digits = tuple[float, float, float]


@helper
def _rounded_part(value: float, digits: Digits) -> float:
    eps, smallest, largest = digits
    power = np.int64(np.float64(value).view(np.int64) & 2047 << 52).view(np.float64)
    # The last place of this number is that of the result, so the addition rounds.
    large = 1.5 * 2.0**52 * eps * max(power, smallest)
    value = (value + large) - large
    return value if abs(value) <= largest else value * np.inf


def _each_part(value: Any, digits: Digits) -> Any:
    """``_rounded_part`` of a real number, or of both parts of a complex one."""


@overload(_each_part, jit_options={"forceinline": True, "_nrt": False}, strict=False)
def _typed_each_part(value: Any, digits: Any) -> Any:
    if isinstance(value, types.Complex):
        return lambda value, digits: complex(
            _rounded_part(value.real, digits), _rounded_part(value.imag, digits)
        )
    return lambda value, digits: _rounded_part(value, digits)


@helper
def rounded(value: Any, digits: Digits | None) -> Any:
    """To nearest even, with subnormals; each part of a complex number."""
    if digits is None:
        return value
    return _each_part(value, digits)


@helper
def unbounded(digits: Digits | None) -> Digits | None:
    """The same digits with the range of double precision."""
    if digits is None:
        return None
    return digits[0], 0.0, np.inf
