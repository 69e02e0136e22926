"""The measurements of one triangle on a GPU, the most telling first."""

import traceback
from contextlib import contextmanager, nullcontext
from functools import partial

import cases
import cupy
import cupyx.scipy.sparse
import cusparse_peer
import numpy as np
import plans
from gpu_machine import MOST_HOPS, back_to_back_ms, hop, median_ms, overwrite, timed
from isolation import watched

import trisolve
from trisolve._backends.cuda.planner.layout import BLOCK_COLUMNS

MAX_BLOCK = 2**27  # Entries of b; a wider block would spend the case's time on the host.
HANG_SECONDS = 30  # No solve of ours that is planned and compiled can take this long.


class WrongResultError(Exception):
    pass


def device_csr(matrix):
    """CuPy has found it to be canonical, so that no contestant pays for that."""
    (result := cupyx.scipy.sparse.csr_matrix(matrix)).sum_duplicates()
    return result


@contextmanager
def attempt(emit, key):
    """Whatever one contestant does, the others are still measured."""
    emit({"running": key})
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        emit({f"{key}_error": f"{type(error).__name__}: {error}"})
    emit({"running": None})


class Case:
    """``emit`` takes each figure as soon as it is known. A batch has its items on the diagonal."""

    def __init__(self, matrix, emit, toy, items=1):
        self.items, self.attempt = items, partial(attempt, emit)
        self.matrix, self.emit, self.lower = matrix, emit, cases.is_lower(matrix)
        self.repeats, self.races, self.delay = (2, 1, 2) if toy else (50, 10, MOST_HOPS)
        self.b = cases.right_hand_side(matrix)
        self.device_matrix = device_csr(matrix)
        self.build = partial(trisolve.TriangularSolver, self.device_matrix, self.lower)

    def check(self, x, b, dtype="float64"):
        # A random sum of the columns shows a fault in any of them.
        weights = np.random.default_rng(2).uniform(1, 2, b.size // len(b))
        error = trisolve.backward_error(
            self.matrix, *(v.reshape(len(v), -1) @ weights for v in (x, b))
        )
        if not error <= len(weights) * cases.error_bound(self.matrix, dtype):
            raise WrongResultError(f"its backward error is {error:g}")

    def measure(self, key, call, b, rhs, dtype="float64", own=True):
        """Time a call that solves for ``rhs``, the GPU's copy of b, between two checks.

        The second has another b, so that a result that was left in a reused buffer does not pass.
        """
        watch = partial(watched, HANG_SECONDS) if own else nullcontext

        def result():
            with watch():
                return call().get(order="A")

        self.check(x := result(), b, dtype)
        races = own * (self.races if b.ndim == 1 else 1)
        if not all(np.array_equal(result(), x) for _ in range(races)):
            raise WrongResultError("a race: two solves gave different bits")
        with watch():
            times = {f"{key}_ms": (single := median_ms(call, self.repeats))}
            times[f"{key}_back_to_back_ms"] = back_to_back_ms(call, self.repeats, single)
        overwrite(rhs, -b)
        self.check(result(), -b, dtype)
        self.emit(times)

    def own(self, key, build, b, dtype="float64"):
        with self.attempt(key):
            call = partial(build().solve, rhs := cupy.asarray(b))
            call()  # It may plan and compile, which a slow host can take long over.
            self.measure(key, call, b, rhs, dtype)

    def peer(self, key, b, order="C"):
        with self.attempt(key):
            rhs = cupy.asarray(np.asarray(b, order=order))
            analysis, solver = timed(
                partial(cusparse_peer.Solver, self.device_matrix, self.lower, rhs)
            )
            try:
                self.measure(key, solver, b, rhs, own=False)
            except WrongResultError:
                solver.zeroing = True
                overwrite(rhs, b)
                self.measure(key, solver, b, rhs, own=False)
            self.emit({f"{key}_analysis_ms": analysis, f"{key}_zeroing": solver.zeroing})

    def one_shot(self, key, solve, own):
        with self.attempt(key):
            call = partial(solve, self.device_matrix, rhs := cupy.asarray(self.b), self.lower)
            self.measure(key, call, self.b, rhs, own=own)

    def new_values(self):
        """A solve that brings its values, on an analysis that was made with others."""
        values, n = self.device_matrix.data, len(self.b) // self.items
        with self.attempt(key := "pattern"):
            solve, rhs = trisolve.Pattern(self.matrix[:n, :n]).solve, cupy.asarray(self.b)
            call = partial(solve, values, rhs)
            if self.items > 1:
                batch = values.reshape(self.items, -1), rhs.reshape(self.items, n, 1)

                def call():
                    return solve(*batch).ravel()

            call()  # It plans.
            self.measure(key, call, self.b, rhs)
        with self.attempt(key := "cusparse_update"):
            other, rhs = device_csr(2 * self.matrix), cupy.asarray(self.b)
            solver = cusparse_peer.Solver(other, self.lower, rhs)

            def call():
                solver.update(values)
                return solver()

            self.measure(key, call, self.b, rhs, own=False)

    def candidates(self, b):
        """Each plan's time on the GPU alone, which is what the cost model predicts."""
        k, rhs = b.size // len(b), cupy.asarray(b)
        for columns in sorted({1, min(k, BLOCK_COLUMNS)}):
            for candidate in plans.candidates(self.matrix, columns):
                with self.attempt(key := f"{candidate.tiling} x{columns} for {k}"):
                    call = partial(plans.solver_with(self.matrix, candidate).solve, rhs)
                    with watched(HANG_SECONDS):
                        x = call().get()
                        ms = median_ms(call, self.repeats, partial(hop, self.delay))
                    self.check(x, b)
                    figures = {"tiling": candidate.tiling, "columns at a time": columns, "k": k}
                    figures |= {"predicted ms": candidate.estimate.time(k) / 1e6, "ms": ms}
                    self.emit({f"candidate {key}": figures})

    def block(self, solver, k):
        if k * len(self.b) <= MAX_BLOCK:
            B = cases.right_hand_side(self.matrix, k)
            self.own(f"trisolve_{k}", lambda: solver, B)
            for order in "CF":
                self.peer(f"cusparse_{k}{order}", B, order)

    def headline(self):
        """Both sides' analyses start from the CuPy matrix, with their kernels compiled."""
        with self.attempt("cusparse"):
            for b in cupy.ones(9**3), cupy.ones((9**3, 8)):
                cusparse_peer.Solver(device_csr(cases.grid(9, 3)), True, b)().get()
        self.build()
        analysis, solver = timed(self.build)
        self.emit({"rows": len(self.b), "nonzeros": self.matrix.nnz, "analysis_ms": analysis})
        self.emit({key: solver.info[key] for key in ("levels", "tiling", "bytes")})
        self.own("trisolve", lambda: solver, self.b)
        self.peer("cusparse", self.b)
        self.one_shot("direct", trisolve.spsolve_triangular, own=True)
        for dtype in cases.NARROW:
            self.own(dtype, partial(self.build, precision=dtype), self.b, dtype)
        self.block(solver, BLOCK_COLUMNS)
        self.new_values()
        self.one_shot("cupyx", cupyx_solve, own=False)

    def details(self):
        self.candidates(self.b)
        solver = self.build()
        for k in (k for k in cases.GPU_COLUMNS if k != BLOCK_COLUMNS):
            self.block(solver, k)
        self.own("storage_float16", partial(self.build, storage="float16"), self.b, "float16")
        self.candidates(cases.right_hand_side(self.matrix, BLOCK_COLUMNS))


def cupyx_solve(*arguments):
    from cupyx.scipy.sparse.linalg import spsolve_triangular

    return spsolve_triangular(*arguments)
