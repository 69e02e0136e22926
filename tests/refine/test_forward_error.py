"""With double-double residuals, ``converged`` says that x is within 3 roundoffs of the solution."""

from types import SimpleNamespace
from unittest.mock import Mock

import cases
import numpy as np
import pytest
import scipy.sparse as sp
from devices import host
from numpy.testing import assert_array_equal
from oracle import FORMATS, normwise_error
from rational import forward_error
from scipy.sparse.linalg import aslinearoperator, splu

import trisolve

methods = pytest.mark.parametrize("method", ["ir", "fgmres"])


def refine(*arguments, **settings):
    return trisolve.refine(*arguments, residual="double-double", **settings)


def lu(A, **options):
    return trisolve.from_superlu(splu(sp.csc_array(A)), **options)


def conditioned(condition, is_complex=False, n=8, seed=0):
    """A matrix whose singular values fall evenly from 1, and a b for an x of size 1."""
    real, imag = np.random.default_rng(seed).normal(size=(2, 2, n, n))
    left, right = np.linalg.qr(real + 1j * imag if is_complex else real).Q
    A = left * condition ** -np.linspace(0, 1, n) @ right
    return A, A @ real[0, 0]


def assert_accurate(result, A, b):
    assert (result.converged, result.reason) == (True, "converged")
    assert forward_error(A, host(result.x), b) <= 3


@methods
@pytest.mark.parametrize(
    ("precision", "condition"), [*zip(FORMATS, [1e12, 1e6, 1e2, 1e1], strict=True)]
)
def test_each_format_reaches_rounding_where_it_is_good_enough(device, precision, condition, method):
    A, b = conditioned(condition)
    M, rhs = lu(A, precision=precision, device=device.name), device.array(b)
    result = refine(device.matrix(sp.csr_array(A)), rhs, M, method=method)
    assert_accurate(result, A, b)
    assert (type(result.x), result.x.dtype) == (type(rhs), np.float64)
    # The oracle's long double leaves a residual of 10 terms uncertain by that many roundoffs.
    slack = 10 * float(np.finfo(np.longdouble).eps)
    assert abs(result.history[-1] - normwise_error(A, host(result.x), b)) <= slack


@pytest.mark.parametrize("precision", ["float64", "float32", "bfloat16"])
def test_gmres_takes_narrow_factors_to_a_condition_number_of_1e12(precision):
    A, b = conditioned(1e12)
    M = lu(A, precision=precision)
    assert_accurate(refine(A, b, M, method="fgmres"), A, b)
    # Float64 residuals leave about the condition number in roundoffs.
    assert forward_error(A, trisolve.refine(A, b, M, method="fgmres").x, b) > 1e8


@methods
@pytest.mark.parametrize("complex_matrix", [False, True])
def test_each_column_of_a_complex_block_is_accurate(device, complex_matrix, method):
    A, b = conditioned(1e12, complex_matrix, n=5)
    B = np.stack([b * (1 + 2j), 0 * b, 1e200j * np.arange(5)], axis=1)
    result = refine(A, device.array(B), lu(A), method=method)
    assert result.converged
    assert all(forward_error(A, x, b) <= 3 for x, b in zip(host(result.x).T, B.T, strict=True))


@methods
@pytest.mark.parametrize(
    ("rows", "columns", "size"),
    [
        pytest.param(np.linspace(-400, 400, 8), 0, 0, id="rows"),
        pytest.param(0, np.linspace(-100, 100, 8), 0, id="columns"),
        pytest.param(1020, 0, 0, id="huge A"),
        pytest.param(-980, 0, 0, id="tiny A"),
        pytest.param(0, 0, 1020, id="huge x"),
        pytest.param(0, 0, -1000, id="tiny x"),
        pytest.param(-100, 0, -950, id="subnormal b"),
    ],
)
def test_units_do_not_matter(device, rows, columns, size, method):
    (A, b), rows = conditioned(1e6), 2.0 ** np.floor(rows + np.zeros(8))
    A, b = rows[:, None] * A * 2.0 ** np.floor(columns), rows * b * 2.0**size
    assert_accurate(refine(A, device.array(b), lu(A), method=method), A, b)


@pytest.mark.parametrize("precision", ["float64", "bfloat16"])
def test_an_incomplete_factorisation_gets_past_penalty_rows(precision):
    A = cases.poisson(5, 2).tolil()
    A.setdiag(np.full(5, 1e30))
    b = A.diagonal() / 3
    assert_accurate(refine(A, b, trisolve.ic0(A, precision=precision), method="fgmres"), A, b)


@methods
@pytest.mark.parametrize(
    ("value", "reason"), [(1e-318, "stagnation"), (5e-324, "stagnation"), (1e308, "not finite")]
)
def test_a_solution_that_float64_cannot_hold_has_not_converged(device, value, reason, method):
    A = np.array([[3.0, 0], [1, 7]]) * (0.01 if value > 1 else 1)
    result = refine(A, device.array(np.full(2, value)), lu(A), method=method)
    assert (result.converged, result.reason) == (False, reason)


@methods
def test_an_exact_solution_that_overflows_is_not_finite(method):
    result = refine([[2.0**-10]], [2.0**1020], aslinearoperator(np.eye(1) * 2**10), method=method)
    assert (result.reason, result.history, result.x.tolist()) == ("not finite", [np.inf], [0])


@methods
def test_a_may_have_one_entry_or_none(device, method):
    B, M = device.array(np.array([[3j, 1]])), lu([[3.0]])
    assert refine([[3]], B, M, method=method).x.tolist() == [[1j, 1 / 3]]
    assert not refine([[0]], B, M, method=method).converged


def blind_spots():
    """Systems with an M whose corrections vanish while x is wrong, and perhaps an x0."""
    A, b = conditioned(1e12, n=4)
    yield "truncated", A, b, np.linalg.pinv(A, 1e-10), None
    yield "stalled", A, b, np.linalg.inv(A) * 1e-30, np.linalg.solve(A, b)
    yield "zero", A, b, 0 * A, np.linalg.solve(A, b)
    for tiny in 1e-20, 1e-60, 1e-300:
        # However many digits the residual has, the last unknown hardly shows in it.
        A, b = np.array([[3, 0, 0], [0, 3, 0], [1, -1, tiny]]), np.array([1, 1, tiny])
        yield f"singular {tiny}", A, b, np.diag([1 / 3, 1 / 3, 0]), None
    A, b = np.array([[1, 0, 0], [0, 1, 0], [1e300, -1e300, 1e-300]]), np.array([1, 1, 1e-300])
    yield "a row spans more than float64", A, b, np.diag([1.0, 1, 0]), None
    A, b = np.array([[1, 0, 0], [0, 1, 0], [1, 1e-200, 1e-320]]), np.array([1, 1e-130, 1])
    yield "a product underflows", A, b, np.diag([1.0, 1, 0]), None


@methods
@pytest.mark.parametrize("case", [*blind_spots()], ids=lambda case: case[0])
def test_tiny_corrections_are_not_convergence(case, method):
    name, A, b, inverse, x0 = case
    result = refine(A, b, aslinearoperator(inverse), method=method, x0=x0)
    # GMRES finds the length of a step by itself.
    assert result.converged == ((name, method) == ("stalled", "fgmres"))
    assert result.converged == (forward_error(A, result.x, b) <= 3)


def random_case(rng):
    """A system in any units, with an M that is flawed in one of many ways."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    n = int(rng.integers(1, 6))
    A, b = conditioned(10.0 ** pick(0, 4, 8, 12, 16, 20), rng.random() < 0.2, n, rng)
    if rng.random() < 0.3:
        A = 3 * np.eye(n)
        A[-1] = *np.resize([1, -1], n - 1), 10.0 ** -pick(10, 40, 100)
        b = np.r_[np.ones(n - 1), A[-1, -1]]
    inverse = np.linalg.pinv(A, pick(0, 0, 1e-3, 1e-10)) * pick(1, 1, 1, 0.8, 1e-20)
    inverse *= 1 + pick(0, 0, 1e-2, 1e-7) * rng.normal(size=(n, n))
    inverse[-1] *= pick(1, 1, 1, 0, 1e-20)
    rows, columns = (2.0 ** rng.integers(-top, top + 1, n) for top in (pick(0, 300), pick(0, 40)))
    flushed = pick(0, 0, 1e-3)

    def matvec(v):
        x = inverse @ (v / rows)
        return x * (abs(x) >= flushed * abs(x).max()) / columns

    M = SimpleNamespace(shape=(n, n), dtype=inverse.dtype, matvec=matvec)
    settings = {"method": pick("ir", "fgmres", "cg"), "x0": pick(None, None, rng.normal(size=n))}
    return rows[:, None] * A * columns, rows * b, M, settings


def test_no_flawed_m_leads_to_a_wrong_x_that_has_converged(request):
    rng, reasons = np.random.default_rng(0), set()
    for _ in range(3 * request.config.getoption("campaign")):
        A, b, M, settings = random_case(rng)
        result = refine(A, b, M, **settings)
        assert np.isfinite(result.x).all()
        assert not result.converged or forward_error(A, result.x, b) <= 3
        reasons.add(result.reason)
    assert {"converged", "stagnation"} <= reasons


@methods
def test_a_singular_system_converges_only_on_an_exact_solution(method):
    A = np.full((2, 2), 3.0)
    M = aslinearoperator(np.diag([1 / 3, 0]))
    assert not any(refine(A, b, M, method=method).converged for b in ([1, 2], [1, 1]))
    assert refine(A, [6, 6], M, method=method, x0=[1, 1]).converged


@methods
def test_an_exact_x_needs_no_further_solve(device, method):
    A, b = np.array([[2.0, 0], [1, 4]]), device.array(np.array([2.0, 1]))
    assert refine(A, b, lu(A), method=method, x0=[1, 0]).history == []
    assert refine(A, b, lu(A)).history == [0]


@methods
def test_every_solve_counts_and_an_unproven_x_has_not_converged(method):
    A, b = conditioned(1e8)
    solve = lu(A, precision="float32").matvec
    needed = len(refine(A, b, SimpleNamespace(shape=A.shape, matvec=solve), method=method).history)
    for maxiter in range(1, needed + 1):
        M, seen = SimpleNamespace(shape=A.shape, matvec=Mock(side_effect=solve)), []
        result = refine(A, b, M, method=method, maxiter=maxiter, callback=seen.append)
        assert M.matvec.call_count == len(result.history) == len(seen) == maxiter
        assert result.reason == ("converged" if maxiter == needed else "maxiter")


def test_rtol_does_not_end_it_early():
    A, b = conditioned(1e8)
    assert_array_equal(refine(A, b, lu(A), rtol=1).x, refine(A, b, lu(A)).x)


def test_a_cupy_matrix_and_its_vectors_stay_on_the_gpu(emulated):
    A = sp.csr_array(sp.diags_array([1e-9, 3], offsets=[-1, 0], shape=(1600, 1600)))
    given, b, x0 = emulated.matrix(A), *(emulated.array(np.ones(1600)) for _ in range(2))
    M = SimpleNamespace(shape=A.shape, matvec=lambda v: v * (1 / 3))
    before = emulated.emulator.transferred
    assert refine(given, b, M, x0=x0, callback=lambda x: None).converged
    assert emulated.emulator.transferred - before < b.nbytes / 4
