"""Residuals and solutions of small dense systems, in exact rational arithmetic."""

from fractions import Fraction

import numpy as np
import scipy.sparse as sp

exactly = np.vectorize(Fraction, [object])


def real_form(A, *vectors):
    """The same as Fractions; complex data with the real parts first, and then the imaginary."""
    A = A.toarray() if sp.issparse(A) else np.asarray(A)
    if any(np.iscomplexobj(array) for array in (A, *vectors)):
        A = np.block([[A.real, -A.imag], [A.imag, A.real]])
        vectors = [np.concatenate([np.real(v), np.imag(v)]) for v in vectors]
    return [exactly(np.asarray(array, float)) for array in (A, *vectors)]


def solved(A, b):
    """Gaussian elimination on arrays of Fractions; None if A is singular."""
    rows = np.column_stack([A, b])
    for k in range(len(rows)):
        if not len(pivots := k + np.flatnonzero(rows[k:, k])):
            return None
        rows[[k, pivots[0]]] = rows[[pivots[0], k]]
        rows[k, k:] /= rows[k, k]
        for i in np.flatnonzero(rows[:, k]):
            if i != k:
                rows[i, k:] -= rows[i, k] * rows[k, k:]
    return rows[:, -1]


def forward_error(A, x, b):
    """max|x - x*| / max|x*| in roundoffs of float64. For a singular A, 0 if A x = b, else Inf."""
    n = len(b)
    A, x, b = real_form(A, x, b)
    if (true := solved(A, b)) is None or not true.any():
        return np.inf if (A @ x != b).any() else 0.0
    error, size = ((v.reshape(-1, n) ** 2).sum(axis=0).max() for v in (x - true, true))
    return float(min(error / size * 2**106, 2**1000)) ** 0.5
