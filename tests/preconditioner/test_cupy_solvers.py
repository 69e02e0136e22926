"""One object serves as ``M=`` in CuPy's own iterative solvers, from a CuPy matrix to a CuPy x."""

import cases
import numpy as np
import patterns
import pytest

import trisolve

A, b = cases.poisson(12, 2), patterns.numbers(144)
GAIN = 0.6  # Of the steps without M. It is no theorem: it tells a working M from a useless one.
OPTIONS = {"gmres": {"restart": 5}}  # It finishes each cycle, so only short ones show a gain.


def steps(method, matrix, build, dtype=np.float64):
    """Those that a solve takes, to the square root of eps; it must succeed."""
    import cupy
    import cupyx.scipy.sparse.linalg

    rtol, calls = np.sqrt(np.finfo(dtype).eps), []
    given, rhs = cupyx.scipy.sparse.csr_matrix(matrix.astype(dtype)), cupy.asarray(b.astype(dtype))
    solve, M = getattr(cupyx.scipy.sparse.linalg, method), build and build(given)
    options = {"tol" if method == "minres" else "rtol": rtol} | OPTIONS.get(method, {})
    x, failed = solve(given, rhs, M=M, callback=calls.append, **options)
    assert (type(x), x.dtype, failed) == (cupy.ndarray, dtype, 0)
    # minres tests a preconditioned residual, which can hide M's condition number; A's is 68.
    assert trisolve.backward_error(matrix, x, b) < 68 * rtol
    return len(calls)


@pytest.mark.parametrize("build", [trisolve.ic0, trisolve.ilu0, trisolve.ssor])
@pytest.mark.parametrize("method", ["cg", "minres", "gmres", "cgs", "bicgstab"])
def test_each_solver_gains(cuda, method, build):
    assert steps(method, A, build) < GAIN * steps(method, A, None)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64, np.complex128])
@pytest.mark.parametrize(("method", "build"), [("cg", trisolve.ic0), ("gmres", trisolve.ilu0)])
def test_cg_and_gmres_gain_in_every_dtype_of_cupys(cuda, method, build, dtype):
    twist = abs(patterns.triangle("chain", 144)) * (0.2j if np.dtype(dtype).kind == "c" else 0)
    matrix = A + twist + twist.conj().T
    assert steps(method, matrix, build, dtype) < GAIN * steps(method, matrix, None, dtype)


@pytest.mark.parametrize(
    "build",
    [
        lambda A: trisolve.ic(A, 1, ordering="rcm", storage="float16"),
        lambda A: trisolve.ilu0(2 * A.get(), device="cuda").with_values(A),
        lambda A: trisolve.ic0(A.get()),
        lambda A: 2 * (T := trisolve.TriangularSolver(trisolve.ic0(A).L, device="cuda")).T @ T,
    ],
    ids=["narrow and ordered", "refactorised", "on the host", "a product"],
)
@pytest.mark.parametrize("method", ["cg", "gmres"])
def test_every_kind_of_operator_serves(cuda, method, build):
    assert steps(method, A, build) < GAIN * steps(method, A, None)


def test_lobpcg_finds_the_lowest_modes(cuda):
    import cupyx.scipy.sparse.linalg

    matrix, start = cupyx.scipy.sparse.csr_matrix(A), cuda.array(patterns.numbers((144, 3)))
    options = {"M": trisolve.ic0(matrix), "largest": False, "tol": 1e-8, "maxiter": 60}
    values, _ = cupyx.scipy.sparse.linalg.lobpcg(matrix, start, **options)
    assert abs(values.get() - np.linalg.eigvalsh(A.toarray())[:3]).max() < 1e-8


def test_a_step_of_cg_brings_nothing_to_the_host_but_its_own_verdict(emulated):
    import cupyx.scipy.sparse.linalg

    matrix, moved = cupyx.scipy.sparse.csr_matrix(A), []
    options = {"M": trisolve.ic0(matrix), "callback": lambda _: moved.append(machine.transferred)}
    machine = emulated.emulator
    cupyx.scipy.sparse.linalg.cg(matrix, emulated.array(b), **options)
    assert set(np.diff(moved)) == {np.dtype(bool).itemsize}
