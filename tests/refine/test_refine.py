"""``refine`` reaches float64 accuracy in every row, or says that it did not."""

from fractions import Fraction
from types import SimpleNamespace
from unittest.mock import Mock

import cases
import general
import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from devices import host
from numpy.testing import assert_array_equal
from oracle import FORMATS, normwise_error, roundoff, row_errors
from scipy.sparse.linalg import aslinearoperator, splu, spsolve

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


def penalised(side, penalty, boundary):
    """A grid whose first line is held at the boundary's value by huge diagonals."""
    matrix, rhs = cases.poisson(side, 2).tocsc(), np.ones(side**2)
    matrix.setdiag(np.full(side, penalty))
    rhs[:side] = penalty * boundary * np.linspace(1, 2, side)
    return matrix, rhs


def assert_converged(result, matrix, rhs, expected):
    """1e-10 is the default ``rtol`` times 10^4, above these condition numbers with scaled rows."""
    assert result.converged
    assert row_errors(matrix, host(result.x), rhs)[0] <= 1e-14 + SLACK
    assert abs(host(result.x) - expected).max() <= 1e-10 * abs(expected).max()


@methods
@pytest.mark.parametrize("diagonal", [(1e30, 3), (1e300, 3e-300), (3e-300, 1e300)])
def test_a_large_row_does_not_hide_a_small_one(device, diagonal, method):
    matrix = sp.diags_array(diagonal)
    rhs = np.array([0, 1.0] if diagonal[0] == 1e30 else diagonal) / (1, 7)
    M = device.solver(matrix, precision="bfloat16")
    result = trisolve.refine(matrix, device.array(rhs), M, method=method)
    assert result.converged
    assert abs(host(result.x) - rhs / diagonal).max() <= 2e-14 * abs(rhs / diagonal).max()


@pytest.mark.parametrize("precision", FORMATS)
@pytest.mark.parametrize(("penalty", "boundary"), [(1e8, 1), (1e15, 0), (1e15, 1), (1e30, 0)])
@pytest.mark.parametrize(
    ("build", "method"), [("ic0", "fgmres"), ("ic0", "cg"), ("splu", "fgmres"), ("splu", "ir")]
)
def test_penalty_rows_do_not_stop_the_iteration(build, method, penalty, boundary, precision):
    matrix, rhs = penalised(30, penalty, boundary)
    source = (trisolve.ic0, matrix) if build == "ic0" else (trisolve.from_superlu, splu(matrix))
    result = trisolve.refine(matrix, rhs, source[0](source[1], precision=precision), method=method)
    assert_converged(result, matrix, rhs, spsolve(matrix, rhs))


@pytest.mark.parametrize("phase", [1, 1 + 2j])
def test_penalty_rows_are_solved_on_the_device_of_b(device, phase):
    matrix, rhs = penalised(6, 1e15, 0)
    M, rhs = trisolve.ic0(matrix, device=device.name), rhs * phase
    result = trisolve.refine(matrix, device.array(rhs), M, method="fgmres")
    assert_converged(result, matrix, rhs, spsolve(matrix, rhs))


@pytest.mark.parametrize("residual", ["float64", "double-double"])
def test_cg_solves_a_cantilever_on_which_restarted_gmres_gives_no_digit(residual):
    matrix, rhs = general.cantilever(300), np.ones(300)
    M, true = trisolve.ic0(matrix, shift=1e-3), rhs.cumsum().cumsum()[::-1].cumsum().cumsum()
    stalled, result = (
        trisolve.refine(matrix, rhs, M, method=own, residual=residual) for own in ("fgmres", "cg")
    )
    assert abs(stalled.x - true).max() > 0.1 * true.max()
    assert result.converged
    bound = 3 * roundoff(float) if residual == "double-double" else 1e-14 * 300**4
    assert abs(result.x - true).max() <= bound * true.max()


@pytest.mark.parametrize(("precision", "is_complex"), [("bfloat16", False), ("float32", True)])
def test_cg_refines_a_hermitian_system_with_an_incomplete_factor(device, precision, is_complex):
    matrix = patterns.system(30, True, is_complex) + sp.eye_array(30)
    M = device.build(trisolve.ic0, matrix, precision=precision)
    result = trisolve.refine(matrix, device.array(b[:30]), M, method="cg")
    assert result.converged
    assert row_errors(matrix, host(result.x), b[:30])[0] <= 1e-14 + SLACK


def test_cg_takes_few_more_solves_with_a_noisy_m():
    matrix, solves = general.cantilever(100), []
    for precision in None, "bfloat16":
        M = trisolve.ic0(matrix, shift=1e-3, precision=precision)
        result = trisolve.refine(matrix, b, M, method="cg")
        assert result.converged
        solves.append(len(result.history))
    assert solves[1] <= 1.5 * solves[0]


def test_cg_hands_over_on_an_indefinite_matrix():
    matrix = cases.poisson(5, 2) - 3.1 * sp.eye_array(25)
    result = trisolve.refine(matrix, b[:25], aslinearoperator(np.eye(25)), method="cg")
    assert result.converged
    assert row_errors(matrix, result.x, b[:25])[0] <= 1e-14 + SLACK


def test_a_small_normwise_error_alone_is_not_convergence():
    matrix, rhs = penalised(30, 1e15, 0)
    M = trisolve.ic0(matrix)
    short, longer = (trisolve.refine(matrix, rhs, M, method="fgmres", maxiter=m) for m in (3, 20))
    assert short.history[-1] <= 1e-14
    assert not short.converged
    # Three digits tell an iteration that went on from one that only moved by rounding.
    assert row_errors(matrix, longer.x, rhs)[0] < row_errors(matrix, short.x, rhs)[0] / 1000


def test_a_tolerance_out_of_reach_still_gives_the_best_x():
    matrix, rhs = penalised(30, 1e15, 0)
    result = trisolve.refine(matrix, rhs, trisolve.ic0(matrix), method="fgmres", rtol=0)
    assert not result.converged
    assert row_errors(matrix, result.x, rhs)[0] <= 1e-14


@methods
def test_a_huge_x_does_not_solve_a_singular_system(device, method):
    matrix = cases.poisson(8, 2)
    matrix -= sp.diags_array(matrix.sum(axis=1))
    rhs = device.array(np.arange(64.0))
    result = trisolve.refine(matrix, rhs, exact(matrix, device), method=method, maxiter=12)
    assert min(result.history) <= 1e-14
    assert not result.converged


@methods
@pytest.mark.parametrize("small", [0, 1e-17])
@pytest.mark.parametrize("spread", [1e9, 1e40])
@pytest.mark.parametrize("phase", [1, 1 + 2j])
def test_an_exact_x_converges_where_columns_differ_in_size(device, phase, spread, small, method):
    units = np.array([1 / spread, 1 / spread, spread])
    matrix, rhs = np.array([[3, 0, 1], [1, 7, 0], [0, 0, 1]]) * units * phase, np.r_[1, small, 0]
    result = trisolve.refine(matrix, device.array(rhs), exact(matrix, device), method=method)
    assert result.converged
    assert abs(host(result.x) * units * phase - [1 / 3, -1 / 21, 0]).max() <= 1e-14


@methods
@pytest.mark.parametrize("precision", ["float64", "float32"])
def test_a_grid_converges_with_unknowns_in_any_units(precision, method):
    grid, rhs = cases.poisson(6, 2), np.eye(36)[0]
    units = np.where(np.arange(36) < 12, 1e9, 1e-9)
    matrix = grid @ sp.diags_array(units)
    M = trisolve.from_superlu(splu(matrix.tocsc()), precision=precision)
    result = trisolve.refine(matrix, rhs, M, method=method)
    assert_converged(result, matrix, rhs, spsolve(grid.tocsc(), rhs) / units)


def test_the_solves_that_check_an_x_count_like_the_others():
    matrix = np.array([[3, 1, 0], [0.3, 0.1 + 1e-12, 0], [0, 0, 1]])
    for maxiter in range(1, 12):
        M = SimpleNamespace(shape=(3, 3), matvec=Mock(side_effect=splu(sp.csc_array(matrix)).solve))
        result = trisolve.refine(matrix, [1, 0, 0], M, maxiter=maxiter)
        assert M.matvec.call_count == len(result.history) <= maxiter
    assert result.converged
    assert len(result.history) > 1


@methods
@pytest.mark.parametrize("shift", [0, 1e-8])
@pytest.mark.parametrize("spread", [1, 1e9])
@pytest.mark.parametrize("penalty", [1, 1e15])
@pytest.mark.parametrize("source", ["one row", "all rows", "the other block"])
def test_no_units_or_penalty_let_a_singular_system_pass(source, penalty, spread, shift, method):
    """The last unknown is held at 1. What flows into the grid has no way out."""
    grid = cases.poisson(8, 2)
    matrix = sp.block_diag([grid - sp.diags_array(grid.sum(axis=1)), [[penalty]]]).toarray()
    rhs = np.r_[
        {"one row": 64 * np.eye(64)[9], "all rows": np.ones(64)}.get(source, [0] * 64), penalty
    ]
    matrix[:64, 64] = -(source == "the other block")
    units = np.where(np.arange(65) % 64 < 16, 1, 1 / spread)
    M = trisolve.from_superlu(splu(sp.csc_array((matrix + shift * np.eye(65)) * units)))
    assert not trisolve.refine(matrix * units, rhs, M, method=method).converged


def test_rounding_that_cancels_b_by_chance_is_not_convergence():
    rng, fooled = np.random.default_rng(0), 0
    for _ in range(400):
        matrix = np.outer(*rng.integers(1, 10, (2, 2)) / 10)
        rhs, (p, q, r, s) = rng.integers(1, 9, 2), matrix.ravel()
        if p * s == q * r:
            continue
        M = aslinearoperator(np.array([[s, -q], [-r, p]]) / (p * s - q * r))
        result, sums = trisolve.refine(matrix, rhs, M), matrix.sum(axis=1)
        exactly = np.vectorize(Fraction, [object])
        left = abs(rhs - exactly(matrix) @ exactly(result.x)) / sums
        explains = left.max() <= 0.01 * (rhs / sums).max()
        fooled += not explains and not (rhs - sp.csr_array(matrix) @ result.x).any()
        assert explains or not result.converged
    assert fooled


@pytest.mark.parametrize("phase", [1, 1 + 1j])
@pytest.mark.parametrize("size", [1e20, 1e24, 1e40, 1e100, 1e305])
def test_no_x_is_too_huge_to_be_checked(device, size, phase):
    """In float64 the last row's b is lost beside 4 x[1], and so is its residual."""
    matrix, rhs = np.array([[1, 0, 0], [-1, 1 / size, 0], [0, 4, 3]]) * phase, np.ones(3)
    assert not trisolve.refine(matrix, device.array(rhs), device.solver(matrix)).converged


def test_a_singular_system_does_not_converge_with_a_shifted_factorisation():
    matrix = np.array([[-3.0, -12], [-1, -4]])
    M = trisolve.from_superlu(splu(sp.csc_array(matrix + 1e-8 * np.eye(2))))
    assert not trisolve.refine(matrix, [3, 2], M, method="fgmres").converged


@methods
@pytest.mark.parametrize("phase", [1, 1j])
def test_a_huge_x_that_is_right_has_converged(device, phase, method):
    matrix, rhs = sp.eye_array(80) - 2 * phase * sp.eye_array(80, k=-1), np.eye(80)[0]
    result = trisolve.refine(matrix, device.array(rhs), device.solver(matrix), method=method)
    assert result.converged
    assert_array_equal(host(result.x), np.cumprod([1.0, *[2 * phase] * 79]))


@methods
@pytest.mark.parametrize(
    ("size", "value", "converged"),
    [
        pytest.param(1e-20, 1e-318, True, id="residual underflows"),
        pytest.param(4e307, 1e308, True, id="row sum overflows"),
        pytest.param(3, 1e-318, False, id="x is subnormal"),
        pytest.param(1e20, 1e-318, False, id="x vanishes"),
    ],
)
def test_the_history_is_the_backward_error_at_any_size(device, size, value, converged, method):
    matrix, rhs = size * np.array([[2, 0], [1, 4]]), np.full(2, value)
    M = device.solver(matrix, precision="float32")
    result = trisolve.refine(matrix, device.array(rhs), M, method=method)
    error = normwise_error(matrix, host(result.x), rhs)
    assert result.converged == converged == (error <= 1e-14)
    assert abs(min(result.history) - error) <= SLACK
    assert abs(trisolve.backward_error(matrix, result.x, rhs) - error) <= SLACK


@methods
def test_an_x_that_overflows_has_not_converged(method):
    M = trisolve.TriangularSolver([[1e-20]])
    result = trisolve.refine([[1e-20]], [1e300], M, method=method)
    assert (result.converged, result.history, result.x.tolist()) == (False, [np.inf], [0])


@methods
@pytest.mark.parametrize(
    ("diagonal", "rhs", "converged"),
    [
        ([2, 0], [2, 0], True),
        ([2, 0], [2, 1e-30], False),
        ([0, 0], [0, 0], True),
        ([0, 0], [1, 1], False),
        ([np.nan, 0], [1, 1], False),
        ([np.inf, 1], [1, 1], False),
    ],
)
def test_rows_may_be_empty_or_not_finite(diagonal, rhs, converged, method):
    result = trisolve.refine(np.diag(diagonal), rhs, aslinearoperator(np.eye(2) / 2), method=method)
    assert result.converged == converged
    assert np.isfinite(result.x).all()


@pytest.mark.parametrize(
    "form", [list, np.longdouble, lambda x: x[:, None], lambda x: x.astype(">f4")]
)
def test_m_may_overwrite_its_argument_and_return_any_array(device, form):
    lu = splu(A.tocsc())

    def matvec(v):
        x = lu.solve(host(v))
        v.data.memset(0xFF, v.nbytes) if device.name == "cuda" else v.fill(np.nan)
        return form(x)

    M = SimpleNamespace(shape=A.shape, matvec=matvec)
    assert_converged(trisolve.refine(A, device.array(b), M, method="fgmres"), A, b, lu.solve(b))


@pytest.mark.parametrize("phase", [1, 1j])
def test_a_cycle_is_as_long_as_restart_says(phase):
    """On a cyclic shift GMRES gains nothing until its last step, which is exact."""
    n = 120
    shift, M = sp.csr_array(np.roll(np.eye(n), 1, 0) * phase), aslinearoperator(sp.eye_array(n))
    short, whole, endless = (
        trisolve.refine(shift, np.eye(n)[0], M, method="fgmres", restart=restart)
        for restart in (n - 1, n, 10**30)
    )
    assert not short.converged
    for result in whole, endless:
        assert (result.converged, len(result.history)) == (True, n)
        assert_array_equal(result.x, np.eye(n)[-1] / phase)


def test_no_direction_is_dropped_for_being_small():
    """M leaves A M with singular values 1e-20 apart, far past a least-squares solver's cutoff."""
    matrix, M = np.eye(2), aslinearoperator(np.diag([1, 1e-20]))
    result = trisolve.refine(matrix, [1, 1e-3], M, method="fgmres")
    assert_converged(result, matrix, np.array([1, 1e-3]), np.array([1, 1e-3]))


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
        ({"method": "gmres"}, "'ir', 'fgmres' or 'cg'"),
        ({"rtol": np.nan}, "rtol="),
        ({"maxiter": 0}, "maxiter="),
        ({"restart": 0}, "restart="),
        ({"restart": 2.5}, "restart="),
        ({"M": SimpleNamespace(matvec=np.copy)}, "no shape"),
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


@pytest.mark.parametrize("bad", [np.nan, np.inf, complex(0, np.nan)])
@pytest.mark.parametrize("place", range(4))
def test_backward_error_is_infinite_wherever_a_number_is_not_finite(place, bad):
    """Also in an entry of x that no row reads, and in an entry of A that meets a zero."""
    data, x, b = np.ones((3, 2), type(bad)) * [0, 1]
    (data, x, b, x)[place][place // 3] = bad
    A = sp.csr_array((data, [0, 0], [0, 1, 2]), shape=(2, 2))
    assert trisolve.backward_error(A, x, b) == np.inf


@pytest.mark.parametrize("exponent", [-1000, -520, -150, 500, 1000])
def test_backward_error_does_not_depend_on_the_units(exponent):
    A, x, b = np.array([[2.0, 0], [1, 4]]), np.ones((2, 2)), np.array([[2.0, 2], [5, 3]])
    unit = 2.0**exponent
    assert trisolve.backward_error(unit * A, x, unit * b) == 0.25
    assert trisolve.backward_error(A, x * [1, unit], b * [1, unit]) == 0.25
    assert trisolve.backward_error(unit * A, unit * x, 0 * b) == 1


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
