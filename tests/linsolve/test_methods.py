"""The loops are the textbook's methods, and nothing but their input decides their bits."""

import general
import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from devices import host
from general import METHODS, assert_solves, convection, diagonal, laplacian, solved, solver
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.linalg import LinearOperator, bicgstab

import trisolve


def iterates(device, A, M, b, method, steps):
    seen = []
    with pytest.raises(trisolve.ConvergenceError):
        S = solver(device, A, M, method=method, maxiter=steps)
        solved(device, S, b, callback=lambda x: seen.append(host(x)))
    return np.array(seen)


@pytest.mark.parametrize("method", ["cg", "gmres"])
@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("is_flexible", [False, True])
def test_each_iterate_is_the_best_in_its_krylov_space(device, method, is_complex, is_flexible):
    A, b = patterns.system(40, method == "cg", is_complex), patterns.numbers(40, None, is_complex)
    M, basis = diagonal(A), np.empty((40, 0))
    given = LinearOperator(A.shape, M.dot, dtype=A.dtype) if is_flexible else M
    for x in iterates(device, A, given, b, method, 6):
        basis = np.linalg.qr(np.c_[basis, M @ (A @ basis[:, -1] if basis.size else b)])[0]
        tests = (basis if method == "cg" else A @ basis).conj().T
        best = basis @ np.linalg.solve(tests @ (A @ basis), tests @ b)
        assert_allclose(x, best, rtol=0, atol=1e4 * np.finfo(float).eps * abs(best).max())
    assert basis.shape[1] == 6


@pytest.mark.parametrize("is_complex", [False, True])
def test_bicgstab_takes_the_steps_of_scipys(device, is_complex):
    A, b, expected = patterns.system(40, False, is_complex), patterns.numbers(40), []
    bicgstab(A, b, M=diagonal(A), maxiter=4, callback=lambda x: expected.append(x.copy()))
    found = iterates(device, A, diagonal(A), b, "bicgstab", 4)
    assert_allclose(found, expected, rtol=0, atol=1e4 * np.finfo(float).eps * abs(found).max())


@pytest.mark.parametrize("method", METHODS)
def test_m_is_applied_once_in_a_step_or_twice_in_bicgstab(method):
    A, calls = laplacian(20), []
    M = LinearOperator(A.shape, lambda r: calls.append(1) or r / 4, dtype=float)
    (S := trisolve.LinearSolver(A, M, method=method)).solve(patterns.numbers(400))
    assert len(calls) == S.report.steps * (1 + (method == "bicgstab")) > 50


@pytest.mark.parametrize("pattern", ["arrow", "ragged", "nodes", "dense tail", "diagonal"])
@pytest.mark.parametrize("n", [1, 33, 700])
def test_the_product_takes_rows_of_any_lengths(device, pattern, n):
    """Enough steps for the CPU to cut A into slices."""
    A = patterns.triangle(pattern, n) + patterns.triangle(pattern, n, seed=1).T
    A = sp.csr_array(A + sp.diags_array(abs(A).sum(axis=1) - A.diagonal() + 1))
    S, b = solver(device, A, diagonal, method="bicgstab", rtol=1e-12), patterns.numbers(n)
    for _ in range(3 if device.kind == "cpu" else 1):
        assert_solves(A, solved(device, S, b), b, 1e-12)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("M", [diagonal, trisolve.ilu0])
def test_neither_threads_nor_an_earlier_solve_change_a_bit(method, M):
    A = sp.csr_array(convection(600, 0.3 * (method != "cg")) + sp.eye_array(600**2))
    b, found = patterns.numbers(600**2), []
    for threads in 1, 2, 3, None:
        S = trisolve.LinearSolver(A, M(A), method=method, threads=threads)
        found += [S.solve(b), S.solve(b)]
    assert_solves(A, found[0], b)
    assert all(np.array_equal(x, found[0]) for x in found)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize("side", [6, pytest.param(60, marks=pytest.mark.large)])
def test_a_16_bit_m_costs_few_more_solves(device, method, precision, side):
    A, b, solves = convection(side, 0.4 * (method != "cg")), patterns.numbers(side**2), []
    for own in None, precision:
        M = device.build(trisolve.ic0 if method == "cg" else trisolve.ilu0, A, precision=own)
        assert_solves(A, solved(device, S := solver(device, A, M, method=method), b), b)
        solves.append(S.report.steps * (1 + (S.report.method == "bicgstab")))
    assert solves[1] <= 1.5 * solves[0]


def test_flexible_cg_keeps_outlying_eigenvectors_from_coming_back():
    A, b, steps = general.cantilever(200), patterns.numbers(200), []
    for precision in None, "bfloat16":
        S = trisolve.LinearSolver(A, trisolve.ic0(A, 1e-3, precision=precision), rtol=1e-6)
        assert_solves(A, S.solve(b), b, 1e-6)
        steps.append(S.report.steps)
    assert steps[1] <= 1.5 * steps[0]


def test_a_small_system_does_not_return_to_python_between_steps(monkeypatch):
    from trisolve._backends.cpu import machine

    calls, run = [], machine.run_passes
    monkeypatch.setattr(machine, "run_passes", lambda *given: calls.append(1) or run(*given))
    A, b = laplacian(60), patterns.numbers(3600)
    for M in diagonal(A), trisolve.ic0(A), trisolve.ic(A, ordering="multicolor"):
        (S := trisolve.LinearSolver(A, M)).solve(b)
        assert len(calls) <= 10 < S.report.steps / 5
        calls.clear()


def test_on_a_gpu_the_same_calls_give_the_same_bits(cuda):
    A, b = convection(24, 0.3) + sp.eye_array(576), patterns.numbers(576)
    first, second = (solved(cuda, solver(cuda, A.tocsr(), diagonal), b) for _ in range(2))
    assert_array_equal(first, second)
