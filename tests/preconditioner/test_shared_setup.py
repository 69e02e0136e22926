"""Threads share a preconditioner's set-up, and change neither its bits nor its errors."""

import gc
import sysconfig
import threading
import weakref
from contextlib import suppress
from functools import partial

import cases
import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from numpy.linalg import LinAlgError
from numpy.testing import assert_array_equal

import trisolve
from trisolve._backends.cpu import backend, threads
from trisolve.kernels.cpu.jit import COMPILER_LOCKS

A = cases.poisson(30, 2)
BUILDERS = {
    "ic0": trisolve.ic0,
    "ilu0": trisolve.ilu0,
    "ssor": trisolve.ssor,
    "chosen": trisolve.preconditioner,
    "rounded": partial(trisolve.ic, fill=1, ordering="rcm", storage="float16"),
    "given": lambda A, **options: trisolve.from_factors(trisolve.ic0(A).L, **options),
}


@pytest.fixture(autouse=True)
def all_are_large(monkeypatch):
    monkeypatch.setattr(backend, "FEWEST_SET_UP_TOGETHER", 0)


@pytest.mark.parametrize("name", BUILDERS)
def test_the_bits_do_not_depend_on_the_threads(name):
    b = patterns.numbers(A.shape[0])
    alone, *others = (BUILDERS[name](A, threads=count) for count in (1, 2, 3, 8))
    for M in others:
        assert_array_equal([M @ b, M.T @ b], [alone @ b, alone.T @ b])
        assert M.info["instability"] == alone.info["instability"]


@pytest.mark.parametrize("step", ["tile", "plan"])
def test_the_two_triangles_are_planned_at_the_same_time(monkeypatch, step):
    """They have to meet."""
    meeting, own = threading.Barrier(2, timeout=60), getattr(backend.CpuBackend, step)
    monkeypatch.setattr(backend.CpuBackend, step, lambda *given: (meeting.wait(), own(*given))[1])
    assert trisolve.ilu0(A + sp.eye_array(900, k=7) / 9, threads=2).info["instability"] < 1


def test_one_thread_starts_no_helper(monkeypatch):
    monkeypatch.setattr(threads, "share", None)
    assert (trisolve.ic0(A, threads=1) @ np.ones(A.shape[0]) > 0).all()


def test_a_breakdown_has_the_same_words():
    messages = set()
    for count in 1, 3:
        with pytest.raises(LinAlgError) as caught:
            trisolve.ic0(-A, threads=count)
        messages.add(str(caught.value))
    assert len(messages) == 1


def test_of_two_errors_that_of_the_first_task_is_raised_though_it_comes_last():
    failed = threading.Event()

    def first():
        assert failed.wait(60)
        raise IndexError

    def second():
        failed.set()
        raise KeyError

    with pytest.raises(IndexError):
        threads.together([first, second], 2)


def test_a_helper_has_the_callers_error_state():
    meeting = threading.Barrier(2, timeout=60)
    with np.errstate(over="ignore"):
        found = threads.together([lambda: (meeting.wait(), np.geterr()["over"])[1]] * 2, 2)
    assert found == ["ignore"] * 2


@pytest.mark.parametrize("lock", COMPILER_LOCKS, ids=["LLVM's", "Numba's"])
def test_an_interrupt_that_leaves_a_compilers_lock_held_strands_no_helper(lock):
    caller, meeting, had_it = threading.get_ident(), threading.Barrier(2, timeout=60), []

    def work():
        if threading.get_ident() == caller:
            lock.acquire()
            meeting.wait()
            raise KeyboardInterrupt
        meeting.wait()
        had_it.append(lock.acquire(timeout=60) and lock.release() is None)

    with pytest.raises(KeyboardInterrupt):
        threads.share(work, 2)
    assert had_it == [True]


@pytest.mark.parametrize("lock", COMPILER_LOCKS, ids=["LLVM's", "Numba's"])
def test_a_caller_that_holds_a_compilers_lock_works_alone_and_keeps_it(lock, monkeypatch):
    monkeypatch.setattr(threads, "_pool", None)
    with lock:
        assert threads.together([threading.get_ident] * 2, 2) == [threading.get_ident()] * 2


@pytest.mark.skipif(
    bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
    reason="what a sleeping helper made is freed only when it wakes",
)
def test_two_errors_leave_no_cycle_that_holds_the_tasks_arrays():
    meeting, arrays = threading.Barrier(2, timeout=60), []

    def fail():
        arrays.append(weakref.ref(own := np.ones(9)))
        meeting.wait()
        raise OverflowError(len(own))

    gc.disable()
    try:
        with suppress(OverflowError):
            threads.together([fail, fail], 2)
        assert [array() is None for array in arrays] == [True, True]
    finally:
        gc.enable()
