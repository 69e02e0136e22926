"""Solves inside CUDA graphs."""

import gc
import pickle
import weakref
from contextlib import contextmanager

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
    gc.collect()  # A strict capture forbids cudaFree.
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
    monkeypatch.setattr("trisolve._backends.cuda.capture.Graphs.joining", lambda *_: stream)
    with capturing(stream, graphs):
        solver @ rhs
    del solver
    gc.collect()
    with pytest.raises(KernelError, match="freed"):
        graphs[0].launch()
