"""Preconditioners on the CPU: time to solution against ilupp, and each part against PETSc.

PETSc comes from conda-forge, as petsc4py; without it, its table is left out.
"""

from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from itertools import product

import numpy as np
import report
import settings
import systems
from isolation import isolated

TURNS, LONG_RUN = 3, 2  # One run will do for a peer of SciPy that takes more seconds than this.
PATIENCE, GRACE = 1.5, 0.5  # A search waits for this many times the best time so far, plus these s.
SAME_FACTORS = (0, None), (2, "rcm")


def solve(emit, system, set_up, runs):
    """Emit the seconds and steps of a few runs that reach the tolerance."""
    spent = 0
    with suppress(RuntimeError, np.linalg.LinAlgError):  # A factorisation that breaks down.
        for _ in range(runs):
            setting_up, arguments = report.timed(set_up)
            solving, steps = report.timed(partial(system.steps, *arguments, most=10**6))
            if steps is None:
                return
            emit({"set-up": setting_up, "total": setting_up + solving, "steps": steps})
            if (spent := spent + setting_up + solving) > 0.5:
                return


def runs_of(system, set_up, limit, runs):
    return [run for run in isolated("fork", limit, solve, system, set_up, runs) if "total" in run]


def search(system, choices, limit):
    """The fastest run of each setting that finishes in time."""
    found = {}
    for name, set_up in choices.items():
        if runs := runs_of(system, set_up, limit, 3):
            found[name] = min(runs, key=lambda run: run["total"])
            limit = min(limit, PATIENCE * found[name]["total"] + GRACE)
    return found


def to_solution(system, limit):
    """Two rows: the contestants, each with its best setting; and all of trisolve's settings."""
    own, theirs = settings.own(system), settings.of_ilupp(system)
    searched = {"trisolve": search(system, own, limit)}
    alone = {name: set_up for name, set_up in theirs.items() if "rcm" not in name}
    found = searched["ilupp"] = search(system, alone, limit)
    patience = min([limit, *(PATIENCE * run["total"] + GRACE for run in found.values())])
    ordered = {name: set_up for name, set_up in theirs.items() if name not in alone}
    searched["ilupp, RCM allowed"] = found | search(system, ordered, patience)
    best = {
        side: min(found, key=lambda name: found[name]["total"])
        for side, found in searched.items()
        if found
    }
    entries = {side: (own | theirs)[name] for side, name in best.items()} | settings.of_scipy(
        system
    )
    # The winners are measured afresh, so that none keeps the luck that it won by, and in turns.
    runs = {name: [] for name in (*searched, "none", "spilu")}
    for turn, name in product(range(TURNS), entries):
        if turn == 0 or (runs[name] and (name in best or runs[name][0]["total"] < LONG_RUN)):
            runs[name] += runs_of(system, entries[name], limit, 7)
    row, totals = dict.fromkeys(runs, "fails"), {}
    for name in filter(runs.get, runs):
        set_up, totals[name] = (
            float(np.median([run[key] for run in runs[name]])) for key in ("set-up", "total")
        )
        row[name] = f"{report.cell(1e3 * totals[name])} ({report.cell(1e3 * set_up)})"
        row[name] += f", {best[name]}" if name in best else ""
    for peer in list(runs)[1:]:
        both = {peer, "trisolve"} <= {*totals}
        row[f"over {peer}"] = totals[peer] / totals["trisolve"] if both else None
    each = dict.fromkeys(own)
    for name, run in searched["trisolve"].items():
        ratio = run["total"] / searched["trisolve"][best["trisolve"]]["total"]
        each[name] = f"{ratio:.1f} ({run['steps']})"
    return row, each


def against_petsc(emit, system, fill, ordering):
    """Both get the same permutation, and the matrix as trisolve had to shift it.

    This runs in a child too, since a process that has started MPI should not fork.
    """
    import petsc_peer

    first = system.builder(system.A, fill, ordering=ordering)
    A, order = system.shifted(first.shift), ordering and np.argsort(first.perm_c)
    M = system.builder(A, fill, ordering=order).with_values(A)
    peer = petsc_peer.Preconditioner(A, system.cholesky, fill, order)
    row = {"fill": fill, "ordering": ordering, "shift": first.shift or None}
    row |= {"steps": system.steps(M) or "fails", "PETSc's steps": system.steps(peer) or "fails"}
    pairs = {
        "refactorisation time": (partial(M.with_values, A), peer.refactorise),
        "application speed": (peer.apply_again, partial(M.matvec, system.b)),
    }
    for column, calls in pairs.items():
        times = report.interleaved(dict(enumerate(calls)), seconds=1, rounds=7)
        row[column] = times[0] / times[1]
    emit(row)


def main(arguments=None):
    parser = report.parser(__doc__)
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--limit", type=float, default=30, help="seconds for each contestant")
    args = parser.parse_args(arguments)
    for toy in systems.builders(None, toy=True).values():  # Children then find the kernels loaded.
        for set_up in settings.own(systems.System(toy())).values():
            with suppress(np.linalg.LinAlgError):
                (M,) = set_up()
                M @ np.ones(M.shape[0])
    totals, choices, parts = [], [], []
    for name, build in systems.builders(args.matrices, args.toy).items():
        if args.only not in name or (A := build()) is None:
            continue
        system = systems.System(A)
        for table, row in zip((totals, choices), to_solution(system, args.limit), strict=True):
            table.append({"case": name, **row})
        print(report.table(totals[-1:]).splitlines()[-1], flush=True)
        for setting in SAME_FACTORS if find_spec("petsc4py") else ():
            (row,) = isolated("fork", 20 * args.limit, against_petsc, system, *setting)
            parts.append({"case": name, **row})
    columns = list(totals[0])
    failures = {name: sum(row[name] == "fails" for row in totals) for name in columns[1:6]}
    totals = [*report.with_means(totals, columns[6:]), {"case": "**failures**", **failures}]
    text = (
        f"`python benchmarks/preconditioners.py{report.option(args)}` on {report.machine()}.\n\n"
        f"Milliseconds to a relative residual of {systems.RTOL:g}, with the set-up among them in "
        "brackets, and the best setting; then trisolve's speed over each peer, where both finish. "
        f"To fail is to raise, to miss that residual or to take {args.limit:g} s. A setting of "
        "trisolve is a level of fill; `mod` is `modified=0.99`, and `colour` is "
        f'`ordering="multicolor"`.\n\n{report.table(totals)}\n'
        "Each setting's time over that of the best, and its steps. A dash failed, or took over "
        f"{PATIENCE} times as long as an earlier one plus {GRACE} s.\n\n{report.table(choices)}"
    )
    if parts:
        text += (
            f"\nThe same factors in PETSc: steps, of at most {systems.MOST_STEPS:,}; the time of "
            "`with_values` over PETSc's numeric step; and the speed of `M @ b` over `PCApply`.\n\n"
            f"{report.table(report.with_means(parts, list(parts[0])[-2:]))}"
        )
    report.save(args.out, "preconditioners.md", text)
    print(f"\n{text}")


if __name__ == "__main__":
    main()
