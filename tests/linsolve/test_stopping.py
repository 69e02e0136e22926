"""``linsolve`` returns a right x or raises, on systems where SciPy's solvers claim a wrong one."""

from functools import partial

import general
import krylov
import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from devices import host
from general import METHODS, assert_solves, diagonal, floating, laplacian, solved, solver
from numpy.testing import assert_array_equal
from oracle import roundoff
from scipy.sparse.linalg import LinearOperator, cg, splu, spsolve

import trisolve
from trisolve import ConvergenceError

ANY_METHOD = pytest.mark.parametrize("method", [None, *METHODS])


def sides(full, small):
    return pytest.mark.parametrize("side", [small, pytest.param(full, marks=pytest.mark.large)])


def condition(side):
    """That of the Laplacian."""
    return np.tan(np.pi / 2 / (side + 1)) ** -2


def error(x, exact):
    return np.linalg.norm(x - exact) / np.linalg.norm(exact)


def penalised(side):
    penalty = np.where(np.arange(side**2) < side, 1e20, 0)
    return sp.csr_array(laplacian(side) + sp.diags_array(penalty)), 1 + penalty


@sides(100, 8)
@ANY_METHOD
def test_a_penalty_condition_does_not_hide_the_other_rows(device, side, method):
    A, b = penalised(side)
    x = solved(device, solver(device, A, trisolve.ic0, method=method), b)
    assert_solves(A, x, b)
    assert error(x, spsolve(A.tocsc(), b)) <= 1e-8 * condition(side)


def test_scipys_cg_is_fooled_by_that_penalty():
    A, b = penalised(100)
    x, failed = cg(A, b, M=trisolve.ic0(A), rtol=1e-8)
    assert not failed
    assert error(x, exact := spsolve(A.tocsc(), b)) > 0.5
    assert error(trisolve.linsolve(A, b), exact) <= 1e-8 * condition(100)


def with_fixed_edges(side, stiffness, peclet):
    """Rows of the identity among those of a stiffness matrix, as in SI units."""
    is_fixed = abs(np.arange(side**2) - (side**2 - 1) / 2) > side**2 / 2 - side
    inner = sp.diags_array(stiffness * ~is_fixed) @ general.convection(side, peclet)
    return sp.csr_array(inner + sp.diags_array(1.0 * is_fixed))


UNEVEN = {
    f"fixed edges, {stiffness:g}": partial(with_fixed_edges, stiffness=stiffness, peclet=peclet)
    for stiffness, peclet in [(1e4, 0), (1e7, 0), (2e11, 0), (1e15, 0.5), (1e-9, 0.5)]
}
UNEVEN["random rows"] = lambda side: krylov.in_units(laplacian(side), True, False, 5)
UNEVEN["two materials"] = lambda side: sp.csr_array(
    sp.diags_array(np.repeat([1e10, 1], side**2 // 2)) @ laplacian(side)
)


@sides(30, 4)
@pytest.mark.parametrize("name", UNEVEN)
@pytest.mark.parametrize("method", [None, "bicgstab"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rows_of_very_different_sizes_cost_few_more_steps(device, side, name, method, dtype):
    """b is not scaled with them, so the 2-norm asks the large rows for up to 4 times the digits."""
    A, b = UNEVEN[name](side).astype(dtype), np.ones(side**2, dtype)
    rows = sp.diags_array(1 / abs(A).sum(axis=1, dtype=float))
    solved(device, even := solver(device, rows @ A, trisolve.ilu0, method=method), rows @ b)
    x = solved(device, S := solver(device, A, trisolve.ilu0, method=method), b)
    rtol = 1e-8 if dtype == "float64" else 1e-5
    assert error(x, spsolve((rows @ A).tocsc(), rows @ b)) <= rtol * condition(side)
    assert S.report.steps <= 6 * even.report.steps


@sides(400, 10)
def test_the_true_residual_meets_the_default_tolerance(device, side):
    A, b = laplacian(side), np.ones(side**2)
    x = solved(device, S := solver(device, A, trisolve.ic0), b)
    assert_solves(A, x, b)
    assert S.report.residual == pytest.approx(general.residuals(A, x, b)[0], rel=1e-3)


@sides(400, 10)
@pytest.mark.parametrize("rtol", [None, 1e-6, 1e-9])
def test_single_precision_gives_the_tolerance_or_all_that_it_holds(device, side, rtol):
    """x is the rounding of one that meets the tolerance, so it may leave that rounding's share."""
    A, b = laplacian(side), np.ones(side**2, np.float32)
    x = solved(device, solver(device, A.astype(np.float32), trisolve.ic0, rtol=rtol), b)
    exact, rtol, unit = spsolve(A.tocsc(), b), rtol or 1e-5, roundoff("float32")
    assert x.dtype == np.float32
    assert np.linalg.norm(b - A @ x) <= rtol * side + unit * np.linalg.norm(abs(A) @ exact)
    least_eigenvalue = 8 * np.sin(np.pi / 2 / (side + 1)) ** 2
    assert error(x, exact) <= unit + rtol * side / least_eigenvalue / np.linalg.norm(exact)


def centred(n):
    return (b := np.random.default_rng(0).normal(size=n)) - b.mean()


@sides(30, 6)
@ANY_METHOD
@pytest.mark.parametrize("M", [None, diagonal])
def test_a_singular_system_with_a_solution_is_solved(device, side, method, M):
    A, b = floating(side), centred(side**2)
    assert_solves(A, solved(device, solver(device, A, M, method=method), b), b)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_guess_with_a_huge_null_vector_does_not_spoil_a_singular_system(dtype):
    A, b = floating(10).astype(dtype), np.repeat([1, -1], 50).astype(dtype)
    x = trisolve.linsolve(A, b, diagonal(A), x0=np.full(100, 2.0**40), rtol=1e-4)
    assert_solves(A, x, b, 1e-4)


@sides(30, 3)
@ANY_METHOD
@pytest.mark.parametrize("M", [None, diagonal])
def test_a_system_with_no_solution_raises(device, side, method, M):
    A, b = floating(side), centred(side**2) + 1e-3
    S = solver(device, A, M, method=method, maxiter=None if side > 3 else 60)
    with pytest.raises(ConvergenceError, match="take off its mean") as caught:
        solved(device, S, b)
    x, report = host(caught.value.x), caught.value.report
    assert report is S.report
    assert report.reason != "converged"
    assert np.isfinite(x).all()
    assert 0.99e-3 * side / np.linalg.norm(b) <= report.residual <= 1


@pytest.mark.parametrize("mean", [1e-6, 1e-3, 1])
def test_a_b_that_should_have_had_a_mean_of_zero_is_refused_in_few_steps(mean):
    S, b = trisolve.LinearSolver(floating(100)), centred(100**2)
    S.solve(b)
    usual = S.report.steps
    with pytest.raises(ConvergenceError, match="no solution"):
        S.solve(b + mean)
    assert S.report.steps <= 512 + usual  # cg is reviewed by then.


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("mean", [1e-3, 1])
def test_nearly_exact_factors_do_not_pass_off_a_huge_x(dtype, mean):
    """Their last pivot is tiny, so M @ b has a small backward error. The signs hide A's sums."""
    signs = sp.diags_array(np.sign(patterns.numbers(900)))
    A, b = signs @ floating(30) @ signs, (signs @ (centred(900) + mean)).astype(dtype)
    M = trisolve.from_superlu(splu((A + 1e-15 * sp.eye_array(900)).tocsc()))
    with pytest.raises(ConvergenceError):
        trisolve.linsolve(A.astype(dtype), b, M)


@pytest.mark.parametrize("n", [100, 400, 1000])
def test_where_rounding_forbids_the_tolerance_x_is_as_good_as_its_format(n):
    A, b = general.cantilever(n), np.ones(n)
    exact = np.cumsum(np.cumsum(np.cumsum(np.cumsum(b[::-1]))[::-1]))  # Integers below 2^53.
    assert_array_equal(A @ exact, b)
    x = trisolve.linsolve(A, b / 3, trisolve.ic0(A, shift=1e-6), rtol=1e-13)
    assert error(x, exact / 3) <= 1e-13


@ANY_METHOD
def test_a_zero_b_gives_zero_at_once_whatever_the_guess(device, method):
    S = solver(device, laplacian(3), diagonal, method=method)
    assert_array_equal(solved(device, S, np.zeros(9), x0=np.ones(9)), np.zeros(9))
    assert (S.report.steps, S.report.residual) == (0, 0)


@ANY_METHOD
@pytest.mark.parametrize("is_complex", [False, True])
def test_an_exact_m_takes_one_step(device, method, is_complex):
    A, b = patterns.system(20, True, is_complex), patterns.numbers(20, None, is_complex)
    S = solver(device, A, lambda A, **options: trisolve.ic(A, 20, **options), method=method)
    assert_solves(A, solved(device, S, b), b, 20 * 100 * roundoff("float64"))
    assert S.report.steps == 1


@ANY_METHOD
def test_a_residual_of_exactly_zero_is_no_breakdown(device, method):
    S = solver(device, sp.diags_array([2.0, 4, 8, 16], format="csr"), diagonal, method=method)
    assert_array_equal(solved(device, S, np.array([2.0, 0, 0, 0])), [1, 0, 0, 0])
    assert (S.report.steps, S.report.method) == (1, method or "cg")


@pytest.mark.parametrize(
    ("method", "A"),
    [
        ("cg", [[1.0, 0], [0, -1]]),  # p A p = 0
        ("cg", [[1.0, 2], [2, -8]]),
        ("bicgstab", [[0.0, 1], [-1, 0]]),  # r A r = 0 for every r
    ],
)
def test_a_breakdown_hands_over_to_gmres(device, method, A):
    A, b = sp.csr_array(A), np.ones(2)
    S = solver(device, A, sp.eye_array(2), method=method)
    assert_solves(A, solved(device, S, b), b)
    assert S.report.method == "gmres"


def test_cg_hands_over_on_an_indefinite_or_unsymmetric_matrix():
    b = patterns.numbers(900)
    for A in laplacian(30) - 0.1 * sp.eye_array(900), general.convection(30, 0.9):
        S = trisolve.LinearSolver(A, trisolve.ic0(laplacian(30)), method="cg")
        assert_solves(A, S.solve(b), b)
        assert S.report.method == "gmres"


def test_gmres_lengthens_a_cycle_that_gains_nothing():
    """A cyclic shift leaves the whole residual until step n."""
    S = trisolve.LinearSolver(sp.csr_array(np.roll(np.eye(100), 1, 0)), sp.eye_array(100))
    assert_array_equal(S.solve(np.eye(100)[0]), np.eye(100)[-1])
    assert S.report.history == [1] * 99 + [0]


@pytest.mark.parametrize("value", [np.nan, np.inf, complex(0, -np.inf)])
@pytest.mark.parametrize("name", ["A", "b", "x0"])
def test_nan_and_inf_in_the_input_raise_before_any_step(device, name, value):
    A = laplacian(3).astype(type(value))
    M, b, x0 = diagonal(A), np.ones((9, 2), A.dtype), np.ones((9, 2), A.dtype)
    {"A": A.data, "b": b[:, 1], "x0": x0[:, 1]}[name][5] = value
    with pytest.raises(ConvergenceError, match=f"^{name} has a NaN or an Inf") as caught:
        solved(device, solver(device, A, M), b, x0=x0)
    assert caught.value.report.steps == 0


@ANY_METHOD
@pytest.mark.parametrize("value", [np.nan, np.inf, 0.0])
def test_an_m_that_gives_nan_inf_or_zero_raises_soon(device, method, value):
    M = LinearOperator((9, 9), lambda r: np.full(9, value), dtype=float)
    with pytest.raises(ConvergenceError) as caught:
        solved(device, solver(device, laplacian(3), M, method=method), np.ones(9))
    assert np.isfinite(host(caught.value.x)).all()
    assert caught.value.report.steps <= 3


@ANY_METHOD
@pytest.mark.parametrize(("of_A", "of_b"), [(1e150, 1e150), (1e-150, 1), (1, 1e300), (1, 1e-300)])
def test_the_units_of_a_and_b_do_not_matter(device, method, of_A, of_b):
    A, b = laplacian(4), patterns.numbers(16)
    x = solved(device, solver(device, of_A * A, trisolve.ic0, method=method), of_b * b)
    assert_solves(A, x * (of_A / of_b), b)


@pytest.mark.parametrize(("dtype", "size"), [("float64", 1e200), ("float32", 1e25)])
@pytest.mark.parametrize("power", [1, -1])
def test_an_x_out_of_range_raises(device, dtype, size, power):
    A, b = (laplacian(3) / size**power).astype(dtype), np.full(9, size**power, dtype)
    with pytest.raises(ConvergenceError):
        solved(device, solver(device, A, diagonal, maxiter=30), b)


@ANY_METHOD
def test_maxiter_is_kept_and_the_best_x_can_be_resumed(device, method):
    A, b = laplacian(6), patterns.numbers(36)
    with pytest.raises(ConvergenceError, match=r"took 3 steps.*larger maxiter") as caught:
        solved(device, solver(device, A, diagonal, method=method, maxiter=3), b)
    x, report = host(caught.value.x), caught.value.report
    assert (report.reason, len(report.history)) == ("maxiter", 3)
    assert report.residual == pytest.approx(general.residuals(A, x, b)[0])
    assert report.residual < 1
    assert_solves(A, solved(device, solver(device, A, diagonal, method=method), b, x0=x), b)
