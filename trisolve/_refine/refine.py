"""``refine``: float64 accuracy from a narrow or inexact solver."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator

from .._backends.choose import backend_at
from .._data.arrays import device_of, like
from .._data.formats import FLOAT64, complex_if
from .._data.options import as_count
from .._data.validation import as_matrix
from .._data.vectors import as_columns
from .._solve.reading import read_matrix
from .._types import Array, ArrayLike
from .iterations import Aim, flexible_gmres, refinement
from .system import Column, Iterate, System, largest

_METHODS = {"ir": refinement, "fgmres": flexible_gmres}
GAIN = 0.99  # An error that stays above this share of an earlier one has not fallen.
UNEXPLAINED = 0.01  # The share of b that a converged x may leave in the residual.
ROUNDING = 1e-15  # An error this small may be all rounding.
SLIGHT = 1e-4  # On a nearly singular system, a correction is a far larger share of x than this.


@dataclass(frozen=True)
class Refinement:
    """The result of `refine`.

    Attributes
    ----------
    x : ndarray
        The best solution found, in float64 or complex128 and of b's kind and shape.
    converged : bool
        False if `maxiter`, stagnation, divergence or Inf came first.
    history : list of float
        The normwise `backward_error` after each solve with M, of the worst column. It can lie below
        `rtol` before x has converged.

    Examples
    --------
    >>> trisolve.refine([[2.0]], [4.0], trisolve.TriangularSolver([[2.0]]))
    Refinement(x=array([2.]), converged=True, history=[0.0])
    """

    __module__ = "trisolve._refine"  # The name that pickles hold.

    x: Array
    converged: bool
    history: list[float]


class _Settings(NamedTuple):
    steps: Callable[..., Iterator[Iterate]]
    rtol: float
    maxiter: int
    restart: int
    patience: int  # The solves in a row that may bring no gain.


class _Rank(NamedTuple):
    """How good an iterate is. The smaller is the better, field by field."""

    first_stage: bool
    unexplained: bool  # Whether it leaves too much of b in the residual.
    normwise: bool  # Whether it explains b, but has lost the first stage's normwise error.
    score: float  # The error that its stage brings down.


class _Run(NamedTuple):
    """The outcome of iterating on one column."""

    best: Iterate
    converged: bool
    history: list[float]
    solved: Iterate | None  # The last iterate that solved every row, whether it explains b or not.


def _by_rows(
    system: System, b: Column, at: Iterate, error: float, rtol: float
) -> tuple[bool, _Rank]:
    """Whether an iterate of the second stage solves every row, and its rank."""
    level, allowed = max(rtol, ROUNDING), max(rtol, UNEXPLAINED)
    rows = system.row_error(b, at)
    solved = max(error, rows) <= rtol
    if (left := system.unexplained(b, at.residual)) <= allowed and solved:
        left = system.unexplained(b, system.certain_residual(b, at))
    explains = left <= allowed
    rank = _Rank(False, not explains, explains and error > level, max(rows, left * level / allowed))
    return solved, rank


def _iterate(system: System, b: Column, settings: _Settings) -> _Run:
    """Bring the normwise error down, and then go on from that x until every row is solved.

    Only the second stage minimises the residual of the scaled rows. Doing so from the start can
    ruin x where M is inexact and the rows differ in size.
    """
    steps, rtol, maxiter, restart, patience = settings
    best, last_solved = Iterate(system.xp.zeros_like(b.values), b.values), None
    history: list[float] = []
    error = system.normwise_error(b, best)
    converged, first_stage, least = error <= rtol, True, _Rank(True, False, False, error)
    iterates, mark, idle = steps(system, b, best, Aim(system.weights, 0), restart), math.inf, 0
    while not converged and error < math.inf and len(history) < maxiter and idle < patience:
        if (at := next(iterates, None)) is None:
            break
        history.append(error := system.normwise_error(b, at))
        if first_stage and error <= max(rtol, ROUNDING):
            iterates = steps(system, b, at, Aim(1.0, min(rtol / 2, ROUNDING)), restart)
            first_stage, mark = False, math.inf
        rank = _Rank(True, False, False, error)
        if not first_stage and error < math.inf:
            solved, rank = _by_rows(system, b, at, error, rtol)
            converged, last_solved = solved and not rank.unexplained, at if solved else last_solved
        if converged or rank < least:
            best, least = at, rank
        mark, idle = (rank.score, 0) if rank.score < GAIN * mark else (mark, idle + 1)
    return _Run(best, converged, history, last_solved)


def _rounded_solution(
    system: System, b: Column, at: Iterate, settings: _Settings, history: list[float]
) -> Iterate | None:
    """The true solution, rounded, if slight corrections lead there from x; else None.

    Where columns differ in size, even that can leave more than b in a row of small entries. So x
    and its corrections are summed exactly, and must explain all of b, which nothing does if the
    system has no solution. Each solve with M is added to the history.
    """
    parts, found = [at.x], at
    while not system.unexplained(b, residual := system.exact_residual(b, parts)) <= ROUNDING:
        rest = system.column(residual, rows_scaled=True)
        left = settings._replace(rtol=SLIGHT, maxiter=settings.maxiter - len(history))
        run = _iterate(system, rest, left)
        history += [system.normwise_error(b, found)] * len(run.history)
        parts.append(system.solution(rest, run.best.x))
        if not (run.converged and run.history and largest(parts[-1]) <= SLIGHT * largest(at.x)):
            return None
        found = system.iterate(b, found.x + parts[-1])
        history[-1] = system.normwise_error(b, found)
    # Rounding is no excuse in the rows that hold b's large entries.
    is_large = system.weights * abs(b.values) > UNEXPLAINED * b.size
    explains = system.unexplained(b, system.exact_residual(b, [found.x]) * is_large) <= UNEXPLAINED
    error = max(system.normwise_error(b, found), system.row_error(b, found))
    return found if explains and error <= settings.rtol else None


def _refine_column(system: System, given: Array, settings: _Settings) -> Refinement:
    b = system.column(given)
    best, converged, history, solved = _iterate(system, b, settings)
    if solved and not converged:
        found = _rounded_solution(system, b, solved, settings, history)
        best, converged = found or best, found is not None
    return Refinement(system.solution(b, best.x), converged, history)


def refine(
    A: ArrayLike,
    b: ArrayLike,
    M: LinearOperator,
    *,
    method: str = "ir",
    rtol: float = 1e-14,
    maxiter: int | None = None,
    restart: int = 30,
) -> Refinement:
    """Solve ``A x = b`` in float64, by repeated solves with an approximate inverse M.

    Parameters
    ----------
    A : sparse or dense matrix, shape (n, n)
    b : array_like, shape (n,) or (n, k)
        For a CuPy array, A and the vectors stay on its GPU. Each column is refined on its own.
    M : LinearOperator
        A solver or preconditioner in any format, or anything else with ``shape`` and ``matvec``.
    method : {"ir", "fgmres"}
        Iterative refinement needs M to be nearly exact. Flexible GMRES also works with an
        incomplete factorisation, though it can stall where that is weak.
    rtol : float
        The error to reach in every row, at the row's own scale. With ``r = b - A x``, and ``d[i]``
        the sum of ``|A[i, :]|``, x has converged when ``|r[i]| <= rtol (d[i] max|x| + |b[i]|)`` for
        each i, and ``max|r / d|`` is at most 1% (or `rtol`, if larger) of ``max|b / d|``, apart
        from what only the rounding of x leaves in rows where b is small.
    maxiter : int, optional
        The most solves with M for a column. By default 100; for "fgmres", three times `restart` if
        that is more.
    restart : int
        The solves after which "fgmres" starts afresh. It holds two vectors for each.

    Returns
    -------
    result : Refinement
        With ``x``, ``converged`` and ``history``.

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
    restart = as_count(restart, "restart")
    cycle = restart if method == "fgmres" else 0
    maxiter = max(100, 3 * cycle) if maxiter is None else as_count(maxiter, "maxiter")
    patience = max(cycle, 30) if cycle else 5  # GMRES can rest on a plateau for most of a cycle.
    settings = _Settings(_METHODS[method], float(rtol), maxiter, restart, patience)
    matrix = as_matrix(A)
    b = as_columns(b, matrix.shape[0])
    if lacking := [name for name in ("matvec", "shape") if not hasattr(M, name)]:
        raise TypeError(
            f"M is a {type(M).__name__}, which has no {lacking[0]}; pass a LinearOperator, such as "
            "a solver, a preconditioner or trisolve.from_superlu(lu)"
        )
    if tuple(M.shape) != tuple(matrix.shape):
        raise ValueError(f"M has shape {M.shape} and A has {matrix.shape}; build M from A")

    kinds = {np.dtype(getattr(operand, "dtype", None)).kind for operand in (matrix, b, M)}
    dtype = complex_if("c" in kinds, FLOAT64)
    backend = backend_at(device_of(b))
    with backend.active():
        source = read_matrix(matrix, backend)
    if not b.size:
        return Refinement(like(b, np.empty(b.shape, dtype)), True, [])
    system = System(source, M, dtype, backend)
    with system.active():
        columns = [b] if b.ndim == 1 else [b[:, j] for j in range(b.shape[1])]
        results = [_refine_column(system, column, settings) for column in columns]
        x = system.xp.stack([result.x for result in results], axis=1).reshape(b.shape)
    histories = [result.history for result in results if result.history]
    history = [
        max(errors[min(step, len(errors) - 1)] for errors in histories)
        for step in range(max(map(len, histories), default=0))
    ]
    return Refinement(x, all(result.converged for result in results), history)
