"""Conjugate gradients with several preconditioners, on either device, and their convergence."""

import argparse
import logging
from importlib.util import find_spec
from time import perf_counter

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import cg

import trisolve

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument("--side", type=int, default=200, help="of the grid")
parser.add_argument("--plot", default="preconditioned_cg.png")
args = parser.parse_args()
logging.basicConfig(format="  (%(message)s)")
logging.getLogger("trisolve").setLevel(logging.INFO)  # The first run compiles, and says so.

line = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(args.side, args.side))
A = sp.kronsum(line, line, format="csr")
b, xp = np.random.default_rng(0).standard_normal(A.shape[0]), np
if args.device == "cuda":  # The preconditioner follows A, and the vectors stay on the GPU.
    import cupy as xp
    from cupyx.scipy.sparse import csr_matrix
    from cupyx.scipy.sparse.linalg import cg

    A, b = csr_matrix(sp.csr_matrix(A)), xp.asarray(b)


def residuals(M):
    history = []
    cg(A, b, M=M, rtol=1e-8, callback=lambda x: history.append(float(xp.linalg.norm(b - A @ x))))
    return np.array(history) / float(xp.linalg.norm(b))


curves = {}
for name, M in {
    "none": None,
    "IC(0)": trisolve.ic0(A),
    "IC(0) in float16": trisolve.ic0(A, storage="float16"),
    "SSOR, omega = 1.9": trisolve.ssor(A, omega=1.9),
}.items():
    curves[name] = history = residuals(M)
    start = perf_counter()
    cg(A, b, M=M, rtol=1e-8)
    ms = 1e3 * (perf_counter() - start)
    print(f"{name:18} {len(history):5} iterations, {ms:5.0f} ms, residual {history[-1]:.1e}")

if not find_spec("matplotlib"):
    print("Skipped the plot, which needs Matplotlib: install trisolve with the extra [plot].")
else:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "iteration", "ylabel": "relative residual"})
    for name, history in curves.items():
        axes.semilogy(history, label=name)
    axes.legend()
    figure.savefig(args.plot)
    print(f"wrote {args.plot}")
