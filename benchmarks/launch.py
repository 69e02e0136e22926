"""The host's time for a solve on a GPU, on the emulated device with memsets and launches stubbed.

The peer is the least that CuPy needs for any kernel: one allocation and one launch. Both include
the emulated runtime's own Python, and neither says anything of time on a GPU.
"""

from functools import partial

import cases
import numpy as np
import report
from isolation import emulate

import trisolve


def calls():
    import cupy

    A, b = cases.poisson(8, 2), cupy.empty(64)
    bare = cupy.RawKernel('extern "C" __global__ void bare(double *x, double *b) {}', "bare")
    found = {"peer": lambda: bare((1,), (32,), (cupy.empty(64, np.float64), b))}
    for precision in "float64", "float16":
        options = {"precision": precision, "device": "cuda"}
        solver = trisolve.TriangularSolver(cases.grid(8, 2), **options)
        found[f"T.solve, {precision}"] = partial(solver.solve, b)
        found[f"ic0, {precision}"] = partial(trisolve.ic0(A, **options).solve, b)
    return found


def main(arguments=None):
    args = report.parser(__doc__, matrices=False).parse_args(arguments)
    with emulate().stubbed():
        times = report.interleaved(calls(), 0.01 if args.toy else 5, rounds=25)
    peer = times.pop("peer")
    rows = [
        {"call": name, "microseconds": 1e6 * time, "over a bare launch": time / peer}
        for name, time in times.items()
    ]
    text = (
        f"`python benchmarks/launch.py` on {report.machine()}.\n\n{__doc__}\n{report.table(rows)}"
    )
    report.save(args.out, "launch.md", text)
    print(text)


if __name__ == "__main__":
    main()
