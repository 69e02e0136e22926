"""One rounding to nearest even, checked bit for bit against exact arithmetic."""

from fractions import Fraction
from itertools import product

import ml_dtypes
import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from devices import Device
from numpy.testing import assert_array_equal
from oracle import FORMATS, HALVES, bits, round_exactly, widened

NARROW = FORMATS[1:]


def awkward(dtype):
    """Ties and their float64 neighbours: near 1, among the subnormals and at the overflow edge."""
    info = ml_dtypes.finfo(np.dtype(dtype))
    tiny, eps, top = float(info.smallest_subnormal), float(info.eps), float(info.max)
    last_step = eps * 2.0 ** (int(info.maxexp) - 1)
    halves = np.arange(8) / 2
    centres = np.r_[
        1 + eps * halves,
        2 - eps * halves,
        tiny * halves[1:],
        float(info.smallest_normal) + tiny * (halves - 2),
        top + last_step * (halves - 2),
    ]
    sizes = np.r_[centres, np.nextafter(centres, 0), np.nextafter(centres, np.inf)]
    return np.r_[sizes, -sizes]


def nearest(values, dtype):
    return np.array([round_exactly(value, dtype) for value in values])


@pytest.mark.parametrize("dtype", NARROW)
def test_the_oracle_agrees_with_numpy_where_numpy_rounds_once(dtype):
    with np.errstate(over="ignore"):
        values = awkward(dtype).astype("float32" if dtype == "bfloat16" else "float64")
        assert_array_equal(nearest(values.tolist(), dtype), widened(values.astype(dtype)))


@pytest.mark.parametrize("columns", [1, 4])
@pytest.mark.parametrize("storage", ["float64", "float32"])
@pytest.mark.parametrize("precision", NARROW)
def test_x_is_rounded_once(solve, precision, storage, columns):
    values = awkward(precision)
    A, b = sp.eye_array(len(values), format="csr"), np.tile(values[:, None], columns)
    x = solve(A, b, precision=precision, storage=storage, scale=False)
    for column in x.T:
        assert_array_equal(bits(column), bits(nearest(values, precision)))


@pytest.mark.parametrize("precision", HALVES)
def test_a_gpu_that_cannot_round_pairs_rounds_alike(emulated, precision):
    """Before sm_80, bfloat16 is rounded in integers."""

    def older(source):
        return source.replace("#ifdef ROUNDS_PAIRS", "#if 0")

    values = np.r_[awkward(precision), np.inf]
    A = sp.eye_array(len(values) + 1, format="csr")
    with emulated.emulator.planted(older):
        x = emulated.planned(A, np.r_[values, np.nan], precision=precision, scale=False)
    assert_array_equal(x, [*nearest(values[:-1], precision), np.inf, np.nan])


@pytest.mark.parametrize("storage", NARROW)
def test_the_matrix_is_rounded_once(solve, storage):
    values = awkward(storage)
    values = values[np.isfinite(nearest(values, storage))]
    n = len(values)
    A = sp.eye_array(2 * n) + sp.diags_array(-values, offsets=-n)
    x = solve(A.tocsr(), np.repeat([1.0, 0], n), storage=storage, scale=False)
    assert_array_equal(x[n:], nearest(values, storage))


@pytest.mark.parametrize("dtype", HALVES)
def test_duplicates_are_summed_before_they_are_rounded(solve, dtype):
    eps = float(ml_dtypes.finfo(np.dtype(dtype)).eps)
    A = sp.coo_array(([1.0, *[eps / 4] * 4], ([0] * 5, [0] * 5)))
    assert_array_equal(solve(A, np.array([1 + eps]), storage=dtype), [1 / (1 + eps) * (1 + eps)])


@pytest.mark.parametrize("distance", [1, 3, 600])
@pytest.mark.parametrize("precision", NARROW)
def test_every_reader_sees_the_rounded_value(solve, precision, distance):
    """Readers are in a register, in the same tile, and in another one."""
    n = 1300
    A = (sp.eye_array(n) - 0.75 * sp.eye_array(n, k=-distance)).tocsr()
    b = patterns.numbers(n, formats=["float32"])
    expected = []
    for row in range(n):
        before = expected[row - distance] if row >= distance else 0
        expected.append(round_exactly(Fraction(b[row]) + Fraction(before) * 3 / 4, precision))
    assert_array_equal(solve(A, b, precision=precision, storage="float64", scale=False), expected)


@pytest.mark.parametrize("dtype", FORMATS)
def test_subnormals_are_kept_in_entries_sums_and_x(solve, dtype):
    tiny = float(ml_dtypes.finfo(np.dtype(dtype)).smallest_subnormal)
    A = sp.csr_array([[1, 0, 0], [-2 * tiny, 1, 0], [0, -3, 2]])
    x = solve(A, np.array([2, tiny, tiny]), precision=dtype, scale=False)
    assert_array_equal(x, [2, 5 * tiny, 8 * tiny])


@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize(("precision", "storage"), list(product(FORMATS, repeat=2)))
def test_the_gpu_and_the_cpu_agree_bit_for_bit_on_a_bidiagonal(cuda, precision, storage, scale):
    A, b = patterns.triangle("chain", 700), patterns.numbers(700)
    if scale:
        A, b = A * 1e9, b * 1e-9
    options = {"precision": precision, "storage": storage, "scale": scale}
    solves = Device("cpu").planned, Device("cpu").direct, cuda.planned, cuda.direct
    assert len({solve(A, b, **options).tobytes() for solve in solves}) == 1
