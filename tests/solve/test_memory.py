"""``info["host_bytes"]`` is the host memory that a solver or a preconditioner holds."""

import gc
import pickle
import tracemalloc
from contextlib import nullcontext

import cases
import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import splu

import trisolve

A = cases.poisson(80, 2) * 1e9
L, LU = sp.tril(A, format="csr"), splu(cases.poisson(40, 2).tocsc())
MIXED = patterns.scrambled(L)[0]
BUILDERS = {
    "solver": lambda **options: trisolve.TriangularSolver(L, **options),
    "half of A": lambda **o: trisolve.TriangularSolver(A, False, check_triangular=False, **o),
    "new values": lambda **options: trisolve.ilu0(A, **options).with_values(2 * A),
    "updated": lambda **options: trisolve.TriangularSolver(L, **options).with_values(L.tocsc()),
    "reordered": lambda **options: trisolve.TriangularSolver(MIXED, reorder=True, **options),
    "loaded": lambda **options: pickle.loads(pickle.dumps(trisolve.ssor(A, **options))),
    "ic0": lambda **options: trisolve.ic0(A, **options),
    "ilu0": lambda **options: trisolve.ilu0(A, **options),
    "filled": lambda **options: trisolve.ilu(A, 1, ordering="rcm", **options),
    "refilled": lambda **options: trisolve.ic(A, 1, ordering="rcm", **options).with_values(2 * A),
    "superlu": lambda **options: trisolve.from_superlu(LU, **options),
}


@pytest.mark.parametrize("used", [False, True], ids=["new", "used in every way"])
@pytest.mark.parametrize(
    "options", [{}, {"storage": "float16"}, {"precision": "bfloat16"}], ids=str
)
@pytest.mark.parametrize("name", BUILDERS)
def test_host_bytes_are_within_a_tenth_of_what_tracemalloc_sees(device, name, options, used):
    def build():
        operator = BUILDERS[name](device=device.name, **options)
        if used:
            with device.emulator.stubbed() if device.kind == "emulated" else nullcontext():
                operator.solve(np.ones((operator.shape[0], 8)), "T")
            if isinstance(operator, trisolve.TriangularSolver):
                operator.solve_sparse(sp.eye_array(operator.shape[0], 1))
        return operator

    def traced():
        """The emulated device's memory is the host's too."""
        gc.collect()
        on_device = device.emulator.allocated if device.kind == "emulated" else 0
        return tracemalloc.get_traced_memory()[0] - on_device

    build()  # It compiles.
    tracemalloc.start()
    try:
        # What goes with the operator: building it may also grow a table of the whole process.
        operator = build()
        reported, alive = operator.info["host_bytes"], traced()
        del operator
        held = alive - traced()
    finally:
        tracemalloc.stop()
    assert reported == pytest.approx(held, rel=0.1)
