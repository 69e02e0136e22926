"""``refine`` reaches float64 accuracy, by ``backward_error``, or says that it did not."""

from types import SimpleNamespace

import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from devices import host
from numpy.testing import assert_array_equal
from oracle import FORMATS, normwise_error, roundoff
from scipy.sparse.linalg import aslinearoperator, splu

import trisolve

A, b = patterns.system(100, hermitian=False) + sp.eye_array(100), patterns.numbers(100)
SLACK = 12 * roundoff(float)  # Of a residual in float64, with ten entries in a row.

methods = pytest.mark.parametrize("method", ["ir", "fgmres"])


def exact(matrix, device, **options):
    return trisolve.from_superlu(splu(sp.csc_array(matrix)), device=device.name, **options)


@methods
@pytest.mark.parametrize("size", [1, 1e-150])
@pytest.mark.parametrize("precision", FORMATS)
def test_a_narrow_solver_is_refined_to_float64(device, precision, size, method):
    rhs, M = device.array(b * size), exact(A / size, device, precision=precision)
    result = trisolve.refine(device.matrix(A / size), rhs, M, method=method)
    assert result.converged
    assert (type(result.x), result.x.dtype) == (type(rhs), np.float64)
    assert result.history[-1] <= 1e-14 < min(result.history[:-1], default=1)
    assert abs(normwise_error(A / size, host(result.x), b * size) - result.history[-1]) <= SLACK
    # With a condition number near 8, each solve gains all but three bits of the format.
    assert len(result.history) <= np.ceil(np.log(1e-14) / np.log(8 * roundoff(precision)))


@methods
@pytest.mark.parametrize("complex_matrix", [True, False])
def test_complex_blocks_are_refined_column_by_column(device, complex_matrix, method):
    matrix = patterns.system(100, False, complex_matrix)
    B = patterns.numbers((100, 3), is_complex=True) * [1, 0, 1e30]
    M = exact(matrix, device, precision="float32")
    result = trisolve.refine(matrix, device.array(B), M, method=method)
    assert result.converged
    assert normwise_error(matrix, host(result.x)[:, ::2], B[:, ::2]) <= 1e-14 + SLACK
    assert not host(result.x)[:, 1].any()


def test_flexible_gmres_restarts_and_needs_no_linear_m():
    matrix, rhs = patterns.system(2500), patterns.numbers(2500)
    matrix = sp.diags_array(2 * matrix.diagonal() - 0.019) - abs(matrix)
    result = trisolve.refine(
        matrix, rhs, trisolve.ic0(matrix, precision="bfloat16"), method="fgmres", maxiter=400
    )
    assert result.converged
    assert len(result.history) > 30
    assert normwise_error(matrix, result.x, rhs) <= 1e-14 + SLACK


@pytest.mark.parametrize(
    ("factor", "maxiter"),
    [(0.5, 3), (-1, 100), (3, 100), (1e-20, 100), (1e308, 100)],
    ids=["maxiter", "wrong sign", "divergence", "stagnation", "overflow"],
)
def test_a_failure_is_reported_with_the_best_x(device, factor, maxiter):
    M = exact(A / factor, device)
    result = trisolve.refine(A, device.array(b), M, maxiter=maxiter)
    assert not result.converged
    assert (len(result.history) == maxiter) == (factor == 0.5)
    assert abs(normwise_error(A, host(result.x), b) - min(1, *result.history)) <= SLACK


@methods
@pytest.mark.parametrize("value", [np.nan, np.inf, 0])
def test_an_m_that_returns_nothing_useful_ends_the_iteration(value, method):
    M = SimpleNamespace(shape=A.shape, matvec=lambda v: np.full(100, value))
    result = trisolve.refine(A, b, M, method=method)
    assert not result.converged
    assert_array_equal(result.x, np.zeros(100))


@methods
def test_a_tolerance_below_rounding_ends_in_stagnation(method):
    result = trisolve.refine(A, b, trisolve.from_superlu(splu(A.tocsc())), method=method, rtol=0)
    assert not result.converged
    assert len(result.history) < 100
    assert min(result.history) <= SLACK


@methods
def test_b_may_be_zero_empty_or_not_finite(device, method):
    M = exact(A, device)
    for rhs, converged in (b * 0, True), (np.ones((100, 0)), True), (b * np.inf, False):
        result = trisolve.refine(A, device.array(rhs), M, method=method)
        assert (result.converged, result.history, result.x.shape) == (converged, [], rhs.shape)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "gmres"}, "'ir' or 'fgmres'"),
        ({"rtol": np.nan}, "rtol="),
        ({"maxiter": 0}, "maxiter="),
        ({"M": splu(A.tocsc())}, "from_superlu"),
        ({"M": aslinearoperator(np.eye(2))}, r"M has shape \(2, 2\)"),
        ({"b": b[1:]}, "b has shape"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        trisolve.refine(**{"A": A, "b": b, "M": aslinearoperator(A), **change})


@pytest.mark.parametrize("dtype", [*FORMATS, "complex64", "int8"])
def test_backward_error_is_its_definition(device, dtype):
    X, B = (9 * patterns.numbers((100, 3))).astype(dtype), patterns.numbers((100, 3)) * [1, 9, 99]
    error = trisolve.backward_error(device.matrix(A), device.array(X), device.array(B))
    assert abs(error - normwise_error(A, X, B)) <= SLACK


def test_backward_error_at_the_edges():
    assert trisolve.backward_error([[1e-200]], [1e-200], [0]) == 1
    assert trisolve.backward_error([[1e308, 1e308], [0, 1]], [1, -1], [0, -1]) == 0
    assert trisolve.backward_error(np.eye(0), [], []) == 0
    assert trisolve.backward_error([[1]], [0], [0]) == 0
    assert trisolve.backward_error([[1]], [np.nan], [1]) == np.inf
    assert trisolve.backward_error(np.diag([1e200, 1]), [1e100, 1e110], [0, 0]) == pytest.approx(
        1e-10
    )
    with pytest.raises(ValueError, match="one shape"):
        trisolve.backward_error([[1]], [1], [[1]])
