"""A few right-hand sides in one pass over the CPU's plan: each gets the bits that it gets alone."""

import cases
import numpy as np
import patterns
import pytest
from numpy.testing import assert_array_equal
from oracle import all_ones, assert_stable, bits, widened

import trisolve
from trisolve._backends.cpu import backend, threads

N = 3000
# Each takes a kernel of its own, and seconds to compile.
KINDS = {
    "2": (2, False, {}),
    "3": (3, False, {}),
    "4": (4, False, {}),
    "5": (5, False, {}),
    "8": (8, False, {}),
    "3, complex": (3, True, {}),
    "3, narrow": (3, False, {"storage": "bfloat16", "precision": "float16"}),
}


@pytest.fixture(autouse=True)
def all_are_large(monkeypatch):
    monkeypatch.setattr(backend, "FEWEST_PACKED", 0)


def assert_as_alone(solver, B, trans="N"):
    X = solver.solve(B, trans)
    assert_array_equal(widened(X).T, [widened(solver.solve(column, trans)) for column in B.T])
    return X


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("pattern", patterns.CPU_PATTERNS)
def test_each_kind_of_slice_solves_each_column_as_if_alone(pattern, kind):
    k, is_complex, options = KINDS[kind]
    A = patterns.triangle(pattern, N, True, formats := options.values(), is_complex)
    B = patterns.numbers((N, k), None, is_complex, formats)
    solver = trisolve.TriangularSolver(A, **options)
    assert_stable(A, X := assert_as_alone(solver, B), B, **options)
    assert_stable(A.conj().T, assert_as_alone(solver, B, "H"), B, **options)
    assert_array_equal(solver.solve(B, out=B), X)


@pytest.mark.parametrize("pattern", patterns.CPU_PATTERNS)
def test_a_nan_stays_in_its_column_and_is_never_the_sentinel(pattern):
    B = patterns.numbers((N, 3))
    B[::7, 1], B[::11, 2] = all_ones("float64"), np.inf
    X = assert_as_alone(trisolve.TriangularSolver(patterns.triangle(pattern, N)), B)
    assert np.isfinite(X[:, 0]).all()
    assert (bits(X) != bits(all_ones("float64", (1,)))).all()


def test_a_diagonal_without_a_reciprocal_is_divided_by_in_its_own_row():
    A = patterns.triangle("diagonal", 64)
    A.data[::3] = 2.0**-1060
    X = assert_as_alone(trisolve.TriangularSolver(A), A @ np.tile([1.0, 2, 4], (64, 1)))
    assert_array_equal(X[::3], [[1, 2, 4]] * 22)


def test_threads_share_a_block_and_change_no_bit(monkeypatch):
    monkeypatch.setattr(threads, "WORK_PER_THREAD", 1)
    A = cases.lu_factor(130, "L")
    B, shared = patterns.numbers((A.shape[0], 3)), trisolve.TriangularSolver(A, threads=2)
    assert shared.info["threads"] == 2
    assert_array_equal(assert_as_alone(shared, B), trisolve.TriangularSolver(A, threads=1) @ B)


def test_a_block_of_eight_needs_no_further_copy_of_the_values():
    solver = trisolve.TriangularSolver(patterns.triangle("band", N))
    held = solver.info["host_bytes"]
    solver @ patterns.numbers((N, 8))
    assert solver.info["host_bytes"] == held
