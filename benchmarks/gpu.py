"""The CUDA back end against cuSPARSE with its analysis reused, on the current GPU.

Each case runs in a process of its own, so that a hang or a crash costs only the rest of that case.
"""

import json
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import cases
import report
from isolation import isolated

FAULT, PEER_FAULT, TIME_OUT = "Faults of trisolve", "Faults of a peer", "Time-outs"


def work(emit, args, name):
    """In a child: measure one case, or the machine if ``name`` is None."""
    if args.emulate:
        sys.path.append(str(Path(__file__).parents[1] / "tests"))
        import cusparse_peer
        import emulator

        emulator.install()
        cusparse_peer.library = emulator.cusparse
    import gpu_case
    import gpu_cg
    import gpu_machine

    if name is None:
        emit(gpu_machine.describe(args.toy))
    elif name in cases.for_cg():
        gpu_cg.CgCase(cases.for_cg(args.toy)[name](), emit, args.toy).run()
    elif (matrix := cases.triangle(name, args.matrices, args.toy)) is not None:
        gpu_case.Case(matrix, emit, args.toy).run()


def ratios(case, machine):
    def over(own, *peers):
        times = [time for peer in peers if (time := case.get(f"{peer}_ms"))]
        return min(times) / case[f"{own}_ms"] if times and case.get(f"{own}_ms") else None

    blocks = {k: (f"trisolve_{k}", f"cusparse_{k}C", f"cusparse_{k}F") for k in cases.GPU_COLUMNS}
    streamed = case.get("bytes", 0) + 2 * 8 * case.get("rows", 0)  # The plan, b and x.
    return {
        "case": case["name"],
        "ms": case["trisolve_ms"],
        "streaming ms": streamed / machine["copy_gb_s"] / 1e6 or None,
        "SpSV": over("trisolve", "cusparse"),
        **{f"SpSM, {k}": over(*keys) for k, keys in blocks.items()},
        "SpSV, back to back": over("trisolve_back_to_back", "cusparse_back_to_back"),
        "SpSV, new values": over("pattern", "cusparse_update"),
        "one-shot / cupyx": over("direct", "cupyx"),
        "analysis": over("analysis", "cusparse_analysis"),
        **{name: over(name, "trisolve") for name in cases.NARROW},
    }


def cg_rows(case):
    for name in cases.GPU_ORDERINGS:
        own, peer = (case.get(f"{side}_{name}_ms") for side in ("trisolve", "cusparse"))
        yield {
            "case": case["name"],
            "ordering": name,
            "levels": case.get(f"{name}_levels"),
            "steps": case.get(f"trisolve_{name}_steps"),
            "steps with SpSV": case.get(f"cusparse_{name}_steps"),
            "ms": own,
            "SpSV": own and peer and peer / own,
        }


def mishaps(case):
    """(kind, description) for all that went wrong. A crash is ours unless a peer was running."""

    def blame(key):
        return PEER_FAULT if key.startswith(("cusparse", "cupyx")) else FAULT

    running = case.get("running") or "set-up"
    for key, why in case.items():
        if key.endswith("_error"):
            yield blame(key), f"{case['name']}, {key.removesuffix('_error')}: {why}"
        elif key in ("crashed", "timed_out"):
            kind = blame(running) if key == "crashed" else TIME_OUT
            yield kind, f"{case['name']}, {running}: {key.replace('_', ' ')} {why}"


def summarise(results, folder, stem):
    whole = [case for case in results["cases"] if case["name"] in cases.for_cg()]
    rows = [ratios(case, results) for case in results["cases"] if case not in whole]
    candidates = [
        {"case": case["name"], **figures, "over predicted": figures["ms"] / figures["predicted ms"]}
        for case in results["cases"]
        for key, figures in case.items()
        if key.startswith("candidate ")
    ]
    text = f"`python benchmarks/gpu.py` on {results['device']}. Ratios above 1 favour trisolve.\n"
    if rows:
        text += "\nTriangular solves. The last three ratios are against float64.\n\n"
        text += report.table(report.with_means(rows, list(rows[0])[3:]))
    if whole:
        text += "\nWhole cg solves with IC(0), without their set-up.\n\n"
        text += report.table(report.with_means([r for c in whole for r in cg_rows(c)], ["SpSV"]))
    for kind in FAULT, PEER_FAULT, TIME_OUT:
        lines = [
            f"- {line}\n" for case in results["cases"] for k, line in mishaps(case) if k == kind
        ]
        text += f"\n{kind}: {len(lines)}\n{''.join(lines)}"
    print(text)
    if candidates:
        text += "\nEach plan's time on the GPU alone, beside the model's.\n\n"
        text += report.table(candidates)
    report.save(folder, f"{stem}.md", text)
    if rows and find_spec("matplotlib"):
        title = f"Speed over cuSPARSE\n{results['device']}"
        report.plot_ratios(folder / f"{stem}.png", rows, list(rows[0])[3:6], title)


def main(arguments=None):
    parser = report.parser(__doc__)
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--case-seconds", type=float, default=90)
    parser.add_argument("--total-seconds", type=float, default=420)
    parser.add_argument("--emulate", action="store_true", help="the same, without a GPU")
    args = parser.parse_args(arguments)
    args.toy |= args.emulate
    stem, deadline = "toy" if args.toy else "gpu", time.monotonic() + args.total_seconds

    machine = next(isolated("spawn", args.total_seconds, work, args, None))
    if "device" not in machine:
        sys.exit(f"No GPU could be measured: {machine}.")
    print(machine, flush=True)
    results = {**machine, "cases": []}
    files = cases.matrix_files(args.matrices)
    names = [*cases.generated(), *cases.for_cg(), *files]
    for name in sorted(names, key=lambda name: name == cases.LARGEST):
        if args.only not in name:
            continue
        case = {"name": name, "trisolve_ms": None, "cusparse_ms": None}
        seconds = min(args.case_seconds, deadline - time.monotonic())
        reports = isolated("spawn", seconds, work, args, name)
        skipped = [{"timed_out": "before it began: the total time was spent"}]
        for figures in reports if seconds > 0 else skipped:
            if case not in results["cases"]:
                results["cases"].append(case)
            case |= figures
            report.save(args.out, f"{stem}.json", json.dumps(results, indent=1) + "\n")
        suffix = "_natural_ms" if name in cases.for_cg() else "_ms"
        own, peer = (case.get(side + suffix) for side in ("trisolve", "cusparse"))
        print(f"{name}: {own} ms, cuSPARSE {peer} ms", flush=True)
    if not results["cases"]:
        sys.exit(f"No case has {args.only!r} in its name and a full diagonal.")
    summarise(results, args.out, stem)
    if failed := [case["name"] for case in results["cases"] if FAULT in dict(mishaps(case))]:
        sys.exit(f"trisolve failed in: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
