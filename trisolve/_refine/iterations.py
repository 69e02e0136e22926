"""Iterative refinement and flexible GMRES for one column, as generators of (x, residual).

Each step is one solve with M. When to stop is the caller's business; a generator ends by itself
only when it cannot go on.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .vectors import Vectors

RESTART = 30  # Flexible GMRES holds twice this many vectors.

Steps = Iterator[tuple[Any, Any]]


def _near_one(space: Vectors, v: Any) -> tuple[Any, float]:
    """v over a power of two near its largest entry, and that power. M may have little range."""
    power = math.ldexp(1, max(math.frexp(space.largest(v))[1] - 1, -1022))
    return space.add_multiple(None, 1 / power, v), power


def _length(space: Vectors, v: Any) -> float:
    scaled, power = _near_one(space, v)
    return math.sqrt(space.dot(scaled, scaled).real) * power


def _residual(space: Vectors, b: Any, x: Any) -> Any:
    return space.add_multiple(b, -1.0, space.multiply(x))


def refinement(space: Vectors, solve: Callable[[Any], Any], b: Any) -> Steps:
    """x += M (b - A x)."""
    x, residual = None, b
    while True:
        scaled, power = _near_one(space, residual)
        x = space.add_multiple(x, power, solve(scaled))
        residual = _residual(space, b, x)
        yield x, residual


def flexible_gmres(space: Vectors, solve: Callable[[Any], Any], b: Any) -> Steps:
    """Minimise the residual over the vectors that M returned, so M need not be linear."""
    x, residual = None, b
    while True:
        scaled, power = _near_one(space, residual)
        start, length = x, _length(space, scaled)
        basis, solved = [space.add_multiple(None, 1 / length, scaled)], []
        hessenberg = np.zeros((RESTART + 1, RESTART), b.dtype)
        for j in range(RESTART):
            solved.append(solve(basis[j]))
            w = space.multiply(solved[j])
            for i, v in enumerate(basis):
                hessenberg[i, j] = space.dot(v, w)
                w = space.add_multiple(w, -hessenberg[i, j], v)
            hessenberg[j + 1, j] = height = _length(space, w)
            small, target = hessenberg[: j + 2, : j + 1], np.eye(j + 2)[0] * length
            if not np.isfinite(small).all():
                yield solved[j], space.add_multiple(None, math.nan, w)
                return
            weights = np.linalg.lstsq(small, target)[0]
            x = start
            for weight, z in zip(weights, solved, strict=True):
                x = space.add_multiple(x, weight * power, z)
            residual = _residual(space, b, x)
            yield x, residual
            # Once rounding parts the true residual from the minimised one, only a restart helps.
            expected = np.linalg.norm(target - small @ weights)
            if height == 0 or _length(space, residual) / power > 2 * expected:
                break
            basis.append(space.add_multiple(None, 1 / height, w))
