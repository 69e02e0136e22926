"""Memory stays flat, and offsets past 2^31 are right.

The huge arrays are address space only: just the pages that a kernel visits are ever touched.
"""

import ctypes
import gc
import mmap
import os
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import patterns
import plans
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal

import trisolve
from trisolve._backends.base import Compressed
from trisolve._backends.cuda.backend import CudaBackend
from trisolve._backends.cuda.planner import layout
from trisolve.kernels.cpu import direct as cpu_direct
from trisolve.kernels.cpu import encode as cpu_encode

FAR = 2**31 + 64
POINTER = 8  # Bytes: the least that a leak keeps.
L, b = patterns.triangle("dense tail", 300), patterns.numbers(300)


def kept_by_each_call(call, calls):
    """The bytes that stay allocated, on average, once the first calls have filled every cache."""
    # CPython's cache of attributes keeps up to 4,096 names alive, by their addresses. NumPy's
    # ``cumsum`` makes a new name in each call, so that cache grows by luck.
    forget_names = getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache
    held = []
    call()  # It compiles.
    tracemalloc.start()
    try:
        for count in 200, calls:
            for _ in range(count):
                call()
            gc.collect()
            forget_names()
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    return (held[1] - held[0]) / calls


USES = {
    "solve": (10_000, lambda solver: solver @ b),
    "transposed block": (2000, lambda solver: solver.T @ np.c_[b, b, b, b]),
    "new solver": (2000, lambda solver: trisolve.TriangularSolver(np.tri(2)).T @ b[:2]),
    "one shot": (2000, lambda solver: trisolve.spsolve_triangular(L, b)),
}


@pytest.mark.parametrize(("calls", "use"), USES.values(), ids=USES)
def test_host_memory_stays_flat(calls, use):
    solver = trisolve.TriangularSolver(L, precision="float16")
    assert kept_by_each_call(lambda: use(solver), calls) < POINTER


def test_a_leak_of_one_object_would_show():
    leaked = []
    assert kept_by_each_call(lambda: leaked.append(object()), 2000) > POINTER


def repeating(period, count):
    """``np.tile(period, count)`` in the memory of one period, which is mapped over and over."""
    whole = mmap.mmap(-1, period.nbytes * count)
    start, file = np.frombuffer(whole, np.uint8).ctypes.data, os.memfd_create("period")
    os.write(file, period)
    for at in range(start, start + len(whole), period.nbytes):
        where, fixed = (ctypes.c_void_p(at), ctypes.c_size_t(period.nbytes)), 0x10
        ctypes.CDLL(None).mmap(*where, mmap.PROT_READ, mmap.MAP_SHARED | fixed, file, None)
    os.close(file)
    return np.frombuffer(whole, period.dtype)


@pytest.mark.huge
def test_a_one_shot_solve_takes_more_than_2_31_nonzeros():
    width, height = 2**22, 2**9 + 1
    A = sp.csr_array((width + height,) * 2, dtype=np.float32)
    A.indices = repeating(np.arange(width, dtype=np.int32), height)
    A.data = np.zeros(len(A.indices), np.float32)
    A.indptr = np.r_[np.zeros(width, np.int64), np.arange(height + 1) * width]
    A.data[-5] = -7
    x = trisolve.spsolve_triangular(A, np.ones(width + height, np.float32), unit_diagonal=True)
    assert (x[-1], x[:-1].min(), x[:-1].max()) == (8, 1, 1)


@pytest.mark.huge
def test_a_plan_may_lie_past_2_31(device):
    solver = device.solver(L, storage="float16")
    held, expected = solver._values._arrays, device.apply(solver, b)
    ((plan, values),) = held.items()

    def moved(array):
        if device.kind == "cpu":
            (result := np.empty(FAR + array.size, array.dtype))[FAR:] = array
        else:
            (result := cupy.empty(FAR + array.size, array.dtype))[FAR:].set(array.get())
        return result

    if device.kind == "cpu":
        tiles = plan.tiles.copy()
        tiles[:, [cpu_encode.CODE, cpu_encode.VALUES]] += FAR
        plan = replace(plan, tiles=tiles, code=moved(plan.code))
        assert_array_equal(plan.substitute(moved(values), b, b.dtype), expected)
        return
    import cupy

    tiles = plan._arrays.tiles.get()
    tiles[:, [layout.ENTRY, layout.VALUE]] += FAR
    plan._arrays = plan._arrays._replace(
        tiles=device.array(tiles), places=moved(plan._arrays.places)
    )
    held[plan] = moved(values)
    solver._solves.clear()
    assert_array_equal(device.apply(solver, b), expected)
    del solver, held, plan
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.huge
@pytest.mark.parametrize("form", ["csr", "csc"])
def test_the_cpu_reaches_rows_times_columns_past_2_31(form):
    A, k = patterns.counting(3).astype(np.float32).asformat(form), FAR // 2
    vectors = [np.empty(3 * k, np.float32) for _ in range(2 if form == "csr" else 1)]
    vectors[0].reshape(3, k)[:, :16] = 1
    solve = cpu_direct.solve_by_rows if form == "csr" else cpu_direct.solve_by_columns
    assert solve(
        A.indptr, A.indices, None, False, True, True, A.data, vectors[0], vectors[-1], k, 16
    )
    assert_array_equal(vectors[-1].reshape(3, k)[:, 15], [1, 2, 3])


@pytest.mark.huge
def test_the_direct_kernel_reaches_rows_times_columns_past_2_31(emulated, monkeypatch):
    """Only the first group of columns is filled and solved."""

    def fill_the_first_columns(target, byte, size, stream):
        for at in [*range(0, size, 2 * k), size - 16]:
            ctypes.memset(target + at, byte, min(16, size - at))

    def one_group(source):
        return source.replace("((k - 1) >> log_columns) + 1", "1")

    k, A = FAR // 2, patterns.counting(3)
    monkeypatch.setattr(emulated.emulator, "memsetAsync", fill_the_first_columns)
    matrix = Compressed(A.indptr, A.indices, by_rows=True, lower=True), A.data.astype(np.float16)
    with emulated.emulator.planted(one_group):
        x = CudaBackend(0).direct(*matrix, ones_in(slice(8), k, np.float32), np.dtype(np.float16))
    assert [row[:8].get()[7] for row in x] == [1, 2, 3]


@pytest.mark.huge
def test_the_planned_kernel_reaches_rows_times_columns_past_2_31(emulated, monkeypatch):
    """Only the last group of columns is filled and solved."""

    def fill_the_last_group(target, byte, size, stream):
        ctypes.memset(target + size - 256, byte, 256)
        ctypes.c_uint64.from_address(target).value = k // 8 - 2  # The last ticket taken.

    k, A = FAR // 2, patterns.counting(3)
    solver = plans.solver_with(A, next(plans.candidates(A, 8)), precision="float16")
    monkeypatch.setattr(emulated.emulator, "memsetAsync", fill_the_last_group)
    x = solver.solve(ones_in(slice(-8, None), k, np.float16))
    assert [row[-8:].get()[7] for row in x] == [1, 2, 3]


@pytest.mark.huge
@pytest.mark.parametrize("path", ["planned", "shallow", "direct"])
def test_a_whole_solve_reaches_rows_times_columns_past_2_31(cuda, path):
    """On a real GPU, where it takes about 30 GB. The emulated one only rehearses it."""
    import cupy

    blocks, k = (2**14, 2**16) if cuda.kind == "gpu" else (50, 20)
    A = sp.kron(sp.eye_array(blocks), patterns.counting(3), "csr").astype(np.float32)
    A.eliminate_zeros()
    (rhs := cupy.empty((3 * blocks, k), np.float16)).data.memset(0x3C, rhs.nbytes)
    if path == "direct":
        x = trisolve.spsolve_triangular(cuda.matrix(A), rhs, precision="float16")
    else:
        tiled = (own for own in plans.candidates(A, 8) if not own.cut.is_shallow)
        candidate = plans.shallow(A, 8) if path == "shallow" else next(tiled)
        x = plans.solver_with(A, candidate, precision="float16").solve(rhs)
    one = np.uint16(0x3C3C).view(np.float16)
    expected = np.tile([[one], [2 * one], [2 * one + one]], k)
    for first in 0, 3 * (2 * blocks // 3), 3 * (blocks - 1):  # The second straddles 2^31.
        assert_array_equal(x[first : first + 3].get(), expected)
    if cuda.kind == "emulated":
        (kernel,) = (what for what, _ in cuda.emulator.log if "float16" in what)
        assert path in kernel
    del x, rhs
    cupy.get_default_memory_pool().free_all_blocks()


def ones_in(columns, k, dtype):
    import cupy

    rhs = cupy.empty((3, k), dtype)
    for row in rhs:
        row[columns].set(np.ones(8, dtype))
    return rhs
