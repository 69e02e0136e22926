"""Bad input gets an error that names its cause, and never a crash, a hang or a plausible x."""

import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from numpy.linalg import LinAlgError
from numpy.testing import assert_array_equal
from scipy.sparse.linalg import aslinearoperator

import trisolve

L, b = patterns.triangle("random", 600), np.ones(600)


def put(at, value):
    def change(array):
        array = array.astype(np.int64 if abs(value) >= 2**31 else array.dtype)
        array[at] = value
        return array

    return change


INDEX_FAULTS = {
    "negative": put(5, -1),
    "most negative": put(-1, -(2**31)),
    "one too large": put(-1, 600),
    "huge": put(40, 2**31 - 1),
    "wraps to a valid index": put(0, 2**32),
    "short": lambda array: array[:-1],
    "floats": lambda array: array.astype(float),
    "2-D": lambda array: array[:, None],
}
POINTER_FAULTS = {
    "falls": put(100, 1),
    "negative": put(100, -5),
    "overruns in the middle": put(100, 10**9),
    "overruns": put(-1, 10**6),
    "starts late": put(0, 1),
    "starts early": put(0, -1),
    "short": lambda array: array[:-1],
    "long": lambda array: np.append(array, array[-1]),
    "empty": lambda array: array[:0],
}
DATA_FAULTS = {"short": lambda array: array[:-1], "2-D": lambda array: array[..., None]}
FAULTS = {
    "indices": INDEX_FAULTS,
    "row": {name: fault for name, fault in INDEX_FAULTS.items() if name != "floats"},
    "indptr": POINTER_FAULTS,
    "data": DATA_FAULTS,
}
BROKEN = [
    (form, array, fault)
    for form in ("csr", "csc", "bsr", "coo")
    for array in (("row", "data") if form == "coo" else ("indices", "indptr", "data"))
    for fault in FAULTS[array]
]


def broken(A, form, array, fault):
    A = A.tobsr((2, 2)) if form == "bsr" else A.asformat(form, copy=True)
    damaged = FAULTS[array][fault](getattr(A, array))
    if array == "row":
        A.coords = damaged, A.col
    else:
        setattr(A, array, damaged)
    return A


@pytest.mark.parametrize(("form", "array", "fault"), BROKEN)
def test_broken_arrays_are_refused_before_they_are_followed(solve, form, array, fault):
    for lower in True, False:
        A = broken(L if lower else L.T.tocsr(), form, array, fault)
        for options in {}, {"unit_diagonal": True, "check_triangular": False}:
            with pytest.raises(ValueError, match=f"not a valid sparse matrix.*{array}.*rebuild"):
                solve(A, b, lower, **options)


@pytest.mark.parametrize(("form", "array", "fault"), [c for c in BROKEN if c[0] != "bsr"])
def test_a_pattern_and_a_remembered_listing_refuse_broken_arrays(device, form, array, fault):
    solver = device.solver(L).with_values(device.matrix(L.asformat(form)))
    for call in trisolve.Pattern, solver.with_values:
        with pytest.raises(ValueError, match=f"not a valid sparse matrix.*{array}.*rebuild"):
            call(device.matrix(broken(L, form, array, fault)))


@pytest.mark.parametrize(
    "call",
    [
        trisolve.ic0,
        trisolve.ilu0,
        trisolve.ssor,
        lambda A: trisolve.ilu(A, 1, ordering="rcm"),
        lambda A: trisolve.ilu(L).with_values(L).with_values(A),
        trisolve.from_factors,
        trisolve.Pattern,
        lambda A: trisolve.TriangularSolver(A, reorder=True),
        lambda A: trisolve.TriangularSolver(L).with_values(A),
        lambda A: trisolve.backward_error(A, b, b),
        lambda A: trisolve.refine(A, b, trisolve.TriangularSolver(L)),
        lambda A: trisolve.spsolve_triangular(L, A),
        trisolve.LinearSolver,
        lambda A: trisolve.LinearSolver(L, A),
    ],
)
def test_every_way_in_checks_the_index_arrays(call):
    with pytest.raises(ValueError, match=r"indices\[40\] is 2147483647"):
        call(broken(L, "csr", "indices", "huge"))


@pytest.mark.parametrize("form", ["csr", "csc"])
@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize("row", [0, 317, 599])
@pytest.mark.parametrize("columns", [1, 20])
def test_a_zero_or_missing_diagonal_is_named(solve, columns, row, stored, form):
    A = L.copy()
    A.data[A.indptr[row + 1] - 1] = 0
    if not stored:
        A.eliminate_zeros()
    with pytest.raises(LinAlgError, match=f"row {row} is zero or missing"):
        solve(A.asformat(form), np.ones((600, columns)))


@pytest.mark.parametrize("form", ["csr", "csc"])
@pytest.mark.parametrize("value", [1e-320, np.nan, 1j])
def test_any_nonzero_in_the_other_triangle_is_named(solve, value, form):
    stray = sp.coo_array(([value], ([41], [500])), shape=L.shape)
    with pytest.raises(LinAlgError, match=r"not lower triangular: entry \(41, 500\)"):
        solve((L + stray).asformat(form), b)
    with pytest.raises(LinAlgError, match=r"not upper triangular: entry \(500, 41\)"):
        solve((L + stray).T.asformat(form), b, False)


def test_a_bad_matrix_is_refused_even_for_an_empty_b(solve):
    with pytest.raises(LinAlgError):
        solve(L.T, np.ones((600, 0)))


@pytest.mark.parametrize(
    ("dense", "scale", "message"),
    [
        ([[1, 0], [7e4, 1]], False, r"entry \(1, 0\) is 70000.*scale=True"),
        ([[1, 0], [1, 1e-9]], False, "row 1.*rounds to zero.*scale=True"),
        ([[1, 0], [1, 1e-20]], True, "row 1.*rounds to zero.*wider storage"),
    ],
)
def test_what_does_not_fit_the_storage_is_named(solve, dense, scale, message):
    with pytest.raises(OverflowError, match=message):
        solve(sp.csr_array(dense), np.ones(2), storage="float16", scale=scale)


@pytest.mark.parametrize(
    ("A", "error", "message"),
    [
        (np.ones(2), ValueError, "square 2-D"),
        (np.ones((2, 2, 2)), ValueError, "square 2-D"),
        (sp.coo_array(np.ones(2)), ValueError, "square 2-D"),
        (sp.csr_array((2, 3)), ValueError, r"shape \(2, 3\)"),
        (np.eye(2, dtype=object), TypeError, "dtype object.*astype"),
        (np.array([["a", "b"], ["c", "d"]]), TypeError, "astype"),
        (sp.eye_array(2, dtype=np.longdouble, format="csr"), TypeError, "astype"),
        (sp.eye_array(2, dtype=np.clongdouble, format="csr"), TypeError, "astype"),
        (np.ma.masked_equal(np.eye(2), 1), ValueError, "masked"),
        (aslinearoperator(np.eye(2)), TypeError, "entries cannot be read"),
        (None, TypeError, "NoneType"),
        (sp.coo_array((2**30 + 1,) * 2), ValueError, "limit is 1073741824"),
    ],
)
def test_what_is_not_a_square_matrix_of_numbers_is_refused(solve, A, error, message):
    with pytest.raises(error, match=message):
        solve(A, np.ones(2))


@pytest.mark.parametrize(
    ("rhs", "error"),
    [
        *((np.ones(shape), ValueError) for shape in [(), (599,), (1, 600), (600, 1, 1), (0,)]),
        *((np.ones(600, dtype), TypeError) for dtype in (object, np.longdouble, str)),
        (np.ma.masked_equal(b, 1), ValueError),
        (None, TypeError),
    ],
)
def test_a_bad_b_is_refused(solve, rhs, error):
    with pytest.raises(error, match=r"^b has"):
        solve(L, rhs)


@pytest.mark.parametrize(
    "build",
    [trisolve.TriangularSolver, lambda A, **options: trisolve.spsolve_triangular(A, b, **options)],
)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("precision", "fp16"),
        ("precision", "int32"),
        ("storage", np.longdouble),
        ("storage", 16),
        ("device", "gpu"),
        ("device", "cuda:-1"),
        ("device", 0),
        ("threads", 0),
        ("threads", 1.5),
        ("scale", "no"),
        ("lower", "upper"),
        ("unit_diagonal", "N"),
        ("check_triangular", None),
        ("percision", "float16"),
    ],
)
def test_a_bad_option_is_named(build, name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        build(L, **{name: value})


@pytest.mark.parametrize("trans", ["C", "t", 1, None, ["N"]])
def test_an_unknown_transpose_is_refused(trans):
    with pytest.raises(ValueError, match="'N', 'T' or 'H'"):
        trisolve.TriangularSolver(L).solve(b, trans)


@pytest.mark.parametrize("options", [{"precision": "float16"}, {"storage": "bfloat16"}])
def test_a_complex_matrix_is_refused_in_16_bits(solve, options):
    with pytest.raises(ValueError, match=r"complex matrix.*16-bit"):
        solve(L * 1j, b, **options)


def test_the_triangle_is_not_guessed_without_checks():
    with pytest.raises(ValueError, match="pass lower=True or lower=False"):
        trisolve.TriangularSolver(L, check_triangular=False)


def test_other_dtypes_have_no_sentinel():
    with pytest.raises(ValueError, match="not a format"):
        trisolve.sentinel(int)
    with pytest.raises(TypeError, match="no sentinel"):
        trisolve.is_nan_exact([-1])


def test_a_failed_solve_leaves_nothing_behind(solve):
    before = solve(L, b)
    with pytest.raises(LinAlgError):
        solve(L.T, b)
    assert_array_equal(solve(L, b), before)


def test_the_wrong_triangle_is_told_which_flag_it_takes(solve):
    with pytest.raises(LinAlgError, match="takes lower=False"):
        solve(L.T, b)


def test_a_masked_b_is_refused_by_the_operator_too():
    with pytest.raises(ValueError, match="masked"):
        trisolve.TriangularSolver(L) @ np.ma.masked_equal(b, 1)


def test_a_changed_shape_does_not_reach_a_kernel():
    solver = trisolve.TriangularSolver(L)
    solver.shape = 1, 1
    with pytest.raises(ValueError, match="600 rows"):
        solver.solve(np.ones(1))


@pytest.mark.parametrize("dtype", ["int8", "int16", ">i4", "int64"])
def test_a_negative_index_of_any_width_is_refused(dtype):
    """In the narrowest, its bits are those of a column that the matrix has."""
    A = sp.coo_array(([1.0] * 200, (np.arange(200) % 100, np.arange(200) % 100)), shape=(300, 300))
    A.coords = A.coords[0].astype(dtype), A.coords[1].astype(dtype)
    A.coords[1][7] = -1
    with pytest.raises(ValueError, match=r"col\[7\] is -1"):
        trisolve.TriangularSolver(A, unit_diagonal=True)
