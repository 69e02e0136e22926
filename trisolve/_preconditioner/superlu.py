"""Whether an object that looks like SuperLU's result also solves as that does."""

from contextlib import suppress
from typing import Any

import numpy as np
from scipy.sparse.linalg import SuperLU

from .._data.arrays import is_device_sparse, on_device, to_device_of, to_host
from .._types import HostArray
from .factorise import Factors


def _own_solution(lu: Any, b: HostArray) -> HostArray | None:
    """None for an object that cannot solve: its factors are then all that it can mean."""
    home = lu.L.data if is_device_sparse(lu.L) else lu.L
    for form in b, b[:, None]:
        with suppress(Exception):
            given = to_device_of(home, form) if on_device(home) else form.copy()
            return np.asarray(to_host(lu.solve(given))).reshape(b.shape)
    return None


def check_solve(lu: Any, factors: Factors, perm_r: HostArray, perm_c: HostArray) -> None:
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
