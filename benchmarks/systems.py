"""The linear systems that preconditioners are compared on, and their iterative solution."""

from functools import partial

import cases
import hard_problems
import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import cg, gmres, splu

import trisolve

RTOL, RESTART, MOST_STEPS = 1e-8, 30, 3000
MOST_RESIDUAL = 10 * RTOL  # The residual that cg updates drifts from the true one.
SYMMETRIC = {"diag_pivot_thresh": 0.001, "options": {"SymmetricMode": True}}
SPLU = {
    "symmetric": lambda A: splu(A.tocsc(), "MMD_AT_PLUS_A", **SYMMETRIC),
    "default": lambda A: splu(A.tocsc()),
}


def residual(A, x, b):
    """The true one, relative to b."""
    return np.linalg.norm(b - A @ x) / np.linalg.norm(b)


def builders(folder, toy, hard=True):
    """Name -> what builds the matrix, or None for a file that does not suit.

    The ``hard`` ones are those for which a level of fill will not do.
    """
    import finite_elements  # It needs scikit-fem, which the GPU's benchmark does without.

    found = finite_elements.problems(toy)
    found["Poisson 300^2"] = partial(cases.poisson, 12 if toy else 300, 2)
    found["Poisson 100^3"] = partial(cases.poisson, 6 if toy else 100, 3)
    found |= hard_problems.problems(toy) if hard else {}
    for name, path in cases.matrix_files(folder).items():
        found[name] = partial(cases.read if hard else cases.real_matrix, path)
    return found


class System:
    """A symmetric matrix that seems definite gets Cholesky and cg; any other, LU and gmres."""

    def __init__(self, A):
        self.A, self.b = A, cases.right_hand_side(A)
        seems_definite = (A.diagonal().real > 0).all() and A.sum().real > -RTOL * A.trace().real
        self.is_hermitian = (A != A.conj().T).nnz == 0
        self.cholesky = bool(self.is_hermitian and seems_definite)
        self.builder = trisolve.ic if self.cholesky else trisolve.ilu

    def reordered(self, order):
        """The same equations and unknowns, in that order."""
        system = System(cases.tidy(self.A[order][:, order]))
        system.b = self.b[order]
        return system

    def shifted(self, shift):
        return cases.tidy(self.A + shift * sp.diags_array(self.A.diagonal())) if shift else self.A

    def is_solved_by(self, x):
        return residual(self.A, x, self.b) <= MOST_RESIDUAL

    def steps(self, M):
        """Those in which SciPy's solver reaches the tolerance, or None."""
        solve, steps = partial(cg, maxiter=MOST_STEPS), []
        if not self.cholesky:
            cycles = MOST_STEPS // RESTART
            solve = partial(gmres, restart=RESTART, maxiter=cycles, callback_type="pr_norm")
        with np.errstate(all="ignore"):
            x, _ = solve(self.A, self.b, M=M, rtol=RTOL, callback=lambda _: steps.append(None))
            return len(steps) if self.is_solved_by(x) else None
