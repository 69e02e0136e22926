"""Sums, products, multiples and powers of operators, on NumPy and CuPy arrays alike."""

import pickle

import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from devices import host
from numpy.testing import assert_array_equal
from scipy.sparse.linalg import LinearOperator, aslinearoperator

import trisolve

N = 12
# Unit triangles of small whole numbers have such inverses, so every result here is exact.
WHOLE = np.random.default_rng(0).integers(-1, 2, (4, N, N))
L = np.eye(N) + np.tril(WHOLE[0] + 1j * WHOLE[1], -1) * np.tri(N, k=2).T
U = np.eye(N) + np.triu(WHOLE[2], 1) * np.tri(N, k=2)
B = WHOLE[3, :, :3] + 1j * WHOLE[3, :, 3:6]
FORMULAS = {
    "product": lambda T, M: T.T @ T,
    "product by *": lambda T, M: T * M,
    "product by dot": lambda T, M: M.dot(T),
    "multiple": lambda T, M: 2 * T,
    "complex multiple": lambda T, M: M * (1 + 2j),
    "NumPy's scalar": lambda T, M: np.float32(3) * (2 * T),
    "quotient": lambda T, M: T / 4,
    "negative": lambda T, M: -M,
    "sum": lambda T, M: T + M.H,
    "difference": lambda T, M: T - M,
    "power": lambda T, M: T**2,
    "power 0": lambda T, M: T**0,
    "nested": lambda T, M: (1j * (T + M) @ T.H).T - (M**2).H,
}


def inverses():
    return [aslinearoperator(np.linalg.inv(A).round()) for A in (L, L @ U)]


def operators(device):
    T, factors = device.solver(sp.csr_array(L)), map(sp.csr_array, (L, U))
    return T, trisolve.from_factors(*factors, device=device.name)


@pytest.mark.parametrize("name", FORMULAS)
def test_a_combination_gives_what_scipys_of_dense_inverses_does(device, name):
    own, model = (FORMULAS[name](*terms) for terms in (operators(device), inverses()))
    assert isinstance(own, LinearOperator)
    assert (own.shape, own.dtype) == (model.shape, model.dtype)
    for b in B[:, 0], B:
        vector = b.ndim == 1
        for use in [
            lambda A, x: A @ x,
            lambda A, x: A.T @ x,
            lambda A, x: A.H @ x,
            lambda A, x: x.T @ A,
            lambda A, x, vector=vector: (A.matvec if vector else A.matmat)(x),
            lambda A, x, vector=vector: (A.rmatvec if vector else A.rmatmat)(x),
        ]:
            found = use(own, given := device.array(b))
            assert type(found) is type(given)
            assert found is not given
            assert_array_equal(host(found), use(model, b), strict=True)


@pytest.mark.parametrize("name", FORMULAS)
def test_a_combination_pickles_in_public_names(device, name):
    stored = pickle.dumps(own := FORMULAS[name](*operators(device)))
    assert b"algebra" not in stored
    assert_array_equal(host(pickle.loads(stored) @ device.array(B)), own @ B)


def test_a_combination_stays_on_the_device_and_never_waits(emulated):
    own, b = FORMULAS["nested"](*operators(emulated)), emulated.array(B[:, 0].copy())
    own @ b
    emulated.emulator.reset()
    own @ b
    assert not {"synchronize", "upload", "download"} & dict(emulated.emulator.log).keys()


@pytest.mark.parametrize("name", FORMULAS)
def test_a_combination_works_on_its_own_gpu_whichever_is_current(emulated, name):
    import cupy

    with cupy.cuda.Device(1):
        own, b = FORMULAS[name](*operators(emulated)), emulated.array(B)
    x = own @ b
    assert (x.device.id, cupy.cuda.Device().id) == (1, 0)
    assert_array_equal(x.get(), FORMULAS[name](*inverses()) @ B)


def test_scipys_own_operators_still_combine_on_the_host(device):
    (T, _), (inverse, _), other = operators(device), inverses(), aslinearoperator(U)
    for formula in lambda T: T @ other, lambda T: other @ (2 * T), lambda T: (T + other).H:
        assert_array_equal(formula(T) @ B, formula(inverse) @ B)


def test_cupys_own_operators_combine_with_a_wrapped_one(cuda):
    from cupyx.scipy.sparse.linalg import aslinearoperator as wrapped

    identity = wrapped(operators(cuda)[0]) @ wrapped(cuda.array(L))
    assert_array_equal((identity @ cuda.array(B[:, 0].copy())).get(), B[:, 0])


@pytest.mark.parametrize(
    ("use", "error"),
    [
        (lambda T: T @ patterns.operator("solver", 3), ValueError),
        (lambda T: T + patterns.operator("solver", 3), ValueError),
        (lambda T: T**-1, ValueError),
        (lambda T: T @ 2, ValueError),
        (lambda T: T + 2, TypeError),
        (lambda T: (T**0) @ np.ones(3), ValueError),
        (lambda T: (2 * T) @ np.ma.masked_equal(np.arange(N), 1), ValueError),
    ],
)
def test_what_makes_no_sense_is_refused(use, error):
    with pytest.raises(error):
        use(trisolve.TriangularSolver(L))
