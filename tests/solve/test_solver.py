"""``TriangularSolver`` as a ``LinearOperator``."""

import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from devices import host
from numpy.linalg import LinAlgError
from numpy.testing import assert_array_equal
from oracle import assert_stable
from scipy.sparse.linalg import LinearOperator, aslinearoperator

import trisolve

L = patterns.triangle("random", 50, is_complex=True)
b, B = patterns.numbers(50, is_complex=True), patterns.numbers((50, 5), is_complex=True)


def test_the_public_interface_is_what_all_lists():
    public = {name for name in vars(trisolve) if not name.startswith("_")}
    assert public - {"kernels", "torch", "jax"} == set(trisolve.__all__)


@pytest.mark.parametrize(
    ("use", "matrix"),
    [
        (lambda T, v: T @ v, L),
        (lambda T, v: T * v, L),
        (lambda T, v: T(v), L),
        (lambda T, v: T.dot(v), L),
        (lambda T, v: (T.matvec if v.ndim == 1 else T.matmat)(v), L),
        (lambda T, v: (T.rmatvec if v.ndim == 1 else T.rmatmat)(v), L.conj().T),
        (lambda T, v: T.T @ v, L.T),
        (lambda T, v: T.H @ v, L.conj().T),
        (lambda T, v: T.T.H @ v, L.conj()),
        (lambda T, v: T.H.H @ v, L),
        (lambda T, v: T.H.solve(v, "T"), L.conj()),
        (lambda T, v: T.__rmatmul__(v.T).T, L.T),
    ],
)
def test_every_spelling_of_a_product_solves(device, use, matrix):
    solver = device.solver(L)
    assert isinstance(solver, LinearOperator)
    for rhs in b, B, B[:, :1]:
        x = use(solver, given := device.array(rhs))
        assert (type(x), x.shape) == (type(given), rhs.shape)
        assert_stable(matrix, host(x), rhs)


def test_a_solver_composes_with_scipys_operators():
    solver = trisolve.TriangularSolver(L)
    assert aslinearoperator(solver) is solver
    assert_array_equal((2 * solver + solver @ solver) @ b, 2 * (solver @ b) + solver @ (solver @ b))
    assert_array_equal(b @ solver, solver.T @ b)
    assert_array_equal(B.T @ solver, (solver.T @ B).T)
    assert_array_equal(solver.matvec(B[:, :1]), solver @ B[:, :1])


def test_batches_in_leading_axes_are_solved_one_by_one():
    """SciPy 1.18 passes them to these hooks."""
    solver, rows = trisolve.TriangularSolver(L), patterns.numbers((2, 3, 50))
    assert_stable(L, solver._matvec(rows).reshape(6, 50).T, rows.reshape(6, 50).T)
    blocks = rows.swapaxes(1, 2)
    assert_stable(L.conj().T, solver._rmatmat(blocks)[1], blocks[1])


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [("int8", "float32"), ("int64", "float64"), ("bfloat16", "float32"), ("float64", "float64")],
)
def test_the_operators_dtype_ignores_the_options(dtype, expected):
    A = patterns.restored(patterns.counting(3), dtype)
    assert trisolve.TriangularSolver(A, precision="float16").dtype == expected


def test_the_triangle_is_detected():
    zero_above = sp.csr_array(([1.0, 0, 1], [0, 1, 1], [0, 2, 3]))
    found = [trisolve.TriangularSolver(A).info["lower"] for A in (L, L.T, np.eye(2), zero_above)]
    assert found == [True, False, True, False]
    with pytest.raises(LinAlgError, match="not lower triangular"):
        trisolve.TriangularSolver(L + L.T)
