"""Time to a solution on the CPU: ``preconditioner(A)`` and the best settings, against peers."""

import os
import warnings
from contextlib import suppress
from functools import partial
from itertools import product

import cases
import numpy as np
import report
import settings
import systems
from isolation import isolated
from scipy.sparse.csgraph import structural_rank

import trisolve

TURNS, LONG_RUN = 3, 2  # One run will do for another library that takes more seconds than this.
GRACE = 0.1  # A search waits for some times the best time so far, plus these seconds.
CHOSEN, BEST, ONE, ILUPP = "preconditioner(A)", "best setting", "ilupp, one setting", "ilupp's best"
# Each side's settings, and how many times the best time a search among them waits.
SIDES = {
    CHOSEN: (settings.chosen, 1),
    BEST: (settings.own, 1.3),
    ILUPP: (settings.of_ilupp, 3),
    "spilu": (settings.of_spilu, 1),
    "PyAMG": (settings.of_pyamg, 1.3),
    "splu": (settings.of_splu, 1.3),
    "none": (settings.of_none, 1),
}


def solve(emit, system, set_up, runs, seconds):
    """Emit the seconds and steps of a few runs that reach the tolerance."""
    spent = 0
    for stream in 1, 2:  # Some peers print from C.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    for _ in range(runs):
        setting_up, arguments = report.timed(set_up)
        solving, steps = report.timed(partial(system.steps, *arguments))
        if steps is None:
            return
        emit({"set-up": setting_up, "total": setting_up + solving, "steps": steps})
        if (spent := spent + setting_up + solving) > seconds:
            return


def runs_of(system, set_up, limit, runs, seconds=0.3):
    """An error or a crash gives none."""
    found = isolated("fork", limit, solve, system, set_up, runs, seconds)
    return [run for run in found if "total" in run]


def search(system, choices, patience, waits):
    """The least time of each setting that finishes in time. A later wait is for when none has."""
    found = {}
    for longest in waits:
        for name, set_up in choices.items():
            wait = min(longest, patience * min(found.values(), default=longest) + GRACE)
            if runs := runs_of(system, set_up, wait, 5, seconds=0.1):
                found[name] = min(run["total"] for run in runs)
        if found:
            break
    return found


def one_setting(searches):
    """The one that finishes the most cases, and then the fastest. It cannot know a shift."""
    names = sorted({name for found in searches for name in found if "shifted" not in name})

    def cost(name):
        ratios = [found[name] / min(found.values()) for found in searches if name in found]
        return -len(ratios), report.geometric_mean(ratios)

    return min(names, key=cost, default=None)


def measured(system, entries, limit):
    """Side -> its median run, or None.

    The winners are measured afresh, so that none keeps the luck that it won by, and in turns.
    """
    runs = {side: [] for side in entries}
    for turn, (side, set_up) in product(range(TURNS), entries.items()):
        is_close = side in (CHOSEN, BEST, ONE, ILUPP)
        if set_up and (
            turn == 0 or (runs[side] and (is_close or runs[side][0]["total"] < LONG_RUN))
        ):
            runs[side] += runs_of(system, set_up, limit, 15)
    ranked = {side: sorted(own, key=lambda run: run["total"]) for side, own in runs.items()}
    return {side: own[len(own) // 2] if own else None for side, own in ranked.items()}


def cell(run, setting):
    if run is None:
        return "fails"
    text = f"{report.cell(1e3 * run['total'])} ({report.cell(1e3 * run['set-up'])})"
    return ", ".join(filter(None, [text, f"{run['steps']} steps", setting]))


def ratios_of(runs):
    pairs = {"time over the best setting's": (CHOSEN, BEST)}
    pairs |= {f"speed over {peer}": (peer, CHOSEN) for peer in (ONE, *list(SIDES)[3:])}
    pairs[f"the best setting's speed over {ILUPP}"] = ILUPP, BEST
    return {
        column: runs[a]["total"] / runs[b]["total"] if runs[a] and runs[b] else None
        for column, (a, b) in pairs.items()
    }


def load_kernels():
    """Children then find them loaded."""
    for toy in systems.builders(None, toy=True).values():
        system = systems.System(toy())
        for set_up in (settings.own(system) | settings.chosen(system)).values():
            with suppress(np.linalg.LinAlgError):
                (M,) = set_up()
                M @ system.b
    trisolve.ic0(cases.poisson(80, 3)) @ np.ones(80**3)  # Those of large plans.


def main(arguments=None):
    parser = report.parser(__doc__)
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--limit", type=float, default=30, help="seconds for each contestant")
    args, found, singular = parser.parse_args(arguments), {}, []
    warnings.simplefilter("ignore")
    load_kernels()
    for name, build in systems.builders(args.matrices, args.toy).items():
        if args.only not in name or (A := build()) is None:
            continue
        if structural_rank(A != 0) < A.shape[0]:
            singular.append(name)
            continue
        system, searches = systems.System(A), {}
        usual = search(system, settings.chosen(system), 1, [args.limit]).get("", args.limit)
        for side, (choices, patience) in SIDES.items():
            own, soon = choices(system), min((2 if side == BEST else 8) * usual + GRACE, args.limit)
            times = search(system, own, patience, [soon, args.limit]) if len(own) > 1 else {"": 0}
            searches[side] = own, times
        found[name] = system, searches
        print("searched", name, flush=True)

    ones = {
        kind: one_setting(
            [own[ILUPP][1] for system, own in found.values() if system.cholesky == kind]
        )
        for kind in (True, False)
    }
    times, ratios = [], []
    for name, (system, searches) in found.items():
        best = {side: min(own, key=own.get, default=None) for side, (_, own) in searches.items()}
        entries = {side: searches[side][0].get(setting) for side, setting in best.items()}
        best[ONE] = ones[system.cholesky]
        entries[ONE] = searches[ILUPP][0].get(best[ONE])
        runs = measured(system, entries, args.limit)
        best[CHOSEN] = runs[CHOSEN] and trisolve.preconditioner(system.A).info["recipe"][9:]
        times.append({"case": name, **{side: cell(runs[side], best[side]) for side in runs}})
        ratios.append({"case": name, **ratios_of(runs)})
        print(report.table(times[-1:]).splitlines()[-1], flush=True)
    failures = {side: sum(row[side] == "fails" for row in times) for side in list(times[0])[1:]}
    text = (
        f"`python benchmarks/preconditioners.py{report.option(args)}` on {report.machine()}.\n\n"
        "Ratios of the times to a solution, where both sides finish. All but the last are those of "
        f"`preconditioner(A)`.\n\n{report.table(report.with_means(ratios, list(ratios[0])[1:]))}\n"
        f"Milliseconds to a relative residual of {systems.RTOL:g}, with the set-up among them in "
        "brackets; the steps; and the setting. To fail is to raise, to miss that residual or to "
        f"take {args.limit:g} s or {systems.MOST_STEPS:,} steps. `mod` is `modified=0.99`, `match` "
        'is `matching=True`, and `colour` is `ordering="multicolor"`. ilupp has one setting for '
        "`cg` and one for `gmres`.\n\n"
        f"{report.table([*times, {'case': '**failures**', **failures}])}"
    )
    text += f"\nLeft out as structurally singular: {', '.join(singular)}.\n" * bool(singular)
    report.save(args.out, "preconditioners.md", text)
    print(f"\n{text}")


if __name__ == "__main__":
    main()
