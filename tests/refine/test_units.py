"""``converged`` is never false, in any units of the rows and unknowns, and nor is it dear."""

from fractions import Fraction
from types import SimpleNamespace

import cases
import numpy as np
import pytest
import scipy.sparse as sp
from devices import host
from oracle import FORMATS
from rational import exactly, solved
from scipy.sparse.linalg import splu

import trisolve

methods = pytest.mark.parametrize("method", ["ir", "fgmres", "cg"])
ERROR = 64 * 1e-14  # What the manual allows a row in the unknowns' own units, by default.


def lu(A, **options):
    return trisolve.from_superlu(splu(sp.csc_array(A)), **options)


def free_grid(side, weights=None):
    """A Laplacian whose rows add up to zero: exactly, or with ``weights`` only before rounding."""
    upper = sp.csr_array(sp.triu(cases.poisson(side, 2), 1))
    upper.data *= 1 if weights is None else weights.uniform(0.5, 2, upper.nnz)
    return sp.csr_array(upper + upper.T - sp.diags_array((upper + upper.T).sum(axis=1)))


def with_mean(mean, rng, n):
    """Numbers that add up to zero exactly, plus the mean."""
    numbers = rng.integers(-(2**20), 2**20, n) / 2**20
    numbers[-1] -= numbers.sum()
    return numbers + mean


def assert_right(A, x, b):
    """For A and x in their own units. A row's error reaches x by way of |A^-1| |A|."""
    A = sp.csr_array(A).toarray()
    true = solved(exactly(A), exactly(b))
    scaled = A / abs(A).sum(axis=1)[:, None]
    condition = abs(np.linalg.inv(scaled)).sum(axis=1).max()
    assert abs(exactly(x) - true).max() <= Fraction(2 * ERROR * condition) * abs(true).max()


@methods
@pytest.mark.parametrize("mean", [1e-2, 1e-4, 1e-6, 1e-8])
def test_a_singular_system_that_nearly_has_a_solution_does_not_converge(device, mean, method):
    A, b = free_grid(10), with_mean(mean, np.random.default_rng(0), 100)
    M = lu(A, device=device.name)
    assert not trisolve.refine(A, device.array(b), M, method=method, maxiter=12).converged


@methods
@pytest.mark.parametrize("rtol", [1e-14, 1e-6])
@pytest.mark.parametrize("mean", [1e-4, 1e-6])
def test_nor_if_rounding_has_made_it_regular(mean, rtol, method):
    for seed in range(25):
        rng = np.random.default_rng(seed)
        A, b = free_grid(6, rng), with_mean(max(mean, 10 * rtol), rng, 36)
        try:
            M = lu(A)
        except RuntimeError:  # SuperLU met an exact zero.
            M = lu(A + 2.0**-50 * sp.eye_array(36))
        assert not trisolve.refine(A, b, M, method=method, rtol=rtol).converged


@methods
@pytest.mark.parametrize("is_rounded", [False, True])
@pytest.mark.parametrize("n", [30, 20_000])
def test_a_singular_system_that_has_a_solution_converges(n, is_rounded, method):
    """Along the longer chain, x grows to 10^7 times b."""
    links = np.random.default_rng(0).uniform(0.5, 2, n - 1) if is_rounded else np.ones(n - 1)
    A = sp.diags_array([-links, np.r_[links, 0] + np.r_[0, links], -links], offsets=[-1, 0, 1])
    b = np.sign(np.arange(n) - (n - 1) / 2)
    result = trisolve.refine(A, b, lu(A + 1e-11 * sp.eye_array(n)), method=method)
    assert result.converged
    assert abs(b - A @ result.x).max() <= 1e-14 * (8 * abs(result.x).max() + 1)


@methods
@pytest.mark.parametrize("n", [2000, 5000])
def test_so_it_does_with_factors_that_only_rounding_made_regular(n, method):
    b = np.cos(np.linspace(0, np.pi, n))
    for seed in range(5):
        links = np.r_[0, 1 + np.random.default_rng(seed).random(n - 1), 0]
        A = sp.diags_array([-links[1:-1], links[1:] + links[:-1], -links[1:-1]], offsets=[-1, 0, 1])
        result = trisolve.refine(A, b, lu(A), method=method)
        assert result.converged
        assert abs(b - A @ result.x).max() <= 1e-14 * (8 * abs(result.x).max() + 1)


@methods
@pytest.mark.parametrize("is_rounded", [False, True])
@pytest.mark.parametrize("mean", [1e-4, 1e-7])
def test_several_null_vectors_do_not_hide_that_there_is_no_solution(mean, is_rounded, method):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        A = sp.block_diag([free_grid(side, rng if is_rounded else None) for side in (6, 10)])
        b = np.r_[with_mean(mean, rng, 36), with_mean(-2 * mean, rng, 100)]
        M = lu(A + 2.0**-50 * sp.eye_array(136))
        assert not trisolve.refine(A, b, M, method=method).converged


@methods
@pytest.mark.parametrize("order", [6, 8, 10])
def test_an_ill_conditioned_system_converges(device, order, method):
    A, b = 1 / (np.arange(order) + np.arange(1, order + 1)[:, None]), np.eye(order)[-1]
    result = trisolve.refine(A, device.array(b), lu(A, device=device.name), method=method)
    assert result.converged
    assert_right(A, host(result.x), b)


@methods
def test_each_unknown_is_right_in_its_own_units(method):
    for seed in range(300):
        rng = np.random.default_rng(seed)
        A, b = rng.normal(size=(6, 6)) + 6 * np.eye(6), rng.normal(size=6)
        units = 2.0 ** rng.integers(-30, 31, 6)
        result = trisolve.refine(A * units, b, trisolve.preconditioner(A * units), method=method)
        assert result.converged
        assert_right(A, result.x * units, b)


@pytest.mark.parametrize("phase", [1, 1 + 2j])
def test_doubt_is_settled_on_the_device_of_b(device, phase):
    A, units = np.array([[4.0, 1, 0], [1, 4, 1], [0, 1, 4]]), 2.0 ** np.array([-40, 0, 40])
    rough = SimpleNamespace(shape=(3, 3), matvec=lambda v: host(v) / 4 / units / phase)
    result = trisolve.refine(A * units * phase, device.array(np.full(3, 1.0 * phase)), rough)
    assert result.converged
    assert_right(A, host(result.x).real * units, np.ones(3))


@pytest.mark.parametrize("penalty", [13, 1e30])
def test_an_x_that_dies_away_costs_no_more_than_its_rows_need(penalty):
    """Far from the source x has no correct digit, and A shows that none is needed."""
    A, b, seen = (cases.poisson(40, 2) + 9 * sp.eye_array(1600)).tolil(), np.eye(1600)[820], []
    A.setdiag(np.full(40, penalty))
    result = trisolve.refine(A, b, trisolve.ic0(A), method="fgmres", callback=seen.append)
    sums = abs(A).sum(axis=1)
    is_solved = [(abs(b - A @ x) <= 1e-14 * (sums * abs(x).max() + b)).all() for x in seen]
    assert result.converged
    assert is_solved.index(True) == len(seen) - 1


def regular(rng, pick):
    n = int(rng.integers(2, 7))
    entries, grid = rng.integers(-9, 10, (n, n)), cases.poisson(3, 2).toarray()
    sparse = entries * (rng.random((n, n)) < 0.3) + 50 * np.eye(n)
    return pick(
        entries + 50 * np.eye(n),
        np.tril(entries, -1) + 20 * np.eye(n),
        sparse,
        sparse[rng.permutation(n)],
        sp.block_diag([grid, sparse]).toarray(),
        grid + 500 * np.eye(9),
        grid + np.diag(2.0 ** pick(27, 50, 100) * (np.arange(9) < 3)),
    )


def random_case(rng):
    """A and b; whether they have one solution, many or none; and units for rows and unknowns."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    if rng.random() < 0.7:
        A, kind = regular(rng, pick), "one"
        b = pick(rng.normal(size=len(A)), np.eye(len(A))[-1], A.diagonal())
    else:
        mean, A = pick(0, 0, 1e-2, 1e-5, 1e-8), free_grid(4, pick(None, rng)).toarray()
        b, kind = with_mean(mean, rng, 16), "none" if mean else "many"
        if penalty := pick(0, 1, 2.0**50):
            A, b = sp.block_diag([A, [[penalty]]]).toarray(), np.r_[b, penalty]
    rows, columns = 2.0 ** rng.integers(-30, 31, (2, len(A)))
    ones = np.ones(len(A))
    units = pick((ones, ones), (rows, ones), (ones, columns), (rows, rows), (rows, columns))
    return A, b, kind, *units, pick


def test_no_x_that_has_converged_is_wrong(request):
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(10 * request.config.getoption("campaign")):
        A, b, kind, rows, columns, pick = random_case(rng)
        given = sp.csc_array(rows[:, None] * A * columns)
        shifted = given + pick(0, 1e-8, 0.1) * sp.diags_array(given.diagonal())
        try:
            M = lu(shifted, precision=pick(*FORMATS))
        except (RuntimeError, OverflowError):  # SuperLU met a zero, or float16 is too narrow.
            continue
        result = trisolve.refine(given, rows * b, M, method=pick("ir", "fgmres", "cg"))
        outcomes.add((kind, result.converged))
        if result.converged and kind == "one":
            assert_right(A, result.x * columns, b)
        elif result.converged:
            assert kind == "many"
            left = exactly(b) - exactly(A) @ exactly(result.x * columns)
            assert abs(left[:16]).max() <= 1e4 * ERROR * abs(b[:16]).max()
    assert outcomes >= {("one", True), ("many", True), ("none", False)}
