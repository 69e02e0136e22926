"""Solve a triangular system of a million rows, on a GPU if there is one, beside SciPy."""

import argparse
from time import perf_counter

import numpy as np
import scipy.sparse as sp
import scipy.sparse.linalg

import trisolve

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--side", type=int, default=1000, help="of the grid")
parser.add_argument("--device", default="auto")
args = parser.parse_args()

side = args.side
line = sp.diags_array([-1.0, 2.0], offsets=[-1, 0], shape=(side, side))
L = sp.kronsum(line, line, format="csr")  # The lower triangle of a 2-D Laplacian.
b = np.random.default_rng(0).standard_normal(side**2)

solver = trisolve.TriangularSolver(L, device=args.device)
device = solver.info["device"]
print(f"{L.shape[0]:,} rows, {L.nnz:,} nonzeros, device: {device}")

for name, solve in {
    "trisolve, analysed once": lambda: solver.solve(b),
    "trisolve, one call": lambda: trisolve.spsolve_triangular(L, b, device=device),
    "SciPy": lambda: scipy.sparse.linalg.spsolve_triangular(L, b),
}.items():
    solve()  # The first call compiles.
    start = perf_counter()
    x = solve()  # For a NumPy b on a GPU, the time includes both transfers.
    elapsed = perf_counter() - start
    print(
        f"{name:24} {1e3 * elapsed:7.1f} ms, backward error {trisolve.backward_error(L, x, b):.1e}"
    )
