"""Preconditioners from factors that were computed elsewhere."""

from dataclasses import replace
from typing import Any

from numpy.typing import DTypeLike

from .._backends.choose import backend_for
from .._data.formats import promote
from .._data.options import Options
from .._data.triangle import triangle_of
from .._data.validation import as_matrix, as_permutation
from .factorise import Factors
from .operator import Preconditioner
from .recipe import Recipe
from .stored import Contents, permutations_of
from .superlu import check_solve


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


def from_factors(
    L: Any,
    U: Any = None,
    *,
    perm: Any = None,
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
    M : LinearOperator
        The inverse of ``L U``, as for `ic` but without ``with_values``.

    Examples
    --------
    >>> trisolve.from_factors([[2, 0], [1, 2]]) @ np.array([6.0, 7.0])
    array([1., 1.])
    """
    options = Options.checked(precision, storage, scale, device, threads)
    backend, factors, orders = backend_for(options, L), _given(L, U), None
    if perm is not None:
        remedy = "pass the array for which the factors are those of A[perm][:, perm]"
        orders = permutations_of(as_permutation(perm, factors.lower.n, "perm", remedy))
    return Preconditioner(Contents(factors, Recipe("from_factors"), orders), options, backend)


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
    backend, factors = backend_for(options, lu.L), _given(lu.L, lu.U)
    n = factors.lower.n
    orders = as_permutation(lu.perm_r, n, "perm_r"), as_permutation(lu.perm_c, n, "perm_c")
    check_solve(lu, factors, *orders)
    return Preconditioner(Contents(factors, Recipe("from_superlu"), orders), options, backend)
