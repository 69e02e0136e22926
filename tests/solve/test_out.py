"""``out=``: the caller owns the result."""

import gc
import tracemalloc

import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from devices import Device, host
from numpy.testing import assert_array_equal
from scipy.sparse.linalg import splu

import trisolve

L, A = patterns.triangle("grid", 40), patterns.system(40, hermitian=False)
OPERATORS = {
    "solver": lambda **options: trisolve.TriangularSolver(L, **options),
    "scaled": lambda **options: trisolve.TriangularSolver(L * 1e9, precision="float16", **options),
    "complex": lambda **options: trisolve.TriangularSolver(L * 1j, **options).H,
    "reordered": lambda **o: trisolve.TriangularSolver(patterns.scrambled(L)[0], reorder=True, **o),
    "ic0": lambda **options: trisolve.ic0(patterns.system(40), **options),
    "ilu0": lambda **options: trisolve.ilu0(A, precision="bfloat16", **options),
    "ordered": lambda **options: trisolve.ilu(A, 1, ordering="multicolor", **options),
    "superlu": lambda **options: trisolve.from_superlu(splu(A.tocsc()), **options),
    "equilibrated": lambda **o: trisolve.from_factors(L, equilibration=patterns.numbers(40), **o),
    "half": lambda **options: trisolve.ilu(A, ordering="rcm", **options).split()[0],
}
LAYOUTS = {  # Each takes an (n, k) view of an array with room for it twice in each direction.
    "row-major": lambda room, n, k: room.reshape(-1, k)[1 : n + 1],
    "column-major": lambda room, n, k: room.reshape(-1, n)[1 : k + 1].T,
    "strided": lambda room, n, k: room[::2, 1::2],
    "reversed": lambda room, n, k: room[n:0:-1, k:0:-1],
}

pytestmark = pytest.mark.unpacked_too


def fetched(array):
    """A CuPy array of any strides, an entry at a time; anything else as NumPy sees it."""
    if type(array).__module__ != "cupy":
        return np.asarray(array)
    return np.array([array[at].get() for at in np.ndindex(array.shape)])


@pytest.mark.parametrize("shape", [(40,), (40, 1), (40, 3), (40, 18)], ids=str)
@pytest.mark.parametrize("name", OPERATORS)
def test_out_gets_the_bits_of_a_new_x_in_any_layout_and_nothing_else_changes(device, name, shape):
    operator = OPERATORS[name](device=device.name)
    b = patterns.numbers(shape, is_complex=shape == (40, 3))
    for layout, trans in zip(LAYOUTS.values(), "NTHN", strict=True):
        x, k = device.apply(operator, b, trans), b.size // 40
        expected = np.full((80, 2 * k), 7, x.dtype)
        room = device.array(expected.copy())
        out = layout(room, 40, k)[:, 0] if b.ndim == 1 else layout(room, 40, k)
        assert operator.solve(device.array(b), trans, out=out) is out
        layout(expected, 40, k)[...] = x.reshape(40, k)
        assert_array_equal(host(room), expected)


@pytest.mark.parametrize("shape", [(40,), (40, 2), (40, 18)], ids=str)
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("name", OPERATORS)
def test_out_may_be_b(device, name, order, shape):
    operator = OPERATORS[name](device=device.name)
    for is_complex in {True, name == "complex"}:
        b = np.asarray(patterns.numbers(shape, is_complex=is_complex), order=order)
        expected, given = device.apply(operator, b), device.array(b)
        assert_array_equal(host(operator.solve(given, out=given)), expected)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("build", [trisolve.TriangularSolver, trisolve.ilu0])
def test_out_may_be_b_in_each_format(device, build, dtype):
    operator, b = device.build(build, L, precision=dtype), patterns.numbers(40).astype(dtype)
    expected, given = device.apply(operator, b), device.array(b)
    assert_array_equal(host(operator.solve(given, out=given)), expected, strict=True)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("of_b", "of_out"),
    [(np.s_[:-1], np.s_[1:]), (np.s_[1:], np.s_[:0:-1]), (np.s_[1:], np.s_[1:]), (np.s_[1:], None)],
    ids=["shifted", "reversed", "another view", "the same"],
)
def test_out_may_overlap_b_across_many_tiles(device, of_b, of_out, threads):
    solver = device.solver(patterns.triangle("random", 7000), threads=threads)
    room = patterns.numbers(7001)
    expected, room = device.apply(solver, room[of_b]), device.array(room)
    b = room[of_b]
    out = b if of_out is None else room[of_out]
    solver.solve(b, out=out)
    assert_array_equal(host(room)[of_out or of_b], expected)


@pytest.mark.parametrize("shift", [-3000, 3000])
def test_an_overlap_is_seen_in_arrays_that_another_library_lends(cuda, shift):
    import cupy

    def lent(view):
        memory = cupy.cuda.UnownedMemory(view.data.ptr, view.nbytes, view, view.device.id)
        return cupy.ndarray(view.shape, view.dtype, cupy.cuda.MemoryPointer(memory, 0))

    solver, room = cuda.solver(patterns.counting(5000)), cuda.array(np.ones(11_000))
    out = solver.solve(lent(room[3000:8000]), out=lent(room[3000 + shift : 8000 + shift]))
    assert_array_equal(out.get(), np.arange(1, 5001))


def test_out_is_of_bs_kind_wherever_the_solver_is(cuda):
    b = patterns.numbers(40)
    for where, vectors in ("cuda", Device("cpu")), ("cpu", cuda):
        solver, room = trisolve.TriangularSolver(L, device=where), vectors.array(np.zeros((40, 2)))
        solver.solve(vectors.array(b), out=room[:, 1])
        assert_array_equal(host(room), np.c_[np.zeros(40), solver @ b])


def test_out_may_be_a_subclass_or_unaligned_or_empty(tmp_path):
    solver, b = trisolve.TriangularSolver(L), patterns.numbers((40, 1))
    mapped = np.memmap(tmp_path / "x", float, "w+", shape=(40, 1))
    for out in mapped, np.zeros(321, np.uint8)[1:].view(float)[:, None]:
        assert solver.solve(b.tolist(), out=out) is out
        assert_array_equal(out, solver @ b)
    out = np.ones((40, 0))
    assert solver.solve(np.ones((40, 0)), out=out) is out


def test_a_solve_into_out_allocates_no_vector():
    solver, b = trisolve.TriangularSolver(patterns.counting(10**5)), np.ones(10**5)
    solver.solve(b, out=(out := b.copy()))
    tracemalloc.start()
    solver.solve(b, out=out)
    solver.solve(b, out=b)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(b)  # Less than a byte for each row.


@pytest.mark.parametrize("name", ["solver", "superlu"])
@pytest.mark.parametrize(
    ("out", "error"),
    [
        (np.full(40, 7.0), ValueError),
        (np.full((2, 40), 7.0), ValueError),
        (np.full((40, 2), 7, "float32"), TypeError),
        (np.full((40, 2), 7, "complex128"), TypeError),
        (np.full((40, 2), 7, ">f8"), TypeError),
        (np.lib.stride_tricks.as_strided(np.full(2, 7.0), (40, 2), (0, 8)), ValueError),
        (np.lib.stride_tricks.as_strided(np.full(42, 7.0), (40, 2), (8, 16)), ValueError),
        (np.frombuffer(np.full(80, 7.0).tobytes()).reshape(40, 2), None),
        (np.ma.array(np.full((40, 2), 7.0)), TypeError),
        ([[7.0] * 2] * 40, TypeError),
        (sp.csr_array(np.full((40, 2), 7.0)), TypeError),
    ],
)
def test_a_bad_out_is_refused_and_untouched(device, name, out, error):
    operator, place = OPERATORS[name](device=device.name), device if error else Device("cpu")
    b, given = place.array(np.ones((40, 2))), place.array(out)
    with pytest.raises(error or ValueError, match=r"^out is"):
        operator.solve(b, out=given)
    left = given if sp.issparse(given) else fetched(given)
    assert left.min() == left.max() == 7


def test_out_is_untouched_by_other_errors_and_must_be_where_b_is(cuda):
    solver, on_host = cuda.solver(L), np.full(40, 7.0)
    on_gpu = cuda.array(on_host)
    for b, out in (on_host, on_gpu), (on_gpu, on_host):
        with pytest.raises(TypeError, match=r"out is a .* and x is a "):
            solver.solve(b, out=out)
        with pytest.raises(ValueError, match="trans"):
            solver.solve(out, "C", out=out)
        assert_array_equal(host(out), 7)


def test_out_is_untouched_if_memory_runs_out_at_any_point(emulated, monkeypatch):
    import cupy

    M, machine, refusals = emulated.build(trisolve.ilu0, A), emulated.emulator, 0
    expected, b = (
        emulated.apply(emulated.build(trisolve.ilu0, A), np.ones(40), "T"),
        emulated.array(np.ones(40)),
    )
    while True:
        gc.collect()
        cupy.get_default_memory_pool().free_all_blocks()
        monkeypatch.setattr(machine, "capacity", machine.allocated + 256 * refusals)
        try:
            M.solve(b, "T", out=b)
            break
        except MemoryError:
            assert_array_equal(b.get(), 1)
            refusals += 1
    assert refusals > 5
    assert_array_equal(b.get(), expected)


@pytest.mark.parametrize("name", ["solver", "reordered", "scaled", "ic0"])
def test_out_costs_a_gpu_no_further_launch(emulated, name):
    operator, b = OPERATORS[name](device="cuda"), emulated.array(np.ones(40))
    logs = []
    for out in None, b, emulated.array(np.ones(80))[::-2]:
        emulated.emulator.reset()
        operator.solve(b, out=out)
        logs.append([*emulated.emulator.log])
    assert logs[0] == logs[1] == logs[2]
