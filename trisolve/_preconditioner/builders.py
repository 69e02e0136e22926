"""The five ways to a preconditioner."""

from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._backends.choose import backend_for
from .._data.formats import promote
from .._data.options import Options, as_flag
from .._data.triangle import triangle_of
from .._data.validation import as_matrix, as_permutation
from .factorise import factorise
from .factors import Factors, Recipe
from .operator import Preconditioner
from .superlu import check_solve


def _from_matrix(A: Any, recipe: Recipe, options: Options) -> Preconditioner:
    A = as_matrix(A)
    backend = backend_for(options, A)
    return Preconditioner(factorise(A, recipe), recipe, options, backend)


def _given(L: Any, U: Any) -> Factors:
    """A user's factors, in one dtype."""
    named = {"L": L} if U is None else {"L": L, "U": U}
    given = [
        triangle_of(as_matrix(factor, name), name == "L", unit=False, check=True, name=name)
        for name, factor in named.items()
    ]
    if given[0].n != given[-1].n:
        raise ValueError(
            f"L has {given[0].n} rows and U has {given[-1].n}; pass factors of one matrix"
        )
    dtype = promote(given[0].data.dtype, given[-1].data.dtype)
    given = [replace(t, data=t.data.astype(dtype, copy=False), dtype=dtype) for t in given]
    return Factors(given[0], None if U is None else given[1])


def ic0(
    A: Any,
    shift: float | str = "auto",
    *,
    lower: bool | None = None,
    precision: DTypeLike | None = None,
    storage: DTypeLike | None = None,
    scale: bool = True,
    device: str | None = None,
    threads: int | None = None,
) -> Preconditioner:
    """Incomplete Cholesky without fill: ``L L^H = A + shift diag(A)`` on A's pattern.

    Parameters
    ----------
    A : sparse or dense matrix, shape (n, n)
        Hermitian positive definite.
    shift : "auto" or float
        "auto" is zero unless the factorisation breaks down, and then doubles from 0.001 until it
        does not. The result's ``shift`` is the one used.
    lower : bool, optional
        Read only the lower triangle of A (True) or only the upper one (False), here and in
        ``with_values``. By default both must be stored, and are compared.
    precision, storage, scale, device, threads
        See `TriangularSolver`.

    Returns
    -------
    M : LinearOperator
        The inverse of ``L L^H``, with ``solve``, ``L``, ``U``, ``with_values`` and ``info``.

    Raises
    ------
    numpy.linalg.LinAlgError
        If A is not Hermitian, or a breakdown remains.

    Examples
    --------
    >>> trisolve.ic0([[4, 2], [2, 5]]) @ np.array([6.0, 7.0])
    array([1., 1.])
    """
    options = Options.checked(precision, storage, scale, device, threads)
    if isinstance(shift, Real) and 0 <= float(shift) < np.inf:
        shift = float(shift)
    elif not (isinstance(shift, str) and shift == "auto"):
        raise ValueError(f"shift={shift!r} is not a shift; pass 'auto' or a number from 0 up")
    side = None if lower is None else as_flag(lower, "lower")
    return _from_matrix(A, Recipe("ic0", shift, reads_lower=side), options)


def ilu0(
    A: Any,
    *,
    precision: DTypeLike | None = None,
    storage: DTypeLike | None = None,
    scale: bool = True,
    device: str | None = None,
    threads: int | None = None,
) -> Preconditioner:
    """Incomplete LU without fill or pivoting: ``L U = A`` on A's pattern, with a unit L.

    Parameters
    ----------
    A : sparse or dense matrix, shape (n, n)
    precision, storage, scale, device, threads
        See `TriangularSolver`.

    Returns
    -------
    M : LinearOperator
        The inverse of ``L U``, as for `ic0`.

    Raises
    ------
    numpy.linalg.LinAlgError
        If a pivot is zero, or a factor overflows.

    Examples
    --------
    >>> trisolve.ilu0([[2, 1], [4, 6]]).U.toarray()
    array([[2., 1.],
           [0., 4.]])
    """
    options = Options.checked(precision, storage, scale, device, threads)
    return _from_matrix(A, Recipe("ilu0"), options)


def ssor(
    A: Any,
    omega: float = 1.0,
    *,
    precision: DTypeLike | None = None,
    storage: DTypeLike | None = None,
    scale: bool = True,
    device: str | None = None,
    threads: int | None = None,
) -> Preconditioner:
    """Symmetric successive over-relaxation; with ``omega=1``, symmetric Gauss-Seidel.

    Parameters
    ----------
    A : sparse or dense matrix, shape (n, n)
        With diagonal D and strict triangles E and F.
    omega : float
        Between 0 and 2.
    precision, storage, scale, device, threads
        See `TriangularSolver`.

    Returns
    -------
    M : LinearOperator
        The inverse of ``(D + omega E) D^-1 (D + omega F) / (omega (2 - omega))``, as for `ic0`.

    Raises
    ------
    numpy.linalg.LinAlgError
        If a diagonal is zero or missing.

    Examples
    --------
    >>> trisolve.ssor([[4, 2], [2, 4]]) @ np.array([6.0, 7.0])
    array([1., 1.])
    """
    options = Options.checked(precision, storage, scale, device, threads)
    if not (isinstance(omega, Real) and 0 < float(omega) < 2):
        raise ValueError(f"omega={omega!r} is out of range; pass a number between 0 and 2")
    return _from_matrix(A, Recipe("ssor", float(omega)), options)


def from_factors(
    L: Any,
    U: Any = None,
    *,
    precision: DTypeLike | None = None,
    storage: DTypeLike | None = None,
    scale: bool = True,
    device: str | None = None,
    threads: int | None = None,
) -> Preconditioner:
    """A preconditioner from triangular factors that were computed elsewhere.

    Parameters
    ----------
    L, U : sparse or dense matrices, shape (n, n)
        Lower and upper triangular, each with its diagonal stored. By default U is ``L^H``.
    precision, storage, scale, device, threads
        See `TriangularSolver`.

    Returns
    -------
    M : LinearOperator
        The inverse of ``L U``, as for `ic0` but without ``with_values``.

    Examples
    --------
    >>> trisolve.from_factors([[2, 0], [1, 2]]) @ np.array([6.0, 7.0])
    array([1., 1.])
    """
    options = Options.checked(precision, storage, scale, device, threads)
    backend = backend_for(options, L)
    return Preconditioner(_given(L, U), Recipe("from_factors"), options, backend)


def from_superlu(
    lu: Any,
    *,
    precision: DTypeLike | None = None,
    storage: DTypeLike | None = None,
    scale: bool = True,
    device: str | None = None,
    threads: int | None = None,
) -> Preconditioner:
    """An operator that does what ``lu.solve`` does, permutations included.

    Parameters
    ----------
    lu : SuperLU
        The result of ``splu`` or ``spilu``, from SciPy or CuPy; or any object whose ``L``, ``U``,
        ``perm_r`` and ``perm_c`` mean the same.
    precision, storage, scale, device, threads
        See `TriangularSolver`.

    Returns
    -------
    M : LinearOperator
        As for `from_factors`, with ``perm_r`` and ``perm_c``.

    Raises
    ------
    TypeError
        If ``lu.solve`` does more than those four say, as UMFPACK's does by scaling the rows.

    Examples
    --------
    >>> lu = scipy.sparse.linalg.splu(scipy.sparse.csc_array([[0.0, 2.0], [4.0, 1.0]]))
    >>> trisolve.from_superlu(lu) @ np.array([2.0, 5.0])
    array([1., 1.])
    """
    options = Options.checked(precision, storage, scale, device, threads)
    if not all(getattr(lu, name, None) is not None for name in ("perm_r", "perm_c", "L", "U")):
        raise TypeError(f"lu is a {type(lu).__name__}; pass the result of splu or spilu")
    backend, factors = backend_for(options, lu.L), _given(lu.L, lu.U)
    n = factors.lower.n
    orders = as_permutation(lu.perm_r, n, "perm_r"), as_permutation(lu.perm_c, n, "perm_c")
    check_solve(lu, factors, *orders)
    return Preconditioner(factors, Recipe("from_superlu", None, orders), options, backend)
