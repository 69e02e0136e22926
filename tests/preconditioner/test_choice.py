"""``preconditioner(A)`` works on many kinds of matrix, says what it chose, and keeps its bounds."""

import pickle
from functools import reduce
from unittest.mock import Mock

import cases
import hard_problems as hard
import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from krylov import MOST_STEPS, in_units, steps
from numpy.linalg import LinAlgError
from numpy.testing import assert_array_equal
from oracle import roundoff
from scipy.sparse.csgraph import laplacian

import trisolve
from trisolve._factor.budget import OverBudgetError
from trisolve._factor.prepared import Prepared
from trisolve._ladder import trial

pytestmark = pytest.mark.filterwarnings("error")


def grid(side, below, centre, above, dimensions=2):
    line = sp.diags_array([below, centre, above], offsets=[-1, 0, 1], shape=(side, side))
    return cases.tidy(reduce(sp.kronsum, [line] * dimensions))


def plus(A, shift):
    return cases.tidy(A + shift * sp.eye_array(A.shape[0]))


def curl_curl(side, shift):
    """It has both signs off its diagonal, so its sum does not show that it is indefinite."""
    along, across = hard.differences(side, 2)
    gradient = sp.vstack([along, across]).tocsr()
    cells = sp.eye_array(side + 1, side) - sp.eye_array(side + 1, side, k=-1)
    curl = sp.hstack(
        [sp.kron(sp.eye_array(side + 1), cells), -sp.kron(cells, sp.eye_array(side + 1))]
    )
    assert not (curl @ gradient).count_nonzero()
    return plus(curl.T @ curl, shift)


def magnetic(side):
    """A Laplacian with a random phase on each edge."""
    lower = sp.tril(cases.poisson(side, 2), -1).astype(complex)
    lower.data *= np.sign(patterns.numbers(lower.nnz, is_complex=True))
    return plus(lower + lower.conj().T, 4)


def incompressible(side, ratio):
    """Elasticity on a staggered grid, with this ratio of Lame's parameters."""
    gradient = sp.vstack(hard.differences(side, 2))
    return cases.tidy(curl_curl(side, 1e-4) + ratio * gradient @ gradient.T)


def regularised(A):
    return cases.tidy(A - 1e-12 * sp.diags_array(1.0 * (A.diagonal() == 0)))


DEFINITE = {
    "Poisson": lambda: cases.poisson(160, 2),
    "a cube": lambda: cases.poisson(26, 3),
    "shuffled": lambda: patterns.scrambled(cases.poisson(160, 2))[0],
    "12 decades": lambda: hard.random_diffusion(150, 12),
    "in mixed units": lambda: in_units(cases.poisson(60, 2), "same", True, 3),
    "a plate": lambda: cases.poisson(100, 2) @ cases.poisson(100, 2),
    "eddy currents": lambda: curl_curl(40, 1e-3),
    "nearly incompressible": lambda: incompressible(100, 1e4),
    "magnetic": lambda: magnetic(60),
    "a short time step": lambda: plus(cases.poisson(60, 2), 1),
    "semidefinite": lambda: laplacian(abs(cases.poisson(40, 2))).tocsr(),
    "a free chain": lambda: laplacian(abs(cases.poisson(20_000, 1))).tocsr(),
    "a free strip": lambda: laplacian(abs(sp.kronsum(*map(cases.poisson, (4, 10_000), (1, 1))))),
    "a hub": lambda: patterns.arrow(50_000, 0) - 2.999 * sp.eye_array(50_000),
    "Hilbert": lambda: sp.csr_array(1 / np.add.outer(np.arange(10), np.arange(1, 11))),
}
GENERAL = {
    "upwind": lambda: cases.convection(26),
    "central": lambda: grid(150, -31.0, 2, 29),
    "negative definite": lambda: -cases.poisson(60, 2),
    "a few negative eigenvalues": lambda: plus(cases.poisson(200, 2), -9 * (np.pi / 201) ** 2),
    "Helmholtz": lambda: hard.helmholtz(60),
    "long waves": lambda: hard.helmholtz(150, 60),
    "waves in a cube": lambda: hard.helmholtz(14, 8, 3),
    "damped waves": lambda: plus(hard.helmholtz(150), -0.01j),
    "Maxwell": lambda: curl_curl(50, -0.1),
    "optimal control": lambda: hard.optimal_control(90),
    "cheap control": lambda: hard.optimal_control(90, 1e-7),
    "a saddle point": lambda: hard.saddle_point(12),
    "a regularised one": lambda: regularised(hard.saddle_point(40, 2)),
    "shuffled rows": lambda: cases.convection(12)[np.random.default_rng(0).permutation(12**3)],
    "unsymmetric units": lambda: in_units(cases.convection(12), True, True, 3),
    "queues": lambda: hard.queues(250),
    "no diagonal": lambda: grid(2000, -1.0, 0, 1, dimensions=1),
}


@pytest.fixture
def tries(monkeypatch):
    """The recipe and the budget of each."""
    seen, by_size = [], Prepared.by_size

    def spy(self, recipe, ordering, budget):
        seen.append((recipe, budget))
        return by_size(self, recipe, ordering, budget)

    monkeypatch.setattr(Prepared, "by_size", spy)
    return seen


@pytest.mark.parametrize("name", [*DEFINITE, *GENERAL])
def test_it_solves_and_its_recipe_builds_the_same(name, tries):
    A = (DEFINITE | GENERAL)[name]()
    M, b = trisolve.preconditioner(A), patterns.numbers(A.shape[0])
    assert len(tries) <= 4
    assert steps(A, M, name in DEFINITE) <= MOST_STEPS / 2
    assert M.info["method"].startswith("ic" if name in DEFINITE else "ilu")
    for same in eval(M.info["recipe"]), trisolve.preconditioner(A.tocoo()):
        assert_array_equal(same @ b, M @ b)


def test_it_is_hermitian_positive_definite_wherever_a_is(seed):
    rng = np.random.default_rng(seed)
    B = patterns.numbers((40, 40), rng, seed % 2) * (rng.random((40, 40)) < rng.uniform(0.03, 0.3))
    A = in_units(B @ B.conj().T + 10 ** rng.uniform(-12, 0) * np.eye(40), "same", True, seed % 4)
    M = trisolve.preconditioner(A)
    first, second = M.split()
    assert_array_equal(second @ np.eye(40), first.H @ np.eye(40))
    assert (M.L.diagonal().real > 0).all()
    assert (M.U != M.L.conj().T).nnz == 0


def test_rounding_errors_between_the_triangles_do_not_count():
    A = cases.poisson(30, 2)
    A.data *= 1 + 8 * roundoff(float) * patterns.numbers(A.nnz)
    assert trisolve.preconditioner(A).info["method"].startswith("ic")


@pytest.mark.parametrize("dtype", ["float32", "int64", "complex64"])
@pytest.mark.parametrize("A", [cases.poisson(9, 2), hard.saddle_point(5, 2)], ids=["ic", "ilu"])
def test_options_change_no_choice(device, A, dtype):
    A, options = A.astype(dtype), {"storage": "float32", "scale": False, "threads": 2}
    M, plain = (device.build(trisolve.preconditioner, A, **own) for own in (options, {}))
    place = "device='cuda'" * (device.name == "cuda")
    chosen = plain.info["recipe"][:-1].removesuffix(f", {place}")
    keywords = filter(None, [chosen, "storage='float32', scale=False", place, "threads=2)"])
    assert M.info["recipe"] == ", ".join(keywords)
    assert (M.dtype, M.info["device"][:4]) == (plain.dtype, device.name)
    b = patterns.numbers(A.shape[0])
    for same in eval(M.info["recipe"]), pickle.loads(pickle.dumps(M)):
        assert same.info["recipe"] == M.info["recipe"]
        assert_array_equal(device.apply(same, b, "H"), device.apply(M, b, "H"))
    assert steps(A, M.with_values(device.matrix(A))) < 30


def test_a_cupy_matrix_gives_one_on_its_gpu(cuda):
    assert trisolve.preconditioner(cuda.matrix(cases.poisson(5, 2))).info["device"] == "cuda:0"


@pytest.mark.parametrize(
    "build",
    [
        lambda A: trisolve.ic(A, 2, ordering=[3, 1, 0, 2], shift=0.5, lower=False, modified=0.25),
        lambda A: trisolve.ilu(
            A, 1, matching=True, factor_precision="bfloat16", precision="float32"
        ),
        lambda A: trisolve.ssor(A, 1.5, ordering="multicolor"),
        trisolve.ilu0,
    ],
)
def test_every_builder_has_a_recipe(build):
    M = build(A := cases.poisson(2, 2))
    assert_array_equal(eval(M.info["recipe"]) @ np.eye(4), M @ np.eye(4))
    assert trisolve.from_factors(sp.tril(A)).info["recipe"] is None


def bounded(monkeypatch, **bounds):
    monkeypatch.setattr("trisolve._calls.builders.BOUNDS", trial.BOUNDS._replace(**bounds))


@pytest.mark.parametrize("name", ["a plate", "central", "a saddle point"])
def test_a_small_bound_holds_for_the_tries_and_the_factors(name, tries, monkeypatch):
    bounded(monkeypatch, fill=6, fill_floor=0)
    M = trisolve.preconditioner(A := (DEFINITE | GENERAL)[name]())
    assert tries
    assert all(budget.entries <= 6 * A.nnz for _, budget in tries)
    assert M.L.nnz + M.U.nnz - A.shape[0] <= 6 * A.nnz


def test_factors_that_the_bounds_leave_useless_are_refused_and_the_advice_works(monkeypatch):
    bounded(monkeypatch, work=100, work_floor=0)
    A = hard.helmholtz(24, 10, 3)
    with pytest.raises(LinAlgError, match=r"no useful.*too much.*smaller drop and ordering"):
        trisolve.preconditioner(A)
    assert steps(A, trisolve.ilu(A, drop=1e-3, ordering="amd")) < 30


def test_a_matrix_with_no_sparse_factors_takes_bounded_work(tries, monkeypatch):
    """A try may pass its share by a pause."""
    bounded(monkeypatch, work_floor=0)
    rng = np.random.default_rng(0)
    A = plus(
        sp.random_array((10**4,) * 2, density=4e-4, rng=rng, data_sampler=rng.standard_normal), 1
    )
    with pytest.raises(LinAlgError, match="no useful factors"):
        trisolve.preconditioner(A)
    assert 0 < sum(budget.spent for _, budget in tries) < 1.1 * trial.BOUNDS.work * A.nnz


def test_where_only_row_swaps_serve_it_ends_with_splu(monkeypatch):
    monkeypatch.setattr(Prepared, "by_size", Mock(side_effect=OverBudgetError))
    M = trisolve.preconditioner(A := GENERAL["shuffled rows"](), storage="float32")
    assert (M.info["method"], M.info["L"]["storage"]) == ("from_superlu", "float32")
    assert steps(A, M) <= 3


@pytest.mark.slow
def test_a_choice_that_found_nothing_is_an_error():
    rng = np.random.default_rng(0)
    A = sp.random_array((8000, 8000), density=1e-3, rng=rng, data_sampler=rng.standard_normal)
    with pytest.raises(LinAlgError, match="no useful factors"):
        trisolve.preconditioner(A + sp.eye_array(8000, format="csr")[rng.permutation(8000)])


def test_the_faults_of_a_are_named():
    for A in [[1, np.nan], [np.nan, 1]], [[0, np.inf], [1, 0]], [[np.inf, 0], [0, 1]]:
        with pytest.raises(ValueError, match="needs finite entries"):
            trisolve.preconditioner(A)
    for n in 3, 9001:
        with pytest.raises(LinAlgError, match="structurally singular"):
            trisolve.preconditioner(grid(n, 1.0, 0, 1, dimensions=1))
    for A in [[1, 1], [0, 0]], sp.coo_array(([1.0], ([0], [0])), shape=(10**8,) * 2):
        with pytest.raises(LinAlgError, match="row 1 of A is empty"):
            trisolve.preconditioner(A)


@pytest.mark.parametrize("n", [0, 1, 3])
@pytest.mark.parametrize("value", [4, -4, 4j])
def test_a_diagonal_is_inverted(device, value, n):
    M = device.build(trisolve.preconditioner, value * sp.eye_array(n, format="csr"))
    assert_array_equal(device.apply(M, np.ones(n)), np.full(n, 1 / value))
