"""Dropping by size: which entries stay, in any units, with every option and with new values."""

import pickle
import tracemalloc

import cases
import hard_problems
import numpy as np
import patterns
import pytest
import scipy.sparse as sp
import textbook
from krylov import in_units, steps
from numpy.linalg import LinAlgError
from numpy.testing import assert_array_equal
from oracle import FORMATS, flipped, normwise_error, roundoff

import trisolve

N, NAMES = 120, ["ic", "ilu"]
b = patterns.numbers(N)


def system(name, is_complex=False):
    """Dominant, with entries of four decades, so that some of its own are dropped."""
    A = sp.coo_array(patterns.system(N, name == "ic", is_complex))
    A.data *= 10.0 ** -((A.row * A.col + A.row + A.col) % 5 * (A.row != A.col))
    return sp.csr_array(A)


def build(name, A, **keywords):
    return getattr(trisolve, name)(A, **keywords)


def product(M):
    """L U in A's own order, and the bound on the rounding of each of its entries."""
    L, U = M.L.toarray(), M.U.toarray()
    at = np.ix_(*(np.arange(len(L)) if p is None else p for p in (M.perm_r, M.perm_c)))
    terms = np.diff(M.L.indptr).max() + 8  # Scaling A, and its factors back, rounds four times.
    return (L @ U)[at], 4 * terms * roundoff(M.dtype) * (abs(L) @ abs(U))[at]


def assert_same(M, other, factor=1):
    assert_array_equal(M.L.indices, other.L.indices)
    assert_array_equal(M.U.indices, other.U.indices)
    (own, bound), (expected, _) = product(M), product(other)
    assert (abs(own - factor * expected) <= 2 * bound).all()


@pytest.mark.parametrize("drop", [0.1, 1e-2, 1e-4])
@pytest.mark.parametrize("is_complex", [False, True])
def test_ic_keeps_the_textbooks_entries(is_complex, drop):
    A = in_units(system("ic", is_complex), "same", True, decades=2)
    L, expected = trisolve.ic(A, drop=drop).L, textbook.dropped_cholesky(A.toarray(), drop)
    assert L.nnz == np.count_nonzero(expected)
    assert (abs(L - expected) <= N * roundoff(float) * np.sqrt(A.diagonal().real)[:, None]).all()


@pytest.mark.parametrize("drop", [0.1, 1e-2, 1e-4])
@pytest.mark.parametrize("is_complex", [False, True])
def test_ilu_keeps_the_textbooks_entries(is_complex, drop):
    """With a unit diagonal that dominates both ways, A is equilibrated as it is."""
    off = system("ilu", is_complex).toarray() * (1 - np.eye(N))
    A = np.eye(N) + off / max(abs(off).sum(axis=axis).max() for axis in (0, 1))
    M = trisolve.ilu(A, drop=drop)
    for own, expected in zip((M.L, M.U), textbook.dropped_lu(A, drop), strict=True):
        assert own.nnz == np.count_nonzero(expected)
        assert abs(own - expected).max() <= N * roundoff(float)


@pytest.mark.parametrize("ordering", [None, "rcm", "amd", "multicolor", np.arange(N)[::-1]])
@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_zero_keeps_everything(device, name, is_complex, ordering):
    A = system(name, is_complex)
    M = device.build(getattr(trisolve, name), A, drop=0, ordering=ordering)
    found, bound = product(M)
    assert (abs(found - A) <= bound).all()
    for trans in "NTH":
        x = device.apply(M, b, trans)
        assert normwise_error(flipped(A, trans), x, b) <= 3 * N * roundoff(float)


@pytest.mark.parametrize("name", NAMES)
def test_zero_keeps_stored_zeros_and_their_fill(name):
    A = system(name)
    first = A.copy()
    first.data[first.indices != np.repeat(np.arange(N), np.diff(A.indptr))] = 0
    M = build(name, first, drop=0).with_values(A)
    assert normwise_error(A, M @ b, b) <= 3 * N * roundoff(float)


@pytest.mark.parametrize("name", NAMES)
def test_a_huge_drop_leaves_the_diagonal(name):
    A = system(name)
    M = build(name, A, drop=1e300)
    assert M.L.nnz == M.U.nnz == N
    assert abs(M @ A.diagonal() - 1).max() <= 12 * roundoff(float)


def test_long_lines_are_sorted():
    A = patterns.scrambled(patterns.arrow(300, 0) + patterns.arrow(300, 200))[0]
    for name in NAMES:
        M, b = build(name, A, drop=0, ordering=np.argsort(-np.diff(A.indptr))), np.ones(300)
        assert M.L.nnz == 300 * 301 // 2
        assert normwise_error(A, M @ b, b) <= 3 * 300 * roundoff(float)


@pytest.mark.parametrize(
    ("name", "rows", "keywords"),
    [("ic", "same", {}), ("ilu", False, {}), ("ilu", False, {"matching": True})],
)
def test_the_unknowns_units_do_not_matter(name, rows, keywords):
    A = hard_problems.random_diffusion(20, 3) if name == "ic" else system(name)
    plain, scaled = (build(name, own, drop=1e-3, **keywords) for own in (A, in_units(A, rows, 1)))
    assert_array_equal(scaled.L.indices, plain.L.indices)
    assert_array_equal(scaled.U.indices, plain.U.indices)


@pytest.mark.parametrize("matching", [False, True])
@pytest.mark.parametrize(("rows", "columns"), [(True, False), (True, True), ("same", True)])
def test_the_equations_units_matter_less_than_a_factor_of_two_in_drop(rows, columns, matching):
    A = cases.convection(10)
    fewer, more = (trisolve.ilu(A, drop=drop).L.nnz for drop in (6e-3, 1.5e-3))
    assert (
        fewer < trisolve.ilu(in_units(A, rows, columns), drop=3e-3, matching=matching).L.nnz < more
    )


@pytest.mark.parametrize("size", [1e-300, 1e-150, 1e150, 1e300])
@pytest.mark.parametrize("name", NAMES)
def test_nor_does_the_size_of_a(name, size):
    A = system(name)
    M, plain = build(name, size * A, drop=1e-3), build(name, A, drop=1e-3)
    assert_array_equal(M.L.indices, plain.L.indices)
    assert abs(M @ (size * b) - plain @ b).max() <= N * roundoff(float) * abs(plain @ b).max()


def test_size_beats_level_at_high_contrast():
    A = hard_problems.random_diffusion(60)
    by_size, by_level = trisolve.ic(A, drop=1e-4), trisolve.ic(A, 4)
    assert by_size.L.nnz < by_level.L.nnz
    assert 3 * steps(A, by_size, definite=True) < steps(A, by_level, definite=True)


@pytest.mark.parametrize("ordering", [None, "rcm"])
@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("ic", {}),
        ("ic", {"lower": True}),
        ("ic", {"lower": False}),
        ("ilu", {}),
        ("ilu", {"matching": 1}),
    ],
)
def test_modified_keeps_the_row_sums_with_those_of_as_dropped_entries(
    name, keywords, is_complex, ordering
):
    A = system(name, is_complex)
    A = in_units(A, False, True, 1)[::-1] if "matching" in keywords else A
    M = build(name, A, drop=0.02, modified=1, ordering=ordering, **keywords)
    assert M.L.nnz + M.U.nnz - N < A.nnz
    for own, factor in (M, 1), (M.with_values(2 * A), 2):
        found, bound = product(own)
        gaps = (found - factor * A.toarray()).sum(axis=1)
        assert (abs(gaps.real if name == "ic" else gaps) <= bound.sum(axis=1)).all()


def test_ic_shifts_as_it_does_for_a_level():
    A = np.array([[1, 0.75, 0.3], [0.75, 1, 0.75], [0.3, 0.75, 1]])  # The corners keep it definite.
    M = trisolve.ic(A, drop=0.4)
    assert (M.shift, M.with_values(A).shift, trisolve.ic(A, drop=0.2).shift) == (0.064, 0.064, 0)
    assert abs(product(M)[0].diagonal() - 1.064).max() <= 8 * roundoff(float)
    with pytest.raises(LinAlgError, match=r"IC\(drop=0.4\) breaks down in row 2 with shift 0.032"):
        trisolve.ic(A, drop=0.4, shift=0.032)


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
@pytest.mark.parametrize("dtype", ["float64", "complex128", "float32"])
def test_a_tiny_pivot_gives_way_to_drop_and_is_counted(device, dtype, size):
    """Each block's second pivot is zero. With new values the rule follows the size of the row."""
    A = sp.block_diag([[[1, 1, 0], [1, 1, 1], [0, 1, 1]]] * 5 + [[[1]]], "csr", dtype)
    A.eliminate_zeros()
    first = device.build(trisolve.ilu, A, drop=1e-3)
    for M, factor in (first, 1), (first.with_values(device.matrix(size * A)), size):
        assert (
            M.info["replaced_pivots"] == pickle.loads(pickle.dumps(M)).info["replaced_pivots"] == 5
        )
        found, bound = product(M)
        gaps = (found - factor * A.toarray()) / factor
        assert (abs(gaps[gaps.real > 1e-4] - 1e-3) <= bound.max() / factor).sum() == 5
        assert steps(factor * A.astype(complex), M) < 30
    assert first.with_values(A + sp.eye_array(16)).info["replaced_pivots"] == 0
    with pytest.raises(LinAlgError, match=r"ILU\(drop=0\) meets a zero pivot in row 1"):
        device.build(trisolve.ilu, A, drop=0)


@pytest.mark.parametrize("listing", ["csr", "duplicated"])
@pytest.mark.parametrize("dtype", ["float64", "complex128", "float32"])
@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("ic", {}),
        ("ic", {"lower": False, "ordering": "amd"}),
        ("ilu", {"ordering": "rcm"}),
        ("ilu", {"matching": True}),
    ],
)
def test_new_values_repeat_the_numeric_step_where_they_lie(device, name, keywords, dtype, listing):
    A = system(name, dtype == "complex128").astype(dtype)
    A = A[::-1] if "matching" in keywords else A
    M = device.build(getattr(trisolve, name), A, drop=0.01, **keywords)
    new = patterns.LISTINGS[listing](4 * A).astype(dtype)
    for first in M, pickle.loads(pickle.dumps(M)):
        assert_same(first.with_values(device.matrix(new)), M, 4)
    if device.kind == "emulated":
        assert "factorise" in dict(device.emulator.log)
        found = M.with_values(device.matrix(4 * A))
        assert_array_equal(found.U.data, M.to("cpu").with_values(4 * A).U.data)


@pytest.mark.parametrize("name", NAMES)
def test_new_values_may_have_any_entry_of_the_first_and_no_other(device, name):
    A = system(name)
    M = device.build(getattr(trisolve, name), A, drop=1e-3)
    kept, stored = (M.L + M.U).toarray() != 0, A.toarray() != 0
    dropped, filled = (tuple(np.argwhere(mask)[0]) for mask in (stored & ~kept, kept & ~stored))

    def changed(at, value, mirrored=True):
        new = A.tolil()
        new[at] = value
        if mirrored and name == "ic":
            new[at[::-1]] = value
        return device.matrix(new.tocsr())

    for first in M, pickle.loads(pickle.dumps(M)):
        assert_same(first.with_values(changed(dropped, 0.5)), M)
        for at in filled, (N - 1, 1):
            with pytest.raises(ValueError, match="outside the pattern"):
                first.with_values(changed(at, 0.5))
        for value in np.nan, np.inf:
            with pytest.raises(ValueError, match="needs finite entries"):
                first.with_values(changed(dropped, value))
    if name == "ic":
        with pytest.raises(LinAlgError, match="not Hermitian"):
            M.with_values(changed(dropped, 0.5, mirrored=False))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("keywords", [{}, {"matching": True, "ordering": "rcm"}])
def test_new_values_in_other_units_get_their_own_scales(device, keywords, dtype):
    """With the old ones, sound pivots would seem tiny and the factors unstable."""
    A = system("ilu").astype(dtype)[:: -1 if keywords else 1]
    units = sp.diags_array(2.0 ** (40 * (np.arange(N) % 2) - 20), dtype=dtype)
    first = device.build(trisolve.ilu, A, drop=0.01, **keywords)
    M = first.with_values(device.matrix(sp.csr_array(A @ units)))
    for own in (
        M,
        pickle.loads(pickle.dumps(M)),
        M.with_values(device.matrix(sp.csr_array(A @ units))),
    ):
        assert own.info["replaced_pivots"] == 0
        assert 1 / 3 < own.info["instability"] / first.info["instability"] < 3
        assert (
            abs(units @ (own @ b) - first @ b).max() <= N * roundoff(dtype) * abs(first @ b).max()
        )
    assert_same(first.with_values(device.matrix(A)), first)


def test_no_replaced_pivot_hides_that_a_is_structurally_singular():
    with pytest.raises(LinAlgError, match="structurally singular"):
        trisolve.ilu([[1, 1, 1], [1, 0, 0], [1, 0, 0]], drop=1e-3)


def test_an_entry_whose_modulus_overflows_is_out_of_range():
    with pytest.raises(LinAlgError, match="leaves the range of float64"):
        trisolve.ilu([[1e308 + 1.7e308j, 1], [1, 1]], matching=True)


def test_the_first_pattern_is_a_copy():
    A = system("ilu")
    given = A.copy()
    M = trisolve.ilu(given, drop=0.01)
    assert (given != A).nnz == 0
    given.indices[:], given.data[:] = 0, np.nan
    assert_same(M.with_values(A), M)


@pytest.mark.parametrize("listing", patterns.LISTINGS)
@pytest.mark.parametrize("name", NAMES)
def test_any_listing_gives_the_same_bits(device, name, listing):
    A = system(name).astype("float32").astype(float)
    keywords = {"drop": 1e-3, "ordering": "amd"} | ({"matching": True} if name == "ilu" else {})
    M = device.build(getattr(trisolve, name), patterns.LISTINGS[listing](A), **keywords)
    assert_array_equal(M.U.data, build(name, A, **keywords).U.data)


@pytest.mark.parametrize("option", ["storage", "precision", "factor_precision"])
@pytest.mark.parametrize("narrow", FORMATS[1:])
@pytest.mark.parametrize("name", NAMES)
def test_narrow_formats_serve_a_matrix_far_outside_their_range(device, name, narrow, option):
    A = 1e50 * in_units(system(name), "same", True, 0 if option == "precision" else 5)
    M = device.build(getattr(trisolve, name), A, drop=1e-3, **{option: narrow})
    for own in M, M.with_values(device.matrix(A)):
        assert own.info["L"]["storage"] == ("float64" if option == "factor_precision" else narrow)
        assert trisolve.refine(A, A @ b, own, method="fgmres").converged


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("n", "drop"), [(10**5, 0), (10**5, 1e-14), (10**6, 1e-9)])
def test_an_arrow_is_refused_at_once(name, n, drop):
    """The last has fill that would be dropped, after 10^12 products."""
    A = patterns.arrow(n, 0)
    build(name, np.eye(2), drop=0)  # It compiles.
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"^drop=.* more than {100 * A.nnz:,} entries"):
            build(name, A, drop=drop)
        assert tracemalloc.get_traced_memory()[1] < 200 * A.nnz
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", NAMES)
def test_an_arrow_whose_fill_is_dropped_is_not(name):
    assert build(name, patterns.arrow(4000, 0), drop=1e-6).L.nnz == 2 * 4000 - 1


@pytest.mark.parametrize("name", NAMES)
def test_the_limit_counts_the_entries_of_both_factors(name, monkeypatch):
    monkeypatch.setattr("trisolve._factor.symbolic.FILL_FLOOR", 400**2)
    assert build(name, patterns.arrow(400, 0), drop=0).L.nnz == 400 * 401 // 2
    with pytest.raises(ValueError, match="more than 160,000 entries"):
        build(name, patterns.arrow(401, 0), drop=0)


def test_costly_fill_is_refused_long_before_the_limit():
    A = cases.poisson(50, 3)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="more than 86,000,000 entries"):
            trisolve.ic(A, drop=0)
        assert tracemalloc.get_traced_memory()[1] < 12 * 86_000_000 / 2 / 3  # A third of L there.
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", NAMES)
def test_faults_of_a_are_named(name, value):
    with pytest.raises(ValueError, match=r"entry \(0, 1\) of A is"):
        build(name, [[1, value], [value, 1]], drop=0.1)
    with pytest.raises(LinAlgError, match="row 1 of A is empty"):
        build(name, [[1, 0], [0, 0]], drop=0.1)


@pytest.mark.parametrize("drop", [-1e-3, np.nan, np.inf, "0.1", True, 1j])
def test_a_drop_is_a_size(drop):
    with pytest.raises(ValueError, match="is not a size"):
        trisolve.ic(np.eye(2), drop=drop)


@pytest.mark.parametrize("n", [0, 1])
@pytest.mark.parametrize(("name", "keywords"), [("ic", {}), ("ilu", {"matching": True})])
def test_the_smallest_matrices(device, name, keywords, n):
    A = 4 * sp.eye_array(n, format="csr")
    M = device.build(getattr(trisolve, name), A, drop=0.1, ordering="amd", **keywords)
    for own in M, pickle.loads(pickle.dumps(M)).with_values(A):
        assert_array_equal(device.apply(own, np.ones(n)), np.full(n, 0.25))
