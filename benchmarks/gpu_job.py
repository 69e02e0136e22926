"""A user's whole job on a GPU: from a CuPy matrix to the solution.

Each M runs in CuPy's own cg or gmres, and in ``linsolve``, so that the gains of the kernels and of
the loop show apart. ``linsolve(A, b)``, which chooses its own M, comes last.

Every side starts from the same matrix on the device, and pays for all that follows: analysis,
factorisation, the check of its pivots, and a new array for each application. Both libraries are
charged the same time for finding a colouring, with the download that it needs. Neither pays for
putting the matrix in that order, or for shifting it if IC(0) needs that.
"""

from functools import partial

import cases
import cupy
import cusparse_peer
import numpy as np
from cupyx.scipy.sparse import dia_matrix
from cupyx.scipy.sparse.linalg import cg, gmres
from gpu_machine import FEWEST, median_ms, timed
from gpu_solves import HANG_SECONDS, WrongResultError, attempt, device_csr
from isolation import watched
from systems import MOST_RESIDUAL, RESTART, RTOL, System, residual

import trisolve
from trisolve._backends.cuda.backend import CudaBackend
from trisolve._factor.colouring import coloured_on_gpu
from trisolve._solve.reading import read_matrix

MOST_STEPS, APPLICATIONS = 6000, 50
# Two factorisations that add up in different orders agree to rounding, times M's condition number.
AGREEMENT = np.sqrt(np.finfo(float).eps)


class Diagonal:
    """The preconditioner that divides by A's diagonal."""

    def __init__(self, A):
        self.shape, self.dtype, self._inverse = A.shape, A.dtype, 1 / A.diagonal()

    def matvec(self, r):
        return r * self._inverse

    def with_values(self, A):
        return Diagonal(A)

    def matrix(self):
        return dia_matrix((self._inverse[None], cupy.asarray([0], np.int32)), self.shape)


class Job:
    """One system in one order. ``emit`` takes each figure as soon as it is known."""

    def __init__(self, system, emit):
        self.system, self.emit = system, emit
        self.A, self.b = device_csr(system.A), cupy.asarray(system.b)

    def solve(self, M, most=MOST_STEPS):
        """x, and the steps; None for those if it has not converged."""
        calls = []
        options = {"M": M, "rtol": RTOL, "maxiter": most, "callback": lambda _: calls.append(None)}
        if self.system.cholesky:
            x, failed = cg(self.A, self.b, **options)
            return x, None if failed else len(calls)
        x, failed = gmres(self.A, self.b, restart=RESTART, callback_type="x", **options)
        return x, None if failed else RESTART * (len(calls) - 1)  # It finishes each cycle.

    def in_linsolve(self, M):
        """Its steps and time, with the reading of A. A diagonal goes in as a matrix."""
        M = M.matrix() if isinstance(M, Diagonal) else M
        solver = trisolve.LinearSolver(self.A, M, rtol=RTOL, maxiter=MOST_STEPS)
        try:
            self.check_solution(solver.solve(self.b), solver.report.steps)
        except trisolve.ConvergenceError:
            return {}
        call = partial(trisolve.linsolve, self.A, self.b, M, rtol=RTOL, maxiter=MOST_STEPS)
        return {"linsolve steps": solver.report.steps, "linsolve ms": median_ms(call)}

    def check_solution(self, x, steps):
        if not (error := residual(self.system.A, x.get(), self.system.b)) <= MOST_RESIDUAL:
            raise WrongResultError(f"its residual is {error:g} after {steps} steps")

    def check(self, M, expected):
        """A wrong or stale M would only cost steps, so the solution cannot show it."""
        with watched(HANG_SECONDS):
            found = M.matvec(self.b).get()
        if not (error := np.linalg.norm(found - expected) / np.linalg.norm(expected)) <= AGREEMENT:
            raise WrongResultError(f"its application is off by {error:g}")

    def measure(self, key, build, matrix, expected):
        """``build(matrix)`` gives an M that turns b into ``expected``."""
        first, quadrupled = device_csr(matrix), device_csr(4 * matrix)
        (M := build(first).with_values(first)).matvec(self.b)  # Kernels are compiled and loaded.
        self.check(M, expected)
        figures = {"application ms": median_ms(partial(M.matvec, self.b), APPLICATIONS)}
        figures["set-up ms"] = median_ms(partial(build, first))
        x, steps = self.solve(M := build(first))
        if steps:
            self.check_solution(x, steps)
        figures |= {"steps": steps, "solve ms": steps and median_ms(partial(self.solve, M))}
        self.emit({key: figures})
        with attempt(self.emit, loop := f"linsolve with {key}"):
            self.emit({loop: self.in_linsolve(M)})
        self.emit({"running": key})

        again = np.median(
            [timed(partial(build(first).with_values, first))[0] for _ in range(FEWEST)]
        )
        self.check(M := M.with_values(quadrupled), expected / 4)
        later = median_ms(partial(M.with_values, first))
        self.emit({key: figures | {"first refactorisation ms": again, "refactorisation ms": later}})

    def run(self, ordering):
        system, A, b = self.system, self.system.A, self.system.b
        self.solve(Diagonal(self.A), most=2)  # CuPy compiles its own kernels.
        reference = system.builder(A)
        shifted, expected = system.shifted(reference.shift), reference @ b
        own = partial(trisolve.ic0, shift=0) if system.cholesky else trisolve.ilu0
        peer = partial(cusparse_peer.Preconditioner, cholesky=system.cholesky)
        with attempt(self.emit, key := f"trisolve, {ordering}"):
            self.measure(key, own, shifted, expected)
        with attempt(self.emit, key := f"cusparse, {ordering}"):
            try:
                self.measure(key, peer, shifted, expected)
            except WrongResultError:
                self.measure(key, partial(peer, zeroing=True), shifted, expected)
        with attempt(self.emit, key := f"diagonal, {ordering}"):
            self.measure(key, Diagonal, A, b / A.diagonal())


def run(matrix, emit):
    """In each of the orders, with one b."""
    system = System(matrix)
    emit({"solver": "cg" if system.cholesky else "gmres", "rows": len(system.b)})
    (natural := Job(system, emit)).run(cases.NATURAL)
    given = device_csr(matrix)

    def colouring():
        with (backend := CudaBackend(None)).active():
            source = read_matrix(given, backend)
            return coloured_on_gpu(source, system.cholesky or None, by_blocks=False).order

    emit({"colouring ms": median_ms(colouring)})
    Job(system.reordered(colouring().get()), emit).run(cases.COLOURED)
    with attempt(emit, "linsolve"):
        emit({"linsolve": natural.in_linsolve(None)})
