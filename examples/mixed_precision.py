"""What each pair of formats costs and gives, in a preconditioner under flexible GMRES."""

import argparse
from itertools import product
from time import perf_counter

import numpy as np
import scipy.io
import scipy.sparse as sp
from matplotlib.figure import Figure

import trisolve

FORMATS = "float64", "float32", "float16", "bfloat16"


def badly_scaled(side=60):
    """A diffusion problem whose entries lie far outside float16's range, and vary by 10^4."""
    line = sp.diags_array([-1.0, 2.01, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    units = sp.diags_array(1e10 * 10 ** np.linspace(0, 2, side**2))
    return units @ sp.kronsum(line, line) @ units


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("matrix", nargs="?", help="a Matrix Market file; by default one is generated")
parser.add_argument("--device", default="auto")
parser.add_argument("--plot", default="mixed_precision.png")
args = parser.parse_args()

A = sp.csr_array(scipy.io.mmread(args.matrix) if args.matrix else badly_scaled())
b = A @ np.random.default_rng(0).standard_normal(A.shape[0])
try:
    name, factors = "IC(0)", trisolve.ic0(A)
except np.linalg.LinAlgError:  # A is not positive definite.
    name, factors = "ILU(0)", trisolve.ilu0(A)
L, U = factors.L, factors.U

print(f"{name} of {A.shape[0]:,} rows; 'one solve' is the backward error of a solve with L")
print("precision  storage        bytes  one solve  iterations  final error       ms")
figure = Figure(figsize=(11, 3.2), layout="constrained")
panels = dict(zip(FORMATS, figure.subplots(1, 4, sharex=True, sharey=True), strict=True))
for precision, storage in product(FORMATS, repeat=2):
    options = {"precision": precision, "storage": storage, "device": args.device}
    try:
        M = trisolve.from_factors(L, U, **options)
    except (OverflowError, ValueError) as error:
        print(f"{precision:10} {storage:9} {error}")
        continue
    one_solve = trisolve.backward_error(L, trisolve.TriangularSolver(L, **options) @ b, b)
    start = perf_counter()
    result = trisolve.refine(A, b, M, method="fgmres", rtol=1e-12, maxiter=1000)
    elapsed = perf_counter() - start
    print(
        f"{precision:10} {storage:9} {M.info['bytes']:10,} {one_solve:10.1e} "
        f"{len(result.history):11} {min(result.history):12.1e} {1e3 * elapsed:8.1f}"
        f"{'' if result.converged else '  did not converge'}"
    )
    panels[precision].semilogy(result.history, label=f"storage {storage}")
    panels[precision].set(title=f"precision {precision}", xlabel="iteration")
panels["float64"].set_ylabel("backward error")
panels["float64"].legend()
figure.savefig(args.plot)
print(f"wrote {args.plot}")
