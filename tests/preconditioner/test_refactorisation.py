"""``with_values`` gives the bits of a new preconditioner, and repeats only the numeric step."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from numpy.linalg import LinAlgError
from numpy.testing import assert_array_equal
from oracle import representable

import trisolve

N = 90
BUILDERS = {
    "ic0": trisolve.ic0,
    "ic": partial(trisolve.ic, fill=2, ordering="rcm", modified=0.5),
    "ilu0": trisolve.ilu0,
    "ilu": partial(trisolve.ilu, fill=1, ordering=np.random.default_rng(5).permutation(N)),
    "narrow": partial(trisolve.ilu, fill=1, ordering="rcm", factor_precision="float16"),
    "ssor": partial(trisolve.ssor, ordering="multicolor"),
}
b, B = patterns.numbers(N), patterns.numbers((N, 5))

pytestmark = pytest.mark.unpacked_too


def pair(name, is_complex=False):
    """Two matrices of one pattern, in numbers that float32 holds."""
    A, units = patterns.system(N, name.startswith("ic"), is_complex), sp.diags_array(1 + b / 2)
    new = sp.csr_array(units @ A @ units).sorted_indices()
    new.data = representable(new.data, "float32")
    return A, new


def assert_same(device, M, expected):
    assert (M.dtype, M.shift) == (expected.dtype, expected.shift)
    assert (M.L != expected.L).nnz == (M.U != expected.U).nnz == 0
    for rhs, trans in (b, "N"), (b, "H"), (B, "T"):
        assert_array_equal(device.apply(M, rhs, trans), device.apply(expected, rhs, trans))


@pytest.mark.parametrize(
    ("options", "is_complex"),
    [
        ({}, False),
        ({}, True),
        ({"storage": "float16"}, False),
        ({"precision": "float32"}, False),
        ({"storage": "float64", "precision": "float16"}, False),
    ],
    ids=["real", "complex", "storage", "precision", "precision alone"],
)
@pytest.mark.parametrize("name", BUILDERS)
def test_new_values_give_the_bits_of_a_new_preconditioner(device, name, options, is_complex):
    (A, new), build = pair(name, is_complex), partial(device.build, BUILDERS[name], **options)
    first, expected = build(A), build(new)
    second = first.with_values(device.matrix(new))
    loaded = pickle.loads(pickle.dumps(second))
    for M in second, loaded, loaded.with_values(A).with_values(new):
        assert_same(device, M, expected)
    assert_same(device, first, build(A))


@pytest.mark.parametrize("name", BUILDERS)
def test_any_listing_and_dtype_may_follow_any_other(name):
    A, new = pair(name)
    M, forms = BUILDERS[name](A), [listing(new) for listing in patterns.LISTINGS.values()]
    strided = sp.csr_array((np.repeat(new.data, 2)[::2], new.indices, new.indptr))
    for matrix in *forms, new.toarray(), new, strided, new.astype("float32"), new + 0j, new:
        M, expected = M.with_values(matrix), BUILDERS[name](matrix)
        assert M.dtype == expected.dtype
        assert_array_equal(M @ b, expected @ b)


@pytest.mark.parametrize("name", BUILDERS)
def test_entries_may_go_missing_and_zeros_may_appear_anywhere(name):
    A = pair(name)[0]
    M, zeroed = BUILDERS[name](A), A.copy()
    zeroed.data[abs(A.data) < np.median(abs(A.data))] = 0
    dropped, padded = sp.csr_array(zeroed.toarray()), sp.csr_array(np.ones((N, N)))
    padded.data[:] = zeroed.toarray().ravel()
    for matrix in dropped, padded:
        assert_array_equal(M.with_values(matrix) @ b, BUILDERS[name](zeroed) @ b)


@pytest.mark.parametrize("name", ["ic", "ilu"])
def test_a_nonzero_where_the_factors_have_fill_is_outside_the_pattern(name):
    A = sp.csr_array([[4.0, 1, 1], [1, 4, 0], [1, 0, 4]])
    M, full = getattr(trisolve, name)(A, 1), sp.csr_array(A.toarray() + 1)
    full.data[:] = A.toarray().ravel()
    M.with_values(full)  # The same listing is then checked again.
    full.data[[5, 7]] = 0.5
    with pytest.raises(ValueError, match=r"entry \([12], [12]\) .* outside the pattern"):
        M.with_values(full)


@pytest.mark.parametrize("name", ["ic0", "ic", "ilu", "ssor"])
def test_a_known_listing_is_still_checked(name):
    A = pair(name)[0]
    M = BUILDERS[name](A).with_values(A)
    for offset in 0, 1, A.nnz // 2, A.nnz - 2, A.nnz - 1:
        for value in np.nan, np.inf:
            wrong = A.copy()
            wrong.data[offset] = value
            with pytest.raises(ValueError, match=f"is {value}; replace it"):
                M.with_values(wrong)
    with pytest.raises(LinAlgError, match="row 0 of A is empty"):
        M.with_values(0 * A)
    with pytest.raises(ValueError, match="has 3 rows"):
        M.with_values(np.eye(3))
    A.indices[1] = N - 2  # In place, so a remembered view of the array would not notice.
    with pytest.raises(ValueError, match=r"outside the pattern|not Hermitian"):
        M.with_values(A)


@pytest.mark.parametrize("name", ["ic0", "ic"])
def test_each_entry_is_compared_with_its_mirror(name):
    A = pair(name, is_complex=True)[0]
    M = BUILDERS[name](A)
    for offset in range(0, A.nnz, 7):
        wrong = A.copy()
        wrong.data[offset] += 1e-6j
        with pytest.raises(LinAlgError, match="not Hermitian"):
            M.with_values(wrong)
    lone = sp.coo_array(([1.0], ([0], [N - 1])), A.shape)
    assert_array_equal(M.with_values(A + 1e-17 * lone) @ b, M @ b)
    with pytest.raises(LinAlgError, match="not Hermitian"):
        M.with_values(A + lone)


def test_ssor_may_gain_and_lose_its_second_factor(device):
    symmetric = patterns.system(N)
    skewed = sp.csr_array(symmetric + sp.triu(symmetric, 1) / 2)
    M = device.build(BUILDERS["ssor"], symmetric)
    for matrix in skewed, 2 * skewed, symmetric, skewed:
        M = M.with_values(matrix)
        assert_same(device, M, device.build(BUILDERS["ssor"], matrix))


def test_ssor_keeps_the_first_matrixs_pattern_whatever_factors_it_has(device):
    A, rhs = np.array([[4.0, 2], [2, 5]]), np.array([6.0, 7])
    M = device.build(trisolve.ssor, A)
    for between in np.tril(A), np.triu(A), np.diag([4.0, 5]):
        again = pickle.loads(pickle.dumps(M.with_values(between))).with_values(A)
        for found in M.with_values(between).with_values(A), again:
            assert_array_equal(device.apply(found, rhs), device.apply(M, rhs))
    for outside in np.triu(A), np.tril(A):
        with pytest.raises(ValueError, match="outside the pattern"):
            device.build(trisolve.ssor, np.eye(2)).with_values(outside)


@pytest.mark.parametrize("build", [trisolve.ilu0, trisolve.ssor, trisolve.TriangularSolver])
def test_a_listing_that_differs_only_in_where_rows_end_is_not_mistaken_for_the_last(device, build):
    """The third value belongs to the third row, and then to the second."""
    data, indices = np.array([2.0, 4, 1, 8]), [0, 1, 0, 2]
    pattern = sp.csr_array(([1.0] * 5, [0, 0, 1, 0, 2], [0, 1, 3, 5]))
    operator = device.build(build, pattern)
    for indptr in [0, 1, 2, 4], [0, 1, 3, 4]:
        A = sp.csr_array((data, indices, indptr))
        x = device.apply(operator.with_values(device.matrix(A)), A @ np.ones(3))
        assert abs(x - 1).max() <= 16 * np.finfo(float).eps


@pytest.mark.parametrize("form", ["csr", "coo"])
@pytest.mark.parametrize("lower", [True, False])
def test_a_matrix_that_lies_in_the_unread_triangle_is_refused(lower, form):
    A = patterns.system(N)
    read, unread = (sp.tril(A), sp.triu(A))[:: 1 if lower else -1]
    zeroed = A.copy()
    zeroed.data[(zeroed.tocoo().row > A.indices) == lower] = 0
    zeroed.setdiag(A.diagonal())
    M, diagonal = trisolve.ic(read, lower=lower), sp.diags_array(A.diagonal())
    assert np.isfinite(M.with_values(A).with_values(diagonal) @ b).all()
    assert_array_equal(trisolve.ic(unread, lower=not lower) @ b, M @ b)  # The remedies.
    assert_array_equal(M.with_values(unread.T.conj()) @ b, M @ b)
    builders = [partial(trisolve.ic, lower=lower, drop=drop) for drop in (None, 0.01)]
    for build in M.with_values, *builders:
        for given in unread, zeroed:
            with pytest.raises(np.linalg.LinAlgError, match=f"with lower={not lower}"):
                build(given.asformat(form))


@pytest.mark.parametrize("name", BUILDERS)
def test_only_the_numeric_step_is_repeated(device, name, monkeypatch):
    A, new = pair(name)
    M = device.build(BUILDERS[name], A).with_values(A)
    expected = device.apply(device.build(BUILDERS[name], new), b)
    for module, function in [
        *(("kernels.cpu.symbolic", kernel) for kernel in ("colour", "add_fill", "find_sources")),
        ("_data.sparsity.Sparsity", "transposed"),
        ("_backends.cpu.backend.CpuBackend", "plan"),
        ("_backends.cuda.backend.CudaBackend", "plan"),
    ]:
        monkeypatch.delattr(f"trisolve.{module}.{function}")
    assert_array_equal(device.apply(M.with_values(new), b), expected)


def test_threads_may_update_one_preconditioner_with_different_listings():
    A, new = pair("ic")
    M = BUILDERS["ic"](A)
    matrices = [new, sp.csr_array(sp.diags_array(A.diagonal())), A] * 20
    expected = [M.with_values(matrix) @ b for matrix in matrices]
    M = BUILDERS["ic"](A)
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal([*pool.map(lambda m: M.with_values(m) @ b, matrices)], expected)
