"""The shortcuts for input that is already in order take only such input, and change none of it."""

import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from numpy.linalg import LinAlgError
from numpy.testing import assert_array_equal
from oracle import assert_stable

import trisolve
from trisolve._data import triangle
from trisolve._data.indexing import starts_in
from trisolve._solve import one_shot
from trisolve.kernels.cpu.listings import is_canonical, is_triangle

L = patterns.triangle("random", 60, formats=["float16"])
b = patterns.numbers(60, formats=["float16"])


def test_each_question_on_a_listing_has_the_answer_of_its_definition(seed):
    rng = np.random.default_rng(seed)
    for _ in range(300):
        rows = [rng.integers(4, size=rng.integers(3)).tolist() for _ in range(rng.integers(5))]
        rows = [sorted(row) for row in rows] if rng.integers(2) else rows
        indptr, indices = (
            np.cumsum([0, *map(len, rows)]),
            np.array([j for row in rows for j in row], int),
        )
        arrays = indptr.astype(np.int32), indices.astype(np.int32)
        assert is_canonical(*arrays) == all(row == sorted({*row}) for row in rows)
        assert is_triangle(*arrays, True) == all(row[-1:] == [i] for i, row in enumerate(rows))
        assert is_triangle(*arrays, False) == all(row[:1] == [i] for i, row in enumerate(rows))
        groups = [i for i, row in enumerate(rows) for _ in row]
        assert_array_equal(starts_in(np.array(groups, np.int32), len(rows)), indptr)


@pytest.mark.parametrize("groups", [[0, 2, 1], [-1, 0], [0, 3]])
def test_groups_that_fall_or_are_out_of_range_have_no_starts(groups):
    assert starts_in(np.array(groups, np.int32), 3) is None


@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("by", [sp.csr_array, sp.csc_array])
def test_sorted_coo_is_solved_as_it_is(by, lower, monkeypatch):
    A = by(L if lower else L.T)
    expected = trisolve.spsolve_triangular(A, b, lower)
    monkeypatch.setattr(one_shot, "read_triangle", None)
    assert_array_equal(trisolve.spsolve_triangular(A.tocoo(), b, lower), expected)


@pytest.mark.parametrize("by", [sp.csr_array, sp.csc_array])
def test_sorted_coo_with_duplicates_or_faults_is_validated(by):
    A = by(L).tocoo()
    halves = sp.coo_array((A.data.repeat(2) / 2, (A.row.repeat(2), A.col.repeat(2))))
    assert_stable(L, trisolve.spsolve_triangular(halves, b), b)
    with pytest.raises(LinAlgError, match="not upper triangular"):
        trisolve.spsolve_triangular(A, b, lower=False)
    for index in A.row, A.col:
        index[-1] += 1
        with pytest.raises(ValueError, match="is 60, outside 0 to 59"):
            trisolve.spsolve_triangular(A, b)
        index[-1] -= 1


@pytest.mark.parametrize("unit", [False, True])
@pytest.mark.parametrize("size", [1.0, 2.0**40])
@pytest.mark.parametrize("form", ["csr", "coo"])
def test_a_narrow_one_shot_solve_only_reads_the_arrays_that_it_shares(form, size, unit):
    A = (size * L).asformat(form)
    before, options = A.data.copy(), {"unit_diagonal": unit, "storage": "bfloat16"}
    expected = trisolve.TriangularSolver(A, **options) @ b
    assert_array_equal(trisolve.spsolve_triangular(A, b, **options), expected)
    assert_array_equal(A.data, before)


def test_a_solver_keeps_nothing_of_sorted_coo():
    A = L.tocoo(copy=True)
    found = triangle.triangle_of(A, None, False, True)
    assert not np.shares_memory(found.data, A.data)
    assert not np.shares_memory(found.sparsity.indices, A.col)


@pytest.mark.parametrize("trans", "NH")
@pytest.mark.parametrize("order", "CF")
def test_only_a_copy_of_b_ever_becomes_x(order, trans):
    A = patterns.triangle("random", 60, is_complex=True)
    B = np.asarray(patterns.numbers((60, 3), is_complex=True), order=order)
    before, X = B.copy(), trisolve.TriangularSolver(A).solve(B, trans)
    assert_array_equal(B, before)
    assert_stable(A if trans == "N" else A.T.conj(), X, B)
