"""Set-up and time to solution with IC(0) or ILU(0), against none, ``spilu`` and ilupp, on the CPU.

A symmetric matrix gets IC(0) and cg, any other ILU(0) and gmres(30). ``spilu`` is never symmetric,
so it always gets gmres. ilupp has no shift, and is given the matrix that trisolve shifted.
"""

from functools import partial
from itertools import product

import cases
import ilupp
import numpy as np
import report
import scipy.sparse as sp
from isolation import isolated
from scipy.sparse.linalg import LinearOperator, cg, gmres, spilu

import trisolve

RTOL, TURNS = 1e-8, 3
PEERS = "none", "spilu", "ilupp"
restarted = partial(gmres, restart=30)


def contestants(A):
    """Name -> (set-up, Krylov method)."""
    symmetric = (A != A.T).nnz == 0
    own, method = (trisolve.ic0, cg) if symmetric else (trisolve.ilu0, restarted)
    peer = ilupp.IChol0Preconditioner if symmetric else ilupp.ILU0Preconditioner
    shifted = sp.csr_matrix(cases.tidy(A + (own(A).shift or 0) * sp.diags_array(A.diagonal())))
    return {
        "trisolve": (partial(own, A), method),
        "none": (lambda: None, method),
        "spilu": (lambda: LinearOperator(A.shape, spilu(A.tocsc()).solve, dtype=float), restarted),
        "ilupp": (partial(peer, shifted), method),
    }


def solve(emit, A, b, set_up, method):
    """Emit the seconds of each of a few runs that reach the tolerance."""
    spent = 0
    for _ in range(7):
        setting_up, M = report.timed(set_up)
        solving, (x, _) = report.timed(partial(method, A, b, M=M, rtol=RTOL, maxiter=10**6))
        # The residual that cg updates drifts from the true one.
        if not np.linalg.norm(b - A @ x) <= 10 * RTOL * np.linalg.norm(b):
            return
        emit({"set-up": setting_up, "total": setting_up + solving})
        if (spent := spent + setting_up + solving) > 1:
            return


def measure(A, limit):
    """The row of the table, and each peer's time over trisolve's; a failure has no time."""
    b, entries, row, totals = cases.right_hand_side(A), contestants(A), {}, {}
    applications = {name: partial(entries[name][0]().matvec, b) for name in ("trisolve", "ilupp")}
    times = report.interleaved(applications, seconds=1, rounds=21)
    found = {name: [] for name in entries}
    for turn, name in product(range(TURNS), entries):  # In turns, so that all meet the same noise.
        if turn == 0 or found[name]:
            reports = isolated("fork", limit, solve, A, b, *entries[name])
            found[name] += [run for run in reports if "total" in run]
    for name, runs in found.items():
        row[name] = "fails"
        if runs:
            set_up, totals[name] = (
                float(np.median([run[key] for run in runs])) for key in ("set-up", "total")
            )
            row[name] = f"{report.cell(1e3 * totals[name])} ({report.cell(1e3 * set_up)})"
    ratios = {
        f"over {name}": totals[name] / totals["trisolve"]
        if {name, "trisolve"} <= {*totals}
        else None
        for name in PEERS
    }
    return row | ratios | {"one application over ilupp": times["ilupp"] / times["trisolve"]}


def main(arguments=None):
    parser = report.parser(__doc__)
    parser.add_argument("--limit", type=float, default=40, help="seconds for each contestant")
    args = parser.parse_args(arguments)
    builders = {"Poisson 100^3": partial(cases.poisson, 6 if args.toy else 100, 3)}
    for name, path in cases.matrix_files(args.matrices).items():
        builders[name] = partial(cases.real_matrix, path)
    rows = []
    for name, build in builders.items():
        if (A := build()) is not None:
            rows.append({"case": name, **measure(A, args.limit)})
            print(report.table(rows[-1:]).splitlines()[-1], flush=True)
    failures = {name: sum(row[name] == "fails" for row in rows) for name in ("trisolve", *PEERS)}
    table = [*report.with_means(rows, list(rows[0])[5:]), {"case": "**failures**", **failures}]
    text = (
        f"`python benchmarks/preconditioners.py{report.option(args)}` on {report.machine()}.\n"
        f"Milliseconds to a relative residual of {RTOL:g}, with the set-up among them in brackets, "
        "and then trisolve's speed over each peer, where both finish. To fail is to raise, to miss "
        f"that residual or to take {args.limit:g} s.\n\n{report.table(table)}"
    )
    report.save(args.out, "preconditioners.md", text)
    print(f"\n{text}")


if __name__ == "__main__":
    main()
