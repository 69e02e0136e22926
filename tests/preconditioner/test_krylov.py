"""One object serves as ``M=`` in all of SciPy's iterative solvers."""

import cases
import numpy as np
import patterns
import pytest
import scipy.sparse.linalg as sla

import trisolve

A = cases.poisson(16, 2)
b = patterns.numbers(256)
RTOL = 1e-8
GAIN = 0.6  # Of the products without M. It is no theorem: it tells a working M from a useless one.
METHODS = ["cg", "minres", "gmres", "lgmres", "gcrotmk", "bicg", "bicgstab", "cgs"]


def products(method, matrix, M):
    """The products with A that a solve takes; it must succeed."""
    count = []

    def multiply(x):
        count.append(1)
        return matrix @ x

    operator = sla.LinearOperator(matrix.shape, multiply, matrix.conj().T.dot, dtype=matrix.dtype)
    x, failed = getattr(sla, method)(operator, b, M=M, rtol=RTOL)
    assert not failed
    # Some of them test a preconditioned residual, which can hide M's condition number; A's is 116.
    assert trisolve.backward_error(matrix, x, b) < 100 * RTOL
    return len(count)


@pytest.mark.parametrize("storage", [None, "float16"])
@pytest.mark.parametrize("method", METHODS)
def test_each_solver_gains_from_ic0(device, method, storage):
    M = trisolve.ic0(A, storage=storage, device=device.name)
    assert products(method, A, M) < GAIN * products(method, A, None)


@pytest.mark.parametrize("build", [trisolve.ilu0, trisolve.ssor])
@pytest.mark.parametrize("method", METHODS[2:])
def test_each_unsymmetric_solver_gains_on_a_complex_matrix(method, build):
    matrix = A + 0.2j * abs(patterns.triangle("chain", 256)) / 2
    assert products(method, matrix, build(matrix)) < GAIN * products(method, matrix, None)


def test_tfqmr_takes_the_operator_as_it_would_the_same_matrix(device):
    """SciPy's tfqmr applies M once too often, and reports a wrong x as converged with any M."""
    M = trisolve.ic0(A, device=device.name)
    x, expected = (sla.tfqmr(A, b, M=each, rtol=RTOL)[0] for each in (M, M @ np.eye(256)))
    assert abs(x - expected).max() < 100 * RTOL * abs(x).max()
    x, failed = sla.tfqmr(M @ sla.aslinearoperator(A), M @ b, rtol=RTOL, maxiter=50)
    assert not failed
    assert trisolve.backward_error(A, x, b) < 100 * RTOL


def test_lobpcg_finds_the_lowest_modes(device):
    start, M = patterns.numbers((256, 4)), trisolve.ic0(A, device=device.name)
    values, _ = sla.lobpcg(A, start, M=M, largest=False, tol=RTOL, maxiter=60)
    assert abs(values - np.linalg.eigvalsh(A.toarray())[:4]).max() < RTOL


def test_an_exact_factorisation_serves_eigsh_as_opinv(device):
    M = trisolve.from_superlu(sla.splu(A.tocsc()), device=device.name)
    values = sla.eigsh(A, 1, sigma=0, OPinv=M, v0=b, tol=RTOL, return_eigenvectors=False)
    assert abs(values[0] - np.linalg.eigvalsh(A.toarray())[0]) < RTOL
