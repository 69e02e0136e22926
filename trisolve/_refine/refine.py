"""``refine``: float64 accuracy from a narrow or inexact solver."""

import math
import sys
from dataclasses import dataclass
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np

from .._data.arrays import device_of, like
from .._data.formats import FLOAT64, complex_if
from .._data.options import as_count
from .._data.validation import as_columns, as_matrix, canonical
from .backward_error import in_double, largest_row_sum, normwise
from .iterations import RESTART, flexible_gmres, refinement
from .vectors import DeviceVectors, HostVectors, Vectors

# Each method, and how many solves may pass without a gain of GAIN before it counts as stagnant.
# GMRES can rest on a plateau for most of a cycle.
_METHODS = {"ir": (refinement, 5), "fgmres": (flexible_gmres, RESTART)}
GAIN = 0.99


@dataclass(frozen=True)
class Refinement:
    """The result of `refine`."""

    __module__ = "trisolve._refine"  # The name that pickles hold.

    x: Any
    converged: bool
    history: list[float]


def _refine_column(
    space: Vectors, norm: float, b: Any, M: Any, method: str, rtol: float, maxiter: int
) -> Refinement:
    size = space.largest(b)
    best, least = space.zeros(), normwise(size, norm, 0.0, size)
    history: list[float] = []
    if rtol < least < math.inf:
        steps, patience = _METHODS[method]
        mark, idle = math.inf, 0
        for x, residual in islice(steps(space, lambda v: space.copied(M.matvec(v)), b), maxiter):
            error = normwise(space.largest(residual), norm, space.largest(x), size)
            history.append(error)
            if error < least:
                best, least = x, error
            mark, idle = (error, 0) if error < GAIN * mark else (mark, idle + 1)
            if error <= rtol or error == math.inf or idle == patience:
                break
    return Refinement(best, least <= rtol, history)


def refine(
    A: Any, b: Any, M: Any, *, method: str = "ir", rtol: float = 1e-14, maxiter: int = 100
) -> Refinement:
    """Solve ``A x = b`` in float64, by repeated solves with an approximate inverse M.

    Parameters
    ----------
    A : sparse or dense matrix, shape (n, n)
    b : array_like, shape (n,) or (n, k)
        For a CuPy array the vectors stay on its GPU. Each column is refined on its own.
    M : LinearOperator
        A solver or preconditioner in any format, or anything else with ``shape`` and ``matvec``.
    method : {"ir", "fgmres"}
        Iterative refinement needs M to be nearly exact. Flexible GMRES, restarted after 30 solves,
        also works with an incomplete factorisation.
    rtol : float
        The `backward_error` to reach.
    maxiter : int
        The most solves with M for a column.

    Returns
    -------
    result
        ``result.x`` is the best solution found, in float64 or complex128 and of b's kind and shape.
        ``result.converged`` is False if `maxiter`, stagnation, divergence or Inf came first.
        ``result.history`` lists the backward error after each solve with M, of the worst column.

    Examples
    --------
    >>> L = scipy.sparse.csr_array([[3.0, 0.0], [1.0, 7.0]])
    >>> result = trisolve.refine(L, [1.0, 1.0], trisolve.TriangularSolver(L, precision="float16"))
    >>> result.converged, len(result.history)
    (True, 4)
    """
    if not isinstance(method, str) or method not in _METHODS:
        raise ValueError(f"method={method!r} is not known; use 'ir' or 'fgmres'")
    if not (isinstance(rtol, Real) and float(rtol) >= 0):
        raise ValueError(f"rtol={rtol!r} is not a tolerance; pass a number from 0 up")
    maxiter = min(as_count(maxiter, "maxiter"), sys.maxsize)
    matrix = in_double(canonical(as_matrix(A)))
    b = as_columns(b, matrix.shape[0])
    if not hasattr(M, "matvec"):
        raise TypeError(
            f"M is a {type(M).__name__}, which has no matvec; pass a solver or a preconditioner, "
            "such as trisolve.from_superlu(lu)"
        )
    if tuple(M.shape) != matrix.shape:
        raise ValueError(f"M has shape {M.shape} and A has {matrix.shape}; build M from A")

    kinds = {np.dtype(getattr(operand, "dtype", None)).kind for operand in (matrix, b, M)}
    dtype = complex_if("c" in kinds, FLOAT64)
    if not b.size:
        return Refinement(like(b, np.empty(b.shape, dtype)), True, [])
    home = device_of(b)
    space = HostVectors(matrix, dtype) if home is None else DeviceVectors(matrix, dtype, home)
    with space.active():
        settings, norm = (M, method, float(rtol), maxiter), largest_row_sum(matrix)
        columns = [b] if b.ndim == 1 else [b[:, j] for j in range(b.shape[1])]
        results = [_refine_column(space, norm, space.copied(c), *settings) for c in columns]
        x = space.stacked([result.x for result in results]).reshape(b.shape)
    histories = [result.history for result in results if result.history]
    history = [
        max(errors[min(step, len(errors) - 1)] for errors in histories)
        for step in range(max(map(len, histories), default=0))
    ]
    return Refinement(x, all(result.converged for result in results), history)
