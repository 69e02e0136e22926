"""The measurements of one triangle on a GPU, the most telling first."""

from contextlib import contextmanager
from functools import partial

import cases
import cupyx.scipy.sparse
import cusparse_peer
import numpy as np
import plan_graph
import plans
from gpu_machine import median_ms, timed, upload

import trisolve
from trisolve._backends.cuda.schedule import TILINGS

MAX_BLOCK = 2**27  # Entries of b; a wider block would spend the case's time on the host.


def device_csr(matrix):
    """CuPy's public constructor runs kernels of its own, which the emulated device lacks."""
    arrays = map(upload, (matrix.data, matrix.indices, matrix.indptr))
    return cupyx.scipy.sparse.csr_matrix._from_parts(*arrays, matrix.shape, True)


class Case:
    """``emit`` takes each figure as soon as it is known."""

    def __init__(self, matrix, emit, toy):
        self.matrix, self.emit, self.lower = matrix, emit, cases.is_lower(matrix)
        self.repeats, self.races = (1, 1) if toy else (50, 10)
        self.b = cases.right_hand_side(matrix)
        self.device_b = upload(self.b)
        self.device_matrix = device_csr(matrix)

    @contextmanager
    def attempt(self, key):
        self.emit({"running": key})
        try:
            yield
        except Exception as error:  # Whatever one contestant does, the others are still measured.
            self.emit({f"{key}_error": f"{type(error).__name__}: {error}"})
        self.emit({"running": None})

    def measure(self, key, call, b, dtype="float64", races=0):
        """Check the result, see that repeats give the same bits, and then time the call."""
        x = call().get(order="A")
        bound = cases.error_bound(self.matrix, dtype)
        # A random sum of the columns shows a fault in any of them.
        weights = np.random.default_rng(2).uniform(1, 2, b.size // len(b))
        mixed = (v.reshape(len(v), -1) @ weights for v in (x, b))
        if not (error := trisolve.backward_error(self.matrix, *mixed)) <= len(weights) * bound:
            raise RuntimeError(f"wrong result: its backward error is {error:g}")
        if not all(np.array_equal(call().get(order="A"), x) for _ in range(races)):
            raise RuntimeError("a race: two solves gave different bits")
        self.emit({f"{key}_ms": median_ms(call, self.repeats)})

    def own(self, key, build, dtype="float64"):
        with self.attempt(key):
            call = partial(build().solve, self.device_b)
            self.measure(key, call, self.b, dtype, self.races)

    def peer(self, key, b, order="C"):
        with self.attempt(key):
            build = partial(cusparse_peer.Solver, self.device_matrix, self.lower, upload(b, order))
            analysis, solver = timed(build)
            self.measure(key, solver, b)
            self.emit({f"{key}_analysis_ms": analysis})

    def one_shot(self, key, solve, races):
        with self.attempt(key):
            call = partial(solve, self.device_matrix, self.device_b, self.lower)
            self.measure(key, call, self.b, races=races)

    def floor_ms(self, machine):
        """The time to stream plan and vectors, or that of the critical path's hops if longer."""
        graph = plan_graph.checked_graph(*plans.planned(self.matrix)[:2])
        streamed = plan_graph.streamed_bytes(graph)[1] + 2 * self.b.nbytes
        hops = plan_graph.latency(graph, machine["shared_hop_ns"], machine["global_hop_ns"])
        return max(streamed / machine["copy_gb_s"], hops) / 1e6

    def run(self, machine):
        build = partial(trisolve.TriangularSolver, self.matrix, device="cuda")
        tiny = cases.bidiagonal(9)  # Loads the planner and cuSPARSE outside the timed analyses.
        trisolve.TriangularSolver(tiny, device="cuda")
        with self.attempt("cusparse"):
            for b in np.ones(9), np.ones((9, 8)):
                cusparse_peer.Solver(device_csr(tiny), True, upload(b))().get()
        analysis, solver = timed(build)
        self.emit({"rows": len(self.b), "nonzeros": self.matrix.nnz, "analysis_ms": analysis})
        self.emit({key: solver.info[key] for key in ("levels", "tiling")})
        self.own("trisolve", lambda: solver)
        self.peer("cusparse", self.b)
        for tiling in TILINGS:
            self.own(tiling, partial(plans.tiled_solver, self.matrix, tiling))
        self.one_shot("direct", trisolve.spsolve_triangular, self.races)
        self.one_shot("cupyx", cupyx_solve, 0)
        self.emit({"floor_ms": self.floor_ms(machine)})
        for dtype in cases.NARROW:
            self.own(dtype, partial(build, precision=dtype), dtype)
        self.own("storage_float16", partial(build, storage="float16"), "float16")
        for k in (k for k in cases.GPU_COLUMNS if k * len(self.b) <= MAX_BLOCK):
            B = cases.right_hand_side(self.matrix, k)
            with self.attempt(f"trisolve_{k}"):
                self.measure(f"trisolve_{k}", partial(solver.solve, upload(B)), B, races=1)
            for order in "CF":
                self.peer(f"cusparse_{k}{order}", B, order)


def cupyx_solve(*arguments):
    from cupyx.scipy.sparse.linalg import spsolve_triangular

    return spsolve_triangular(*arguments)
