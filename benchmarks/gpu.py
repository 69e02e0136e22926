"""The CUDA back end against cuSPARSE with its analysis reused, on the current GPU.

Each case runs in a process of its own, so that a hang or a crash costs only the rest of that case.
"""

import argparse
import json
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import cases
import report
from isolation import isolated


def work(emit, args, name, machine):
    """In a child: measure one case, or the machine if ``name`` is None."""
    if args.emulate:
        sys.path.append(str(Path(__file__).parents[1] / "tests"))
        import cusparse_peer
        import emulator

        emulator.install()
        cusparse_peer.library = emulator.cusparse
    import gpu_case
    import gpu_machine

    if name is None:
        emit(gpu_machine.describe(args.toy))
    elif (matrix := cases.triangle(name, args.matrices, args.toy)) is not None:
        gpu_case.Case(matrix, emit, args.toy).run(machine)


def ratios(case):
    def over(own, *peers):
        times = [time for peer in peers if (time := case.get(f"{peer}_ms"))]
        return min(times) / case[f"{own}_ms"] if times and case.get(f"{own}_ms") else None

    blocks = {k: (f"trisolve_{k}", f"cusparse_{k}C", f"cusparse_{k}F") for k in cases.GPU_COLUMNS}
    return {
        "case": case["name"],
        "ms": case["trisolve_ms"],
        "floor ms": case.get("floor_ms"),
        "SpSV": over("trisolve", "cusparse"),
        **{f"SpSM, {k}": over(*keys) for k, keys in blocks.items()},
        "one-shot / cupyx": over("direct", "cupyx"),
        "analysis": over("analysis", "cusparse_analysis"),
        **{name: over(name, "trisolve") for name in ("levels", "bands", *cases.NARROW)},
    }


def own_faults(case):
    """trisolve's measurements that failed, or were under way when the case was stopped."""
    keys = [key for key in case if key.endswith("_error")] + [case.get("running")]
    return [key for key in keys if key and not key.startswith(("cusparse", "cupyx"))]


def summarise(results, folder, stem):
    rows = [ratios(case) for case in results["cases"]]
    faults = [
        f"- {case['name']}, {key}: {value}\n"
        for case in results["cases"]
        for key, value in case.items()
        if key.endswith(("_error", "stopped")) or (key == "running" and value)
    ]
    text = (
        f"`python benchmarks/gpu.py` on {results['device']}. Ratios above 1 favour trisolve; the "
        "last five are against its default.\n\n"
        f"{report.table(report.with_means(rows, list(rows[0])[3:]))}\n{''.join(faults)}"
    )
    report.save(folder, f"{stem}.md", text)
    print(text)
    if find_spec("matplotlib"):
        title = f"Speed over cuSPARSE\n{results['device']}"
        report.plot_ratios(folder / f"{stem}.png", rows, list(rows[0])[3:6], title)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--matrices", type=Path, help="a folder of Matrix Market files")
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--case-seconds", type=float, default=90)
    parser.add_argument("--total-seconds", type=float, default=450)
    parser.add_argument("--toy", action="store_true", help="tiny cases, to try the script")
    parser.add_argument("--emulate", action="store_true", help="the same, without a GPU")
    parser.add_argument("--out", type=Path, default=report.RESULTS)
    args = parser.parse_args(arguments)
    args.toy |= args.emulate
    stem, deadline = "toy" if args.toy else "gpu", time.monotonic() + args.total_seconds

    machine = next(isolated("spawn", args.total_seconds, work, args, None, None))
    if "device" not in machine:
        sys.exit(f"No GPU could be measured: the attempt stopped {machine['stopped']}.")
    print(machine, flush=True)
    results = {**machine, "cases": []}
    for name in [*cases.generated(), *cases.matrix_files(args.matrices)]:
        if args.only not in name:
            continue
        case = {"name": name, "trisolve_ms": None, "cusparse_ms": None}
        seconds = min(args.case_seconds, deadline - time.monotonic())
        reports = isolated("spawn", seconds, work, args, name, machine)
        skipped = [{"stopped": "before it began: the total time was spent"}]
        for figures in reports if seconds > 0 else skipped:
            if case not in results["cases"]:
                results["cases"].append(case)
            case |= figures
            report.save(args.out, f"{stem}.json", json.dumps(results, indent=1) + "\n")
        print(f"{name}: {case['trisolve_ms']} ms, cuSPARSE {case['cusparse_ms']} ms", flush=True)
    if not results["cases"]:
        sys.exit(f"No case has {args.only!r} in its name and a full diagonal.")
    summarise(results, args.out, stem)
    if failed := [case["name"] for case in results["cases"] if own_faults(case)]:
        sys.exit(f"trisolve failed or did not finish in: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
