"""``from_factors``: each argument means what the equation in its docstring says."""

import pickle
from itertools import product

import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from devices import host
from numpy.testing import assert_array_equal
from oracle import FORMATS, flipped, roundoff, widened

import trisolve

N = 60
RNG = np.random.default_rng(7)
ROWS, COLUMNS = RNG.permutation(N), RNG.permutation(N)
R, C = 10.0 ** RNG.uniform(-3, 3, (2, N))
FRAMES = {
    "plain": {},
    "symmetric": {"perm": ROWS, "equilibration": R},
    "two-sided": {"perm": (ROWS, COLUMNS), "equilibration": (-R, C)},
    "one-sided": {"perm": [None, COLUMNS], "equilibration": [R, None]},
    "scaled": {"equilibration": (R, C)},
}
DIAGONALS = {
    "none": None,
    "positive": abs(patterns.numbers(N)),
    "indefinite": patterns.numbers(N),
    "complex": patterns.numbers(N, is_complex=True),
}
UNIT = np.array([[1, 0], [0.5, 1]])

pytestmark = pytest.mark.unpacked_too


def factors(is_complex=False):
    """They are well conditioned with a unit diagonal too."""
    parts = (patterns.triangle("random", N, lower, (), is_complex, lower) for lower in (1, 0))
    return [A / abs(A.diagonal()).max() + sp.diags_array(np.sign(A.diagonal())) for A in parts]


def sides(given, default):
    pair = given if isinstance(given, tuple | list) else (given, given)
    return [default if side is None else side for side in pair]


def meant(L, U=None, D=None, unit_diagonal=False, perm=None, equilibration=None):
    """The dense A of the docstring's equation, and the same from the factors' magnitudes."""
    lower, upper = L.toarray(), (L.conj().T if U is None else U).toarray()
    if unit_diagonal:
        np.fill_diagonal(lower, 1)
        if U is None or D is not None:
            np.fill_diagonal(upper, 1)
    (rows, columns), (r, c) = sides(perm, np.arange(N)), sides(equilibration, np.ones(N))
    parts, found = (lower, np.diag(np.ones(N) if D is None else D), upper), []
    for first, middle, last in parts, map(abs, parts):
        (A := np.zeros((N, N), complex))[np.ix_(rows, columns)] = first @ middle @ last
        found.append(A / r[:, None] / c)
    return found[0], abs(found[1])


def assert_solves(A, sizes, x, b, dtype="float64"):
    """Two substitutions of up to N terms, D and the scaling; thrice that for complex numbers."""
    x, bound = (
        widened(x),
        3 * (2 * (N + 6) + 6) * roundoff("float64" if dtype == "float64" else "float32"),
    )
    bound += 10 * roundoff(dtype)  # Two factors, b, and the vectors after each solve, twice.
    assert (abs(A @ x - b) <= bound * (sizes @ abs(x))).all()


def built(device, L, U=None, **options):
    given = device.matrix(L), U if U is None else device.matrix(U)
    return trisolve.from_factors(*given, device=device.name, **options)


@pytest.mark.parametrize("frame", FRAMES)
@pytest.mark.parametrize("diagonal", DIAGONALS)
def test_m_inverts_the_matrix_of_the_equation(device, diagonal, frame):
    for at, (has_u, unit) in enumerate(product([False, True], repeat=2)):
        L, U = factors(is_complex=at in (0, 3))
        given = {"D": DIAGONALS[diagonal], "unit_diagonal": unit, **FRAMES[frame]}
        A, sizes = meant(L, U := U if has_u else None, **given)
        M = built(device, L, U, **given, A=A)
        b = patterns.numbers(N) if at % 2 else patterns.numbers((N, 3), is_complex=True)
        for trans in "NTH":
            x = device.apply(M, b, trans)
            assert_solves(flipped(A, trans), flipped(sizes, trans), x, b)
        at_a = np.ix_(*sides([M.perm_r, M.perm_c], np.arange(N)))
        assert (abs((M.L @ M.U).toarray()[at_a] - A) <= 6 * N * roundoff("float64") * sizes).all()
        assert_array_equal(device.apply(pickle.loads(pickle.dumps(M)), b), device.apply(M, b))


@pytest.mark.parametrize("dtype", FORMATS)
def test_it_is_the_scaled_factors_that_a_narrow_format_holds(device, dtype):
    """With columns in such units, float16 could hold neither A's own U nor its x."""
    given = {"D": DIAGONALS["indefinite"], "perm": (ROWS, COLUMNS), "equilibration": (R**4, C**4)}
    L, U = factors()
    (A, sizes), b = meant(L, U, **given), patterns.numbers(N) / R**4
    M = built(device, L, U, **given, precision=dtype)
    assert_solves(A, sizes, device.apply(M, b), b, dtype)
    assert M.info["underflows"] == 0


@pytest.mark.parametrize("dtype", [*FORMATS, "int8", "complex64"])
def test_a_scaled_m_takes_any_b_and_works_in_place(device, dtype):
    precision = dtype if dtype in FORMATS else "float32"
    M = built(device, sp.csr_array(UNIT), D=[4, 4], equilibration=[2, 0.5], precision=precision)
    x = device.apply(M, np.array([3, 22]).astype(dtype))
    assert (x.dtype, widened(x).tolist()) == (dtype if dtype != "int8" else "float32", [1, 1])
    b = device.array(np.array([[3, 9, 6], [22, 9, 44]]).astype(x.dtype))[:, ::2]
    assert M.solve(b, out=b) is b
    assert_array_equal(widened(host(b)), [[1, 2], [1, 2]])


@pytest.mark.parametrize(
    "form",
    [
        list,
        np.diag,
        sp.diags_array,
        lambda d: sp.coo_matrix(np.diag(d)),
        lambda d: np.repeat(d, 2)[::2],
    ],
)
def test_d_is_a_vector_or_a_diagonal_matrix(device, form):
    D = form(np.array([4.0, 4.0]))
    M = built(device, UNIT, D=device.matrix(D) if not isinstance(D, list) else D)
    assert device.apply(M, np.array([6.0, 7.0])).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("L", "D", "dtype"),
    [
        ("float32", "float32", "float32"),
        ("float32", "float64", "float64"),
        ("float16", "float16", "float32"),
        ("int64", "int64", "float64"),
        ("float32", "complex64", "complex64"),
    ],
)
def test_the_dtype_follows_the_factors_and_d_but_not_the_scaling(device, L, D, dtype):
    M = built(device, np.tri(2, dtype=L), D=np.array([4, -1], D), equilibration=[1.0, 1.0])
    assert M.dtype == dtype
    assert device.apply(M, np.array([8, 7], dtype)).tolist() == [1, 1]


def test_nothing_of_the_users_is_changed_or_kept(device):
    L, D, order, r = sp.csr_array(2 * UNIT), np.array([4.0, -4]), np.array([1, 0]), np.ones(2)
    M = trisolve.from_factors(
        L, D=D, unit_diagonal=True, perm=order, equilibration=r, device=device.name
    )
    assert [L.data.tolist(), D.tolist(), order.tolist()] == [[2, 1, 2], [4, -4], [1, 0]]
    L.data[:], D[:], order[:], r[:] = 9, 9, 9, 9
    for each in M, pickle.loads(pickle.dumps(M)):
        assert device.apply(each, np.array([4.0, 8])).tolist() == [1, 1]


def test_a_nan_in_d_reaches_only_the_rows_that_depend_on_it(device):
    M = built(device, sp.block_diag([UNIT, UNIT], "csr"), D=[np.nan, 4, 4, 4])
    assert_array_equal(device.apply(M, np.array([6.0, 7, 6, 7])), [np.nan, 1, 1, 1])


def test_no_rows_are_no_special_case(device):
    none = np.empty(0)
    M = built(device, np.empty((0, 0)), D=none, perm=(none, none), equilibration=none)
    assert device.apply(M.split()[0], none).shape == (0,)


@pytest.mark.parametrize(
    "scales", [(np.ones(N),), (R, np.zeros(N)), (R, C[1:]), (R, np.full(N, np.nan))]
)
def test_a_damaged_scaling_is_refused(scales):
    for M, wrong in (trisolve.from_factors(*factors()), scales), (trisolve.ssor(np.eye(N)), (R, R)):
        with pytest.raises(ValueError, match="damaged"):
            M.__setstate__(M.__getstate__() | {"equilibration": wrong})
