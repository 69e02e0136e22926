"""A solve returns, NaN goes where IEEE says, x is backward stable, and runs repeat.

``test_rounding`` has the promise of one rounding, and ``test_errors`` that of no silent garbage.
"""

from itertools import product

import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from oracle import (
    FORMATS,
    HALVES,
    all_ones,
    assert_stable,
    bits,
    dependants,
    flipped,
    roundoff,
    widened,
)

import trisolve

COMPLEX = "complex128", "complex64"

pytestmark = pytest.mark.unpacked_too


@pytest.mark.parametrize("dtype", [*FORMATS, *COMPLEX])
def test_the_sentinel_is_all_ones_and_no_other_nan(device, dtype):
    mark = trisolve.sentinel(dtype)
    assert mark.dtype == dtype
    assert mark.tobytes() == b"\xff" * mark.itemsize
    values = np.array([1, np.nan, -np.nan, np.inf, 0], dtype)
    values[4:] = all_ones(dtype)
    assert trisolve.is_nan_exact(device.array(values)).tolist() == [False] * 4 + [True]


def test_either_half_of_a_complex_value_can_be_the_sentinel():
    values = np.ones(3, complex)
    values.real[0] = values.imag[1] = all_ones("float64")
    assert_array_equal(trisolve.is_nan_exact(values), [True, True, False])


@pytest.mark.parametrize("dtype", HALVES)
def test_every_16_bit_pattern_passes_through_a_solve_and_on_to_a_reader(solve, dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    copies = sp.kron(sp.eye_array(2**16), [[1.0, 0], [-1, 1]], "csr")
    b = np.full(2**17, -0.0, dtype)
    b[::2] = every
    x = solve(copies, b, precision=dtype)
    is_nan = np.isnan(widened(every))
    assert not trisolve.is_nan_exact(x).any()
    for copy in x[::2], x[1::2]:
        assert_array_equal(np.isnan(widened(copy)), is_nan)
        assert_array_equal(bits(copy)[~is_nan], bits(every)[~is_nan])


@pytest.mark.parametrize("dtype", [*FORMATS, *COMPLEX])
@pytest.mark.parametrize("where", ["b", "entry", "diagonal"])
@pytest.mark.parametrize("keep_payloads", [True, False])
def test_the_sentinel_in_the_input_strands_no_reader(device, solve, keep_payloads, where, dtype):
    if device.kind == "emulated":
        device.emulator.reset(canonical_nans=not keep_payloads)
    A, b = patterns.restored(patterns.counting(40), dtype), np.ones(40, dtype)
    array, at = {"b": (b, 9), "entry": (A.data, 17), "diagonal": (A.data, 18)}[where]
    array[at : at + 1] = all_ones(dtype)
    x = solve(A, b, precision=dtype)
    assert_array_equal(np.isnan(widened(x)), np.arange(40) >= 9)
    assert not trisolve.is_nan_exact(x).any()


@pytest.mark.parametrize("precision", FORMATS)
def test_inf_is_visible_and_returns(solve, precision):
    A = sp.csr_array([[1.0, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 0], [0, 0, 0, 2]])
    x = solve(A, np.array([np.inf, 0, 0, 3]), precision=precision)
    assert_array_equal(x, [np.inf, -np.inf, np.nan, 1.5])


@pytest.mark.parametrize("columns", [1, 5])
@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("pattern", patterns.PATTERNS)
def test_nan_reaches_exactly_the_rows_that_depend_on_it(solve, pattern, lower, columns):
    A = patterns.triangle(pattern, 700, lower)
    A.data[(np.arange(A.nnz) % 3 == 0) & (abs(A.data) < 1)] = 0  # A stored zero is a dependency.
    b = patterns.numbers((700, columns))
    clean = solve(A, b, lower)
    b[[333, 520], 0] = np.nan
    x, reached = solve(A, b, lower), np.zeros(b.shape, bool)
    reached[:, 0] = dependants(A, np.isnan(b[:, 0]), lower)
    assert_array_equal(np.isnan(x), reached)
    assert_array_equal(x[~reached], clean[~reached])


@pytest.mark.parametrize("row", [0, 699])
def test_padding_depends_on_no_row(solve, row):
    A = patterns.triangle("ragged", 700).tolil()
    A[row + 1 :, row] = 0
    b = np.where(np.arange(700) == row, np.nan, 1)
    assert_array_equal(np.isnan(solve(A.tocsr(), b)), np.isnan(b))


@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("columns", [1, 2, 7, 35])
@pytest.mark.parametrize("pattern", patterns.PATTERNS)
def test_every_pattern_is_backward_stable(device, solve, pattern, columns, lower):
    n = 20_000 if device.kind != "emulated" else 1100 if columns < 7 else 150
    A, b = patterns.triangle(pattern, n, lower), patterns.numbers((n, columns))
    assert_stable(A, solve(A, b, lower), b)


@pytest.mark.parametrize("columns", [1, 6])
@pytest.mark.parametrize(("precision", "storage"), list(product(FORMATS, repeat=2)))
def test_every_pair_of_formats_is_backward_stable(solve, precision, storage, columns):
    A = patterns.triangle("dense tail", 600, formats=[storage])
    b = patterns.numbers((600, columns), formats=["float32"])
    x = solve(A, b, precision=precision, storage=storage, scale=False)
    assert_stable(A, x, b, precision, storage)
    assert_array_equal(x.astype(precision).astype(x.dtype), x)


@pytest.mark.parametrize("trans", "NTH")
@pytest.mark.parametrize("columns", [1, 6])
@pytest.mark.parametrize(("precision", "storage"), list(product(FORMATS[:2], repeat=2)))
def test_complex_solves_are_backward_stable(solve, precision, storage, columns, trans):
    A = patterns.triangle("dense tail", 600, formats=[storage], is_complex=True)
    b = patterns.numbers((600, columns), is_complex=True, formats=["float32"])
    x = solve(A, b, trans=trans, precision=precision, storage=storage)
    assert_stable(flipped(A, trans), x, b, precision, storage)


@pytest.mark.parametrize("size", [1e-310, 1e-200, 1e200, 1e308])
def test_a_complex_diagonal_may_have_any_size(solve, size):
    """A complex quotient is within 6 roundoffs. On Windows no long double holds the residual."""
    (x,) = solve(sp.csr_array([[size * (1 + 1j)]]), np.array([size + 0j]))
    assert abs(x - (0.5 - 0.5j)) <= 6 * roundoff("float64") * abs(0.5 - 0.5j)


@pytest.mark.parametrize("precision", FORMATS)
@pytest.mark.parametrize("pattern", ["grid", "ragged"])
def test_runs_repeat_bit_for_bit(solve, pattern, precision):
    A, b = patterns.triangle(pattern, 1500), patterns.numbers(1500)
    assert len({solve(A, b, precision=precision).tobytes() for _ in range(3)}) == 1


@pytest.mark.parametrize("precision", FORMATS)
def test_the_oracle_notices_a_few_roundoffs(precision):
    A, b = patterns.counting(5), np.ones(5)
    x = np.arange(1.0, 6)
    assert_stable(A, x, b, precision)
    x[0] *= 1 + 2 * float(np.spacing(np.ones((), precision))) * (
        8 if precision in FORMATS[:2] else 2
    )
    with pytest.raises(AssertionError, match="row 0"):
        assert_stable(A, x, b, precision)
