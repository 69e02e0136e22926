"""CPU threads: the same bits on any number, as many as pay, and no way to hang."""

import ctypes
import multiprocessing
import os
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import sleep
from types import SimpleNamespace
from unittest.mock import Mock

import cases
import numpy as np
import patterns
import pytest
from numpy.testing import assert_array_equal
from oracle import FORMATS, all_ones, assert_stable, dependants, widened
from processes import python

import trisolve
from trisolve._backends.cpu import cores, threads
from trisolve._backends.cpu.threads import share, threads_for
from trisolve.kernels.cpu.encode import FAR_APART

N = 60_000
A, b = patterns.triangle("random", 2 * N), patterns.numbers(2 * N)


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr(threads, "WORK_PER_THREAD", 1)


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
def test_the_bits_do_not_depend_on_the_thread_count(pattern, n, lower, all_are_large):
    matrix, rhs = patterns.triangle(pattern, n, lower), patterns.numbers(n)
    found = results(matrix, rhs)
    assert len({x.tobytes() for x in found}) == 1
    assert_stable(matrix, found[0], rhs)


@pytest.mark.parametrize("dtype", [*FORMATS, "complex64"])
def test_threads_solve_in_every_format_and_pass_a_nan_on(dtype, all_are_large):
    matrix = patterns.triangle("random", 2 * N, is_complex=dtype == "complex64")
    assert trisolve.TriangularSolver(matrix, threads=2).info["threads"] == 2
    rhs = b.astype(dtype)
    rhs[5000:5001] = all_ones(dtype)
    first, *others = map(widened, results(matrix, rhs, precision=dtype))
    assert_array_equal(np.isnan(first), dependants(matrix, np.arange(2 * N) == 5000, True))
    for x in others:
        assert_array_equal(x, first)


@pytest.mark.parametrize("form", ["csr", "csc"])
@pytest.mark.parametrize("columns", [17, 32, 70])
def test_the_columns_of_a_wide_b_are_split_without_changing_a_bit(columns, form):
    matrix, B = patterns.triangle("band", 3000).asformat(form), patterns.numbers((3000, columns))
    found = [trisolve.spsolve_triangular(matrix, B, threads=t) for t in (1, 2, 3, 16, None)]
    assert len({x.tobytes() for x in found}) == len({x.tobytes() for x in results(matrix, B)}) == 1
    assert_stable(matrix, found[0], B)


@pytest.fixture
def many_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(cores, "quota", lambda: 64)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


@pytest.mark.parametrize(
    ("build", "default", "of_eight"),
    [
        pytest.param(lambda: cases.red_black(300), 1, 8, id="too little work"),
        pytest.param(lambda: cases.box_stencil(43), 1, 3, id="too little off the critical path"),
        pytest.param(lambda: cases.bidiagonal(10**6), 1, 1, id="a chain"),
        pytest.param(lambda: cases.red_black(1000), 5, 8, id="bound by its work"),
        pytest.param(lambda: cases.box_stencil(64), 3, 4, id="bound by its depth"),
    ],
)
def test_the_default_follows_the_work_and_the_parallelism(build, default, of_eight, many_cores):
    matrix = build()
    assert trisolve.TriangularSolver(matrix).info["threads"] == default
    assert trisolve.TriangularSolver(matrix, threads=8).info["threads"] == of_eight


@pytest.mark.parametrize(
    ("setting", "usable"),
    [("1", 1), (" 3 ", 3), ("4,2", 4), ("500", 64), ("", 64), ("0", 64), ("-2", 64), ("all", 64)],
)
def test_omp_num_threads_limits_the_default_alone(
    setting, usable, many_cores, all_are_large, monkeypatch
):
    matrix = cases.red_black(800)
    default, chosen = (trisolve.TriangularSolver(matrix, threads=t) for t in (None, 5))
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert default.info["threads"] == threads_for(100) == usable
    assert chosen.info["threads"] == 5


@pytest.mark.parametrize("count", [1, 4])
def test_eight_callers_share_a_solver(count, all_are_large):
    solver, alone = (trisolve.TriangularSolver(A, threads=t) for t in (count, 1))
    assert (solver.info["threads"] > 1) == (count > 1)
    jobs = [(b * (number + 1), "NT"[number % 2]) for number in range(64)]
    with ThreadPoolExecutor(8) as pool:
        for job, x in zip(jobs, pool.map(lambda job: solver.solve(*job), jobs), strict=True):
            assert_array_equal(x, alone.solve(*job))


def from_four_threads(observe):
    """They have to meet, so the work is really shared."""
    meeting, seen = threading.Barrier(4, timeout=60), []
    share(lambda: seen.append((meeting.wait(), observe())[1]), 4)
    return seen


def test_helpers_follow_the_callers_affinity_as_it_changes():
    own = os.sched_getaffinity(0)
    try:
        for allowed in {min(own)}, {max(own)}, own:
            os.sched_setaffinity(0, allowed)
            assert from_four_threads(lambda: os.sched_getaffinity(0)) == [allowed] * 4
    finally:
        os.sched_setaffinity(0, own)


def test_helpers_follow_the_callers_floating_point_mode_as_it_changes():
    def rounds_up(one=1.0):
        return one + 2.0**-60 > one

    set_rounding, upward_on_x86_and_arm = ctypes.CDLL("libm.so.6").fesetround, (0x800, 0x400000)
    assert from_four_threads(rounds_up) == [False] * 4
    try:
        assert 0 in map(set_rounding, upward_on_x86_and_arm)
        assert from_four_threads(rounds_up) == [True] * 4
    finally:
        set_rounding(0)
    assert from_four_threads(rounds_up) == [False] * 4


def test_idle_helpers_are_never_scheduled():
    """The kernel counts each time that a thread leaves a core, and says whether it sleeps."""
    helpers = set(from_four_threads(threading.get_native_id)) - {threading.get_native_id()}

    def states():
        sleep(0.1)
        texts = (Path(f"/proc/self/task/{helper}/status").read_text() for helper in helpers)
        lines = (line for text in texts for line in text.splitlines())
        return [line for line in lines if line.startswith("State") or "ctxt_switches" in line]

    def at_rest(first):
        return sum("sleeping" in line for line in first) == 3 and first == states()

    assert any(at_rest(states()) for _ in range(100))


def test_a_helpers_error_reaches_the_caller_and_the_helper_lives_on():
    caller = threading.get_ident()
    with pytest.raises(ZeroDivisionError):
        from_four_threads(lambda: 1 / (threading.get_ident() == caller))
    assert len(set(from_four_threads(threading.get_ident))) == 4


def test_helpers_keep_nothing_of_a_solve(all_are_large):
    solver = trisolve.TriangularSolver(A, threads=8)
    assert [weakref.ref(solver @ b)() for _ in range(50)] == [None] * 50


@pytest.mark.parametrize("error", [RuntimeError, MemoryError])
def test_a_solve_finishes_where_no_thread_can_start(all_are_large, monkeypatch, error):
    start = Mock(side_effect=error)
    monkeypatch.setattr(threads, "_pool", threads._Pool())
    monkeypatch.setattr(threads, "_thread", SimpleNamespace(start_new_thread=start))
    assert len({x.tobytes() for x in results(A, b)}) == 1
    assert start.called


def test_a_solve_returns_and_no_job_piles_up_if_helpers_die_as_they_start():
    """Each new thread ends before it runs any Python, as when its first allocation fails."""
    program = """
import _thread, threading, numpy as np, scipy.sparse as sp, trisolve
from trisolve._backends.cpu.threads import _pool
T = trisolve.TriangularSolver(2 * sp.eye_array(50_000), threads=4)
start, doomed = _thread.start_new_thread, lambda *_, **__: start(int, ())
_thread.start_new_thread = threading._start_new_thread = threading._start_joinable_thread = doomed
print({int(T.solve(np.ones(50_000)).sum()) for _ in range(20)}, _pool._seats.qsize())
"""
    assert python("-c", program) == "{25000} 0\n"


@pytest.mark.parametrize("interrupts", [1, 3])
def test_an_interrupt_waits_for_the_helpers(interrupts):
    caller, meeting, written = threading.get_ident(), threading.Barrier(2, timeout=60), []
    delivered = threading.Semaphore(0)

    def interrupt(*_):
        delivered.release()
        raise KeyboardInterrupt

    def work():
        meeting.wait()
        if threading.get_ident() != caller:
            for _ in range(interrupts):
                sleep(0.05)  # The caller goes on to wait, or else out of ``share``.
                if not written:
                    signal.pthread_kill(caller, signal.SIGUSR1)
                    delivered.acquire(timeout=60)
            sleep(0.05)
            written.append("by the helper")

    previous = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            share(work, 2)
    finally:
        written.append("after the call")
        signal.signal(signal.SIGUSR1, previous)
    assert written == ["by the helper", "after the call"]


def test_each_range_is_taken_once(monkeypatch):
    """Only free-threaded Python can fail this, so CI runs it there too."""
    monkeypatch.setattr(threads, "MAX_THREADS", 2)
    for _ in range(20):
        firsts = threads.in_ranges(lambda first, stop: first, 50_000, 50_000)
        assert sorted(firsts) == [*range(50_000)]


def test_a_process_may_solve_while_it_exits():
    """Each solve asks for more helpers than there are yet."""
    program = """
import atexit, os, numpy as np, scipy.sparse as sp, trisolve
class Solve:
    def __init__(self, threads):
        self.T = trisolve.TriangularSolver(2 * sp.eye_array(50_000), threads=threads)
        self.b, self.write = np.ones(50_000), os.write
    def __call__(self):
        self.write(1, b"%d " % self.T.solve(self.b).sum())
class Last(Solve):
    __del__ = Solve.__call__
Solve(2)()
atexit.register(Solve(3))
last = Last(4)
"""
    assert python("-c", program) == "25000 " * 3


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_children_that_are_forked_during_solves_finish_on_one_core(monkeypatch):
    """Like MPI ranks that are bound to no core of their own, each has more threads than cores."""
    solver, stop = trisolve.TriangularSolver(cases.red_black(300), threads=8), threading.Event()
    rhs = b[: solver.shape[0]]
    expected = solver @ rhs

    def keep_solving():
        while not stop.is_set():
            solver @ rhs

    def child():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        assert cores.usable_cores() == 1
        assert len(set(from_four_threads(threading.get_ident))) == 4
        for _ in range(20):
            assert_array_equal(solver @ rhs, expected)

    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=child, daemon=True) for _ in range(4)]
    (busy := threading.Thread(target=keep_solving)).start()
    try:
        for process in children:
            process.start()
    finally:
        stop.set()
        busy.join()
    for process in children:
        process.join(120)
    assert [process.exitcode for process in children] == [0] * 4
