"""Preconditioners from factors that were computed elsewhere."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike
from scipy.sparse.linalg import SuperLU

from .._backends.base import Backend
from .._backends.choose import backend_for, ops_for, set_up
from .._data.arrays import is_device_sparse, on_device, to_device_of, to_host
from .._data.formats import promote
from .._data.options import Options
from .._data.validation import as_matrix, as_permutation
from .._solve.reading import read_triangle
from .._types import ArrayLike, HostArray
from .factorise import Factors
from .operator import Contents, Preconditioner, orders_of
from .recipe import Recipe


def _given(L: ArrayLike, U: ArrayLike | None, backend: Backend) -> Factors:
    """A user's factors, in one dtype."""
    named = {"L": L} if U is None else {"L": L, "U": U}
    given = [
        read_triangle(
            as_matrix(factor, name), backend, name == "L", unit=False, check=True, name=name
        )
        for name, factor in named.items()
    ]
    if given[0].n != given[-1].n:
        raise ValueError(
            f"L has {given[0].n} rows and U has {given[-1].n}; pass factors of one matrix"
        )
    dtype = promote(given[0].data.dtype, given[-1].data.dtype)
    given = [replace(t, data=ops_for(t.data).packed(t.data, dtype), dtype=dtype) for t in given]
    return Factors(given[0], None if U is None else given[1])


def from_factors(
    L: ArrayLike,
    U: ArrayLike | None = None,
    *,
    perm: ArrayLike | None = None,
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
    perm : array_like, shape (n,), optional
        The factors are those of ``A[perm][:, perm]``, and M acts in A's own order.
    precision, storage, scale, device, threads
        See `TriangularSolver`.

    Returns
    -------
    M : Preconditioner
        The inverse of ``L U``. It has no matrix for ``with_values`` to follow.

    Examples
    --------
    >>> trisolve.from_factors([[2, 0], [1, 2]]) @ np.array([6.0, 7.0])
    array([1., 1.])
    """
    options = Options.checked(precision, storage, scale, device, threads)

    def build(backend: Backend) -> Preconditioner:
        factors, orders = _given(L, U, backend), None
        if perm is not None:
            remedy = "pass the array for which the factors are those of A[perm][:, perm]"
            orders = orders_of(as_permutation(perm, factors.lower.n, "perm", remedy))
        return Preconditioner(Contents(factors, Recipe("from_factors"), orders), options, backend)

    return set_up(backend_for(options, L), build)


def _own_solution(lu: SuperLU, b: HostArray) -> HostArray | None:
    """What ``lu.solve`` gives; None if it cannot solve, and so means no more than its factors."""
    model = lu.L.data if is_device_sparse(lu.L) else lu.L
    for form in b, b[:, None]:
        with suppress(Exception):
            given = to_device_of(model, form) if on_device(model) else form.copy()
            return np.asarray(to_host(lu.solve(given))).reshape(b.shape)
    return None


def _check_solve(lu: SuperLU, factors: Factors, perm_r: HostArray, perm_c: HostArray) -> None:
    """Give ``lu.solve`` one right-hand side, and put its answer into the factors' equations.

    A residual, unlike a comparison of solutions, is small however ill-conditioned the factors are.
    """
    if isinstance(lu, SuperLU) or factors.upper is None:
        return
    L, U = factors.lower.to_scipy(copy=False), factors.upper.to_scipy(copy=False)
    probe = np.random.default_rng(0).uniform(1, 2, len(perm_r))
    with np.errstate(all="ignore"):
        b = (L @ (U @ probe)).astype(L.dtype)
        if (x := _own_solution(lu, b[perm_r])) is None:
            return
        x = x[np.argsort(perm_c)]
        in_single = np.array_equal(x, x.astype(np.complex64))  # Whatever dtype it came back in.
        eps = float(np.finfo(np.float32 if in_single else b.dtype).eps)
        terms = sum(np.diff(factor.indptr).max(initial=0) + 4 for factor in (L, U))
        # Half the digits for a solve that refines against A, and rounding for a large x.
        bound = abs(L) @ (abs(U) @ (np.sqrt(eps) * probe + 4 * terms * eps * abs(x)))
        if (abs(b - L @ (U @ x)) > bound).any():
            raise TypeError(
                f"lu is a {type(lu).__name__} whose solve does more than its L, U, perm_r and "
                "perm_c say, such as scaling the rows; pass scipy.sparse.linalg.splu(A)"
            )


def from_superlu(
    lu: SuperLU,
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
    M : Preconditioner
        As for `from_factors`.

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

    def build(backend: Backend) -> Preconditioner:
        factors = _given(lu.L, lu.U, backend)
        n = factors.lower.n
        orders = as_permutation(lu.perm_r, n, "perm_r"), as_permutation(lu.perm_c, n, "perm_c")
        _check_solve(lu, factors, *orders)
        return Preconditioner(Contents(factors, Recipe("from_superlu"), orders), options, backend)

    return set_up(backend_for(options, lu.L), build)
