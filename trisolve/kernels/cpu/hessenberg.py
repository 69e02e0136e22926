"""The small least-squares problem of gmres, which the host solves for either device."""

import math

import numpy as np

from ..._types import Array
from .jit import kernel


@kernel
def least_squares(columns: Array, y: Array, rotations: Array) -> None:
    """Minimise |y[0] e_0 - H y| for a Hessenberg H, whose columns are packed and are overwritten.

    y has one entry more than H has columns, and all but its first start as zeros. ``rotations`` is
    scratch, of shape (columns, 2). Givens rotations turn H into a triangle: a cutoff on its
    singular values would discard the directions that an ill-conditioned system needs. A last column
    that depends on the others gets no share.
    """
    count = len(y) - 1
    for j in range(count):
        h = columns[j * (j + 3) // 2 :]
        for i in range(j):
            c, s = rotations[i, 0], rotations[i, 1]
            h[i], h[i + 1] = np.conj(c) * h[i] + s * h[i + 1], c * h[i + 1] - s * h[i]
        pivot = math.hypot(abs(h[j]), h[j + 1].real)
        if pivot == 0:
            y[j], count = 0, j
            break
        rotations[j, 0] = c = h[j] / pivot
        rotations[j, 1] = s = h[j + 1] / pivot
        h[j], y[j], y[j + 1] = pivot, np.conj(c) * y[j], -s * y[j]
    for j in range(count - 1, -1, -1):
        h = columns[j * (j + 3) // 2 :]
        y[j] /= h[j]
        for i in range(j):
            y[i] -= h[i] * y[j]
