"""``linsolve`` and ``LinearSolver`` as users call them: dtypes, blocks, transposes and any M."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import general
import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from devices import host
from general import METHODS, assert_solves, diagonal, laplacian, solved, solver
from numpy.testing import assert_array_equal
from oracle import flipped
from scipy.sparse.linalg import LinearOperator, aslinearoperator, gmres, splu

import trisolve

N = 24
A, GENERAL, b = patterns.system(N), patterns.system(N, False), patterns.numbers(N)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize("trans", "NTH")
def test_every_method_solves_in_every_dtype_and_direction(device, method, dtype, trans):
    is_complex = dtype.startswith("complex")
    A = patterns.system(N, method == "cg", is_complex).astype(dtype)
    b = patterns.numbers(N, None, is_complex).astype(dtype)
    rtol = 1e-4 if np.finfo(dtype).bits == 32 else 1e-10
    S = solver(device, A, trisolve.ilu0, method=method, rtol=rtol)
    x = solved(device, S, b, trans)
    assert (x.dtype, S.report.method) == (dtype, method)
    assert_solves(flipped(A, trans), x, b, rtol)


@pytest.mark.parametrize(
    ("of_A", "of_b", "of_x"),
    ["fff", "fdd", "dfd", "fDD", "FdD", "dFD", "bbf", "eef", "lfd", "f?f"],
)
def test_x_has_the_promotion_of_a_b_and_float32(device, of_A, of_b, of_x):
    A, b = laplacian(3).toarray().astype(of_A), np.ones(9, of_b)
    x = solved(device, trisolve.LinearSolver(A, device=device.name), b)
    assert x.dtype == of_x
    assert_solves(laplacian(3), x, b, 1e-5 if of_x == "f" else 1e-8)


@pytest.mark.parametrize("listing", patterns.LISTINGS)
def test_any_listing_of_a_gives_the_same_bits_and_is_left_alone(device, listing):
    clean = GENERAL.astype(np.float32).astype(float)
    listed, M = device.matrix(patterns.LISTINGS[listing](clean)), diagonal(clean)
    before = host(listed.data).copy()
    x = trisolve.linsolve(listed, device.array(b), M, device=device.name)
    assert_array_equal(host(x), solved(device, solver(device, clean, M), b))
    assert_array_equal(host(listed.data), before)


def test_it_runs_where_a_or_m_lives_and_x_is_of_the_kind_of_b(cuda):
    expected = solved(cuda, solver(cuda, A, trisolve.ic0), b)
    for matrix, rhs in (A, b), (A, cuda.array(b)), (cuda.matrix(A), b):
        x = trisolve.linsolve(matrix, rhs, cuda.build(trisolve.ic0, A))
        assert type(x) is type(rhs)
        assert_array_equal(host(x), expected)
    assert trisolve.LinearSolver(cuda.matrix(A)).M.info["device"] == "cuda:0"
    for device in "cpu", "cuda":  # M is elsewhere.
        M = trisolve.ic0(A, device="cpu" if device == "cuda" else "cuda")
        assert_solves(A, trisolve.linsolve(A, b, M, device=device), b)


@pytest.mark.parametrize("layout", ["C", "F", "strided"])
def test_each_column_of_a_block_is_solved_as_it_would_be_alone(device, layout):
    B = patterns.numbers((N, 3)) * [1e-200, 0, 1e200]
    B = np.repeat(B, 2, 1)[::-1, ::2] if layout == "strided" else np.asarray(B, order=layout)
    X, steps = solved(device, S := solver(device, A, trisolve.ic0), B), S.report.steps
    for x, column in zip(X.T, B.T, strict=True):
        assert_array_equal(x, solved(device, S, column))
        steps -= S.report.steps
    assert steps == 0


def test_an_error_in_a_block_names_its_column_and_keeps_the_earlier_ones(device):
    A, B = sp.diags_array([2.0, 4, 0], format="csr"), np.array([[2.0, 2, 2], [4, 4, 4], [0, 1, 0]])
    out = device.array(np.full((3, 3), 7.0))
    with pytest.raises(trisolve.ConvergenceError, match="in column 1") as caught:
        solver(device, A, np.eye(3)).solve(device.array(B), out=out)
    assert abs(host(caught.value.x)[:, 0] - [1, 1, 0]).max() <= 1e-8
    assert (host(out) == 7).all()


@pytest.mark.parametrize(("n", "shape"), [(0, (0,)), (0, (0, 2)), (3, (3, 0))])
def test_an_empty_system_or_block_has_an_empty_solution(device, n, shape):
    S = trisolve.LinearSolver(np.eye(n), device=device.name)
    assert solved(device, S, np.ones(shape)).shape == shape


def test_a_guess_saves_steps_and_is_not_changed(device):
    x, steps = solved(device, S := solver(device, A, diagonal), b), S.report.steps
    assert_array_equal(solved(device, S, b, x0=x), x)
    assert (S.report.steps, S.report.method) == (0, "none")
    guess = device.array(near := x * (1 + 1e-5 * b))
    assert_solves(A, host(S.solve(device.array(b), x0=guess)), b)
    assert 0 < S.report.steps < steps
    assert_array_equal(host(guess), x * (1 + 1e-5 * b))
    assert_array_equal(solved(device, S, b, x0=1e200 * near), x)


@pytest.mark.parametrize("shared", ["b", "x0"])
def test_out_may_be_b_or_the_guess(device, shared):
    S, B = solver(device, A, trisolve.ic0), patterns.numbers((N, 2))
    arrays = {"b": device.array(B.copy("F")), "x0": device.array(B / 2)}
    assert S.solve(**arrays, out=arrays[shared]) is arrays[shared]
    assert_array_equal(host(arrays[shared]), solved(device, S, B, x0=B / 2))


@pytest.mark.parametrize("method", METHODS)
def test_a_callback_sees_every_step_and_changes_no_bit(device, method):
    S, seen = solver(device, A, diagonal, method=method), []
    expected, report = solved(device, S, b), S.report
    assert_array_equal(solved(device, S, b, callback=seen.append), expected)
    assert S.report == report
    true = [general.residuals(A, host(x), b)[0] for x in seen]
    assert true == pytest.approx(report.history, rel=1e-4)


def test_an_error_in_a_callback_or_in_m_leaves_the_solver_usable(device):
    def stop(_):
        raise KeyError("enough")

    expected = solved(device, S := solver(device, A, diagonal), b)
    with pytest.raises(KeyError, match="enough"):
        solved(device, S, b, callback=stop)
    assert_array_equal(solved(device, S, b), expected)
    with pytest.raises(KeyError, match="enough"):
        solved(device, solver(device, A, LinearOperator(A.shape, stop, dtype=float)), b)


@pytest.mark.parametrize(
    ("result", "error"), [(np.ones(2 * N), "shape"), (np.ones(1), "shape"), (1j * b, "complex")]
)
def test_what_a_foreign_m_returns_is_checked(device, result, error):
    M = SimpleNamespace(shape=A.shape, matvec=lambda _: device.array(result))
    for call in trisolve.linsolve, trisolve.refine:
        with pytest.raises((ValueError, TypeError), match=f"M returned {error}"):
            call(device.matrix(A), device.array(b), M)


def test_an_errors_x_is_finite_though_the_guess_overflows_it(device):
    S, B = solver(device, A.astype("f"), diagonal, maxiter=1), np.ones((N, 2), "f")
    with pytest.raises(trisolve.ConvergenceError) as caught:
        solved(device, S, B, x0=np.full((N, 2), 1e300))
    assert np.isfinite(host(caught.value.x)).all()


def overwriting(inverse):
    """It spoils its argument, and returns one buffer every time."""
    buffer = np.empty(N, complex)

    def apply(matrix, r):
        buffer[:], r[:] = matrix @ r, np.nan
        return buffer

    adjoint = inverse.conj().T
    return LinearOperator(
        A.shape, lambda r: apply(inverse, r), lambda r: apply(adjoint, r), dtype="D"
    )


INVERSES = {
    "dense": lambda A, device: device.array(np.linalg.inv(A.toarray())),
    "sparse": lambda A, device: device.matrix(sp.csc_array(np.linalg.inv(A.toarray()))),
    "SciPy's operator": lambda A, _: aslinearoperator(np.linalg.inv(A.toarray())),
    "overwriting": lambda A, _: overwriting(np.linalg.inv(A.toarray())),
    "superlu": lambda A, device: trisolve.from_superlu(splu(A.tocsc()), device=device.name),
    "transposed": lambda A, device: device.build(trisolve.ilu, A.T, N).T,
    "a multiple": lambda A, device: 2 * device.build(trisolve.ilu, A, N),
    "a solver": lambda A, device: solver(device, A, trisolve.ilu0, rtol=1e-13),
}


@pytest.mark.parametrize("kind", INVERSES)
@pytest.mark.parametrize("trans", "NTH")
def test_any_kind_of_m_is_applied_as_it_is_and_transposed_with_a(device, kind, trans):
    A = patterns.system(N, False, True)
    S = solver(device, A, M := INVERSES[kind](A, device))
    assert_solves(flipped(A, trans), solved(device, S, b, trans), b)
    assert (S.report.steps, S.report.recipes) == (1, [])
    assert S.M is M


@pytest.mark.parametrize("form", [sp.dia_array, sp.csr_array, sp.coo_matrix, sp.csr_array.toarray])
@pytest.mark.parametrize("trans", "NH")
def test_a_diagonal_in_any_format_is_one(device, form, trans):
    A = sp.diags_array(patterns.numbers(N, None, True), format="csr")
    S = solver(device, A, form(diagonal(A)))
    assert_solves(flipped(A, trans), solved(device, S, b, trans), b)
    assert S.report.steps == 1


def test_the_method_is_cg_only_if_both_a_and_m_are_hermitian(device):
    turned, lower = patterns.system(N, True, True), device.solver(sp.tril(A, format="csr"))
    symmetric = sp.csr_array(A + 1j * sp.eye_array(N))
    for matrix, M, method in [
        *((A, M, "cg") for M in (None, diagonal, trisolve.ssor, trisolve.ilu0)),
        (turned, trisolve.ic0, "cg"),
        *((own, diagonal, "gmres") for own in (GENERAL, symmetric)),
        (A, lower, "gmres"),
    ]:
        assert_solves(matrix, solved(device, S := solver(device, matrix, M), b), b)
        assert S.report.method == method


def test_with_options_it_builds_an_m_that_has_them_once(device):
    S = solver(device, GENERAL, storage="float16")
    solved(device, S, b)
    assert S.report.recipes[-1] == S.M.info["recipe"]
    expected = eval(S.M.info["recipe"], {"trisolve": trisolve, "A": GENERAL})
    assert expected.info["L"]["storage"] == "float16"
    assert_array_equal(device.apply(S.M, b), device.apply(expected, b))
    solved(device, S, b, "T")
    assert S.report.recipes == []


def test_a_solver_is_a_linear_operator_for_the_inverse():
    A = patterns.system(N, False, True)
    S = trisolve.LinearSolver(A)
    assert isinstance(S, LinearOperator)
    assert (S.shape, S.dtype) == (A.shape, A.dtype)
    for operator, matrix in (S, A), (S.T, A.T), (S.H, A.conj().T), (S.T.H, A.conj()), (S.T.T, A):
        assert_solves(matrix, operator @ b, b)
    assert_solves(A.conj().T, S.rmatvec(b), b)
    assert gmres(A, b, M=S, rtol=1e-7, restart=2, maxiter=1)[1] == 0


@pytest.mark.parametrize("M", [diagonal(A), diagonal(A).todia(), sp.tril(A, format="csr")])
def test_a_solver_keeps_its_own_copy_of_a_and_of_a_matrix_m(device, M):
    matrix, M = device.matrix(A.copy()), device.matrix(M.copy())
    S = trisolve.LinearSolver(matrix, M)
    for array in matrix.data, matrix.indices, M.data:
        array *= 0
    assert_solves(A, solved(device, S, b), b)


def test_calls_from_several_threads_take_turns():
    A, B = laplacian(40), patterns.numbers((8, 1600))
    S = trisolve.LinearSolver(A, trisolve.ic0(A))
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal([*pool.map(S.solve, B)], [*map(S.solve, B)])
