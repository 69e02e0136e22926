"""Ctrl-C ends a set-up after a bounded amount of work, and leaves nothing broken."""

import os
import signal
import threading
import time
from functools import partial

import cases
import growing
import numpy as np
import patterns
import pytest
from numpy.testing import assert_array_equal
from processes import python

import trisolve
from trisolve._backends.cpu import backend, pauses, threads, tilings
from trisolve._factor import matching
from trisolve.kernels.cpu import dropping, incomplete, jit, minimum_degree, symbolic

GRID, FLOW = cases.poisson(40, 2), growing.flow(1600, noise=0.5)
ONES = growing.TIES["a shuffled cube of ones"](8000)
# Where each kernel that pauses is looked up, and a set-up that runs it.
STEPS = {
    "shortest paths": (matching, "augment", partial(trisolve.ilu, FLOW, drop=1e-6, matching=True)),
    "tied paths": (matching, "augment_freely", partial(trisolve.ilu, ONES, drop=9, matching=True)),
    "minimum degree": (
        minimum_degree,
        "eliminate",
        partial(trisolve.ssor, growing.GRAPHS["hubs"](1600), ordering="amd"),
    ),
    "fill": (symbolic, "add_fill", partial(trisolve.ilu, GRID, 4)),
    "dropping ic": (dropping, "cholesky", partial(trisolve.ic, GRID, drop=1e-4, modified=0.5)),
    "dropping ilu": (dropping, "lu", partial(trisolve.ilu, GRID, drop=1e-4, modified=0.5)),
    "numeric ic": (incomplete, "cholesky", partial(trisolve.ic, GRID, 3, modified=0.5)),
    "numeric ilu": (incomplete, "lu", partial(trisolve.ilu, GRID, 3, modified=0.5)),
}
ALLOWANCE = 5000

pytestmark = pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")


def bits_of(M):
    return np.r_[M.perm_r, M.perm_c, M.L.data, M.U.data, M @ patterns.numbers(M.shape[0])]


def watched(monkeypatch, module, name, after_first=lambda: None):
    """The work of each call of a kernel, from now on."""
    kernel, works = getattr(module, name), []

    def counted(*arguments):
        result = kernel(*arguments)
        works.append(result[2])
        if len(works) == 1:
            after_first()
        return result

    monkeypatch.setattr(module, name, counted)
    return works


@pytest.mark.parametrize("step", STEPS)
def test_a_kernel_returns_after_its_allowance(step, monkeypatch):
    """It finishes its row or its pivot first. A search for ties finishes that of its row."""
    module, name, build = STEPS[step]
    monkeypatch.setattr(pauses, "ALLOWANCE", ALLOWANCE)
    works = watched(monkeypatch, module, name)
    build()
    most = 20 * ONES.nnz if step == "tied paths" else 4 * ALLOWANCE
    assert sum(work >= ALLOWANCE for work in works) > 5
    assert max(works) < most


@pytest.mark.parametrize("allowance", [1, ALLOWANCE])
@pytest.mark.parametrize("step", STEPS)
def test_pauses_change_no_bit(step, allowance, monkeypatch):
    expected = bits_of(STEPS[step][2]())
    monkeypatch.setattr(pauses, "ALLOWANCE", allowance)
    assert_array_equal(bits_of(STEPS[step][2]()), expected)


@pytest.mark.parametrize("step", STEPS)
def test_an_interrupt_ends_a_step_at_its_next_pause(step, monkeypatch):
    module, name, build = STEPS[step]
    expected = bits_of(build())
    monkeypatch.setattr(pauses, "ALLOWANCE", ALLOWANCE)
    works = watched(monkeypatch, module, name, partial(signal.raise_signal, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        build(threads=1)
    assert len(works) == 1
    assert_array_equal(bits_of(build()), expected)


def test_an_interrupted_update_leaves_its_preconditioner_whole(monkeypatch):
    M = trisolve.ilu(GRID, 3)
    expected = bits_of(M), bits_of(trisolve.ilu(2 * GRID, 3))
    monkeypatch.setattr(pauses, "ALLOWANCE", ALLOWANCE)
    watched(monkeypatch, incomplete, "lu", partial(signal.raise_signal, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        M.with_values(2 * GRID)
    assert_array_equal([bits_of(M), bits_of(M.with_values(2 * GRID))], expected)


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="it signals one thread")
@pytest.mark.parametrize("caller", ["waits", "works"])
@pytest.mark.parametrize("step", ["numeric ic", "numeric ilu", "planning"])
def test_an_interrupt_ends_a_helpers_step_too(step, caller, monkeypatch):
    planning = tilings, "cut_tiles", partial(trisolve.ilu0, GRID)
    module, name, build = (STEPS | {"planning": planning})[step]
    kernel, calls = getattr(module, name), []
    main, meeting = threading.get_ident(), threading.Barrier(2, timeout=60)

    def interrupting(*arguments):
        calls.append(name)
        for _ in range(600):  # A signal that comes just before a wait begins does not end it.
            if not threads._helping.job.is_abandoned:
                signal.pthread_kill(main, signal.SIGUSR1)
                time.sleep(0.1)
        return kernel(*arguments)

    def interrupt_once(*_):
        signal.signal(signal.SIGUSR1, lambda *_: None)
        raise KeyboardInterrupt

    def task():
        meeting.wait()
        if threading.get_ident() != main:
            build(threads=1)
        elif caller == "works":
            time.sleep(60)

    monkeypatch.setattr(backend, "FEWEST_PACKED", 0)
    monkeypatch.setattr(pauses, "ALLOWANCE", ALLOWANCE)
    monkeypatch.setattr(module, name, interrupting)
    previous = signal.signal(signal.SIGUSR1, interrupt_once)
    try:
        with pytest.raises(KeyboardInterrupt):
            threads.together([task, task], 2)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert calls == [name]
    assert (
        threads.together([lambda: (meeting.wait(), threads.stop_if_abandoned())[1]] * 2, 2)
        == [None] * 2
    )


@pytest.mark.slow
def test_a_real_signal_ends_a_factorisation_that_threads_share():
    """It comes from another thread, while the kernel runs. The factors take 3e9 products."""
    program = """
import os, signal, threading, numpy as np, trisolve
from trisolve.kernels.cpu import incomplete
signal.signal(signal.SIGINT, signal.default_int_handler)
A, kernel, rows = np.ones((2000, 2000)) + np.eye(2000), incomplete.lu, []
def lu(row, *arguments):
    rows.append(row)
    if len(rows) == 2:
        threading.Thread(target=os.kill, args=(os.getpid(), signal.SIGINT)).start()
    return kernel(row, *arguments)
incomplete.lu = lu
try:
    trisolve.ilu0(A, threads=3)
except KeyboardInterrupt:
    print(rows[-1] < 1500, trisolve.ilu0(2 * np.eye(2)) @ [2, 2])"""
    assert python("-c", program) == "True [1. 1.]\n"


INSIDE_LLVM = """
import signal, trisolve
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target
signal.signal(signal.SIGINT, signal.default_int_handler)
unsent = [signal.SIGINT]
def look_up(module):
    if unsent:
        signal.raise_signal(unsent.pop())
    return JITCodeLibrary._object_getbuffer_hook(module)
engine = cpu_target.target_context.codegen()._engine
engine.set_object_cache(JITCodeLibrary._object_compiled_hook, look_up)
try:
    trisolve.spsolve_triangular([[2, 0], [1, 4]], [2, 5])
except KeyboardInterrupt:
    print("interrupted", signal.getsignal(signal.SIGINT) is signal.default_int_handler)
print(trisolve.spsolve_triangular([[2, 0], [1, 4]], [2, 5]))"""


@pytest.mark.slow
def test_an_interrupt_in_a_callback_of_llvm_is_raised_afterwards(tmp_path):
    """The first process compiles, and the second loads."""
    for _ in range(2):
        output = python("-c", INSIDE_LLVM, NUMBA_CACHE_DIR=str(tmp_path))
        assert output == "interrupted True\n[1. 1.]\n"


@pytest.mark.parametrize("is_ignored", [False, True])
def test_a_programs_own_handler_is_kept(is_ignored):
    events = []
    own = signal.SIG_IGN if is_ignored else lambda *_: events.append("handled")
    previous = signal.signal(signal.SIGINT, own)
    try:
        with jit._deferring_interrupts():
            signal.raise_signal(signal.SIGINT)
            events.append("compiled")
    finally:
        kept = signal.signal(signal.SIGINT, previous)
    assert kept is own
    assert events == ["compiled"] + ["handled"] * (not is_ignored)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_a_child_solves_though_another_thread_was_in_preconditioner_at_the_fork():
    program = """
import os, signal, sys, threading, numpy as np, trisolve
A, inside, forked = np.array([[1.0, 2], [3, 4]]), threading.Event(), threading.Event()
trisolve.preconditioner(A) @ [3, 7]
def pause(frame, *_):
    if frame.f_code.co_name == "_transpose":
        inside.set(), forked.wait()
thread = threading.Thread(target=lambda: (sys.settrace(pause), trisolve.preconditioner(A)))
thread.start()
assert inside.wait(60)
if not os.fork():
    signal.alarm(60)
    print((trisolve.preconditioner(A) @ [3, 7]).round(6), flush=True)
    os._exit(0)
forked.set()
print(os.wait()[1])"""
    assert python("-Wignore", "-c", program) == "[1. 1.]\n0\n"
