"""Vectors that look random, and are the same in every call and on either device."""

from types import ModuleType

import numpy as np

from .._types import Array
from .arrays import array_module


def scattered(n: int, xp: ModuleType) -> Array:
    """n numbers from -1 to 1, in an array of NumPy or CuPy. Each is a hash of its index."""
    bits = xp.arange(1, n + 1, dtype=np.uint64)
    for _ in range(2):
        bits *= np.uint64(0x9E3779B97F4A7C15)
        bits ^= bits >> np.uint64(32)
    return bits.view(np.int64) * 2.0**-63


def with_random_signs(units: Array) -> Array:
    """Each unit times a number of either sign, from 1 to 2 in size."""
    numbers = scattered(len(units), xp := array_module(units))
    return units * (numbers + xp.copysign(1.0, numbers))
