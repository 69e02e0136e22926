"""The CUDA back end against cuSPARSE, on the current GPU: single solves, and whole jobs.

Each case runs in a process of its own, so that a hang or a crash costs only the rest of that case.
Time may run out, so the matrices that users bring come first, and the chains last.
"""

import json
import sys
import time
from pathlib import Path

import cases
import report
import scipy.io
from gpu_tables import FAULT, mishaps, record, summarise
from isolation import emulate, isolated

CHAINS = cases.CHAIN_BEHIND, cases.CHAIN  # Each call of cuSPARSE takes seconds on a chain.
SPENT = ": the total time was spent"


def work(emit, args, name, details=False):
    """In a child: measure one case, or the machine if ``name`` is None."""
    if args.emulate:
        emulate()
    import gpu_case
    import gpu_job
    import gpu_machine

    if name is None:
        emit(gpu_machine.describe(args.toy))
    elif name.startswith(cases.JOB):
        if (matrix := cases.whole(name, args.matrices, args.toy)) is not None:
            gpu_job.run(matrix, emit)
    else:
        items = cases.batch_items(args.toy) if name == cases.BATCH else 1
        if (matrix := cases.triangle(name, args.matrices, args.toy)) is not None:
            case = gpu_case.Case(matrix, emit, args.toy, items)
            if name == cases.CHAIN_BEHIND:  # Its only peer is the chain alone.
                case.candidates(case.b) if details else case.own("trisolve", case.build, case.b)
            else:
                case.details() if details else case.headline()


def agenda(args):
    """(name, whether its details are meant) for each process, in turn."""
    files = cases.matrix_files(args.matrices)
    rows = {name: scipy.io.mminfo(path)[0] for name, path in files.items()}
    small = [name for name in files if rows[name] < cases.FEWEST_ROWS]
    brought = [name for name in (*files, *cases.meshes()) if name not in small]
    generated = [name for name in (*cases.generated(), cases.BATCH) if name not in CHAINS]
    first = [*brought, *generated, *(cases.JOB + name for name in brought), *cases.jobs()]
    found = []
    for names in first, [*small, *(cases.JOB + name for name in small), *CHAINS]:
        names = [n for n in names if args.only in n and (n == cases.LARGEST) == args.largest]
        found += [(name, False) for name in names]
        found += [(name, True) for name in names if not name.startswith(cases.JOB)]
    return found


def _earlier(path, machine):
    """Name -> case, for an earlier run of the same code on the same kind of GPU.

    What the total time cut short is run again, so it no longer counts as a time-out.
    """
    earlier = json.loads(path.read_text())
    if any(earlier[key] != machine[key] for key in ("device", "commit")):
        sys.exit(f"{path} is of {earlier['commit']} on {earlier['device']}; leave out --resume.")
    return {
        case["name"]: case | {"stops": [own for own in case["stops"] if not own[2].endswith(SPENT)]}
        for case in earlier["cases"]
    }


def main(arguments=None):
    parser = report.parser(__doc__)
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--largest", action="store_true", help=f"run {cases.LARGEST} instead")
    parser.add_argument("--case-seconds", type=float, default=90)
    parser.add_argument("--total-seconds", type=float, default=420)
    parser.add_argument("--resume", type=Path, help="an earlier JSON to go on from")
    parser.add_argument("--commit", help="what is being measured; by default git is asked")
    parser.add_argument("--emulate", action="store_true", help="the same, without a GPU")
    args = parser.parse_args(arguments)
    args.toy |= args.emulate
    stem = ("toy" if args.toy else "gpu") + "-largest" * args.largest
    deadline = time.monotonic() + args.total_seconds

    machine = next(isolated("spawn", args.total_seconds, work, args, None))
    if "device" not in machine:
        sys.exit(f"No GPU could be measured: {machine}.")
    machine |= {"commit": args.commit or report.commit(), "toy": args.toy}
    print(machine, flush=True)
    found = _earlier(args.resume, machine) if args.resume else {}

    def save():
        results = {**machine, "cases": [*found.values()]}
        report.save(args.out, f"{stem}.json", json.dumps(results, indent=1) + "\n")
        return results

    for name, details in agenda(args):
        part = "details" if details else "set-up"
        if (details and name not in found) or part in found.get(name, {}).get("ended", ()):
            continue
        seconds = deadline - time.monotonic()
        is_short, is_cut = args.largest or seconds < args.case_seconds, False
        seconds = seconds if is_short else args.case_seconds
        reports = isolated("spawn", seconds, work, args, name, details)
        for figures in reports if seconds > 0 else [{"timed_out": "before it began"}]:
            if is_cut := is_short and "timed_out" in figures:
                figures["timed_out"] += SPENT
            record(case := found.setdefault(name, {"name": name, "stops": []}), figures, part)
            save()
        if name in found and not is_cut:  # Another run would get no further.
            found[name].setdefault("ended", []).append(part)
            save()
        if not details and name in found:
            keys = "trisolve_ms", "cusparse_ms", "trisolve, natural", "cusparse, natural"
            print(name, {key: case[key] for key in keys if key in case}, flush=True)
    if not found:
        sys.exit(f"No case has {args.only!r} in its name and a full diagonal.")
    summarise(save(), args.out, stem)
    if failed := [name for name, case in found.items() if FAULT in dict(mishaps(case))]:
        sys.exit(f"trisolve failed in: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
