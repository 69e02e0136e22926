"""Solve a triangular system of a million rows, on a GPU if there is one, beside SciPy."""

import argparse
import logging
from timeit import repeat

import numpy as np
import scipy.sparse as sp
import scipy.sparse.linalg

import trisolve

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--side", type=int, default=1000, help="of the grid")
parser.add_argument("--device", default="auto")
args = parser.parse_args()
logging.basicConfig(format="  (%(message)s)")
logging.getLogger("trisolve").setLevel(logging.INFO)  # The first run compiles, and says so.

side = args.side
line = sp.diags_array([-1.0, 2.0], offsets=[-1, 0], shape=(side, side))
L = sp.kronsum(line, line, format="csr")  # The lower triangle of a 2-D Laplacian.
b = np.random.default_rng(0).standard_normal(side**2)
print(f"Solving L x = b, with {L.shape[0]:,} rows and {L.nnz:,} nonzeros.", flush=True)

solver = trisolve.TriangularSolver(L, device=args.device)
device, results = solver.info["device"], {}
for name, solve, runs in [
    ("SciPy's spsolve_triangular", lambda: scipy.sparse.linalg.spsolve_triangular(L, b), 1),
    ("trisolve's, with no analysis", lambda: trisolve.spsolve_triangular(L, b, device=device), 10),
    ("a solver, analysed once", lambda: solver.solve(b), 10),
]:
    error = trisolve.backward_error(L, solve(), b)
    results[name] = min(repeat(solve, number=1, repeat=runs)), error

print(f"\nThe time of a repeated solve, with trisolve on {device}:")
scipys, _ = next(iter(results.values()))
for name, (seconds, error) in results.items():
    speed = f"{scipys / seconds:5.1f}x SciPy's speed"
    print(f"{name:29} {1e3 * seconds:6.1f} ms, {speed}, backward error {error:.0e}")
print("A backward error near 1e-16 is as exact as float64 allows.")
if device != "cpu":
    print("The GPU's times include moving b there and x back, which a CuPy b would save.")
