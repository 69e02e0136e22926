"""The linear systems that preconditioners are compared on, and their iterative solution."""

from functools import partial

import cases
import hard_problems
import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import SuperLU, cg, gmres

import trisolve

RTOL, RESTART, MOST_STEPS = 1e-8, 30, 3000
MOST_RESIDUAL = 10 * RTOL  # The residual that cg updates drifts from the true one.


def residual(A, x, b):
    """The true one, relative to b."""
    return np.linalg.norm(b - A @ x) / np.linalg.norm(b)


def _real(path):
    A = cases.read(path)
    return None if A.dtype.kind == "c" else cases.tidy(A.astype(np.float64))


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
        found[name] = partial(_real if hard else cases.real_matrix, path)
    return found


class System:
    """A symmetric matrix that seems definite gets Cholesky and cg; any other, LU and gmres."""

    def __init__(self, A):
        self.A, self.b = A, cases.right_hand_side(A)
        seems_definite = (A.diagonal() > 0).all() and A.sum() > -RTOL * A.trace()
        self.cholesky = bool((A != A.T).nnz == 0 and seems_definite)
        self.builder = trisolve.ic if self.cholesky else trisolve.ilu

    def reordered(self, order):
        """The same equations and unknowns, in that order."""
        system = System(cases.tidy(self.A[order][:, order]))
        system.b = self.b[order]
        return system

    def shifted(self, shift):
        return cases.tidy(self.A + shift * sp.diags_array(self.A.diagonal())) if shift else self.A

    def steps(self, M, permuted=None, symmetric=True, most=MOST_STEPS):
        """Those that reach the tolerance, or None. ``permuted`` is an order and A in that order."""
        if isinstance(M, SuperLU):
            return 1 if residual(self.A, M.solve(self.b), self.b) <= MOST_RESIDUAL else None
        order, A = permuted or (slice(None), self.A)
        b, steps = self.b[order], []
        solve = partial(cg, maxiter=most)
        if not (self.cholesky and symmetric):
            solve = partial(
                gmres, restart=RESTART, maxiter=most // RESTART, callback_type="pr_norm"
            )
        with np.errstate(all="ignore"):
            x, _ = solve(A, b, M=M, rtol=RTOL, callback=lambda _: steps.append(None))
            return len(steps) if residual(A, x, b) <= MOST_RESIDUAL else None
