"""``refine``: float64 accuracy from a narrow or inexact solver."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from scipy.sparse.linalg import LinearOperator

from .._backends.choose import backend_at
from .._data.arrays import device_of, like
from .._data.formats import FLOAT64, complex_if
from .._data.options import as_count, as_tolerance, check_callback, chosen
from .._data.validation import as_matrix
from .._data.vectors import as_columns
from .._krylov.operands import check_operator
from .._solve.reading import read_matrix
from .._types import Array, ArrayLike
from .backward import to_backward_error
from .backward_error import check_same_shape
from .columns import refine_columns
from .extended import ExtendedSystem
from .forward import to_forward_error
from .iterations import in_loops, refinement
from .result import Refinement
from .runs import Run, Settings
from .system import Iterate, System

_METHODS: dict[str, Callable[..., Iterator[Iterate]]] = {
    "ir": refinement,
    "fgmres": partial(in_loops, "gmres"),
    "cg": partial(in_loops, "cg"),
}
_RULES: dict[str, Callable[..., Run]] = {
    "float64": to_backward_error,
    "double-double": to_forward_error,
}
_EXACT_EFFORT = 3  # The factor on the default of ``maxiter`` where residuals are exact.


def refine(
    A: ArrayLike,
    b: ArrayLike,
    M: LinearOperator,
    *,
    method: str = "ir",
    rtol: float = 1e-14,
    maxiter: int | None = None,
    restart: int = 30,
    x0: ArrayLike | None = None,
    callback: Callable[[Array], object] | None = None,
    residual: str = "float64",
) -> Refinement:
    """Solve ``A x = b`` in float64, by repeated solves with an approximate inverse M.

    Parameters
    ----------
    A : sparse or dense matrix, shape (n, n)
    b : array_like, shape (n,) or (n, k)
        For a CuPy array, A and the vectors stay on its GPU. Each column is refined on its own.
    M : LinearOperator
        A solver or preconditioner in any format, or anything else with ``shape`` and ``matvec``.
    method : {"ir", "fgmres", "cg"}
        Iterative refinement needs M to be nearly exact. Flexible GMRES also works with an
        incomplete factorisation, though it can stall where that is weak. Flexible cg does not
        stall, but is for a Hermitian A and M; if they prove indefinite, it hands over to "fgmres".
    rtol : float
        The error to reach in every row. With ``r = b - A x``, and ``d[i]`` the sum of
        ``|A[i, :]|``, a converged x has ``|r[i]| <= rtol (d[i] max|x| + |b[i]|)`` for each i. Much
        the same holds with each unknown in its own units, and x explains b, which no x does if the
        system has no solution. It has no effect with "double-double".
    maxiter : int, optional
        The most solves with M for a column. By default 100; for "fgmres", three times `restart` if
        that is more; for "cg", 2,000. The default is three times as large with "double-double", and
        for an x that meets `rtol` and is still in doubt.
    restart : int
        The solves after which "fgmres" starts afresh. It holds two vectors for each.
    x0 : array_like, optional
        The first guess, of b's shape; by default zero. It is not changed.
    callback : callable, optional
        Called as ``callback(x)`` for each entry of ``history``, with a new array of b's kind and
        shape. The columns then advance together, so their vectors are all held at once.
    residual : {"float64", "double-double"}
        With "float64", x gets a small backward error. With "double-double", residuals have at
        least twice those digits, and the iteration goes on until the *forward* error is small:
        ``converged`` says that each column is within 3 roundoffs of the true solution, relative to
        its largest entry. Showing that takes two to four times the solves.

    Returns
    -------
    result : Refinement
        With ``x``, ``converged``, ``history`` and ``reason``.

    Examples
    --------
    >>> L = scipy.sparse.csr_array([[3.0, 0.0], [1.0, 7.0]])
    >>> result = trisolve.refine(L, [1.0, 1.0], trisolve.TriangularSolver(L, precision="float16"))
    >>> result.converged, len(result.history)
    (True, 4)
    >>> M = trisolve.TriangularSolver(L, precision="bfloat16")
    >>> result = trisolve.refine(L, [1.0, 1.0], M, residual="double-double")
    >>> result.reason, result.x.tolist() == [1 / 3, 2 / 21]
    ('converged', True)
    """
    steps, rule = chosen(_METHODS, method, "method"), chosen(_RULES, residual, "residual")
    rtol, restart = as_tolerance(rtol), as_count(restart, "restart")
    # The default of maxiter, and the solves that may bring no gain. GMRES can rest on a plateau for
    # most of a cycle, and the residual of cg can rise for long while its error falls.
    most, patience = {
        "ir": (100, 5),
        "fgmres": (max(100, 3 * restart), max(restart, 30)),
        "cg": (2000, 300),
    }[method]
    usual = most if maxiter is None else as_count(maxiter, "maxiter")
    exact = _EXACT_EFFORT * usual if maxiter is None else usual
    matrix = as_matrix(A)
    b = as_columns(b, matrix.shape[0])
    if x0 is not None:
        x0 = as_columns(x0, matrix.shape[0], "x0")
        check_same_shape(x0, b, "x0")
    check_operator(M, matrix.shape)
    check_callback(callback)
    allowed = usual if rule is to_backward_error else exact
    settings = Settings(partial(steps, M.matvec, restart), rtol, allowed, exact, patience)

    kinds = {np.dtype(getattr(operand, "dtype", None)).kind for operand in (matrix, b, M, x0)}
    dtype = complex_if("c" in kinds, FLOAT64)
    backend = backend_at(device_of(b))
    with backend.active():
        source = read_matrix(matrix, backend)
        x0 = None if x0 is None else backend.fetched(x0)
    if not b.size:
        return Refinement(like(b, np.empty(b.shape, dtype)), True, [], "converged")
    system = System(source, dtype, backend)
    system = system if rule is to_backward_error else ExtendedSystem(system)
    return refine_columns(system, partial(rule, system, settings), b, x0, callback)
