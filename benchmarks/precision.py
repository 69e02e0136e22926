"""What narrow formats cost in solves with M, for each Krylov method, and what they save in memory.

A symmetric matrix gets IC(0), any other ILU(0). SciPy's stop by ``refine``'s test of the rows.
"""

from functools import partial

import cases
import numpy as np
import report
from scipy.sparse.linalg import LinearOperator, bicgstab, cg

import trisolve

RTOL, MOST_SOLVES = 1e-12, 2000
OPTIONS = {
    "float64": {},
    "storage float16": {"storage": "float16"},
    "precision float16": {"precision": "float16"},
    "precision bfloat16": {"precision": "bfloat16"},
}


class ConvergedError(Exception):
    """SciPy's solvers can be stopped only by an exception."""


def scipy_solves(method, A, b, M):
    """The solves with M that the method takes; None if it fails."""
    sums, solves = abs(A).sum(axis=1), []
    counted = LinearOperator(A.shape, lambda v: solves.append(1) or M @ v, dtype=float)

    def check(x):
        residual = abs(b - A @ x)
        rows_solved = (residual <= RTOL * (sums * abs(x).max() + abs(b))).all()
        if rows_solved and (residual / sums).max() <= 0.01 * (abs(b) / sums).max():
            raise ConvergedError

    try:
        with np.errstate(all="ignore"):
            steps = MOST_SOLVES // (2 if method is bicgstab else 1)
            method(A, b, M=counted, rtol=0, maxiter=steps, callback=check)
    except ConvergedError:
        return len(solves)
    return None


def refine_solves(method, restart, A, b, M):
    settings = {"rtol": RTOL, "maxiter": MOST_SOLVES, "restart": restart}
    result = trisolve.refine(A, b, M, method=method, **settings)
    return len(result.history) if result.converged else None


def linsolve_steps(A, b, M):
    solver = trisolve.LinearSolver(A, M)
    try:
        solver.solve(b)
    except trisolve.ConvergenceError:
        return None
    return solver.report.steps


def solves(name, A):
    symmetric, b = (A != A.T).nnz == 0, cases.right_hand_side(A)
    build, peer = (trisolve.ic0, cg) if symmetric else (trisolve.ilu0, bicgstab)
    methods = {f"SciPy's {peer.__name__}": partial(scipy_solves, peer)}
    methods |= {"refine's cg": partial(refine_solves, "cg", 30)} if symmetric else {}
    methods |= {f"fgmres, restart {m}": partial(refine_solves, "fgmres", m) for m in (30, 300)}
    methods["linsolve"] = linsolve_steps
    built = {label: build(A, **options) for label, options in OPTIONS.items()}
    return [
        {"case": name, "method": method}
        | {key: count(A, b, M) or "fails" for key, M in built.items()}
        for method, count in methods.items()
    ]


def memory(A):
    rows = []
    for storage in "float64", "float32", "float16":
        info = trisolve.ilu0(A, storage=storage).info
        rows.append(
            {"storage": storage, **{key: info[key] / 1e6 for key in ("bytes", "host_bytes")}}
        )
    return rows


def main(arguments=None):
    parser = report.parser(__doc__)
    parser.add_argument("--max-rows", type=int, default=30_000, help="of a real matrix")
    args = parser.parse_args(arguments)
    small, large = (6, 9) if args.toy else (100, 1000)
    rows = solves(f"Poisson {small}^2", cases.poisson(small, 2))
    for name, path in cases.matrix_files(args.matrices).items():
        if (A := cases.real_matrix(path)) is not None and A.shape[0] <= args.max_rows:
            rows += solves(name, A)
    text = (
        f"`python benchmarks/precision.py{report.option(args)}` on {report.machine()}.\n\n"
        f"Solves with M until every row's error is {RTOL:g}. A method fails if it stagnates, "
        f"breaks down or takes {MOST_SOLVES:,}. `linsolve` has its own defaults."
        f"\n\n{report.table(rows)}\n"
        f"Megabytes in `info` for `ilu0` of Poisson {large}^2, on the CPU.\n\n"
        f"{report.table(memory(cases.poisson(large, 2)))}"
    )
    report.save(args.out, "precision.md", text)
    print(text)


if __name__ == "__main__":
    main()
