"""A preconditioner from SuperLU's factors, or from an object that means the same by them."""

from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike
from scipy.sparse.linalg import SuperLU

from .._backends.base import Backend
from .._backends.choose import backend_for, set_up
from .._data.arrays import is_device_sparse, on_device, to_device_of, to_host
from .._data.indexing import inverted
from .._data.options import Options
from .._data.triangle import Triangle
from .._data.validation import as_permutation
from .._factor.factors import Factors
from .._factor.frame import Frame
from .._types import HostArray
from .build import from_triangles
from .given import read_factors
from .operator import Preconditioner
from .update import Update


def _own_solution(lu: SuperLU, b: HostArray) -> HostArray | None:
    """What ``lu.solve`` gives; None if it cannot solve, and so means no more than its factors."""
    model = lu.L.data if is_device_sparse(lu.L) else lu.L
    for form in b, b[:, None]:
        with suppress(Exception):
            given = to_device_of(model, form) if on_device(model) else form.copy()
            return np.asarray(to_host(lu.solve(given))).reshape(b.shape)
    return None


def _check_solve(
    lu: SuperLU, factors: Factors[Triangle], perm_r: HostArray, perm_c: HostArray
) -> None:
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
                "perm_c say, such as scaling the rows; pass scipy.sparse.linalg.splu(A), or give "
                "its parts to from_factors, with the scaling as equilibration="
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

    def build(backend: Backend) -> Update:
        factors = read_factors(lu.L, lu.U, backend)
        n = factors.lower.n
        ranks = as_permutation(lu.perm_r, n, "perm_r"), as_permutation(lu.perm_c, n, "perm_c")
        _check_solve(lu, factors, *ranks)
        frame = Frame.of((inverted(ranks[0]), inverted(ranks[1])))
        return from_triangles(factors, "from_superlu", frame, options, backend)

    return Preconditioner(set_up(backend_for(options, lu.L), build))
