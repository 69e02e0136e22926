"""What the benchmarks share: their options, timing on the host, and their tables and plots."""

import argparse
import platform
import re
import subprocess
import time
from pathlib import Path

import numpy as np

from trisolve._backends.cpu.cores import usable_cores

RESULTS = Path(__file__).parent / "results"


def machine():
    cpuinfo = Path("/proc/cpuinfo")
    fields = (
        dict(re.findall(r"^(.+?)\s*: (.*)$", cpuinfo.read_text(), re.M)) if cpuinfo.exists() else {}
    )
    name = fields.get("model name", platform.processor())
    family = f" (family {fields['cpu family']})" if "cpu family" in fields else ""
    return f"{usable_cores()} cores of {name}{family}"


def commit():
    """That of this checkout, marked if it has changes. A copy without its history has none."""
    command = "git describe --always --dirty --exclude='*'"
    found = subprocess.run(command, shell=True, cwd=RESULTS, capture_output=True, text=True)
    return found.stdout.strip() or "an unknown commit"


def parser(description, matrices=True):
    found = argparse.ArgumentParser(description=description)
    if matrices:
        found.add_argument("--matrices", type=Path, help="a folder of Matrix Market files")
    found.add_argument("--toy", action="store_true", help="a tiny run, to try the script")
    found.add_argument("--out", type=Path, default=RESULTS)
    return found


def option(args):
    """How a command that was given real matrices is quoted."""
    return " --matrices DIR" if args.matrices else ""


def timed(call):
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def interleaved(calls, seconds, rounds=5):
    """The median seconds of each call. They take turns, so that all meet the same noise.

    Each turn starts with a call that is not timed: it warms the caches, and it outlasts a rival's
    threads, which spin for a moment after their own call.
    """
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            cost, _ = timed(call)
            repeats = int(np.clip(seconds / rounds / len(calls) / cost, 1, 1000))
            times[name].append(np.median([timed(call)[0] for _ in range(repeats)]))
    return {name: float(np.median(values)) for name, values in times.items()}


def geometric_mean(values):
    return float(np.exp(np.mean(np.log(list(values)))))


def cell(value):
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else value


def table(rows):
    """Markdown, from dictionaries; the first one has every column."""
    lines = [list(rows[0]), ["---"] * len(rows[0])]
    lines += [[cell(row.get(column)) for column in rows[0]] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def means(rows, columns, title="geometric mean"):
    found = {c: geometric_mean(v) for c in columns if (v := [r[c] for r in rows if r.get(c)])}
    return {"case": f"**{title}**", **found}


def with_means(rows, columns):
    return [*rows, means(rows, columns)]


def save(folder, name, text):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text)


def plot_ratios(path, rows, columns, title):
    """Speed-ups as bars on a logarithmic axis, to the right of 1 where trisolve is faster."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 1.3 + 0.34 * len(rows)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(columns)
    for at, column in enumerate(columns):
        ratios = np.array([row.get(column) or np.nan for row in rows])
        axes.barh(np.arange(len(rows)) + at * height, ratios - 1, height, left=1, label=column)
    axes.set_yticks(np.arange(len(rows)) + 0.4 - height / 2, [row["case"] for row in rows])
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_title(title, fontsize=10)
    figure.legend(loc="outside lower center", ncols=len(columns))
    figure.savefig(path, dpi=100)
