"""Input as users bring it gives the result of clean input, and is left as it was."""

import copy

import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from devices import INDEX_ARRAYS, host
from numpy.testing import assert_array_equal
from oracle import assert_stable

import trisolve

# Whole numbers with a diagonal of powers of two, so that every order of operations is exact.
DENSE = np.tril(np.random.default_rng(0).integers(-1, 2, (12, 12)), -1) + 2 * np.eye(12)
CLEAN = sp.csr_array(DENSE)
X = np.arange(60.0).reshape(12, 5) - 20
B = DENSE @ X


def jumbled(form):
    """Every entry in two halves, in reverse order, with a pair that cancels above the diagonal."""
    rows, columns = (np.r_[v, v, at, at] for v, at in zip(CLEAN.nonzero(), (0, 5), strict=True))
    data = np.r_[CLEAN.data / 2, CLEAN.data / 2, 7, -7]
    if form == "coo":
        return sp.coo_array((data, (rows, columns)))
    major, minor = (rows, columns) if form == "csr" else (columns, rows)
    order = np.lexsort((-minor, major))
    indptr = np.searchsorted(major[order], np.arange(13))
    return getattr(sp, f"{form}_array")((data[order], minor[order], indptr))


def with_arrays(change, names=("data", "indices", "indptr")):
    A = CLEAN.copy()
    for name in names:
        setattr(A, name, change(getattr(A, name)))
    return A


FORMS = {
    **{form: CLEAN.asformat(form) for form in ("csc", "coo", "dia", "lil", "dok")},
    **{f"jumbled {form}": jumbled(form) for form in ("csr", "csc", "coo")},
    **{name: CLEAN.astype(name) for name in ("int8", "int64", "float32", "complex64")},
    "bsr": CLEAN.tobsr((3, 2)),
    "spmatrix": sp.csr_matrix(CLEAN),
    "dense": DENSE,
    "dense Fortran": np.asfortranarray(DENSE),
    "dense float16": DENSE.astype("float16"),
    "dense bfloat16": DENSE.astype("bfloat16"),
    "lists": DENSE.tolist(),
    "np.matrix": DENSE.view(np.matrix),
    "strided": with_arrays(lambda array: np.repeat(array, 2)[::2]),
    "read-only": with_arrays(lambda array: np.frombuffer(array.tobytes(), array.dtype)),
    "big-endian": with_arrays(lambda array: array.astype(array.dtype.newbyteorder())),
    "spare room": with_arrays(lambda array: np.append(array, array[:3] - 9), ("data", "indices")),
    "mixed indices": with_arrays(lambda array: array.astype(np.int64), ["indptr"]),
    "unsigned indices": with_arrays(lambda array: array.astype(np.uint16), ["indices", "indptr"]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_matrix_gives_the_same_x(solve, form):
    assert_array_equal(solve(FORMS[form], B), X)
    assert_array_equal(solve(FORMS[form], B[:, 0]), X[:, 0])


def test_a_boolean_matrix_counts_as_ones(solve):
    assert_array_equal(solve(sp.csr_array(np.tri(3, dtype=bool)), np.array([1, 3, 6])), [1, 2, 3])


def test_small_integers_do_not_wrap_when_duplicates_are_summed(solve):
    A = sp.coo_array((np.int8([64] * 4), ([0] * 4, [0] * 4)))
    assert_array_equal(solve(A, np.array([512.0])), [2])


def test_a_stale_flag_of_canonical_form_is_not_trusted(solve):
    A = jumbled("csr")
    A.has_canonical_format = True
    assert_array_equal(solve(A, B), X)


@pytest.mark.parametrize("precision", [None, "float16"])
@pytest.mark.parametrize(
    "lay_out",
    [
        np.asfortranarray,
        lambda B: np.repeat(B, 2, axis=0)[::2],
        lambda B: np.repeat(B, 3, axis=1)[:, ::3],
        lambda B: B[::-1, ::-1].copy()[::-1, ::-1],
        *(lambda B, name=name: B.astype(name) for name in ("int16", "int64", "float32", "float16")),
        lambda B: np.asfortranarray(B.astype(complex)),
    ],
)
def test_every_layout_and_dtype_of_a_block_gives_the_same_x(solve, lay_out, precision):
    assert_array_equal(solve(CLEAN, lay_out(B), precision=precision), X)


def test_b_may_be_broadcast_boolean_or_unsigned(solve):
    expected = solve(CLEAN, np.ones((12, 4)))
    for one in np.True_, np.uint8(1), np.uint64(1), 1.0:
        assert_array_equal(solve(CLEAN, np.broadcast_to(one, (12, 4))), expected)


@pytest.mark.parametrize("precision", [None, "float16"])
@pytest.mark.parametrize("form", ["csc", "jumbled csr", "jumbled csc", "jumbled coo", "spmatrix"])
def test_inputs_are_not_changed(device, form, precision):
    A, b = device.matrix(copy.deepcopy(FORMS[form])), device.array(B.copy())
    names, options = ("data", *INDEX_ARRAYS[A.format]), {"precision": precision}

    def state():
        arrays = (b, *(getattr(A, name) for name in names))
        return [host(array).tobytes() for array in arrays], sorted(vars(A))

    before = state()
    trisolve.spsolve_triangular(A, b, True, True, True, True, **options)
    trisolve.TriangularSolver(A, unit_diagonal=True, **options).solve(b, "T")
    for build in trisolve.ilu0, trisolve.ssor, trisolve.from_factors:
        trisolve.refine(A, b[:, 0], build(A, **options), maxiter=1)
    trisolve.linsolve(A, b[:, 0], x0=b[:, 1], rtol=0.1, **options)
    trisolve.backward_error(A, b, b)
    assert state() == before


def test_x_is_fresh_and_a_solver_owns_its_matrix():
    A, b = sp.eye_array(3, format="csr"), np.ones(3)
    solver = trisolve.TriangularSolver(A)
    A.data[:], A.indices[:] = np.nan, 99
    first, second = solver @ b, solver.T @ b
    assert not any(np.shares_memory(*pair) for pair in [(first, b), (first, second)])
    assert_array_equal([first, second], [b, b])


@pytest.mark.parametrize(
    ("matrix", "rhs", "precision", "result"),
    [
        ("float64", "float64", None, "float64"),
        ("float64", "float32", None, "float64"),
        ("float32", "float32", None, "float32"),
        ("float32", "int64", None, "float64"),
        ("float32", "int8", None, "float32"),
        ("int64", "float32", None, "float64"),
        ("float16", "float16", None, "float32"),
        ("bfloat16", "float16", None, "float32"),
        ("float32", "complex64", None, "complex64"),
        ("complex64", "float64", None, "complex128"),
        ("complex128", "float32", "float32", "complex64"),
        ("float64", "float64", "float16", "float64"),
        ("float64", "float16", "float16", "float16"),
        ("float64", "bfloat16", "bfloat16", "bfloat16"),
        ("float64", "bfloat16", "float16", "float32"),
        ("float64", "complex64", "bfloat16", "complex64"),
        ("float32", "float16", "float64", "float64"),
    ],
)
def test_the_result_has_the_promoted_dtype(solve, matrix, rhs, precision, result):
    A, b = patterns.restored(patterns.counting(3), matrix), np.ones(3, rhs)
    assert_array_equal(solve(A, b, precision=precision), np.array([1, 2, 3], result), strict=True)
    assert solve(A, np.ones((3, 0), rhs), precision=precision).dtype == result


@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("form", ["csr", "csc"])
@pytest.mark.parametrize("unit", [True, False])
@pytest.mark.parametrize("columns", [1, 20])
def test_one_triangle_of_a_whole_matrix_can_be_used(solve, columns, unit, form, lower):
    A, b = patterns.system(hermitian=False) / 8, patterns.numbers((200, columns))
    x = solve(A.asformat(form), b, lower, unit_diagonal=unit, check_triangular=False)
    half = (sp.tril if lower else sp.triu)(A, format="lil")
    if unit:
        half.setdiag(1)
    assert_stable(half, x, b)
