"""``linsolve`` against SciPy's and PETSc's loops, with the same factors and from 1,000 rows up.

PETSc comes from conda-forge, as petsc4py; without it, its column is left out. Set
OPENBLAS_NUM_THREADS=1, as the manual advises for SciPy's solvers.
"""

import os
from functools import partial
from importlib.util import find_spec

import cases
import finite_elements
import numpy as np
import report
import systems
from isolation import isolated
from scipy.sparse.linalg import cg, gmres
from systems import MOST_RESIDUAL, MOST_STEPS, RESTART, RTOL, residual

import trisolve

LIMIT = 900  # Seconds for each case.
SCIPY, PETSC, ALONE = "over SciPy", "over PETSc", "the same, on one thread"
PER_STEP = {SCIPY: ("SciPy's", "a step, over SciPy's"), PETSC: ("PETSc's", "a step, over PETSc's")}
RATIOS = SCIPY, PETSC, ALONE, *(title for _, title in PER_STEP.values())


def builders(folder, toy):
    found = {}
    for side, dimensions in (32, 2), (100, 2), (300, 2), (10, 3), (22, 3), (46, 3), (100, 3):
        own = min(side, 6) if toy else side
        found[f"Poisson {side}^{dimensions}"] = partial(cases.poisson, own, dimensions)
    for side in 10, 22, 46, 100:
        found[f"convection {side}^3"] = partial(cases.convection, min(side, 6) if toy else side)
    found |= finite_elements.problems(toy)
    for name, path in cases.matrix_files(folder).items():
        found[name] = partial(cases.real_matrix, path, 1000)
    return found


def scipy_solve(system, M, steps=None):
    """With ``steps``, it counts them there."""
    counted = {} if steps is None else {"callback": lambda _: steps.append(None)}
    if system.cholesky:
        return cg(system.A, system.b, M=M, rtol=RTOL, maxiter=MOST_STEPS, **counted)[0]
    settings = {"restart": RESTART, "maxiter": MOST_STEPS // RESTART, "callback_type": "pr_norm"}
    return gmres(system.A, system.b, M=M, rtol=RTOL, **settings, **counted)[0]


def compare(emit, system, seconds):
    """In a child, since a process that has started MPI should not fork."""
    A, b, method = system.A, system.b, "cg" if system.cholesky else "gmres"
    try:
        M = system.builder(A)
    except np.linalg.LinAlgError:  # No loop gets factors.
        return
    S, row = trisolve.LinearSolver(A, M, maxiter=MOST_STEPS), {"rows": len(b), "method": method}
    calls = {"linsolve": partial(trisolve.linsolve, A, b, M)}
    try:
        assert residual(A, S.solve(b), b) <= RTOL
        row["steps"] = S.report.steps
    except trisolve.ConvergenceError:
        row["steps"] = "fails"
    row |= {"SciPy's": "fails", "PETSc's": None, "ms": None} | dict.fromkeys(RATIOS)
    with np.errstate(all="ignore"):
        if residual(A, scipy_solve(system, M, steps := []), b) <= MOST_RESIDUAL:
            row["SciPy's"], calls[SCIPY] = len(steps), partial(scipy_solve, system, M)
    if find_spec("petsc4py"):
        import petsc_peer

        peer = petsc_peer.Preconditioner(A, system.cholesky, 0, None, M.shift or 0)
        x, steps = (solve := peer.solver(method, RTOL, RESTART, MOST_STEPS))(b)
        row["PETSc's"] = steps if residual(A, x, b) <= MOST_RESIDUAL else "fails"
        if row["PETSc's"] != "fails":
            alone = trisolve.LinearSolver(A, system.builder(A, threads=1))
            calls |= {PETSC: partial(solve, b), "S": partial(S.solve, b)}
            calls[ALONE] = partial(alone.solve, b)
    if row["steps"] != "fails":
        times = report.interleaved(calls, seconds, rounds=3)
        row["ms"] = 1e3 * times["linsolve"]
        pairs = {SCIPY: (SCIPY, "linsolve"), PETSC: (PETSC, "S"), ALONE: (PETSC, ALONE)}
        row |= {
            key: times[peer] / times[own] for key, (peer, own) in pairs.items() if peer in times
        }
        for key, (steps, title) in PER_STEP.items():
            row[title] = row[key] and row[key] * row["steps"] / row[steps]
    emit(row)


def main(arguments=None):
    parser = report.parser(__doc__)
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    args, rows = parser.parse_args(arguments), []
    for name, build in builders(args.matrices, args.toy).items():
        if args.only in name and (A := build()) is not None:
            for row in isolated("fork", LIMIT, compare, systems.System(A), 0.01 if args.toy else 1):
                rows.append({"case": name, **row})
                print(report.table(rows[-1:]).splitlines()[-1], flush=True)
    blas = os.environ.get("OPENBLAS_NUM_THREADS")
    text = (
        f"`{f'OPENBLAS_NUM_THREADS={blas} ' * bool(blas)}python benchmarks/loops.py"
        f"{report.option(args)}` on {report.machine()}.\n\n"
        f"IC(0) or ILU(0), to {RTOL:g}, in at most {MOST_STEPS:,} steps; the peers' gmres restarts "
        f"after {RESTART}. No side pays for the factors. Against SciPy, `linsolve` pays for "
        "reading A. Against PETSc, which runs on one core, both are set up beforehand. The "
        "peers stop on the 2-norm alone, so `linsolve` may take more steps.\n\n"
        f"{report.table(report.with_means(rows, RATIOS))}"
    )
    report.save(args.out, "loops.md", text)
    print(text)


if __name__ == "__main__":
    main()
