"""Small inputs modelled on faults that users of other solvers have reported."""

import pickle
import tracemalloc
from collections import deque
from functools import partial

import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from numpy.linalg import LinAlgError
from numpy.testing import assert_array_equal
from oracle import FORMATS, HALVES, all_ones, widened
from scipy.sparse.linalg import LinearOperator

import trisolve

L = sp.csr_array([[2.0, 0], [1, 4]])
F = sp.csr_array([[2.0, 1], [1, 4]])
N = sp.csr_array([[0.0, 0], [3, 0]])
b = np.array([2.0, 5])


@pytest.mark.parametrize("form", ["csr", "csc"])
def test_the_other_triangle_is_refused_or_ignored(solve, form):
    full = F.asformat(form)
    with pytest.raises(LinAlgError, match=r"entry \(0, 1\).*check_triangular=False"):
        solve(full, b)
    assert_array_equal(solve(full, b, check_triangular=False), [1, 1])
    assert_array_equal(solve(full, np.array([3.0, 4]), False, check_triangular=False), [1, 1])


@pytest.mark.parametrize("form", ["csr", "csc"])
def test_a_stored_zero_may_lie_in_the_other_triangle(solve, form):
    A = sp.csr_array(([2.0, 0, 1, 4], [0, 1, 0, 1], [0, 2, 4])).asformat(form)
    assert A.nnz == 4
    assert_array_equal(solve(A, b), [1, 1])
    assert_array_equal(solve(A, b, unit_diagonal=True), [2, 3])


def test_a_unit_diagonal_need_not_be_stored(solve):
    assert_array_equal(solve(N, b, unit_diagonal=True), [2, -1])
    B = np.array([[4.0, 7], [1, 2]])
    assert_array_equal(solve(N, B, trans="T", unit_diagonal=True), [[1, 1], [1, 2]])


def test_an_integer_b_gives_fractions(solve):
    assert_array_equal(solve(L, np.array([1, 1])), [0.5, 0.125])


def test_a_real_matrix_takes_a_complex_b(solve):
    assert_array_equal(solve(L, np.array([2 + 2j, 5 + 1j])), [1 + 1j, 1])


@pytest.mark.parametrize(
    "given",
    [
        np.array([[2.0, 9], [5, 9]])[:, 0],
        np.array([5.0, 2])[::-1],
        [2, 5],
        b[:, None].view(np.matrix),
        b.astype(">f8"),
        np.frombuffer(b.tobytes()),
        np.frombuffer(b"\0" + b.tobytes(), offset=1).view(type("Unaligned", (np.ndarray,), {})),
    ],
    ids=["column", "reversed", "list", "matrix", "big-endian", "read-only", "unaligned"],
)
def test_b_may_have_any_layout(solve, given):
    assert_array_equal(solve(L, given), np.ones(np.shape(given)), strict=True)


def test_a_sparse_b_gives_a_dense_x(solve):
    assert_array_equal(solve(L, sp.eye_array(2)), [[0.5, 0], [-0.125, 0.25]])


@pytest.mark.parametrize(
    "arrays",
    [
        ([2.0, 1, 4], np.array([0, 0, 1], np.int64), np.array([0, 1, 3], np.int64)),
        ([2.0, 4, 1], [0, 1, 0], [0, 1, 3]),
        ([1.5, 0.5, 1, 1, 3], [0, 0, 0, 1, 1], [0, 2, 5]),
    ],
    ids=["int64", "unsorted", "duplicates"],
)
def test_index_arrays_need_not_be_tidy(solve, arrays):
    assert_array_equal(solve(sp.csr_array(arrays), b), [1, 1])


@pytest.mark.parametrize("dtype", HALVES)
def test_the_data_may_have_16_bits(solve, dtype):
    assert_array_equal(solve(patterns.restored(L, dtype), b), [1, 1])


def test_a_float32_matrix_does_not_narrow_a_float64_b(solve):
    assert_array_equal(solve(sp.csr_array(np.float32([[3]])), np.ones(1)), [1 / 3], strict=True)


@pytest.mark.parametrize("value", [1e-310, 1.7e308, np.float32(1e-42), np.float32(3e38)])
def test_a_diagonal_may_have_no_reciprocal(solve, value):
    assert_array_equal(solve(sp.csr_array([[value]]), np.array([value])), [1])


def test_a_zero_diagonal_is_named(solve):
    with pytest.raises(LinAlgError, match=r"row 1 .*unit_diagonal"):
        solve(sp.csr_array([[2.0, 0], [1, 0]]), b)


@pytest.mark.parametrize("n", [3, 64, None])
def test_a_chain_of_any_depth_counts(device, solve, n):
    n = n or (10_000 if device.kind == "emulated" else 1_000_000)
    assert_array_equal(solve(patterns.counting(n), np.ones(n)), np.arange(1, n + 1))


# A chain fills a GPU with waiting warps, which must leave room for the one that has work.
def test_a_chain_with_many_columns_counts(device):
    n, k = (50_000, 300) if device.kind == "gpu" else (600, 9)
    x = device.planned(patterns.counting(n), np.ones((n, k)))
    assert (x == np.arange(1, n + 1)[:, None]).all()


@pytest.mark.parametrize("builder", [trisolve.ic0, trisolve.ilu0])
def test_a_long_chain_is_factorised_exactly(device, builder):
    chain = patterns.counting(1000 if device.kind == "emulated" else 400_000)
    M = device.build(builder, (chain @ chain.T).tocsr().sorted_indices())
    assert (chain != M.L).nnz == 0


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("is_sentinel", [False, True])
@pytest.mark.parametrize("n", [3, 64, 2500])
def test_a_nan_runs_down_a_chain(solve, n, is_sentinel, dtype):
    ones = np.ones(n, dtype)
    ones[:1] = all_ones(dtype) if is_sentinel else np.nan
    assert np.isnan(widened(solve(patterns.counting(n), ones, precision=dtype))).all()


def test_a_solver_survives_pickling(device):
    assert_array_equal(device.apply(pickle.loads(pickle.dumps(device.solver(L))), b), [1, 1])


def test_new_values_leave_the_first_solver_alone(device):
    first = device.solver(L)
    assert_array_equal(device.apply(first.with_values(device.matrix(2 * L)), b), [0.5, 0.5])
    assert_array_equal(device.apply(first, b), [1, 1])


def test_ic0_of_a_full_matrix_is_exact(device):
    M = device.build(trisolve.ic0, np.array([[4, 2], [2, 5]]))
    assert_array_equal(device.apply(M, np.array([6, 7])), [1, 1])


@pytest.mark.parametrize("shape", [(0,), (0, 3), (2, 0), (2, 1)])
def test_x_has_the_shape_of_b(solve, shape):
    x = solve(L if shape[0] else sp.csr_array((0, 0)), np.ones(shape))
    assert (x.shape, x.dtype) == (shape, np.float64)


def test_ic0_of_one_triangle_must_be_told_so(device):
    half = np.array([[4, 0], [2, 5]])
    with pytest.raises(LinAlgError, match="lower=True"):
        device.build(trisolve.ic0, half)
    assert_array_equal(device.build(trisolve.ic0, half, lower=True).L.toarray(), [[2, 0], [1, 2]])


@pytest.mark.parametrize("form", ["csr", "csc", "coo"])
@pytest.mark.parametrize("unit", [False, True])
def test_stored_zeros_tell_the_triangle_where_nonzeros_do_not(device, unit, form):
    entries = ([0.0], ([0], [1])) if unit else ([1.0, 0, 1], ([0, 0, 1], [0, 1, 1]))
    solver = device.solver(sp.coo_array(entries, (2, 2)).asformat(form), unit_diagonal=unit)
    assert_array_equal(device.apply(solver.with_values([[1, 2], [0, 1]]), np.array([3, 1])), [1, 1])


@pytest.mark.parametrize("form", [sp.coo_array, sp.csr_array, sp.dok_array])
@pytest.mark.parametrize("dense", [b, b[:, None], np.c_[b, b]], ids=["1-D", "column", "block"])
def test_a_product_takes_a_sparse_b_as_solve_does(device, dense, form):
    solver, B, x = device.solver(L), form(dense), np.ones(dense.shape)
    for product in solver.solve, solver.dot, solver.__matmul__, solver:
        assert_array_equal(product(B), x, strict=True)
    assert_array_equal((solver.matvec if B.ndim == 1 else solver.matmat)(B), x, strict=True)
    assert_array_equal(B.T @ solver.T, x.T, strict=True)


@pytest.mark.parametrize(
    ("form", "at", "index"),
    [
        *((sp.csr_array, "indptr", index) for index in (1, -(10**8))),
        *((sp.csr_array, "indices", index) for index in (2, -(10**8))),
        *((sp.coo_array, "col", index) for index in (2, -(10**8))),
    ],
)
def test_a_broken_sparse_vector_is_refused(device, form, at, index):
    solver, broken = device.solver(L), form(b)
    getattr(broken, at)[0] = index
    by_pattern = partial(trisolve.Pattern(L).solve, L.data)
    for solve in solver.solve, solver.solve_sparse, solver.dot, by_pattern:
        with pytest.raises(ValueError, match="not a valid sparse matrix"):
            solve(broken)


def test_a_sparse_batch_is_checked_along_each_axis():
    batch, P = sp.coo_array(np.stack([b, 2 * b])[..., None]), trisolve.Pattern(L)
    assert_array_equal(P.solve(L.data, batch)[..., 0], [[1, 1], [2, 2]])
    batch.coords[1][0] = 2  # Flattened, that is an entry of the next item.
    with pytest.raises(ValueError, match=r"coords\[1\]\[0\] is 2"):
        P.solve(L.data, batch)


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
@pytest.mark.parametrize("form", [sp.coo_array, sp.csr_array, np.array])
def test_the_largest_integer_keeps_its_sign_and_size(form, dtype):
    largest, solver = np.iinfo(dtype).max, trisolve.TriangularSolver(np.eye(1))
    for B in form(np.array([largest], dtype)), form(np.array([[largest]], dtype)):
        assert solver.solve_sparse(B).data.tolist() == [float(largest)]
        assert solver.solve(B).ravel().tolist() == [float(largest)]


class Variable:
    """As a netCDF variable is: its mask appears only on conversion."""

    def __init__(self, values):
        self.values = np.ma.masked_equal(values, 4)

    def __array__(self, dtype=None, copy=None):
        return self.values


@pytest.mark.filterwarnings("ignore:.*converting a masked element")
@pytest.mark.parametrize(
    "hidden",
    [
        Variable,
        lambda values: list(Variable(values).values),
        lambda values: deque(map(Variable, np.atleast_2d(values))),
        lambda values: [[*row] for row in Variable(np.atleast_2d(values)).values],
    ],
    ids=["object", "list of masked items", "deque of objects", "nested lists"],
)
def test_a_mask_that_appears_on_conversion_is_refused(device, hidden):
    solver, vector, matrix = device.solver(L), hidden([2.0, 4]), hidden(L.toarray())
    on_vectors = ["solve", "matvec", "rmatvec", "dot", "__matmul__", "__rmatmul__", "__rmul__"]
    on_vectors += ["rdot"] * hasattr(LinearOperator, "rdot")
    for call, given in [
        *((getattr(solver, name), vector) for name in on_vectors),
        *((call, matrix) for call in (solver.matmat, solver.rmatmat, solver.with_values)),
        *((call, matrix) for call in (trisolve.TriangularSolver, trisolve.ilu0)),
        (lambda given: trisolve.spsolve_triangular(L, given), vector),
        (lambda given: trisolve.refine(L, given, solver), vector),
        (lambda given: trisolve.backward_error(L, given, b), vector),
    ]:
        with pytest.raises(ValueError, match="has masked entries"):
            call(given)
    assert_array_equal(solver @ Variable(b), [1, 1])


def test_a_mask_on_a_sparse_matrixs_values_is_refused(solve):
    A = L.copy()
    A.data = np.ma.masked_equal(A.data, 1)
    with pytest.raises(ValueError, match=r"A\.data has masked entries"):
        solve(A, b)


@pytest.mark.parametrize("form", ["coo", "dok"])
@pytest.mark.parametrize(
    "call",
    [
        lambda A: trisolve.spsolve_triangular(A, np.broadcast_to(1.0, A.shape[:1])),
        lambda A: trisolve.ic0(A, lower=True),
        *(trisolve.TriangularSolver, trisolve.from_factors),
        *(trisolve.ic0, trisolve.ilu0, trisolve.ssor),
        lambda A: trisolve.Pattern(A.tocoo()),
    ],
)
def test_a_huge_matrix_of_one_entry_is_singular_in_little_memory(call, form):
    A = sp.coo_array(([1.0], ([0], [0])), shape=(10**8,) * 2).asformat(form)
    tracemalloc.start()
    try:
        with pytest.raises(LinAlgError, match=r"singular.*row 1 |row 1 .*singular"):
            call(A)
        assert tracemalloc.get_traced_memory()[1] < 10**6  # A hundredth of a byte for each row.
    finally:
        tracemalloc.stop()
