"""CPU threads: the same bits on any number, and no way to hang."""

import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import patterns
import pytest
from numpy.testing import assert_array_equal
from oracle import FORMATS, all_ones, assert_stable, dependants, widened

import trisolve
from trisolve._backends.cpu.threads import WORK_PER_THREAD, share, threads_for
from trisolve.kernels.cpu.encode import FAR_APART

N = 60_000
A, b = patterns.triangle("grid", N), patterns.numbers(N)


def results(matrix, rhs, **options):
    solvers = (trisolve.TriangularSolver(matrix, threads=t, **options) for t in (1, 2, 3, 16, None))
    return [solver.solve(rhs) for solver in solvers for _ in range(3)]


@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize(
    ("pattern", "n"),
    [
        *((pattern, N) for pattern in patterns.PATTERNS),
        pytest.param("random", 10 * FAR_APART, id="packs whose columns lie far apart"),
    ],
)
def test_the_bits_do_not_depend_on_the_thread_count(pattern, n, lower):
    matrix, rhs = patterns.triangle(pattern, n, lower), patterns.numbers(n)
    found = results(matrix, rhs)
    assert len({x.tobytes() for x in found}) == 1
    assert_stable(matrix, found[0], rhs)


@pytest.mark.parametrize("dtype", [*FORMATS, "complex64"])
def test_a_team_waits_in_every_format_and_passes_the_sentinel_on(dtype):
    matrix = patterns.triangle("random", N, is_complex=dtype == "complex64")
    rhs = b.astype(dtype)
    rhs[5000:5001] = all_ones(dtype)
    first, *others = map(widened, results(matrix, rhs, precision=dtype))
    assert_array_equal(np.isnan(first), dependants(matrix, np.arange(N) == 5000, True))
    for x in others:
        assert_array_equal(x, first)


@pytest.mark.parametrize("form", ["csr", "csc"])
@pytest.mark.parametrize("columns", [17, 32, 70])
def test_the_columns_of_a_wide_b_are_split_without_changing_a_bit(columns, form):
    matrix, B = patterns.triangle("band", 3000).asformat(form), patterns.numbers((3000, columns))
    found = [trisolve.spsolve_triangular(matrix, B, threads=t) for t in (1, 2, 3, 16, None)]
    assert len({x.tobytes() for x in found}) == len({x.tobytes() for x in results(matrix, B)}) == 1
    assert_stable(matrix, found[0], B)


@pytest.mark.parametrize("threads", [1, 4])
def test_eight_callers_share_a_solver(threads):
    solver, alone = (trisolve.TriangularSolver(A, threads=t) for t in (threads, 1))
    jobs = [(b * (number + 1), "NT"[number % 2]) for number in range(64)]
    with ThreadPoolExecutor(8) as pool:
        for job, x in zip(jobs, pool.map(lambda job: solver.solve(*job), jobs), strict=True):
            assert_array_equal(x, alone.solve(*job))


def test_work_is_really_shared():
    meeting = threading.Barrier(4, timeout=60)
    arrivals = []
    share(lambda: arrivals.append(meeting.wait()), 4)
    assert sorted(arrivals) == [0, 1, 2, 3]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_on_one_core_finishes():
    solver = trisolve.TriangularSolver(A, threads=8)
    expected = solver @ b

    def child():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        assert threads_for(100 * WORK_PER_THREAD) == 1
        assert_array_equal(solver @ b, expected)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0
