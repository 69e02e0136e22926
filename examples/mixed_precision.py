"""What each format costs and gives in a preconditioner: to factorise in, to store and to solve."""

import argparse
import sys
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from itertools import product
from time import perf_counter

import numpy as np
import scipy.io
import scipy.sparse as sp
from scipy.sparse.linalg import splu

import trisolve

FORMATS = "float64", "float32", "float16", "bfloat16"
INCOMPLETE = {"IC(0)": trisolve.ic, "ILU(0)": trisolve.ilu}


def badly_scaled(side=60):
    """A diffusion problem whose entries lie far outside float16's range, and vary by 10^4."""
    line = sp.diags_array([-1.0, 2.01, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    units = sp.diags_array(1e10 * 10 ** np.linspace(0, 2, side**2))
    return units @ sp.kronsum(line, line) @ units


def factorised(A):
    """The first factorisation that works: its name, its L, and what builds M from options."""
    for name, build in INCOMPLETE.items():
        with suppress(np.linalg.LinAlgError):
            M = build(A)
            return name, M.L, partial(trisolve.from_factors, M.L, M.U)
    print("IC(0) and ILU(0) break down on this matrix, so splu, which pivots, takes their place.")
    lu = splu(A.tocsc())
    return "LU", lu.L, partial(trisolve.from_superlu, lu)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("matrix", nargs="?", help="a Matrix Market file; by default one is generated")
parser.add_argument("--device", default="auto")
parser.add_argument("--plot", default="mixed_precision.png")
args = parser.parse_args()

try:
    A = sp.csr_array(scipy.io.mmread(args.matrix) if args.matrix else badly_scaled())
    name, L, build = factorised(A)
except (OSError, ValueError, RuntimeError) as error:  # No such file, or no invertible matrix.
    sys.exit(f"{args.matrix}: {error}")
b = A @ np.random.default_rng(0).standard_normal(A.shape[0])

print(f"{name} of {A.shape[0]:,} rows; 'one solve' is the backward error of a solve with L")
print("precision  storage   plan bytes  one solve  iterations  final error       ms")
curves = {}
for precision, storage in product(FORMATS, repeat=2):
    options = {"precision": precision, "storage": storage, "device": args.device}
    try:
        M = build(**options)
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
    curves[precision, storage] = result.history

if name in INCOMPLETE:
    print("\nThe factorisation itself in each format; the factors are then used in float64")
    print("factor_precision  fill   shift  error of L  iterations")
for fill, dtype in product((0, 2) if name in INCOMPLETE else (), FORMATS):
    try:
        exact, M = (
            INCOMPLETE[name](A, fill, factor_precision=each, device=args.device)
            for each in (None, dtype)
        )
    except (np.linalg.LinAlgError, ValueError) as error:
        print(f"{dtype:17} {fill:4} {error}")
        continue
    result = trisolve.refine(A, b, M, method="fgmres", rtol=1e-12, maxiter=1000)
    change = abs(M.L - exact.L).max() / abs(exact.L).max()
    print(
        f"{dtype:17} {fill:4} {M.shift or 0:7g} {change:11.1e} {len(result.history):11}"
        f"{'' if result.converged else '  did not converge'}"
    )

if not find_spec("matplotlib"):
    print("Skipped the plot, which needs Matplotlib: install trisolve with the extra [plot].")
else:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.2), layout="constrained")
    panels = dict(zip(FORMATS, figure.subplots(1, 4, sharex=True, sharey=True), strict=True))
    for (precision, storage), history in curves.items():
        panels[precision].semilogy(history, label=f"storage {storage}")
        panels[precision].set(title=f"precision {precision}", xlabel="iteration")
    panels["float64"].set_ylabel("backward error")
    panels["float64"].legend()
    figure.savefig(args.plot)
    print(f"wrote {args.plot}")
