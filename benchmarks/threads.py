"""The default threads against ``threads=1``: in a tight loop, inside cg, and beside a busy core."""

import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext
from functools import partial

import cases
import numpy as np
import report
from scipy.sparse.linalg import LinearOperator, cg

import trisolve
from trisolve._backends.cpu.cores import usable_cores

TURNS = 10


@contextmanager
def busy_core():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def in_a_loop(A, M, b, steps):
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
}


def measure(A, steps, rounds):
    """Each round has a new M, which has to find out what its helpers are worth.

    The order is shuffled, since an M's place in memory and in the turns moves its time by 4%.
    """
    b, row, counts = cases.right_hand_side(A), {}, [1, None, usable_cores(), 1]
    shuffled = partial(np.random.default_rng(0).permutation, len(counts))
    if not np.array_equal(trisolve.ic0(A) @ b, trisolve.ic0(A, threads=1) @ b):
        raise RuntimeError("the threads change the result")
    for name, (run, load) in SETTINGS.items():
        times = np.zeros((rounds, len(counts)))
        for own in times:
            built = {at: trisolve.ic0(A, threads=counts[at]) for at in shuffled()}
            time.sleep(0.2)  # BLAS's threads fall asleep.
            with load():
                for _ in range(TURNS):
                    for at in shuffled():
                        own[at] += run(A, built[at], b, steps // TURNS)
        ratios = np.median(times[:, :1] / times[:, 1:], axis=0).tolist()
        row[name], row[f"{name}: fixed"], row[f"{name}: noise"] = ratios
    builds = {count: lambda count=count: trisolve.ic0(A, threads=count) for count in (1, None)}
    times = report.interleaved(builds, 0, rounds)
    return row | {"set-up": times[1] / times[None], "set-up, ms": 1e3 * times[None]}


def main(arguments=None):
    args = report.parser(__doc__, matrices=False).parse_args(arguments)
    grids = {
        "2-D 700^2": (700, 2),
        "3-D 71^3": (71, 3),
        "3-D 100^3": (100, 3),
    }
    rows = []
    for name, (side, dimensions) in grids.items():
        A = cases.poisson(8 if args.toy else side, dimensions)
        rows.append({"case": name, **measure(A, *(TURNS, 1) if args.toy else (100, 7))})
    text = (
        f"`python benchmarks/threads.py` on {report.machine()}. Each ratio is the speed of `ic0` "
        "with the default threads over that with `threads=1`, in a new M's first 100 steps. "
        "`fixed` has `threads` set to the number of cores instead, and `noise` has "
        "`threads=1` too.\n\n"
        f"{report.table(report.with_means(rows, list(rows[0])[1:-1]))}"
    )
    report.save(args.out, "threads.md", text)
    print(text)


if __name__ == "__main__":
    main()
