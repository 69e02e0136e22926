"""The default threads against ``threads=1``: in a tight loop, inside cg, and beside a busy core."""

import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext

import cases
import numpy as np
import report
from scipy.sparse.linalg import LinearOperator, cg

import trisolve


@contextmanager
def busy_core():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def in_a_loop(A, M, b, steps):
    time.sleep(0.15)  # BLAS's threads fall asleep.
    return sum(report.timed(lambda: M @ b)[0] for _ in range(steps))


def in_cg(A, M, b, steps):
    """The seconds that M takes."""
    spent = []

    def apply(r):
        seconds, x = report.timed(lambda: M @ r)
        spent.append(seconds)
        return x

    cg(A, b, M=LinearOperator(A.shape, apply, dtype=A.dtype), rtol=0, maxiter=steps)
    return sum(spent)


SETTINGS = {
    "tight loop": (in_a_loop, nullcontext),
    "in cg": (in_cg, nullcontext),
    "in cg, a core busy": (in_cg, busy_core),
    "tight loop, a core busy": (in_a_loop, busy_core),
}


def measure(A, steps, rounds):
    """Each run has a new M, which has to find out what its helpers are worth."""
    b, row = cases.right_hand_side(A), {}
    if not np.array_equal(trisolve.ic0(A) @ b, trisolve.ic0(A, threads=1) @ b):
        raise RuntimeError("the threads change the result")
    for name, (run, load) in SETTINGS.items():
        times = {1: 0.0, None: 0.0}
        for turn in range(rounds):
            built = [(count, trisolve.ic0(A, threads=count)) for count in times]
            with load():
                for count, M in built[:: -1 if turn % 2 else 1]:
                    times[count] += run(A, M, b, steps)
        row[name] = times[1] / times[None]
    builds = {count: lambda count=count: trisolve.ic0(A, threads=count) for count in (1, None)}
    times = report.interleaved(builds, 0, rounds)
    return row | {"set-up": times[1] / times[None], "set-up, ms": 1e3 * times[None]}


def main(arguments=None):
    args = report.parser(__doc__, matrices=False).parse_args(arguments)
    grids = {
        "2-D 700^2": (700, 2),
        "2-D 1000^2": (1000, 2),
        "3-D 71^3": (71, 3),
        "3-D 100^3": (100, 3),
    }
    rows = []
    for name, (side, dimensions) in grids.items():
        A = cases.poisson(8 if args.toy else side, dimensions)
        rows.append({"case": name, **measure(A, *(3, 1) if args.toy else (100, 6))})
    text = (
        f"`python benchmarks/threads.py` on {report.machine()}. Each ratio is the speed of `ic0` "
        "with the default threads over that with `threads=1`, in a new M's first 100 steps.\n\n"
        f"{report.table(report.with_means(rows, [*SETTINGS, 'set-up']))}"
    )
    report.save(args.out, "threads.md", text)
    print(text)


if __name__ == "__main__":
    main()
