"""Judging a preconditioner as its users do: by the steps that SciPy's solvers take with it."""

from functools import partial
from unittest.mock import patch

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import cg, gmres

RTOL, MOST_STEPS = 1e-8, 300


def however_unstable():
    return patch("trisolve._preconditioner.operator.refuse_unstable", lambda *_: None)


def steps(A, M, definite=False):
    """Those of cg or gmres(30) to a true residual of 10 RTOL; Inf if MOST_STEPS are too few."""
    A, seen = sp.csr_array(A), []
    b = A @ np.random.default_rng(1).uniform(-1, 1, A.shape[0])
    solve = partial(gmres, restart=30, maxiter=MOST_STEPS // 30, callback_type="pr_norm")
    solve = partial(cg, maxiter=MOST_STEPS) if definite else solve
    with np.errstate(all="ignore"):
        x, _ = solve(A, b, M=M, rtol=RTOL, callback=lambda _: seen.append(None))
        return len(seen) if np.linalg.norm(b - A @ x) <= 10 * RTOL * np.linalg.norm(b) else np.inf


def in_units(A, rows, columns, decades=8):
    """A with its rows, its columns or both times random numbers; with "same", the same ones."""
    r, c = 10 ** np.random.default_rng(5).uniform(-decades, decades, (2, A.shape[0]))
    r = c if rows == "same" else r ** bool(rows)
    return sp.csr_array(sp.diags_array(r) @ A @ sp.diags_array(c ** bool(columns)))
