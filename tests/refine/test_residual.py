"""The kernels of the exact residual, against rational arithmetic."""

import numpy as np
import pytest
import scipy.sparse as sp
from devices import Device, host
from numpy.testing import assert_array_equal
from oracle import roundoff
from processes import python
from rational import real_form

from trisolve._backends.residual import exact_residual


def residual(device, A, parts, b):
    A = sp.csr_array(A)
    arrays = map(device.array, (A.indptr.astype(np.int64), A.indices.astype(np.int32), A.data))
    return host(exact_residual(*arrays, [*map(device.array, parts)], device.array(b)))


def cancelling(is_complex, spread, n=24):
    """A, three parts of x, and a b that A x equals but for rounding. One row is empty."""
    rng = np.random.default_rng(0)

    def numbers(*shape):
        real, imag = rng.normal(size=(2, *shape)) * 2.0 ** rng.integers(-spread, 1, (2, *shape))
        return real + 1j * imag if is_complex else real

    A, x = numbers(n, n) * (rng.random((n, n)) < 0.6), numbers(n)
    A[3] = 0
    return A, [x, numbers(n) * 2.0**-53, x * 2.0**-110], A @ x


@pytest.mark.parametrize("spread", [0, 400])
@pytest.mark.parametrize("is_complex", [False, True])
def test_only_the_result_is_rounded(device, is_complex, spread):
    A, parts, b = cancelling(is_complex, spread)
    matrix, rhs, found, *vectors = real_form(A, b, residual(device, A, parts, b), *parts)
    true = rhs - matrix @ sum(vectors)
    # The levels below the second can tip a tie, which costs a roundoff of a roundoff.
    assert (abs(found - true) <= roundoff(float) * (1 + 4 * roundoff(float)) * abs(true)).all()


def test_terms_may_cancel_across_the_whole_range(device):
    sizes = 2.0 ** np.arange(1020, -1000, -60) / 3
    x = np.r_[sizes, 2.0**-1060, -np.random.default_rng(0).permutation(sizes)]
    A = np.full((len(x), len(x)), 0.75)
    assert_array_equal(residual(device, A, [x], 0 * x), np.full(len(x), -0.75 * 2.0**-1060))


@pytest.mark.parametrize("value", [np.inf, np.nan, 1.5e308])
def test_inf_and_nan_reach_only_their_rows(device, value):
    A, x = np.array([[1.0, 1, 1], [0, 0, 1], [1, 1, 0]]), np.array([value, value, 1])
    found = residual(device, A, [x], np.full(3, 3.0))
    assert (np.isfinite(found).tolist(), found[1]) == ([False, True, False], 2)


def test_threads_share_the_rows(monkeypatch):
    alone = residual(Device("cpu"), *(arguments := cancelling(True, 40, 200)))
    monkeypatch.setattr("trisolve._backends.residual.threads_for", lambda entries: 3)
    assert_array_equal(residual(Device("cpu"), *arguments), alone)


def test_a_processor_without_fma_finds_the_same_bits():
    program = (
        "import numpy as np; from trisolve._backends.residual import exact_residual as f;"
        "a = 1 / np.arange(3.0, 9); i = np.arange(7);"
        "print(f(i, i[:6].astype('i'), a, [a + 1], a * (a + 1)).tolist())"
    )
    a = 1 / np.arange(3.0, 9)
    matrix, x, b = real_form(np.diag(a), a + 1, a * (a + 1))
    expected = [*map(float, b - matrix @ x)]
    assert any(expected)
    assert python("-c", program, NUMBA_CPU_NAME="generic") == f"{expected}\n"
