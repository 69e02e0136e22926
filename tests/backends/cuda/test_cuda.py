"""The launch path: streams, synchronisation, several GPUs and device memory."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from oracle import assert_stable
from scipy.sparse.linalg import splu

import trisolve
from trisolve._backends.cuda import runtime

L, A, b = patterns.triangle("grid", 200), patterns.system(), patterns.numbers(200)
OPERATORS = {
    "solver": lambda **options: trisolve.TriangularSolver(L * 1e9, **options),
    "ic0": lambda **options: trisolve.ic0(A, **options),
    "ilu0": lambda **options: trisolve.ilu0(A, **options),
    "ordered": lambda **options: trisolve.ic(A, 1, ordering="rcm", **options).with_values(2 * A),
    "superlu": lambda **options: trisolve.from_superlu(splu(A.tocsc()), **options),
}


@pytest.fixture
def cupy():
    import cupy

    return cupy


@pytest.fixture
def held(emulated, cupy):
    """A function that gives the bytes of device memory that something still refers to."""

    def measure():
        gc.collect()
        cupy.get_default_memory_pool().free_all_blocks()
        return emulated.emulator.allocated

    return measure


def test_the_solve_runs_where_a_lives_and_returns_where_b_does(cuda, cupy):
    for matrix, home in (L, "cpu"), (cuda.matrix(L), "cuda:0"):
        solver = trisolve.TriangularSolver(matrix)
        assert solver.info["device"] == home
        for rhs in b, cuda.array(b), cuda.array(np.c_[b, b][::-1])[::-1, 1]:
            for x in solver @ rhs, trisolve.spsolve_triangular(matrix, rhs):
                assert type(x) is type(rhs)
                assert_stable(L, cupy.asnumpy(x), b)


def test_auto_takes_the_gpu_and_cpu_overrules_a(cuda):
    assert trisolve.TriangularSolver(L, device="auto").info["device"] == "cuda:0"
    assert trisolve.TriangularSolver(cuda.matrix(L), device="cpu").info["device"] == "cpu"


def test_a_gpu_that_is_not_there_is_named(cuda):
    with pytest.raises(RuntimeError, match="no GPU 99"):
        trisolve.TriangularSolver(L, device="cuda:99")


@pytest.mark.parametrize("precision", [None, "float16"])
@pytest.mark.parametrize("name", OPERATORS)
def test_an_application_stays_on_the_current_stream_and_never_waits(
    emulated, cupy, name, precision
):
    operator = OPERATORS[name](device="cuda", precision=precision)
    vector, block = emulated.array(b), emulated.array(np.asfortranarray(np.c_[b, 1j * b]))
    operator.solve(vector, "T")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        emulated.emulator.reset()
        for trans in "NTH":
            operator.solve(vector, trans)
            operator.solve(block, trans)
    done, streams = zip(*emulated.emulator.log, strict=True)
    assert set(streams) == {stream.ptr}
    assert not {"synchronize", "upload", "download"} & set(done)


@pytest.mark.parametrize(("name", "solves"), [("solver", 1), ("ic0", 2), ("ordered", 2)])
@pytest.mark.parametrize(
    ("precision", "launches"), [(None, ["planned"]), ("float16", ["raise", "planned"])]
)
def test_a_solve_is_one_memset_and_one_launch_or_two(emulated, name, solves, precision, launches):
    operator = OPERATORS[name](device="cuda", precision=precision)
    rhs = emulated.array(np.c_[b, b].astype("float32")[:, 0])
    emulated.emulator.reset()
    operator.solve(rhs)
    done = [what.partition("_")[0] for what, _ in emulated.emulator.log]
    assert done == ["memset", *launches] * solves


@pytest.mark.parametrize("occupancy", [1, 2])
def test_the_grid_follows_the_kernels_occupancy(emulated, monkeypatch, occupancy):
    monkeypatch.setattr(runtime, "_gpu", runtime.Gpu)  # Not cached.
    monkeypatch.setattr(emulated.emulator, "occupancy", occupancy)
    wide, rhs = patterns.triangle("diagonal", 8000), patterns.numbers(8000)
    for solve in emulated.planned, emulated.direct:
        assert_stable(wide, solve(wide, rhs), rhs)
        assert emulated.emulator.grid == 2 * occupancy  # It has two processors.


def test_a_wide_block_gets_a_plan_of_its_own_which_new_values_share(cuda):
    wide, B = patterns.triangle("arrow", 40), patterns.numbers((40, 800))
    solver = cuda.solver(wide)
    alone = solver.info["bytes"]
    assert_stable(wide, cuda.apply(solver, B[:, :8]), B[:, :8])
    assert solver.info["bytes"] == alone
    assert_stable(wide, cuda.apply(solver, B), B)
    assert solver.info["bytes"] > alone
    doubled = solver.with_values(2 * wide)
    assert doubled.info["bytes"] == alone
    assert_array_equal(2 * cuda.apply(doubled, B), cuda.apply(solver, B))
    assert doubled.info["bytes"] == solver.info["bytes"]


def test_a_solver_takes_many_layouts_in_turn(cuda):
    solver, B = (
        cuda.solver(L * 1j, precision="float32"),
        patterns.numbers((200, 6), formats=["float32"]),
    )
    views = [
        view
        for dtype in "fd"
        for k in range(1, 6)
        for view in (B.astype(dtype)[:, :k], B.astype(dtype)[::-1, k:])
    ]
    cases = [(view, trans) for view in views for trans in "TH"]
    for view, trans in cases + cases[::-1]:
        fresh = cuda.planned(L * 1j, view, trans=trans, precision="float32")
        assert_array_equal(cuda.apply(solver, view, trans), fresh, strict=True)
    assert 0 < len(solver._solves) < len(cases)


@pytest.mark.parametrize("storage", ["float64", "float16"])
def test_a_solver_without_new_values_keeps_no_map_but_its_plans_own(emulated, held, storage):
    solver = emulated.solver(patterns.triangle("grid", 5000), storage=storage)
    before, info = held(), solver.info
    emulated.apply(solver, np.ones(5000), "T")
    grown = {key: solver.info[key] - info[key] for key in ("bytes", "device_bytes")}
    assert held() - before == grown["device_bytes"]
    more = grown["device_bytes"] - grown["bytes"] - 4 * (info["nonzeros"] + info["rows"])
    assert 0 <= more < 8 * 128  # The nine arrays of a plan each begin on a cache line.


@pytest.mark.parametrize("updated", [False, True])
def test_the_first_transposed_solve_neither_frees_nor_waits(emulated, cupy, monkeypatch, updated):
    """cudaFree waits for all streams."""
    solver, rhs, freed = emulated.solver(L), emulated.array(b), []
    solver = solver.with_values(emulated.matrix(L)) if updated else solver
    gc.collect()
    with cupy.cuda.Stream(non_blocking=True) as stream, monkeypatch.context() as patched:
        patched.setattr(emulated.emulator, "free", freed.append)
        emulated.emulator.reset()
        solver.solve(rhs, "T")
    assert not freed
    assert ("synchronize", stream.ptr) not in emulated.emulator.log


def test_reading_the_values_back_does_not_wait_for_the_callers_stream(emulated, cupy):
    solver, M = emulated.solver(L), emulated.build(trisolve.ilu0, A)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        emulated.emulator.reset()
        pickle.dumps(solver), solver.solve_sparse(b), M.U
    assert "download" in dict(emulated.emulator.log)
    assert stream.ptr not in {queue for _, queue in emulated.emulator.log}


def test_construction_ends_with_the_plan_on_the_device(emulated):
    emulated.solver(L)
    assert emulated.emulator.log[-1][0] == "synchronize"
    solver = trisolve.TriangularSolver(L, device="cuda")
    assert emulated.emulator.log[-1][0] == "synchronize"
    emulated.emulator.reset()
    solver.with_values(2 * L)
    assert [what for what, _ in emulated.emulator.log] == ["upload", "synchronize"]


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("index", ["int32", "int64"])
def test_a_one_shot_solve_leaves_cupy_csr_on_the_device(emulated, index, dtype):
    matrix = L.astype(dtype)
    matrix.indices, matrix.indptr = matrix.indices.astype(index), matrix.indptr.astype(index)
    matrix, rhs = emulated.matrix(matrix), emulated.array(b.astype(dtype))
    emulated.emulator.reset()
    trisolve.spsolve_triangular(matrix, rhs)
    done = [what for what, _ in emulated.emulator.log if what != "synchronize"]
    assert done == ["memset", "memset", f"direct_{dtype}_{dtype}", "download"]  # Of the verdict.
    assert emulated.emulator.log[-1][0] == "synchronize"


@pytest.mark.parametrize("name", OPERATORS)
def test_a_stream_that_was_chosen_by_use_stays_the_current_one(cuda, cupy, name):
    stream = cupy.cuda.Stream(non_blocking=True)
    try:
        stream.use()
        operator = OPERATORS[name](device="cuda")
        if name != "superlu":
            operator = operator.with_values(cuda.matrix(L if name == "solver" else A))
        operator.solve(cuda.array(b), "T")
        assert cupy.cuda.get_current_stream() is stream
    finally:
        cupy.cuda.Stream.null.use()


def test_eight_streams_share_a_solver(cuda, cupy):
    solver = cuda.solver(L, precision="float32")

    def solve(number):
        with cupy.cuda.Stream(non_blocking=True):
            rhs = cupy.empty(200)
            rhs.set(b * 2**number)
            results = [solver.solve(rhs, "NT"[number % 2]) for _ in range(10)]
            return [x.get() / 2**number for x in results]

    with ThreadPoolExecutor(8) as pool:
        for number, results in enumerate(list(pool.map(solve, range(8)))):
            assert_array_equal(results, [solver.solve(b, "NT"[number % 2])] * 10)


def test_a_dropped_stream_lives_until_its_solve_is_done(emulated, cupy, monkeypatch):
    solver, rhs, destroyed = emulated.solver(L), emulated.array(b), []

    def solve_on_a_new_stream():
        with cupy.cuda.Stream() as stream:
            solver.solve(rhs)
        return stream.ptr

    monkeypatch.setattr(emulated.emulator, "streamDestroy", destroyed.append)
    with monkeypatch.context() as running:
        running.setattr(emulated.emulator, "eventQuery", lambda event: 600)  # Not ready.
        handles = {solve_on_a_new_stream() for _ in range(3)}
    assert not handles & set(destroyed)
    solve_on_a_new_stream()
    assert handles <= set(destroyed)


def test_a_gpu_that_another_process_holds_counts_as_none(emulated, cupy, monkeypatch):
    def refuse(*_):
        raise cupy.cuda.runtime.CUDARuntimeError(46)

    monkeypatch.setattr(runtime, "_gpu", runtime.Gpu)  # Not cached.
    monkeypatch.setattr(emulated.emulator, "streamIsCapturing", refuse)
    assert trisolve.TriangularSolver(L, device="auto").info["device"] == "cpu"
    with pytest.raises(RuntimeError, match="GPU 0 cannot be used"):
        trisolve.TriangularSolver(L, device="cuda")


def test_a_second_gpu_is_used_without_being_current(emulated, cupy):
    with cupy.cuda.Device(1):
        matrix, rhs = emulated.matrix(L), emulated.array(b)
    solver = trisolve.TriangularSolver(matrix)
    refined = trisolve.refine(matrix, rhs, solver).x
    for x in solver @ rhs, trisolve.spsolve_triangular(matrix, rhs), refined:
        assert x.device.id == 1
        assert_stable(L, x.get(), b)
    assert cupy.cuda.Device().id == 0


def test_an_array_on_another_gpu_is_refused(emulated, cupy):
    with cupy.cuda.Device(1):
        elsewhere = emulated.array(b)
    for call in (
        lambda: emulated.solver(L).solve(elsewhere),
        lambda: trisolve.spsolve_triangular(emulated.matrix(L), elsewhere),
        lambda: trisolve.spsolve_triangular(emulated.matrix(L), elsewhere, device="cuda:1"),
    ):
        with pytest.raises(ValueError, match=r"is on cuda:\d and the solve runs on cuda:\d"):
            call()


def test_a_pickle_of_a_gpu_solver_loads_on_a_gpu(cuda):
    solver = pickle.loads(pickle.dumps(trisolve.TriangularSolver(cuda.matrix(L))))
    assert solver.info["device"] == "cuda:0"


def test_running_out_of_memory_at_any_point_leaves_the_solver_usable(emulated, cupy):
    solver, rhs, machine = (
        emulated.solver(L, precision="float16"),
        emulated.array(b),
        emulated.emulator,
    )
    expected, refusals = emulated.planned(L, b, trans="T", precision="float16"), 0
    gc.collect()
    try:
        while True:
            cupy.get_default_memory_pool().free_all_blocks()
            machine.capacity = machine.allocated + 512 * refusals
            try:
                x = solver.solve(rhs, "T")
                break
            except MemoryError:
                refusals += 1
    finally:
        machine.capacity = 2**62
    assert refusals > 5
    assert_array_equal(x.get(), expected)


def test_device_memory_stays_flat_and_is_given_back(emulated, held):
    tiny, rhs = sp.csr_array([[2.0, 0], [1, 4]]), emulated.array(b[:2])
    before, solver = held(), emulated.solver(tiny)
    solver.T @ rhs
    after_one = emulated.emulator.allocated
    for _ in range(2000):
        solver.T @ rhs
    assert emulated.emulator.allocated == after_one
    del solver
    assert held() == before


@pytest.mark.parametrize("name", OPERATORS)
def test_cupys_solvers_can_wrap_an_operator(cuda, name):
    from cupyx.scipy.sparse.linalg import aslinearoperator

    operator = OPERATORS[name](device="cuda")
    wrapped = aslinearoperator(operator)
    assert (wrapped.shape, wrapped.dtype) == (operator.shape, operator.dtype)
    for rhs in b, b[:, None]:
        assert_array_equal(wrapped.matvec(cuda.array(rhs)).get(), operator @ rhs)
        assert_array_equal(wrapped.rmatvec(cuda.array(rhs)).get(), operator.H @ rhs)
