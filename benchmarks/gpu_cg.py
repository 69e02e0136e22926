"""Whole cg solves with IC(0) on a GPU, by trisolve and by cuSPARSE's SpSV on the same factors.

Both run in one loop of CuPy's operations, which waits for the residual's norm in every step, as
CuPy's own cg does. With a colouring, cuSPARSE gets the system already permuted, which is the best
that its user can do, while trisolve works in the caller's order.
"""

from functools import partial

import cases
import cupy
import cusparse_peer
import numpy as np
from gpu_case import HANG_SECONDS, Case, WrongResultError, device_csr
from gpu_machine import overwrite, timed, upload
from isolation import watched

import trisolve

RTOL, MOST_STEPS = 1e-8, 5000


def cg(A, r, precondition, most):
    """x and the steps. r starts as b and is overwritten; ``precondition`` reads it."""
    goal, z = RTOL**2 * cupy.vdot(r, r).get(), precondition()
    x, p, rho = 0.0 * z, 1.0 * z, cupy.vdot(r, z)
    for step in range(1, most + 1):
        q = A @ p
        alpha = rho / cupy.vdot(p, q)
        x = x + alpha * p
        r -= alpha * q
        if not cupy.vdot(r, r).get() > goal:
            return x, step
        z, before = precondition(), rho
        rho = cupy.vdot(r, z)
        p = z + rho / before * p
    return x, most


class CgCase(Case):
    def solve(self, key, order, r, precondition):
        A, b = cases.tidy(self.matrix[order][:, order]), self.b[order]
        run = partial(cg, device_csr(A), r, precondition)
        for most in 2, MOST_STEPS:  # The first run compiles.
            overwrite(r, b)
            ms, (x, steps) = timed(partial(run, most))
        # The residual that cg updates drifts from the true one.
        if not (error := np.linalg.norm(b - A @ x.get()) / np.linalg.norm(b)) <= 10 * RTOL:
            raise WrongResultError(f"its residual is {error:g} after {steps} steps")
        self.emit({f"{key}_ms": ms, f"{key}_steps": steps})

    def run(self):
        rows, r = np.arange(len(self.b)), upload(self.b)
        for name, ordering in cases.GPU_ORDERINGS.items():
            M = trisolve.ic(self.matrix, ordering=ordering, device="cuda")
            self.emit({f"{name}_levels": M.info["L"]["levels"]})
            with self.attempt(key := f"trisolve_{name}"):
                overwrite(r, self.b)
                z = M @ r  # It compiles.
                with watched(HANG_SECONDS):
                    z.get()
                self.solve(key, rows, r, partial(M.solve, r, out=z))
            with self.attempt(key := f"cusparse_{name}"):
                self.against(key, M, np.argsort(M.perm_c) if ordering else rows, r)

    def against(self, key, M, order, r):
        first = cusparse_peer.Solver(device_csr(cases.tidy(M.L)), True, r)
        second = cusparse_peer.Solver(device_csr(cases.tidy(M.U)), False, first())

        def precondition():
            first()
            return second()

        try:
            self.solve(key, order, r, precondition)
        except WrongResultError:
            first.zeroing = second.zeroing = True
            self.solve(key, order, r, precondition)
