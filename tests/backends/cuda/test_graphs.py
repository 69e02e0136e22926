"""Solves inside CUDA graphs."""

import gc
import pickle
import sys
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import patterns
import pytest
from numpy.testing import assert_array_equal
from scipy.sparse.linalg import splu

import trisolve

L, A, b = patterns.triangle("grid", 200), patterns.system(), patterns.numbers(200)
OPERATORS = {
    "solver": lambda: trisolve.TriangularSolver(L, device="cuda"),
    "scaled": lambda: trisolve.TriangularSolver(L * 1e9, precision="float16", device="cuda").T,
    "ic0": lambda: trisolve.ic0(A, device="cuda"),
    "superlu": lambda: trisolve.from_superlu(splu(A.tocsc()), device="cuda"),
    "a scaled half": lambda: trisolve.from_factors(
        L, perm=np.argsort(b), equilibration=b, device="cuda"
    ).split()[1],
    "a sum": lambda: 2 * OPERATORS["solver"]() + OPERATORS["ic0"]() ** 2 / 3,
}
STRICT, RELAXED = 0, 2  # PyTorch's mode of capture, and CuPy's.


@pytest.fixture
def cupy():
    import cupy

    return cupy


@pytest.fixture
def stream(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        yield stream


@contextmanager
def capturing(stream, graphs, mode=RELAXED):
    """The graph is appended to a list."""
    stream.begin_capture(mode)
    try:
        yield
    finally:
        graphs.append(stream.end_capture())


def assert_replays(cupy, graph, rhs, x, expected):
    """With another b each time, while all that the pool has to spare is in use and is no NaN."""
    others = [cupy.full(size, 7, np.uint8) for size in (512, 2048, 4096, 8192) for _ in range(8)]
    for scale in 2, 4:
        rhs.set(scale * b)
        graph.launch()
        assert_array_equal(x.get(), scale * expected)
    assert all((other.get() == 7).all() for other in others)


@pytest.mark.parametrize("mode", [STRICT, RELAXED])
@pytest.mark.parametrize("name", OPERATORS)
def test_a_graph_replays_a_solve_and_keeps_all_that_it_needs(cuda, cupy, stream, name, mode):
    operator, rhs, graphs = OPERATORS[name](), cupy.asarray(b), []
    expected = (operator @ rhs).get()
    with capturing(stream, graphs, mode):
        x = operator @ rhs
    del operator
    gc.collect()
    assert_replays(cupy, graphs[0], rhs, x, expected)
    cupy.get_default_memory_pool().free_all_blocks()
    assert_replays(cupy, graphs[0], rhs, x, expected)


def test_the_memset_is_inside_the_graph_and_nothing_runs_during_capture(emulated, cupy, stream):
    solver, rhs, out, graphs = emulated.solver(L), cupy.asarray(b), cupy.empty(200), []
    expected = solver @ b
    emulated.emulator.reset()
    with capturing(stream, graphs):
        solver.solve(rhs, out=out)
    assert not emulated.emulator.log
    graphs[0].launch()
    assert [what for what, _ in emulated.emulator.log] == ["memset", "planned_float64_float64"]
    assert_replays(cupy, graphs[0], rhs, out, expected)


@pytest.mark.parametrize("batch", [(), (3, 1)], ids=["one", "a table of offsets"])
def test_a_patterns_solve_reads_the_values_at_each_replay(cuda, cupy, stream, batch):
    P, graphs = trisolve.Pattern(L), []
    values = cupy.asarray(np.broadcast_to(L.data, (*batch, L.nnz)).copy())
    rhs = cupy.asarray(np.stack([b, -b])[..., None] if batch else b)
    expected = P.solve(values, rhs, "T").get()
    with capturing(stream, graphs, STRICT):
        x = P.solve(values, rhs, "T")
    del P
    gc.collect()
    values.set(values.get() / 2)
    graphs[0].launch()
    assert_array_equal(x.get(), 2 * expected)


CALLS = {
    "a solver": lambda T, P, values, rhs: T @ rhs[::-1],
    "a sum": lambda T, P, values, rhs: (2 * T + T @ T.T) @ rhs,
    "no solve at all": lambda T, P, values, rhs: T**0 @ rhs,
    "a pattern": lambda T, P, values, rhs: P.solve(values, rhs),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_graph_keeps_b_and_the_values(cuda, cupy, stream, call):
    given, graphs = [cuda.solver(L), trisolve.Pattern(L), cupy.asarray(L.data), cupy.asarray(b)], []
    expected = CALLS[call](*given).get()
    with capturing(stream, graphs, STRICT):
        x = CALLS[call](*given)
    given.clear()
    cupy.get_default_memory_pool().free_all_blocks()
    others = [cupy.full(size, 7.0) for size in (200, L.nnz) for _ in range(8)]
    graphs[0].launch()
    assert_array_equal(x.get(), expected)
    assert all((other.get() == 7).all() for other in others)


def test_a_graph_keeps_b_and_out_for_as_long_as_it_lives(emulated, cupy, stream):
    solver, pool, graphs = emulated.solver(L), cupy.cuda.MemoryPool(), []
    with cupy.cuda.using_allocator(pool.malloc):
        rhs, out = cupy.asarray(b), cupy.empty(200)
    solver.solve(rhs, out=out)
    used = pool.used_bytes()
    with capturing(stream, graphs):
        solver.solve(rhs, out=out)
    del rhs, out
    pool.free_all_blocks()
    graphs[0].launch()
    assert pool.used_bytes() == used > 0
    graphs.clear()
    solver @ b
    assert pool.used_bytes() == 0


def test_a_result_that_feeds_the_next_solve_is_not_kept_from_reuse(emulated, cupy, stream):
    solver, x, graphs = emulated.solver(L), cupy.asarray(b), []
    solver @ x
    gc.collect()
    before = emulated.emulator.allocated
    with capturing(stream, graphs):
        for _ in range(50):
            x = solver @ x
    assert emulated.emulator.allocated - before <= 3 * 2048  # Scratch, and two vectors.


def test_the_solves_of_one_graph_share_their_scratch(emulated, cupy, stream):
    solver, rhs, graphs, held = emulated.solver(L), cupy.asarray(b), [], []
    for count in 1, 50:
        before = emulated.emulator.allocated
        with capturing(stream, graphs):
            for _ in range(count):
                solver.solve(rhs, out=rhs)
        held.append(emulated.emulator.allocated - before)
    assert 0 < held[1] <= 4096


def test_what_a_graph_kept_is_freed_once_it_is_gone(emulated, cupy, stream):
    other, rhs, graphs = emulated.solver(L), cupy.asarray(b), []
    other @ rhs
    gc.collect()
    before, solver = emulated.emulator.allocated, OPERATORS["solver"]()
    with capturing(stream, graphs):
        solver @ rhs
    solver = weakref.ref(solver)
    other @ rhs
    gc.collect()
    assert solver()
    graphs.clear()
    other @ rhs
    gc.collect()
    assert not solver()
    assert emulated.emulator.allocated == before


def test_a_result_may_outlive_its_graph_and_is_then_freed_too(emulated, cupy, stream):
    solver, rhs, block, graphs = (
        emulated.solver(L),
        cupy.asarray(b),
        cupy.asarray(np.c_[b, b, b]),
        [],
    )
    expected, _ = solver @ b, solver @ block
    gc.collect()
    before = emulated.emulator.allocated
    with capturing(stream, graphs):
        solver @ block
        x = solver @ rhs  # In a part of the block's memory.
    graphs.pop().launch()
    solver @ b
    assert_array_equal(x.get(), expected)
    del x
    solver @ b
    assert emulated.emulator.allocated == before


REFUSED = {
    "the first transpose": lambda T, rhs, given: T.solve(rhs, "T"),
    "a NumPy b": lambda T, rhs, given: T.solve(b),
    "a solver on the CPU": lambda T, rhs, given: trisolve.TriangularSolver(L).solve(rhs),
    "a new solver": lambda T, rhs, given: trisolve.TriangularSolver(given),
    "a factorisation": lambda T, rhs, given: trisolve.ilu0(given),
    "new values": lambda T, rhs, given: T.with_values(given),
    "a new pattern": lambda T, rhs, given: trisolve.Pattern(L).solve(given.data, rhs),
    "one shot": lambda T, rhs, given: trisolve.spsolve_triangular(given, rhs),
    "refine": lambda T, rhs, given: trisolve.refine(given, rhs, T),
    "linsolve": lambda T, rhs, given: trisolve.linsolve(given, rhs, T),
    "a pattern of a CuPy matrix": lambda T, rhs, given: trisolve.Pattern(given),
    "a pickle": lambda T, rhs, given: pickle.dumps(T),
}


@pytest.mark.parametrize("call", REFUSED)
def test_what_would_plan_or_wait_is_refused_and_the_capture_goes_on(cuda, cupy, stream, call):
    solver, rhs, given, graphs = cuda.solver(L), cupy.asarray(b), cuda.matrix(L), []
    expected = solver @ b
    with capturing(stream, graphs):
        with pytest.raises(RuntimeError, match=r"graph capture.*once before the capture"):
            REFUSED[call](solver, rhs, given)
        x = solver @ rhs
    assert_replays(cupy, graphs[0], rhs, x, expected)
    REFUSED[call](solver, rhs, given)


@pytest.mark.parametrize("call", REFUSED)
def test_a_call_that_would_spoil_a_blocking_streams_capture_is_refused(cuda, cupy, call):
    solver, rhs, given, graphs = cuda.solver(L), cupy.asarray(b), cuda.matrix(L), []
    expected, other = solver @ b, cupy.cuda.Stream()
    with capturing(other, graphs, STRICT):
        with pytest.raises(RuntimeError, match=r"graph capture.*inside `with stream`"):
            REFUSED[call](solver, rhs, given)
        with other:
            x = solver @ rhs
    assert_replays(cupy, graphs[0], rhs, x, expected)


@pytest.fixture
def pytorch_capturing(monkeypatch):
    """A context in which a stand-in for PyTorch says that its current stream is captured."""
    cuda = SimpleNamespace(is_initialized=lambda: True, is_current_stream_capturing=lambda: True)

    @contextmanager
    def context():
        with monkeypatch.context() as patched:
            patched.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
            yield

    return context


@pytest.mark.parametrize("call", REFUSED)
def test_what_would_plan_or_wait_is_refused_while_pytorch_captures(
    cuda, cupy, pytorch_capturing, call
):
    solver, rhs, given, graphs = cuda.solver(L), cupy.asarray(b), cuda.matrix(L), []
    expected, other = solver @ b, cupy.cuda.Stream(non_blocking=True)
    with capturing(other, graphs, STRICT), pytorch_capturing():
        with pytest.raises(RuntimeError, match=r"graph capture.*once before the capture"):
            REFUSED[call](solver, rhs, given)
        with other:
            x = solver @ rhs
    assert_replays(cupy, graphs[0], rhs, x, expected)


@pytest.mark.parametrize("call", REFUSED)
def test_a_capture_that_cuda_does_not_show_is_left_intact(cuda, cupy, stream, call):
    """That of a non-blocking stream which is not the current one. The pool has nothing to spare."""
    solver, rhs, given, graphs = cuda.solver(L), cupy.asarray(b), cuda.matrix(L), []
    expected, other = solver @ b, cupy.cuda.Stream(non_blocking=True)
    cupy.get_default_memory_pool().free_all_blocks()
    with capturing(other, graphs, STRICT):
        REFUSED[call](solver, rhs, given)
        assert_array_equal(solver @ b, expected)
        with other:
            x = solver @ rhs
    assert_replays(cupy, graphs[0], rhs, x, expected)


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_may_be_collected_during_a_capture(cuda, cupy, stream, name):
    solver, rhs, graphs, cycle = cuda.solver(L), cupy.asarray(b), [], [OPERATORS[name]()]
    expected, doomed = solver @ b, weakref.ref(cycle[0])
    cycle.append(cycle)
    with capturing(stream, graphs, STRICT):
        del cycle
        gc.collect()
        x = solver @ rhs
    assert doomed() is None
    assert_replays(cupy, graphs[0], rhs, x, expected)


def test_the_callers_own_mode_of_capture_comes_back(emulated, cupy, stream):
    solver = emulated.solver(L)
    solver @ b
    with capturing(stream, []), pytest.raises(RuntimeError):
        solver.with_values(L)
    assert emulated.emulator.driver.thread_mode() == STRICT


def test_only_a_full_gpu_is_a_memory_error(emulated, cupy, monkeypatch):
    def fail(size):
        raise cupy.cuda.runtime.CUDARuntimeError(700)

    emulated.solver(L)
    monkeypatch.setattr(emulated.emulator, "malloc", fail)
    with pytest.raises(RuntimeError, match="IllegalAddress"):
        trisolve.TriangularSolver(L, device="cuda")


def test_the_advice_to_solve_once_beforehand_works(cuda, cupy, stream):
    solver, rhs, graphs = cuda.solver(L), cupy.asarray(b), []
    expected = solver.solve(rhs, "T").get()
    with capturing(stream, graphs):
        x = solver.solve(rhs, "T")
    assert_replays(cupy, graphs[0], rhs, x, expected)


def test_a_graph_that_kept_nothing_would_be_seen(emulated, cupy, stream, monkeypatch):
    from emulator import KernelError

    solver, rhs, graphs = emulated.solver(L), cupy.asarray(b), []
    solver @ rhs
    monkeypatch.setattr("trisolve._backends.cuda.graphs.Graphs.joining", lambda *_: stream)
    with capturing(stream, graphs):
        solver @ rhs
    del solver
    gc.collect()
    with pytest.raises(KernelError, match="freed"):
        graphs[0].launch()
