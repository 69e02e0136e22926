"""The measurements of one triangle on a GPU, the most telling first."""

from functools import partial

import cases
import cupy
import cusparse_peer
import numpy as np
import plans
from gpu_machine import MOST_HOPS, hop, median_ms, overwrite
from gpu_solves import HANG_SECONDS, Solves, WrongResultError, device_csr
from isolation import watched

import trisolve
from trisolve._backends.cuda.planner.cost import PROCESSORS, RESIDENT_TILES
from trisolve._backends.cuda.planner.layout import BLOCK_COLUMNS

MAX_BLOCK = 2**27  # Entries of b; a wider block would spend the case's time on the host.


class Case(Solves):
    """Beside the peers. A batch has its items on the diagonal."""

    def __init__(self, matrix, emit, toy, items=1):
        super().__init__(matrix, emit, toy)
        self.items, self.delay = items, 2 if toy else MOST_HOPS

    def peer(self, key, b, order="C"):
        with self.attempt(key):
            rhs = cupy.asarray(np.asarray(b, order=order))
            analyse = partial(cusparse_peer.Solver, self.device_matrix, self.lower, rhs)
            solver = analyse()
            try:
                self.measure(key, solver, b, rhs, own=False)
            except WrongResultError:
                solver.zeroing = True
                overwrite(rhs, b)
                self.measure(key, solver, b, rhs, own=False)
            self.emit({f"{key}_zeroing": solver.zeroing})
            if b.ndim == 1:
                self.emit({f"{key}_analysis_ms": median_ms(analyse)})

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

    def candidate(self, candidate, b):
        """A plan's time on the GPU alone, with what ``cost_model.py`` needs to make it again."""
        k = b.size // len(b)
        columns, blocks = candidate.estimate.columns, candidate.estimate.blocks
        with self.attempt(key := f"{candidate.tiling} x{columns} for {k} on {blocks}"):
            call = partial(plans.solver_with(self.matrix, candidate).solve, cupy.asarray(b))
            with watched(HANG_SECONDS):
                x, ms = call().get(), median_ms(call, self.repeats, partial(hop, self.delay))
            self.check(x, b)
            figures = {"tiling": candidate.tiling, "columns at a time": columns, "k": k, "ms": ms}
            self.emit(
                {
                    f"candidate {key}": figures
                    | {"blocks": blocks, "tiles": len(candidate.cut.tiles) - 1}
                }
            )

    def candidates(self, b):
        """For one vector, many tiles are timed both with and without two blocks on a processor."""
        for columns in sorted({1, min(b.size // len(b), BLOCK_COLUMNS)}):
            for candidate in plans.candidates(self.matrix, columns):
                self.candidate(candidate, b)
                if b.ndim == 1 and len(candidate.cut.tiles) > RESIDENT_TILES:
                    other = PROCESSORS if candidate.estimate.blocks > PROCESSORS else RESIDENT_TILES
                    estimate = candidate.estimate._replace(blocks=other)
                    self.candidate(candidate._replace(estimate=estimate), b)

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
        solver, analysis = self.build(), median_ms(self.build)
        self.emit({"rows": len(self.b), "nonzeros": self.matrix.nnz, "analysis_ms": analysis})
        self.emit({key: solver.info[key] for key in ("levels", "tiling", "bytes")})
        self.own("trisolve", lambda: solver, self.b)
        self.peer("cusparse", self.b)
        self.one_shot("direct", trisolve.spsolve_triangular, own=True)
        self.with_narrow_vectors(cases.NARROW)
        for dtype in cases.NARROW:
            self.own(f"storage_{dtype}", partial(self.build, storage=dtype), self.b, dtype)
            self.own(dtype, partial(self.build, precision=dtype), self.b, dtype)
        self.block(solver, BLOCK_COLUMNS)
        self.new_values()
        self.one_shot("cupyx", cupyx_solve, own=False)

    def details(self):
        self.candidates(self.b)
        solver = self.build()
        for k in (k for k in cases.GPU_COLUMNS if k != BLOCK_COLUMNS):
            self.block(solver, k)
        self.candidates(cases.right_hand_side(self.matrix, BLOCK_COLUMNS))


def cupyx_solve(*arguments):
    from cupyx.scipy.sparse.linalg import spsolve_triangular

    return spsolve_triangular(*arguments)
