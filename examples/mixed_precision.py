"""What each format costs and gives: to factorise in, to store, to solve and to take residuals."""

import argparse
import logging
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
ROUNDOFF = 2.0**-53
KRYLOV = {"rtol": 1e-12, "maxiter": 1000}
ADVICE = {
    "maxiter": "the solves ran out. Raise maxiter, or use a wider format.",
    "stagnation": "the error ceased to fall. Try another method, more restart or a wider format.",
    "divergence": "the residual grew, so M is too far from A's inverse. Try another method or a "
    "wider format.",
    "not finite": "a solve overflowed. Use a wider format, or equilibrate A.",
}


def badly_scaled(side=60):
    """A diffusion problem whose entries lie far outside float16's range, and vary by 10^4."""
    line = sp.diags_array([-1.0, 2.01, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    units = sp.diags_array(1e10 * 10 ** np.linspace(0, 2, side**2))
    return units @ sp.kronsum(line, line) @ units


def ill_conditioned(n=30, condition=1e8):
    """A random matrix whose singular values fall geometrically from 1 to 1 / condition."""
    left, right = np.linalg.qr(np.random.default_rng(0).standard_normal((2, n, n))).Q
    return left * condition ** -np.linspace(0, 1, n) @ right


class Problem:
    """A x = b with its true solution, against which runs of ``refine`` are measured."""

    def __init__(self, A):
        self.A, self.lu = (
            sp.csr_array(A),
            splu(sp.csc_array(A, dtype=np.result_type(A.dtype, float))),
        )
        self.b = self.A @ np.random.default_rng(0).standard_normal(A.shape[0])
        M = trisolve.from_superlu(self.lu)
        self.true = trisolve.refine(self.A, self.b, M, method="fgmres", residual="double-double")
        self.curves, self.reasons = {}, set()

    def forward_error(self, x):
        """Unknown without a true solution. That is itself rounded, so no less than a roundoff."""
        if not self.true.converged:
            return np.nan
        return max(abs(x - self.true.x).max() / abs(self.true.x).max(), ROUNDOFF)

    def run(self, M, panel=None, label=None, **settings):
        """The result, and the columns of a table for it."""
        forward = []
        result = trisolve.refine(
            self.A, self.b, M, callback=lambda x: forward.append(self.forward_error(x)), **settings
        )
        self.reasons.add(result.reason)
        if panel:
            self.curves[panel, label] = forward, result.history, result.reason
        errors = trisolve.backward_error(self.A, result.x, self.b), self.forward_error(result.x)
        return result, f"{len(result.history):6} {errors[0]:9.1e} {errors[1]:8.1e}"


def krylov(name):
    """Both methods are flexible, as a 16-bit M needs. A Cholesky factor shows that cg may do."""
    return KRYLOV | {"method": "cg" if name == "IC(0)" else "fgmres"}


def failure(result):
    return "" if result.converged else f"  {result.reason}"


def factorised(problem):
    """The first factorisation that works: its name, its L, and what builds M from options."""
    for name, build in INCOMPLETE.items():
        with suppress(np.linalg.LinAlgError):
            M = build(problem.A)
            return name, M.L, partial(trisolve.from_factors, M.L, M.U)
    print("IC(0) and ILU(0) break down on this matrix, so splu, which pivots, takes their place.")
    return "LU", problem.lu.L, partial(trisolve.from_superlu, problem.lu)


def compare_storage(problem, name, L, build, device):
    print(f"{name} of {len(problem.b):,} rows; 'one solve' is the backward error of a solve with L")
    print("precision  storage   plan bytes  one solve solves  backward  forward       ms")
    for precision, storage in product(FORMATS, repeat=2):
        options = {"precision": precision, "storage": storage, "device": device}
        try:
            M = build(**options)
        except (OverflowError, ValueError) as error:
            print(f"{precision:10} {storage:9} {error}")
            continue
        x = trisolve.TriangularSolver(L, **options) @ problem.b
        one_solve, start = trisolve.backward_error(L, x, problem.b), perf_counter()
        result, columns = problem.run(M, precision, f"storage {storage}", **krylov(name))
        print(
            f"{precision:10} {storage:9} {M.info['bytes']:10,} {one_solve:10.1e} {columns} "
            f"{1e3 * (perf_counter() - start):8.1f}{failure(result)}"
        )


def compare_factorisations(problem, name, device):
    print("\nThe factorisation itself in each format; the factors are then used in float64")
    print("factor_precision  fill   shift  error of L      solves")
    for fill, dtype in product((0, 2), FORMATS):
        try:
            exact, M = (
                INCOMPLETE[name](problem.A, fill, factor_precision=each, device=device)
                for each in (None, dtype)
            )
        except (np.linalg.LinAlgError, ValueError) as error:
            print(f"{dtype:17} {fill:4} {error}")
            continue
        result, _ = problem.run(M, **krylov(name))
        change = abs(M.L - exact.L).max() / abs(exact.L).max()
        print(
            f"{dtype:17} {fill:4} {M.shift or 0:7g} {change:11.1e} {len(result.history):11}"
            f"{failure(result)}"
        )


def compare_residuals(problem, device):
    print(f"\nThree precisions: a complete LU of {len(problem.b):,} rows, x in float64, a residual")
    print("precision  method  residual      solves  backward  forward  reason")
    for precision in FORMATS:
        try:
            M = trisolve.from_superlu(problem.lu, precision=precision, device=device)
        except (OverflowError, ValueError) as error:
            print(f"{precision:10} {error}")
            continue
        for method, residual in product(("ir", "fgmres"), ("double-double", "float64")):
            label = f"{method}, {residual}"
            result, columns = problem.run(M, precision, label, method=method, residual=residual)
            print(f"{precision:10} {method:7} {residual:13} {columns}  {result.reason}")


def draw(figure, title, curves):
    """A column for each precision, with the forward error above the backward error."""
    figure.suptitle(title)
    grid = figure.subplots(2, 4, sharex="col", sharey="row")
    panels = dict(zip(FORMATS, grid.T, strict=True))
    for (precision, label), (*errors, reason) in curves.items():
        style = "--" if label.endswith(", float64") else "-"
        label, end = (label, "o") if reason == "converged" else (f"{label}: {reason}", "X")
        for axes, values in zip(panels[precision], errors, strict=True):
            solves = range(1, len(values) + 1)
            axes.semilogy(solves, values, style + end, markevery=slice(-1, None), label=label)
    for precision, (upper, lower) in panels.items():
        upper.set_title(f"precision {precision}")
        lower.set(xlabel="solves with M", xlim=(0, max(lower.get_xlim()[1], 5)))
        lower.xaxis.get_major_locator().set_params(integer=True)
        if lower.lines:
            lower.legend(fontsize="small")
    for axes, name in zip(grid[:, 0], ("forward error", "backward error"), strict=True):
        axes.set(ylabel=name, ylim=(ROUNDOFF / 100, 1e6))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("matrix", nargs="?", help="a Matrix Market file; by default two are generated")
parser.add_argument("--device", default="auto")
parser.add_argument("--plot", default="mixed_precision.png")
args = parser.parse_args()
logging.basicConfig(format="  (%(message)s)")
logging.getLogger("trisolve").setLevel(logging.INFO)  # The first run compiles, and says so.

try:
    first = Problem(scipy.io.mmread(args.matrix) if args.matrix else badly_scaled())
    second = Problem(first.A if args.matrix else ill_conditioned())
    name, L, build = factorised(first)
except (OSError, ValueError, RuntimeError) as error:  # No such file, or no invertible matrix.
    sys.exit(f"{args.matrix}: {error}")

compare_storage(first, name, L, build, args.device)
if name in INCOMPLETE:
    compare_factorisations(first, name, args.device)
compare_residuals(second, args.device)

print("\nWith float64 residuals, 'converged' speaks of the backward error alone.")
print("With double-double, it says that the forward error is down to rounding.")
if not first.true.converged:
    print(f"Forward errors are unknown: even a float64 LU ends in '{first.true.reason}' here.")
for reason, advice in ADVICE.items():
    if reason in first.reasons | second.reasons:
        print(f"{reason}: {advice}")

if not find_spec("matplotlib"):
    print("Skipped the plot, which needs Matplotlib: install trisolve with the extra [plot].")
else:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 10.5), layout="constrained")
    upper, lower = figure.subfigures(2)
    draw(upper, "A complete LU, by method and residual", second.curves)
    draw(
        lower,
        f"{name} with {krylov(name)['method']} and float64 residuals, by storage",
        first.curves,
    )
    figure.savefig(args.plot)
    print(f"wrote {args.plot}")
