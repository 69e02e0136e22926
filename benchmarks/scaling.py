"""Time and memory at ten million rows over those at one million, which is 10 if they are linear."""

import tracemalloc
from functools import partial

import cases
import numpy as np
import plans
import report
import scipy.sparse as sp

import trisolve


def bordered(n, with_column):
    """A diagonal with a dense last row, and perhaps a dense first column."""
    rest = np.arange(1, n - 1)
    rows, columns = np.full(n - 1, n - 1), np.arange(n - 1)
    if with_column:
        rows, columns = np.r_[rows, rest], np.r_[columns, 0 * rest]
    return cases.tidy(
        sp.coo_array((np.full(len(rows), 1 / n), (rows, columns)), (n, n)) + sp.eye_array(n)
    )


SHAPES = {
    "grid": lambda n: cases.grid(round(n**0.5), 2),
    "chain": cases.bidiagonal,
    "arrow": partial(bordered, with_column=True),
    "dense row": partial(bordered, with_column=False),
}


def peak_bytes(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def calls_for(L):
    b, A = cases.right_hand_side(L), cases.tidy(L + L.T)
    return {
        "one-shot": partial(trisolve.spsolve_triangular, L, b),
        "solve": partial(trisolve.TriangularSolver(L).solve, b),
        "CPU plan": partial(trisolve.TriangularSolver, L),
        "GPU plan": partial(plans.planned, L),
        "ic0": partial(trisolve.ic0, A),
    }


def growth(small, large):
    times, memory = {}, {}
    for name in small:
        found = report.interleaved({"small": small[name], "large": large[name]}, 0.5, rounds=3)
        times[name] = found["large"] / found["small"]
        memory[f"{name}, memory"] = peak_bytes(large[name]) / peak_bytes(small[name])
    return times | memory


def main(arguments=None):
    args = report.parser(__doc__, matrices=False).parse_args(arguments)
    rows, n = [], 10**4 if args.toy else 10**6
    for name, build in SHAPES.items():
        rows.append({"case": name, **growth(calls_for(build(n)), calls_for(build(10 * n)))})
    text = (
        f"`python benchmarks/scaling.py` on {report.machine()}.\n{__doc__}\n\n{report.table(rows)}"
    )
    report.save(args.out, "scaling.md", text)
    print(text)


if __name__ == "__main__":
    main()
