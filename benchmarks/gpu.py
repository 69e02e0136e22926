"""The CUDA back end against cuSPARSE, on the current GPU: single solves, and whole jobs.

Each case runs in a process of its own, so that a hang or a crash costs only the rest of that case.
Time may run out, so the cases go by what they teach, and the triangles' details come last.
"""

import json
import sys
import time
from pathlib import Path

import cases
import report
from gpu_tables import FAULT, mishaps, summarise
from isolation import isolated

# Hops and bulk at once, the job, hops alone, bulk alone, chains, and a job that has to converge.
FIRST = (
    "3-D 7-point 100^3",
    f"{cases.JOB}3-D 7-point 100^3",
    "2-D 5-point 1000^2",
    "red-black 1000^2",
    "L of splu 300^2",
    f"{cases.JOB}3-D convection 100^3",
    "G3_circuit",
    f"{cases.JOB}G3_circuit",
)
LAST = "bidiagonal 10^6"  # Each call of cuSPARSE takes seconds.


def work(emit, args, name, details=False):
    """In a child: measure one case, or the machine if ``name`` is None."""
    if args.emulate:
        sys.path.append(str(Path(__file__).parents[1] / "tests"))
        import cusparse_peer
        import emulator

        emulator.install()
        cusparse_peer.library = emulator.cusparse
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
            case.details() if details else case.headline()


def agenda(args):
    """(name, whether its details are meant) for each process, in turn."""
    files = cases.matrix_files(args.matrices)
    names = [
        *cases.generated(),
        cases.BATCH,
        *cases.jobs(),
        *files,
        *(cases.JOB + f for f in files),
    ]
    names = [n for n in names if args.only in n and (n == cases.LARGEST) == args.largest]
    names.sort(key=lambda name: FIRST.index(name) if name in FIRST else len(FIRST) + (name == LAST))
    details = [(name, True) for name in names if not name.startswith(cases.JOB)]
    return [(name, False) for name in names] + details


def main(arguments=None):
    parser = report.parser(__doc__)
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--largest", action="store_true", help=f"run {cases.LARGEST} instead")
    parser.add_argument("--case-seconds", type=float, default=90)
    parser.add_argument("--total-seconds", type=float, default=420)
    parser.add_argument("--emulate", action="store_true", help="the same, without a GPU")
    args = parser.parse_args(arguments)
    args.toy |= args.emulate
    stem = ("toy" if args.toy else "gpu") + "-largest" * args.largest
    deadline = time.monotonic() + args.total_seconds

    machine = next(isolated("spawn", args.total_seconds, work, args, None))
    if "device" not in machine:
        sys.exit(f"No GPU could be measured: {machine}.")
    print(machine, flush=True)
    found = {}
    for name, details in agenda(args):
        if details and name not in found:
            continue
        part = "details" if details else "set-up"
        seconds = deadline - time.monotonic()
        seconds = seconds if args.largest else min(args.case_seconds, seconds)
        reports = isolated("spawn", seconds, work, args, name, details)
        skipped = [{"timed_out": "before it began: the total time was spent"}]
        for figures in reports if seconds > 0 else skipped:
            case = found.setdefault(name, {"name": name, "stops": []})
            for what in figures.keys() & {"crashed", "timed_out"}:
                case["stops"].append((case.pop("running", None) or part, what, figures.pop(what)))
            case |= figures
            results = {**machine, "cases": [*found.values()]}
            report.save(args.out, f"{stem}.json", json.dumps(results, indent=1) + "\n")
        if not details and name in found:
            keys = "trisolve_ms", "cusparse_ms", "trisolve, natural", "cusparse, natural"
            print(name, {key: case[key] for key in keys if key in case}, flush=True)
    if not found:
        sys.exit(f"No case has {args.only!r} in its name and a full diagonal.")
    summarise(results, args.out, stem)
    if failed := [name for name, case in found.items() if FAULT in dict(mishaps(case))]:
        sys.exit(f"trisolve failed in: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
