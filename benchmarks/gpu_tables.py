"""The tables of ``gpu.py``, from the figures that its cases gave."""

from importlib.util import find_spec

import cases
import report

FAULT, PEER_FAULT, TIME_OUT = "Faults of trisolve", "Faults of a peer", "Time-outs"
SIDES = "trisolve", "cusparse", "diagonal"
JOB_FIGURES = "steps", "set-up ms", "solve ms", "first refactorisation ms", "refactorisation ms"


def ratios(case, machine):
    def over(own, *peers):
        times = [time for peer in peers if (time := case.get(f"{peer}_ms"))]
        return min(times) / case[f"{own}_ms"] if times and case.get(f"{own}_ms") else None

    blocks = {k: (f"trisolve_{k}", f"cusparse_{k}C", f"cusparse_{k}F") for k in cases.GPU_COLUMNS}
    streamed = case.get("bytes", 0) + 2 * 8 * case.get("rows", 0)  # The plan, b and x.
    return {
        "case": case["name"],
        "ms": case.get("trisolve_ms"),
        "streaming ms": streamed / machine["copy_gb_s"] / 1e6 or None,
        "SpSV": over("trisolve", "cusparse"),
        **{f"SpSM, {k}": over(*keys) for k, keys in blocks.items()},
        "SpSV, back to back": over("trisolve_back_to_back", "cusparse_back_to_back"),
        "SpSV, new values": over("pattern", "cusparse_update"),
        "one-shot / cupyx": over("direct", "cupyx"),
        "analysis": over("analysis", "cusparse_analysis"),
        **{name: over(name, "trisolve") for name in cases.NARROW},
    }


def _job_ms(figures):
    """None for a side that failed, or did not converge."""
    return figures.get("solve ms") and figures["set-up ms"] + figures["solve ms"]


def job_ratios(case):
    for ordering in cases.GPU_ORDERINGS:
        own, *peers = (case.get(f"{side}, {ordering}", {}) for side in SIDES)
        row = {"case": case["name"], "order": ordering, "job ms": _job_ms(own)}
        for side, peer in zip(SIDES[1:], peers, strict=True):
            row[side] = _job_ms(own) and _job_ms(peer) and _job_ms(peer) / _job_ms(own)
        for part in "set-up", "solve", "refactorisation":
            own_ms, peer_ms = (figures.get(f"{part} ms") for figures in (own, peers[0]))
            row[f"cusparse, {part}"] = own_ms and peer_ms and peer_ms / own_ms
        yield row


def job_parts(case):
    for ordering in cases.GPU_ORDERINGS:
        for side in SIDES:
            if figures := case.get(f"{side}, {ordering}"):
                row = {"case": case["name"], "solver": case["solver"], "order": ordering}
                yield row | {"M": side} | {name: figures.get(name) for name in JOB_FIGURES}


def mishaps(case):
    """(kind, description) for all that went wrong. A crash is ours unless a peer was running."""

    def blame(key):
        return PEER_FAULT if key.startswith(("cusparse", "cupyx", "diagonal")) else FAULT

    for key, why in case.items():
        if key.endswith("_error"):
            yield blame(key), f"{case['name']}, {key.removesuffix('_error')}: {why}"
    for running, what, why in case.get("stops", ()):
        kind = blame(running) if what == "crashed" else TIME_OUT
        yield kind, f"{case['name']}, {running}: {what.replace('_', ' ')} {why}"


def summarise(results, folder, stem):
    jobs = [case for case in results["cases"] if case["name"].startswith(cases.JOB)]
    rows = [ratios(case, results) for case in results["cases"] if case not in jobs]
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
    if parts := [row for case in jobs for row in job_parts(case)]:
        wholes = [row for case in jobs for row in job_ratios(case)]
        text += "\nWhole jobs, set-up included. A side that has not converged has no time.\n\n"
        text += report.table(report.with_means(wholes, list(wholes[0])[3:]))
        text += f"\nTheir parts.\n\n{report.table(parts)}"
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
        columns = [name for name in rows[0] if name == "SpSV" or name.startswith("SpSM")]
        report.plot_ratios(folder / f"{stem}.png", rows, columns, title)
