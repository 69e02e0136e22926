"""The factors are what their definitions say, and the operator applies their inverse."""

import pickle
from types import SimpleNamespace

import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from numpy.linalg import LinAlgError
from numpy.testing import assert_array_equal
from oracle import FORMATS, assert_factors_match, flipped, roundoff
from scipy.sparse.linalg import spilu, splu

import trisolve

BUILDERS = {
    "ic0": trisolve.ic0,
    "ilu0": trisolve.ilu0,
    "ssor": lambda A, **options: trisolve.ssor(A, 1.3, **options),
    "L": lambda A, **options: trisolve.from_factors(sp.tril(A), **options),
    "L and U": lambda A, **options: trisolve.from_factors(sp.tril(A), sp.triu(A), **options),
}
# Positive definite, and yet IC(0) breaks down (Kershaw, 1978).
KERSHAW = np.array([[3.0, -2, 0, 2], [-2, 3, -2, 0], [0, -2, 3, -2], [2, 0, -2, 3]])

pytestmark = pytest.mark.unpacked_too


def matrix_for(name, is_complex=False):
    return patterns.system(hermitian=name == "ic0", is_complex=is_complex)


def assert_inverts(L, U, x, b, precision="float64"):
    """Two backward stable solves, each with its factor and its b rounded."""
    entries = sum(np.diff(sp.csr_array(factor).indptr).max() + 4 for factor in (L, U))
    error = entries * roundoff(min(precision, "float32", key=roundoff)) + 8 * roundoff(precision)
    scale = (abs(L) @ (abs(U) @ abs(x))).max()
    assert abs(b - L @ (U @ x)).max() <= error * scale


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("pattern", patterns.PATTERNS)
@pytest.mark.parametrize("name", ["ic0", "ilu0"])
def test_the_product_of_the_factors_is_a_on_its_pattern(name, pattern, is_complex):
    lower = sp.tril(patterns.triangle(pattern, 300, is_complex=is_complex), -1)
    A = lower + (lower.conj().T if name == "ic0" else patterns.triangle("band", 300, False))
    A = (A + sp.diags_array(1 + abs(A).sum(axis=1))).tocsr()
    M = BUILDERS[name](A)
    assert_factors_match(M, A)
    assert (M.L.nnz, M.U.nnz) == (sp.tril(A).nnz, sp.triu(A).nnz)


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("omega", [0.4, 1, 1.7])
def test_ssor_is_its_textbook_formula(omega, is_complex):
    A = sp.diags_array(patterns.numbers(200, None, is_complex)) @ matrix_for("ssor", is_complex)
    M, D = trisolve.ssor(A, omega), sp.diags_array(A.diagonal())
    halves = (D + omega * half for half in (sp.tril(A, -1), sp.triu(A, 1)))
    expected = next(halves) @ D.power(-1) @ next(halves) / (omega * (2 - omega))
    assert (abs(M.L @ M.U - expected) > 32 * roundoff(float) * (abs(M.L) @ abs(M.U))).nnz == 0


@pytest.mark.parametrize("trans", "NTH")
@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("name", BUILDERS)
def test_the_operator_inverts_its_factors(device, name, is_complex, trans):
    M = BUILDERS[name](matrix_for(name, is_complex), device=device.name)
    L, U = (flipped(factor, trans) for factor in ((M.L, M.U) if trans == "N" else (M.U, M.L)))
    for b in patterns.numbers(200), patterns.numbers((200, 5), is_complex=True):
        assert_inverts(L, U, device.apply(M, b, trans), b)
        assert_array_equal(device.apply({"N": M, "T": M.T, "H": M.H}[trans], b), M.solve(b, trans))


@pytest.mark.parametrize("precision", FORMATS)
@pytest.mark.parametrize("name", BUILDERS)
def test_every_builder_takes_the_options(device, name, precision):
    M = BUILDERS[name](matrix_for(name) * 1e30, precision=precision, device=device.name, threads=2)
    x = device.apply(M, b := patterns.numbers(200))
    assert M.info["L"]["storage"] == precision
    assert x.dtype == M.dtype == np.float64
    assert_inverts(M.L, M.U, x, b, precision)


@pytest.mark.parametrize("trans", "NTH")
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
@pytest.mark.parametrize("factorise", [splu, spilu])
def test_from_superlu_agrees_with_superlu(device, factorise, dtype, trans):
    rows = np.random.default_rng(0).permutation(200)
    A = matrix_for("lu", dtype == "complex128")[rows].astype(dtype).tocsc()
    lu, b = factorise(A), patterns.numbers((200, 2)).astype(dtype)
    assert not np.array_equal(lu.perm_r, lu.perm_c)
    M = trisolve.from_superlu(lu, device=device.name)
    x, expected = device.apply(M, b, trans), lu.solve(b, trans)
    assert x.dtype == dtype
    assert (
        abs(x - expected).max() <= np.linalg.cond(A.toarray()) * 8 * roundoff(dtype) * abs(x).max()
    )
    assert_array_equal([M.perm_r, M.perm_c], [lu.perm_r, lu.perm_c])


def look_alike(lu, **changes):
    names = "L", "U", "perm_r", "perm_c", "solve"
    return SimpleNamespace(**{name: getattr(lu, name) for name in names} | changes)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
@pytest.mark.parametrize("rows", [slice(None), slice(7, 8)], ids=["every row", "one row"])
def test_a_look_alike_that_also_scales_the_rows_is_refused(rows, dtype):
    lu, scales = splu(matrix_for("lu").astype(dtype).tocsc()), np.ones(200, dtype)
    scales[rows] = 1.25
    for solve in lambda b: lu.solve(scales * b), lambda B: lu.solve(scales * B[:, 0]):
        with pytest.raises(TypeError, match="scaling the rows"):
            trisolve.from_superlu(look_alike(lu, solve=solve))


@pytest.mark.parametrize("kind", ["same", "none", "raises", "column", "float32", "overwrites"])
@pytest.mark.parametrize("matrix", ["unsymmetric", "Hilbert", "growing"])
def test_a_look_alike_that_is_right_is_accepted(matrix, kind):
    A = {
        "unsymmetric": matrix_for("lu")[np.random.default_rng(0).permutation(200)],
        "Hilbert": 1 / np.add.outer(np.arange(20), np.arange(1, 21)),
        "growing": np.eye(200) - 1.7 * np.eye(200, k=1),
    }[matrix]
    lu, b = splu(sp.csc_array(A)), patterns.numbers(A.shape[0])
    solve = {
        "same": lu.solve,
        "none": None,
        "raises": lambda b, trans: lu.solve(b, trans),
        "column": lambda b: lu.solve(b)[:, None],
        "float32": lambda b: lu.solve(b).astype(np.float32).astype(float),
        "overwrites": lambda b: (lu.solve(b), b.fill(0))[0],
    }[kind]
    M = trisolve.from_superlu(look_alike(lu, solve=solve))
    assert_array_equal(M @ b, trisolve.from_superlu(lu) @ b)


def test_a_look_alike_on_a_gpu_is_given_a_b_there(cuda):
    lu = splu(matrix_for("lu").tocsc())
    factors = {name: cuda.matrix(getattr(lu, name)) for name in "LU"}
    right = look_alike(lu, **factors, solve=lambda b: cuda.array(lu.solve(b.get())))
    assert trisolve.from_superlu(right).info["device"] == "cuda:0"
    with pytest.raises(TypeError, match="scaling the rows"):
        trisolve.from_superlu(look_alike(lu, **factors, solve=lambda b: right.solve(b).get() * 2))


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("other", [0, 7, np.nan])
def test_ic0_reads_one_triangle_if_told_to(device, other, lower, is_complex):
    def half(A):
        kept, rest = (sp.tril(A), sp.triu(A, 1)) if lower else (sp.triu(A), sp.tril(A, -1))
        return (kept + rest * other).tocsr()

    A, b = matrix_for("ic0", is_complex), patterns.numbers(200)
    new, whole = A + sp.eye_array(200), device.build(trisolve.ic0, A)
    M = device.build(trisolve.ic0, half(A), lower=lower)
    assert_array_equal(M @ b, whole @ b)
    for each in M, pickle.loads(pickle.dumps(M)):
        assert_array_equal(each.with_values(half(new)) @ b, whole.with_values(new) @ b)


def test_one_triangle_keeps_its_stored_zeros_and_needs_a_real_diagonal():
    upper = sp.csr_array(([4.0, 0, 5], [0, 1, 1], [0, 2, 3]))
    M = trisolve.ic0(upper, lower=False).with_values([[4, 2], [0, 5]])
    assert_array_equal(M.L.toarray(), [[2, 0], [1, 2]])
    with pytest.raises(LinAlgError, match="not Hermitian in row 1"):
        trisolve.ic0([[4, 0], [2, 5 + 1j]], lower=True)
    with pytest.raises(TypeError, match="lower="):
        trisolve.ic0(upper, lower="upper")


def test_a_cupy_matrix_gives_a_preconditioner_on_its_gpu(cuda):
    assert trisolve.ic0(cuda.matrix(matrix_for("ic0"))).info["device"] == "cuda:0"


def test_an_automatic_shift_is_the_first_that_cures_a_breakdown():
    M = trisolve.ic0(KERSHAW)
    assert M.shift == 0.256
    assert_factors_match(M, sp.csr_array(KERSHAW + M.shift * np.diag(KERSHAW.diagonal())))
    with pytest.raises(LinAlgError, match=r"row 3 with shift 0\.128.*larger shift"):
        trisolve.ic0(KERSHAW, 0.128)
    assert trisolve.ic0(KERSHAW, 2).shift == 2
    assert trisolve.ic0(np.eye(2)).shift == 0


@pytest.mark.parametrize(
    ("name", "A", "error", "message"),
    [
        ("ic0", [[2, 1], [0, 2]], LinAlgError, "not Hermitian in row 0.*lower=False"),
        ("ic0", [[2, 1j], [1j, 2]], LinAlgError, "not Hermitian"),
        ("ic0", [[2, 0], [0, 2j]], LinAlgError, "not Hermitian in row 1"),
        ("ic0", [[2, 1], [1, 0]], LinAlgError, "row 1 is 0.*preconditioner"),
        ("ic0", [[-2, 0], [0, -2]], LinAlgError, "row 0.*-A"),
        ("ic0", [[1, 1e9], [1e9, 1]], LinAlgError, "breaks down in row 1.*preconditioner"),
        ("ilu0", [[0, 1], [1, 0]], LinAlgError, "zero pivot in row 0.*matching=True"),
        ("ilu0", [[1, 1], [1, 1]], LinAlgError, "zero pivot in row 1"),
        ("ilu0", [[1e-300, 1], [1e300, 1]], LinAlgError, "row 1.*range of float64"),
        ("ilu0", np.float32([[1e-30, 1], [1e30, 1]]), LinAlgError, "range of float32"),
        ("ssor", [[1, 1], [1, 0]], LinAlgError, "row 1 is zero or missing"),
        ("L", [[1, 0], [1, 0]], LinAlgError, "L is singular.*row 1"),
        *(
            (name, [[1, value], [other, 1]], ValueError, r"\(0, 1\)")
            for name in list(BUILDERS)[:3]
            for value, other in [(np.nan, np.nan), (np.nan, 0.5), (np.nan, 0), (np.inf, np.inf)]
        ),
    ],
)
def test_a_matrix_that_cannot_be_factorised_is_explained(name, A, error, message):
    with pytest.raises(error, match=message):
        BUILDERS[name](np.array(A))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        *((lambda s=s: trisolve.ic0(KERSHAW, s), "shift=") for s in (-1, np.nan, "yes", None)),
        *((lambda w=w: trisolve.ssor(KERSHAW, w), "omega=") for w in (0, 2, np.nan, "1")),
        (lambda: trisolve.from_factors(np.tri(2).T), "L is not lower"),
        (lambda: trisolve.from_factors(np.tri(2), np.tri(2)), "U is not upper"),
        (lambda: trisolve.from_factors(np.eye(2), np.eye(3)), "2 rows and U has 3"),
        (
            lambda: trisolve.from_factors(np.eye(2)).with_values(np.eye(2)),
            "not built from a matrix",
        ),
        (lambda: trisolve.from_superlu(KERSHAW), "splu or spilu"),
        (lambda: trisolve.from_superlu(trisolve.ic0(KERSHAW)), "splu or spilu"),
        (
            lambda: trisolve.from_superlu(
                SimpleNamespace(L=np.eye(2), U=np.eye(2), perm_r=[0, 7], perm_c=[0, 1])
            ),
            "perm_r is not a permutation",
        ),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_assembly_error_does_not_make_a_matrix_unsymmetric():
    A = matrix_for("ic0")
    noisy = A.copy()
    noisy.data *= 1 + 8 * roundoff(float) * patterns.numbers(A.nnz)
    assert_factors_match(trisolve.ic0(noisy), sp.tril(noisy))


def test_a_missing_diagonal_may_fill_in():
    assert_array_equal(trisolve.ilu0([[1, 1], [1, 0]]) @ np.array([2.0, 1]), [1, 1])


def test_new_values_search_for_their_own_shift():
    assert trisolve.ic0(KERSHAW).with_values(KERSHAW + 9 * np.eye(4)).shift == 0


def test_the_exposed_factors_are_copies():
    M = trisolve.ilu0(KERSHAW)
    before = M.T @ np.ones((4, 4))
    for factor in M.L, M.U:
        factor.data[:], factor.indices[:] = np.nan, 0
    assert_array_equal(M.T @ np.ones((4, 4)), before)


@pytest.mark.parametrize("name", BUILDERS)
def test_an_empty_matrix_has_an_empty_inverse(device, name):
    M = BUILDERS[name](sp.csr_array((0, 0)), device=device.name)
    assert device.apply(M, np.ones((0, 2))).shape == (0, 2)
