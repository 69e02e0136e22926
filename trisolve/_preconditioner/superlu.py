"""Whether an object that looks like SuperLU's result also solves as that does."""

from typing import Any

import numpy as np
from scipy.sparse.linalg import SuperLU

from .._data.arrays import is_device_sparse, on_device, to_device_of, to_host
from .._data.formats import limits
from ..kernels.cpu.jit import Array
from .factorise import Factors


def check_solve(lu: Any, factors: Factors, perm_r: Array, perm_c: Array) -> None:
    """Give ``lu.solve`` one right-hand side, and put its answer into the factors' equations.

    A residual, unlike a comparison of solutions, is small however ill-conditioned the factors are.
    """
    if isinstance(lu, SuperLU) or factors.upper is None:
        return
    L, U = factors.lower.to_scipy(copy=False), factors.upper.to_scipy(copy=False)
    probe = np.random.default_rng(0).uniform(1, 2, len(perm_r))
    with np.errstate(all="ignore"):
        b = (L @ (U @ probe)).astype(L.dtype)
        home = lu.L.data if is_device_sparse(lu.L) else lu.L
        given = to_device_of(home, b[perm_r]) if on_device(home) else b[perm_r]
        try:
            x = np.asarray(to_host(lu.solve(given))).reshape(b.shape)[np.argsort(perm_c)]
        except Exception:  # It only holds the factors, so they are all that it can mean.
            return
        eps = max(float(limits(a.dtype).eps) for a in (b, x) if a.dtype.kind in "fc")
        terms = sum(np.diff(factor.indptr).max(initial=0) + 4 for factor in (L, U))
        # Half the digits for a solve that refines against A, and rounding for a large x.
        bound = abs(L) @ (abs(U) @ (np.sqrt(eps) * probe + 4 * terms * eps * abs(x)))
        if (abs(b - L @ (U @ x)) > bound).any():
            raise TypeError(
                f"lu is a {type(lu).__name__} whose solve does more than its L, U, perm_r and "
                "perm_c say, such as scaling the rows; pass scipy.sparse.linalg.splu(A)"
            )
