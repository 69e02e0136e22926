"""Levels of fill and modification give the textbook's factors, at a cost that their size bounds."""

import tracemalloc

import cases
import numpy as np
import patterns
import pytest
import scipy.sparse as sp
import textbook
from numpy.testing import assert_array_equal
from oracle import assert_factors_match, normwise_error, roundoff

import trisolve

NAMES = ["ic", "ilu"]


def system(name, is_complex=False, n=90):
    return patterns.system(n, name == "ic", is_complex)


def positions(M):
    return (
        sum(sp.csr_array((np.ones(T.nnz), T.indices, T.indptr)).toarray() for T in (M.L, M.U)) > 0
    )


def assert_close(found, expected):
    """Each entry is a sum of at most n terms, and these matrices have no growth."""
    assert abs(found - expected).max() <= 4 * len(expected) * roundoff(float) * abs(expected).max()


@pytest.mark.parametrize("name", NAMES)
def test_the_pattern_follows_the_sum_rule(name, seed):
    rng = np.random.default_rng(seed)
    n, fill = int(rng.integers(1, 70)), int(rng.choice([0, 1, 2, 3, 5, 8, 10**30]))
    present = rng.random((n, n)) < rng.uniform(0.5, 3) / n
    present |= np.eye(n, dtype=bool) | (present.T & (name == "ic"))
    order = rng.permutation(n) if seed % 2 else None
    M = getattr(trisolve, name)(present + n * np.eye(n), fill, ordering=order)
    present = present if order is None else present[order][:, order]
    assert_array_equal(positions(M), textbook.levels(present) <= float(fill))


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("modified", [0, 0.4, 1])
@pytest.mark.parametrize("fill", [0, 1, 3])
@pytest.mark.parametrize("name", NAMES)
def test_the_factors_are_the_textbooks(name, fill, modified, is_complex):
    A = system(name, is_complex)
    M, dense = getattr(trisolve, name)(A, fill, modified=modified), A.toarray()
    kept = textbook.levels(dense != 0) <= fill
    if name == "ic":
        assert_close(M.L.toarray(), textbook.dense_cholesky(dense, kept, modified))
    else:
        for found, expected in zip(
            (M.L, M.U), textbook.dense_lu(dense, kept, modified), strict=True
        ):
            assert_close(found.toarray(), expected)


@pytest.mark.parametrize("ordering", [None, "rcm", "multicolor"])
@pytest.mark.parametrize("name", NAMES)
def test_full_modification_keeps_the_row_sums(name, ordering):
    A = system(name)
    x = getattr(trisolve, name)(A, 1, modified=1, ordering=ordering) @ A.sum(axis=1)
    assert abs(x - 1).max() <= np.linalg.cond(A.toarray()) * 90 * roundoff(float)


@pytest.mark.parametrize("name", NAMES)
def test_enough_fill_gives_the_inverse(device, name):
    A, b = system(name), patterns.numbers(90)
    M = device.build(getattr(trisolve, name), A, 90)
    assert normwise_error(A, device.apply(M, b), b) <= 90 * roundoff(float)


@pytest.mark.parametrize("name", NAMES)
def test_a_large_band_is_factorised_right(name):
    """Its rows of U pass many times through the kernel's window, and its arrays must grow."""
    A = cases.poisson(60, 2)
    M = getattr(trisolve, name)(A, 12)
    assert_factors_match(M, A)
    terms = np.diff(M.L.indptr).max() + 4
    assert abs((M.L @ M.U - A).multiply(M.L != 0)).max() <= 4 * terms * roundoff(float)


def test_stored_zeros_count_as_entries_and_a_missing_diagonal_fills_in():
    A = sp.csr_array(([2.0, 0, 1, 1, 1, 3], [0, 1, 2, 1, 0, 1], [0, 3, 4, 6]))
    assert trisolve.ilu(A, 1).U[2, 2] == -0.5
    A = sp.csr_array(([2.0, 0, 1, 1, 1], [0, 2, 0, 1, 2], [0, 2, 4, 5]))
    assert [trisolve.ilu(A, fill).U.nnz for fill in (0, 1)] == [4, 5]


@pytest.mark.parametrize("fill", [-1, 1.0, 0.5, "2", None, True, np.nan, [1]])
@pytest.mark.parametrize("name", NAMES)
def test_a_bad_fill_is_named(name, fill):
    with pytest.raises(ValueError, match=r"^fill=.*whole number"):
        getattr(trisolve, name)(np.eye(2), fill)


@pytest.mark.parametrize("modified", [-0.1, 1.01, "1", None, np.nan, 1j])
def test_a_bad_share_is_named(modified):
    with pytest.raises(ValueError, match=r"^modified="):
        trisolve.ilu(np.eye(2), modified=modified)


def hidden_arrow(n):
    """The hub's neighbours come first, and each leads on to a later row: the fill has level 3."""
    leaves = np.arange(1, n // 2)
    links = sp.coo_array((np.full(len(leaves), 0.1), (leaves, leaves + n // 2)), shape=(n, n))
    order = np.r_[leaves, 0, n // 2 : n]
    A = sp.block_diag([patterns.arrow(n // 2, 0), sp.eye_array(n // 2)]) + links + links.T
    return A.tocsr()[order][:, order]


@pytest.mark.parametrize(
    ("build", "fill", "entry_bytes"),
    [
        (lambda: patterns.arrow(10**6, 0), 1, 1),
        (lambda: patterns.arrow(10**6, 10**6 // 2), 10**9, 1),
        (lambda: hidden_arrow(20_000), 10**9, 40),
    ],
    ids=["arrow", "cross", "hidden arrow"],
)
@pytest.mark.parametrize("name", NAMES)
def test_too_much_fill_is_refused_in_bounded_memory(name, build, fill, entry_bytes):
    """An arrow takes no room for its fill. Others take 13 bytes an entry, in arrays that double."""
    A = build()
    limit = max(100 * A.nnz, 10**7)
    trisolve.ilu(np.eye(2), 1)  # It compiles.
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"^fill={fill} .* more than {limit:,} entries"):
            getattr(trisolve, name)(A, fill)
        assert tracemalloc.get_traced_memory()[1] < entry_bytes * limit
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", NAMES)
def test_the_limit_counts_the_entries_of_both_factors(name, monkeypatch):
    monkeypatch.setattr("trisolve._factor.symbolic.FILL_FLOOR", 400**2)
    assert getattr(trisolve, name)(patterns.arrow(400, 0), 1).L.nnz == 400 * 401 // 2
    with pytest.raises(ValueError, match="more than 160,000 entries"):
        getattr(trisolve, name)(patterns.arrow(401, 0), 1)


N = 500_000  # At this size, work that was quadratic in a dense row would not end.


@pytest.mark.parametrize(
    ("hub", "keywords"),
    [
        (N // 2, {}),
        (0, {"modified": 1}),
        (N - 1, {"fill": 10**6}),
        (0, {"ordering": "multicolor"}),
    ],
    ids=["middle", "first, modified", "last, with fill", "coloured"],
)
@pytest.mark.parametrize("name", NAMES)
def test_a_dense_row_and_column_are_factorised(name, hub, keywords):
    A, b = patterns.arrow(N, hub), patterns.numbers(N)
    x = getattr(trisolve, name)(A, **keywords) @ b
    assert normwise_error(A, x, b) < 1 / N  # The fill dropped is 1 / N^2 each.


def test_a_dense_row_of_too_high_a_level_is_not_read():
    """Row 2 of U is dense at level 1, and each later row has column 2 at level 1."""
    rest = np.arange(3, N)
    rows, columns = np.r_[0 * rest, 2, 1, rest], np.r_[rest, 0, 2, 0 * rest + 1]
    A = sp.coo_array((np.full(len(rows), 1 / N), (rows, columns)), (N, N)) + sp.eye_array(N)
    M = trisolve.ilu(A, 2)
    assert M.L.nnz == M.U.nnz == 3 * N - 5


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_a_long_pivot_row_is_searched_right(name, is_complex):
    A = system(name, is_complex, 400) + 3 * patterns.arrow(400, 7)
    assert_factors_match(getattr(trisolve, name)(A), A)
    M, dense = getattr(trisolve, name)(A, modified=1), A.toarray()
    if name == "ic":
        assert_close(M.L.toarray(), textbook.dense_cholesky(dense, dense != 0, 1))
    else:
        assert_close(M.U.toarray(), textbook.dense_lu(dense, dense != 0, 1)[1])
