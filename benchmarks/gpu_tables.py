"""The tables of ``gpu.py``, from the figures that its cases gave. Run it to write them again."""

import json
from functools import partial
from importlib.util import find_spec

import cases
import report

FAULT, PEER_FAULT, TIME_OUT = "Faults of trisolve", "Faults of a peer", "Time-outs"
SIDES = "trisolve", "cusparse", "diagonal"
JOB_FIGURES = (
    "steps",
    "application ms",
    "set-up ms",
    "solve ms",
    "first refactorisation ms",
    "refactorisation ms",
)
ORDINARY, COMPLETE, CHAINS = KINDS = "ordinary triangles", "complete factors", "chains"


def kind_of(name):
    return COMPLETE if "splu" in name else CHAINS if "bidiagonal" in name else ORDINARY


def is_brought(case):
    """Whether it is a mesh, or a file that is large enough for a GPU."""
    name, own = case["name"].removeprefix(cases.JOB), (cases.BATCH, cases.CHAIN_BEHIND)
    is_generated = name in (*cases.generated(), *own) or case["name"] in cases.jobs()
    return not is_generated and case.get("rows", 0) >= cases.FEWEST_ROWS


def over(case, own, *peers):
    """The time of the fastest of some contestants, over that of another; None if one is missing."""
    times = [time for peer in peers if (time := case.get(f"{peer}_ms"))]
    return min(times) / case[f"{own}_ms"] if times and case.get(f"{own}_ms") else None


def ratios(case, machine):
    blocks = {k: (f"trisolve_{k}", f"cusparse_{k}C", f"cusparse_{k}F") for k in cases.GPU_COLUMNS}
    streamed = case.get("bytes", 0) + 2 * 8 * case.get("rows", 0)  # The plan, b and x.
    return {
        "case": case["name"],
        "ms": case.get("trisolve_ms"),
        "streaming ms": streamed / machine["copy_gb_s"] / 1e6 or None,
        "SpSV": over(case, "trisolve", "cusparse"),
        **{f"SpSM, {k}": over(case, *keys) for k, keys in blocks.items()},
        "SpSV, back to back": over(case, "trisolve_back_to_back", "cusparse_back_to_back"),
        "SpSV, new values": over(case, "pattern", "cusparse_update"),
        "one-shot / cupyx": over(case, "direct", "cupyx"),
        "analysis": over(case, "analysis", "cusparse_analysis"),
    }


def format_ratios(case):
    ways = {"storage": "storage_", "precision": "", "precision and vectors": "vectors_"}
    return {"case": case["name"]} | {
        f"{way}, {name}": over(case, prefix + name, "trisolve")
        for way, prefix in ways.items()
        for name in cases.NARROW
    }


def _best_order(case, side):
    """A side's least time for the job, and its order; Nones if it failed or did not converge."""
    times = []
    for ordering in cases.GPU_ORDERINGS:
        if (figures := case.get(f"{side}, {ordering}", {})).get("solve ms"):
            colours = ordering == cases.COLOURED and side != "diagonal"
            colouring = case.get("colouring ms", 0) * colours
            times.append((colouring + figures["set-up ms"] + figures["solve ms"], ordering))
    return min(times, default=(None, None))


def job_ratios(case):
    """Each side is in its own best order."""
    (own, order), (peer, peer_order), (diagonal, _) = (_best_order(case, side) for side in SIDES)
    return {
        "case": case["name"],
        "job ms": own,
        "colouring ms": case.get("colouring ms"),
        "order": order,
        "cusparse's": peer_order,
        "cusparse": own and peer and peer / own,
        "diagonal": own and diagonal and diagonal / own,
    }


def loop_ratios(case):
    """``linsolve`` over CuPy's loop with each M; and whole jobs over the best that CuPy has."""
    row, jobs = {"case": case["name"]}, []
    for side in SIDES:
        peer, own = (case.get(f"{by}{side}, {cases.NATURAL}", {}) for by in ("", "linsolve with "))
        ratio = own and peer.get("steps") and peer["solve ms"] / own["linsolve ms"]
        row[f"solve, {side}"] = ratio or None
        row[f"step, {side}"] = ratio * own["linsolve steps"] / peer["steps"] if ratio else None
    for ordering in cases.GPU_ORDERINGS:
        if own := case.get(f"linsolve with trisolve, {ordering}"):
            colouring = case.get("colouring ms", 0) * (ordering == cases.COLOURED)
            jobs.append(colouring + case[f"trisolve, {ordering}"]["set-up ms"] + own["linsolve ms"])
    best = min(filter(None, (_best_order(case, side)[0] for side in SIDES[1:])), default=None)
    alone = case.get("linsolve", {}).get("linsolve ms")
    row["job, no fill"] = best / min(jobs) if best and jobs else None
    return row | {"job, no M": best and alone and best / alone}


def part_ratios(case, ordering):
    own, peer = (case.get(f"{side}, {ordering}", {}) for side in SIDES[:2])
    row = {"case": case["name"]}
    for part in "application", "set-up", "solve", "refactorisation":
        own_ms, peer_ms = (figures.get(f"{part} ms") for figures in (own, peer))
        row[part] = own_ms and peer_ms and peer_ms / own_ms
    return row


def job_parts(case):
    for ordering in cases.GPU_ORDERINGS:
        for side in SIDES:
            if figures := case.get(f"{side}, {ordering}"):
                row = {"case": case["name"], "solver": case["solver"], "order": ordering}
                yield row | {"M": side} | {name: figures.get(name) for name in JOB_FIGURES}


def record(case, figures, part):
    """Add what a child reported. A stop is put down to what was running, or else to this part."""
    for what in figures.keys() & {"crashed", "timed_out"}:
        case["stops"].append((case.pop("running", None) or part, what, figures.pop(what)))
    case |= figures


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


def _by_kind(found, row_of, first):
    """A table with a mean for each kind of case, of its columns from ``first`` on."""
    table = []
    for kind in KINDS:
        if own := [case for case in found if kind_of(case["name"]) == kind]:
            rows = [*map(row_of, own)]
            columns, brought = list(rows[0])[first:], [*map(row_of, filter(is_brought, own))]
            title = "jobs" if own[0]["name"].startswith(cases.JOB) else kind
            table += [*rows, report.means(rows, columns, f"mean of {title}")]
            if brought:
                title = f"of those, meshes and files from {cases.FEWEST_ROWS:,} rows"
                table.append(report.means(brought, columns, title))
    return report.table(table)


def starvation(times):
    """A line on the two chains, if both have a time."""
    alone, behind = times.get(cases.CHAIN), times.get(cases.CHAIN_BEHIND)
    if not (alone and behind):
        return ""
    return f"\nBehind free rows, a chain takes {behind / alone:.2f} times as long as alone.\n"


def _triangle_tables(triangles, results):
    text = "\nTriangular solves.\n\n" + _by_kind(triangles, lambda case: ratios(case, results), 3)
    text += starvation({case["name"]: case.get("trisolve_ms") for case in triangles})
    text += "\nNarrow formats, over trisolve in float64. Vectors are float64 unless they are named."
    return f"{text}\n\n{_by_kind(triangles, format_ratios, 1)}"


def _job_tables(jobs):
    text = "\nWhole jobs with their set-up, each side in its best order. "
    text += "Colouring is charged where it has a time. A side that has not converged has none."
    text += f"\n\n{_by_kind(jobs, job_ratios, 5)}"
    for ordering in cases.GPU_ORDERINGS:
        table = _by_kind(jobs, partial(part_ratios, ordering=ordering), 1)
        text += f"\nTheir parts over cuSPARSE's, in {ordering} order.\n\n{table}"
    if looped := [case for case in jobs if any(key.startswith("linsolve") for key in case)]:
        text += (
            "\n`linsolve` over CuPy's loop with the same M, in natural order; and its whole jobs "
        )
        text += "over the best of CuPy's with the diagonal or cuSPARSE's factors.\n\n"
        text += _by_kind(looped, loop_ratios, 1)
    parts = [row for case in jobs for row in job_parts(case)]
    return f"{text}\nThe times of those parts.\n\n{report.table(parts)}"


def mishap_lists(found):
    text = ""
    for kind in FAULT, PEER_FAULT, TIME_OUT:
        lines = [f"- {line}\n" for case in found for own, line in mishaps(case) if own == kind]
        text += f"\n{kind}: {len(lines)}\n{''.join(lines)}"
    return text


def summarise(results, folder, stem):
    triangles = [case for case in results["cases"] if not case["name"].startswith(cases.JOB)]
    jobs = [case for case in results["cases"] if case not in triangles and any(job_parts(case))]
    text = f"`python benchmarks/gpu.py` for {results['commit']} on {results['device']}. "
    text += "Ratios above 1 favour trisolve, and means are geometric.\n"
    text += _triangle_tables(triangles, results) if triangles else ""
    text += _job_tables(jobs) if jobs else ""
    text += mishap_lists(results["cases"])
    print(text)
    report.save(folder, f"{stem}.md", text)
    if triangles and find_spec("matplotlib"):
        triangles.sort(key=lambda case: KINDS.index(kind_of(case["name"])))
        rows = [ratios(case, results) for case in triangles]
        title = f"Speed over cuSPARSE\n{results['commit']} on {results['device']}"
        columns = [name for name in rows[0] if name == "SpSV" or name.startswith("SpSM")]
        report.plot_ratios(folder / f"{stem}.png", rows, columns, title)


if __name__ == "__main__":
    summarise(json.loads((report.RESULTS / "gpu.json").read_text()), report.RESULTS, "gpu")
