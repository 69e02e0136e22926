"""The matching has the largest product, its scaling bounds the entries, and M hides both."""

import pickle
import re

import growing
import hard_problems
import numpy as np
import patterns
import pytest
import scipy.sparse as sp
import textbook
from krylov import in_units, steps
from numpy.linalg import LinAlgError
from numpy.testing import assert_array_equal
from oracle import flipped, normwise_error, roundoff
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import structural_rank

import trisolve
from trisolve._factor import matching


def random_matrix(seed, n=60, full_rank=True):
    """Its entries span up to 60 decades, or take a few values, so that many are equal."""
    rng = np.random.default_rng(seed)
    present = rng.random((n, n)) < rng.uniform(1.5, 6) / n
    present[np.arange(n), rng.permutation(n) if full_rank else rng.integers(n, size=n)] = True
    present[rng.integers(n, size=n), np.arange(n)] |= ~present.any(axis=0)
    sizes = [10 ** rng.uniform(-30, 30, (n, n)), rng.random((n, n)), rng.integers(1, 3, (n, n))]
    return present * sizes[seed % 3] * np.sign(patterns.numbers((n, n), rng, seed % 2 == 0))


def matched(A):
    """The order of the rows, and the matrix that is factorised, in A's own order."""
    M = trisolve.ilu(A, drop=1e9, matching=True)
    r, c = M.__getstate__()["equilibration"]
    return np.argsort(M.perm_r), sp.diags_array(r) @ A @ sp.diags_array(c)


@pytest.fixture(autouse=True)
def quiet(recwarn):
    """Only the matching matters here, and a diagonal may well be a poor preconditioner."""


SEARCHES = {
    "as they come": {},
    "all together": {"_NEAR": 0},
    "some near": {"_NEAR": 3},
    "from estimates": {"_NEAR": 0, "_PASSES": 1, "_START_COST": 0},
}


@pytest.fixture(params=SEARCHES)
def any_search(request, monkeypatch):
    for name, value in SEARCHES[request.param].items():
        monkeypatch.setattr(matching, name, value)


def test_the_product_is_the_largest_by_every_kind_of_search(seed, any_search):
    A = random_matrix(seed)
    with np.errstate(divide="ignore"):
        logs = np.log2(abs(A))
    rows, scaled = matched(A)
    best = logs[linear_sum_assignment(logs, maximize=True)].sum()
    assert best - logs[rows].trace() <= len(A) * 2.0**-32  # The step in which costs are counted.
    assert abs(scaled).max() <= 1 + 8 * roundoff(float)
    assert abs(scaled[rows].diagonal()).min() >= 1 / 4


def test_a_structurally_singular_matrix_names_a_row_that_is_one_too_many(seed, any_search):
    A = random_matrix(seed, full_rank=False)
    A[:3] = np.c_[np.ones((3, 2)), np.zeros((3, len(A) - 2))]
    A[3] += ~A.any(axis=0)
    A = A[np.random.default_rng(seed).permutation(len(A))]
    for build in trisolve.preconditioner, lambda A: trisolve.ilu(A, matching=True):
        with pytest.raises(LinAlgError, match="structurally singular") as caught:
            build(A)
        others = np.delete(A, int(re.search(r"row (\d+)", str(caught.value))[1]), axis=0)
        assert structural_rank(sp.csr_array(others != 0)) == structural_rank(sp.csr_array(A != 0))


def test_the_scales_do_not_depend_on_the_kind_of_search(seed, monkeypatch):
    A = random_matrix(3 * seed)  # With these no two matchings tie.
    expected = matched(A)[1]
    for name, value in SEARCHES["from estimates"].items():
        monkeypatch.setattr(matching, name, value)
    assert_array_equal(matched(A)[1], expected)


def test_a_stored_zero_is_never_matched():
    A = sp.csr_array(([1.0, 1, 1, 1, 0, 0, 1], [0, 1, 2, 0, 1, 2, 0], [0, 3, 5, 7]))
    with pytest.raises(LinAlgError, match="structurally singular"):
        trisolve.ilu(A, matching=True)


def test_ties_leave_the_diagonal_as_it_is():
    assert_array_equal(matched(np.ones((9, 9)))[0], np.arange(9))


def test_so_do_ties_between_unequal_entries_beside_rows_that_must_move(any_search):
    line = sp.diags_array([8.0, 2, 2], offsets=[-1, 0, 1], shape=(12, 12))
    rows, _ = matched(sp.block_diag([sp.kronsum(line, line), [[1, 2], [2, 1]]], "csr"))
    assert_array_equal(rows, [*range(144), 145, 144])


@pytest.mark.parametrize("name", growing.FLOWS)
def test_the_product_is_the_largest_along_a_flow(name, any_search):
    A = growing.FLOWS[name](600)
    with np.errstate(divide="ignore"):
        logs = np.log2(abs(A.toarray()))
    best = logs[linear_sum_assignment(logs, maximize=True)].sum()
    assert best - logs[matched(A)[0]].trace() <= len(logs) * 2.0**-32


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_scales_that_would_grow_out_of_range_are_not_used(dtype):
    """No entry is above the diagonal only where each row's scale is 2.5 times the last one's."""
    A = sp.diags_array([-2.5, 1, 0.35], offsets=[-1, 0, 1], shape=(2000, 2000), dtype=dtype)
    r, c = trisolve.ilu(A, drop=1e9, matching=True).__getstate__()["equilibration"]
    assert max(np.ptp(np.log2(r)), np.ptp(np.log2(c))) < 20


@pytest.mark.parametrize("ordering", [None, "rcm", "amd", np.arange(80)[::-1]])
@pytest.mark.parametrize("is_complex", [False, True])
def test_with_a_level_of_fill_the_factors_are_those_of_the_permuted_matrix(
    device, is_complex, ordering
):
    dominant = patterns.system(80, False, is_complex)
    A = in_units(dominant[np.random.default_rng(0).permutation(80)], True, True, 3)
    first = device.build(trisolve.ilu, A, 1, matching=True, ordering=ordering)
    if isinstance(ordering, np.ndarray):
        assert_array_equal(np.argsort(first.perm_c), ordering)
    dense = A.toarray()[np.argsort(first.perm_r)][:, np.argsort(first.perm_c)]
    kept = textbook.levels(dense != 0) <= 1
    for M in first, pickle.loads(pickle.dumps(first)).with_values(device.matrix(A)):
        assert_array_equal(M.perm_r, first.perm_r)
        assert M.L.nnz + M.U.nnz - 80 == kept.sum()
        L, U = M.L.toarray(), M.U.toarray()
        assert (abs(L @ U - dense) <= 4 * 80 * roundoff(float) * (abs(L) @ abs(U)))[kept].all()


@pytest.mark.parametrize("is_complex", [False, True])
def test_m_acts_in_as_own_order_and_units(device, is_complex):
    A = in_units(patterns.system(80, False, is_complex)[::-1], False, True, 1)
    M = device.build(trisolve.ilu, A, drop=0, matching=True, ordering="amd")
    B, bound = patterns.numbers((80, 3)), 3 * 80 * roundoff(float)
    for own in M, M.to("cpu"), M.with_values(device.matrix(A.tocsc())):
        for trans in "NTH":
            assert normwise_error(flipped(A, trans), own.solve(B, trans), B) <= bound
    first, second = M.split()
    assert_array_equal(second @ (first @ B), M @ B)
    assert normwise_error(A, M.solve_sparse(sp.csc_array(B)).toarray(), B) <= bound


def test_new_values_keep_the_matching():
    M = trisolve.ilu([[1, 9], [9, 1]], matching=True).with_values([[9, 1], [1, 9]])
    assert_array_equal(M.perm_r, [1, 0])
    with pytest.raises(LinAlgError, match=r"zero pivot in row 1.*build anew"):
        M.with_values(np.eye(2))
    with pytest.raises(ValueError, match=r"entry \(0, 0\).*outside the pattern"):
        trisolve.ilu([[0, 1], [1, 0]], drop=0.1, matching=True).with_values(np.ones((2, 2)))


def test_it_lets_narrow_storage_serve_any_units():
    A = hard_problems.optimal_control(12)
    wide, narrow = (
        trisolve.ilu(in_units(A, False, True, 20), drop=1e-3, matching=True, storage=storage)
        for storage in (None, "float16")
    )
    units = in_units(sp.eye_array(A.shape[0]), False, True, 20)
    counts = [steps(A, sp.linalg.aslinearoperator(units) @ M) for M in (wide, narrow)]
    assert counts[1] <= 2 * counts[0] < 60


def test_faults_are_named():
    with pytest.raises(ValueError, match=r"entry \(1, 0\) of A is nan"):
        trisolve.ilu([[0, 1], [np.nan, 0]], matching=True)
    with pytest.raises(LinAlgError, match="column 1 of A is empty"):
        trisolve.ilu([[1, 0], [1, 0]], matching=True)
    with pytest.raises(TypeError, match="matching="):
        trisolve.ilu(np.eye(2), matching="yes")
