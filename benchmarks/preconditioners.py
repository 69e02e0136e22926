"""Time to a solution on the CPU: ``linsolve`` with no options, against the best that peers do."""

import os
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import cases
import numpy as np
import report
import sequences
import system_peers
import systems
from isolation import isolated

import trisolve

OWN, LARGE = "linsolve", 20_000
MOST_RUNS, ENOUGH = 15, 0.5  # A contestant runs again until it has taken so many seconds.
PATIENCE, GRACE = 3, 0.1  # A peer gets so many times the best peer's seconds, and then these.
SLOW, FAILS = "slower", "fails"


def repeated(emit, call, is_right):
    """Emit the seconds of each run that gives a right result. Some peers print from C."""
    for stream in 1, 2:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    spent = 0
    for run in range(MOST_RUNS):
        seconds, result = report.timed(call)
        if not is_right(result):
            return
        emit(seconds)
        if (spent := spent + seconds) > ENOUGH * (1 if run else 4):
            return


def seconds_of(call, is_right, limit):
    """The median; or SLOW past the limit; or FAILS. A process's first run is cold, so it goes."""
    found = list(isolated("fork", limit, repeated, call, is_right))
    runs = [each for each in found if isinstance(each, float)]
    if runs:
        return float(np.median(runs[1:] or runs))
    return SLOW if found and "timed_out" in found[-1] else FAILS


def is_time(value):
    return isinstance(value, float)


def race(peers, is_right, limit, in_full=()):
    """Peer -> its best variant's seconds and name. Only those ``in_full`` may fall far behind."""
    found = {}
    for peer, variants in peers.items():
        own = {}
        for name, call in variants.items():
            rivals = [*own.values(), *([] if peer in in_full else (t for t, _ in found.values()))]
            best = min(filter(is_time, rivals), default=limit)
            own[name] = seconds_of(call, is_right, min(limit, PATIENCE * best + GRACE))
            if own[name] == SLOW and peer in in_full:
                break
        timed = [(seconds, name) for name, seconds in own.items() if is_time(seconds)]
        found[peer] = min(timed, default=(SLOW if SLOW in own.values() else FAILS, ""))
    return found


def cell(seconds, variant=""):
    if not is_time(seconds):
        return seconds
    return ", ".join(filter(None, [report.cell(1e3 * seconds), variant]))


def ratio(first, second):
    return first / second if is_time(first) and is_time(second) else None


def best_of(found):
    return min(filter(is_time, (seconds for seconds, _ in found.values())), default=None)


def set_up_share(A, limit):
    """The time of ``preconditioner(A)`` over that of its own recipe."""

    def both(emit):
        recipe = trisolve.preconditioner(A).info["recipe"]
        calls = partial(trisolve.preconditioner, A), partial(eval, recipe, globals(), {"A": A})
        rounds = [[report.timed(call)[0] for call in calls] for _ in range(3 if A.nnz < 4e6 else 1)]
        emit(float(np.divide(*np.median(rounds, axis=0))))

    def quietly(emit):
        with suppress(np.linalg.LinAlgError):
            both(emit)

    return next(filter(is_time, isolated("fork", 3 * limit, quietly)), None)


def one_system(system, package, limit):
    """A row of times, and one of ratios."""
    A, b, is_right = system.A, system.b, system.is_solved_by
    own = seconds_of(partial(trisolve.linsolve, A, b), is_right, 4 * limit)
    peers = race(system_peers.contestants(system, package), is_right, limit, in_full=["splu"])
    cholmod = None
    if system.cholesky:
        cholmod = seconds_of(partial(system_peers.by_cholmod, system), is_right, limit)
    times = {"rows": len(b), OWN: cell(own), **{peer: cell(*peers[peer]) for peer in peers}}
    splu = limit if peers["splu"][0] == SLOW else peers["splu"][0]
    ratios = {
        "time over the best peer's": ratio(own, best_of(peers | {"CHOLMOD": (cholmod, "")})),
        f"speed over splu, from {LARGE:,} rows": ratio(splu, own) if len(b) >= LARGE else None,
        "speed over CHOLMOD": ratio(cholmod, own),
        "preconditioner(A) over its recipe": set_up_share(A, limit),
    }
    return times | {"CHOLMOD": cell(cholmod)}, ratios


def one_sequence(listed, limit):
    def is_right(xs):
        found = (systems.residual(A, x, b) for (A, b), x in zip(listed, xs, strict=True))
        return all(each <= systems.MOST_RESIDUAL for each in found)

    def whole(way):
        return lambda: list(way(listed))

    rules = {r: {v: whole(way) for v, way in own.items()} for r, own in sequences.RULES.items()}
    own, found = (
        seconds_of(whole(sequences.by_ladder), is_right, limit),
        race(rules, is_right, limit),
    )
    row = {"rows": len(listed[0][1]), "solves": len(listed), "LinearSolver": cell(own)}
    row |= {rule: cell(*each) for rule, each in found.items()}
    return row | {"time over the best rule's": ratio(own, best_of(found))}


def load_kernels(package):
    """Children then find them loaded."""
    matrices = [build() for build in systems.builders(None, toy=True).values()]
    plane = cases.poisson(60, 2)
    matrices += [plane, plane * (1 + 0j), plane * (1 + 1j), cases.convection(20)]
    for A in [*matrices, cases.poisson(60, 3), cases.convection(50)]:
        b = cases.right_hand_side(A)
        for build in trisolve.preconditioner, package.preconditioner, package.ic0, package.ilu0:
            with suppress(np.linalg.LinAlgError):
                (M := build(A)) @ b
                if build is trisolve.preconditioner:
                    trisolve.linsolve(A, b, M.with_values(A))
        trisolve.linsolve(A, b)


def main(arguments=None):
    parser = report.parser(__doc__)
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--limit", type=float, default=8.0, help="seconds for each contestant")
    parser.add_argument("--other", type=Path, help=f"a checkout in place of {system_peers.RELEASE}")
    args, times, ratios, loops = parser.parse_args(arguments), [], [], []
    warnings.simplefilter("ignore")
    load_kernels(package := system_peers.released(args.other))
    for name, build in systems.builders(args.matrices, args.toy).items():
        if args.only in name:
            rows = one_system(systems.System(build()), package, args.limit)
            for table, row in zip((times, ratios), rows, strict=True):
                table.append({"case": name, **row})
                print(report.table(table[-1:]).splitlines()[-1], flush=True)
    for name, build in sequences.builders(args.toy).items():
        if args.only in name:
            loops.append({"case": name, **one_sequence(build(), 2 * args.limit)})
    text = f"`python benchmarks/preconditioners.py{report.option(args)}` on {report.machine()}.\n"
    if times:
        columns, sides = list(ratios[0])[1:], list(times[0])[2:]
        worst = {c: max((row[c] or 0 for row in ratios), default=None) for c in columns[::3]}
        failures = {side: sum(row[side] == FAILS for row in times) for side in sides}
        text += (
            "\nRatios of the times to a solution. A `splu` that is "
            f"stopped counts as {args.limit:g} s, so the speed over it is a lower bound.\n\n"
            f"{report.table([*report.with_means(ratios, columns), {'case': '**worst**', **worst}])}"
            f"\nMilliseconds to a relative residual of {systems.RTOL:g}, set-up included, and the "
            "peer's fastest variant. The first three peers are SciPy's solvers, with the "
            f"`preconditioner(A)` and the `ic0` or `ilu0` of {system_peers.RELEASE}, and with the "
            "diagonal. One that is *slower* was stopped at three times the best peer's time, or at "
            f"{args.limit:g} s, as `splu` and CHOLMOD were. To fail is to raise or to miss ten "
            f"times that residual.\n\n"
            f"{report.table([*times, {'case': '**failures**', **failures}])}"
        )
    if loops:
        text += (
            "\nMilliseconds for a whole sequence. Beside `splu`, the rules give `linsolve` the "
            "`preconditioner(A)` of each matrix, the first one's `with_values`, or the first one."
            f"\n\n{report.table(loops)}"
        )
    report.save(args.out, "preconditioners.md", text)
    print(f"\n{text}")


if __name__ == "__main__":
    main()
