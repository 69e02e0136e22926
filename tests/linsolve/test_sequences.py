"""A ``LinearSolver`` over time: which M it keeps as its matrix changes, and its stored form."""

import copy
import pickle
from pathlib import Path

import cases
import hard_problems as hard
import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from general import assert_solves, convection, diagonal, floating, laplacian, solved, solver
from numpy.testing import assert_allclose, assert_array_equal

import trisolve

STORED = Path(__file__).parents[1] / "pickles"
SIDES = pytest.mark.parametrize("side", [5, pytest.param(30, marks=pytest.mark.large)])


@SIDES
@pytest.mark.parametrize("M", [None, trisolve.ic0, diagonal])
def test_a_matrix_may_lose_its_symmetry(device, side, M):
    S, b = solver(device, laplacian(side), M), patterns.numbers(side**2)
    solved(device, S, b)
    S.update(device.matrix(A := convection(side, 0.8)))
    assert_solves(A, solved(device, S, b), b)
    assert_solves(A.T, solved(device, S, b, "T"), b)


@SIDES
@pytest.mark.parametrize("M", [None, trisolve.ilu0])
def test_a_pattern_may_grow(device, side, M):
    G, eye, b = laplacian(side), sp.eye_array(side**2), patterns.numbers(2 * side**2)
    solved(device, S := solver(device, sp.block_diag([G, G], "csr"), M), b)
    S.update(device.matrix(A := sp.block_array([[G, 9 * eye], [-9 * eye, G]], format="csr")))
    assert_solves(A, solved(device, S, b), b)


@pytest.mark.parametrize("is_stored", [True, False])
def test_a_coupling_that_starts_at_zero_may_grow(is_stored):
    G, eye, b = laplacian(60), sp.eye_array(3600), patterns.numbers(7200)
    pattern, S = sp.block_array([[G, eye], [eye, G]], format="csr"), None
    coupling = sp.block_array([[None, eye], [-eye, None]], format="csr")
    for strength in 0, 1e-4, 1e-2, 1, 100:
        A = sp.csr_array(sp.block_diag([G, G]) + strength * coupling)
        if is_stored:
            A = sp.csr_array((A[pattern.nonzero()], pattern.indices, pattern.indptr))
        S = S or trisolve.LinearSolver(A)
        S.update(A)
        assert_solves(A, S.solve(b), b)
        assert S.report.steps < 300


@pytest.mark.parametrize("side", [10, 22])
def test_the_null_vector_that_a_stale_m_adds_is_not_blamed_on_the_next_matrix(side, seed):
    rng, A = np.random.default_rng(seed), laplacian(side)
    A.data = rng.random(A.nnz)
    S = trisolve.LinearSolver(A := A - sp.diags_array(A.sum(axis=1)))
    S.solve(A @ rng.normal(size=side**2))
    S.update(A := floating(side))
    assert_solves(A, S.solve(b := A @ rng.normal(size=side**2)), b)


def test_a_given_m_follows_the_matrix_to_complex_and_back():
    A, b = laplacian(12), patterns.numbers(144)
    S = trisolve.LinearSolver(A, trisolve.ilu0(A))
    for own in A + 9j * sp.diags_array(b), A:
        S.update(own)
        assert_solves(own, S.solve(b), b)
        assert S.M.dtype == own.dtype


def test_there_is_no_m_for_a_matrix_that_is_not_finite():
    assert trisolve.LinearSolver(np.nan * laplacian(3)).M is None


def life(matrices, side):
    """The steps and the recipes of each solve."""
    S, rng, found = trisolve.LinearSolver(matrices[0]), np.random.default_rng(0), []
    for before, A in zip([matrices[0], *matrices], matrices, strict=False):
        if A is not before:
            S.update(A)
        assert_solves(A, S.solve(b := rng.standard_normal(side**2)), b)
        found.append((S.report.steps, S.report.recipes))
    return found


def test_a_solver_that_is_used_often_gets_a_better_m():
    steps, recipes = zip(*life([laplacian(70)] * 120, 70), strict=True)
    assert steps[0] > 40
    assert steps[-1] == 1
    assert 3 <= sum(map(len, recipes)) <= 6
    assert "from_superlu" in [own for own in recipes if own][-1][-1]


def test_the_columns_of_a_block_count_from_the_start():
    S, B = trisolve.LinearSolver(A := laplacian(70)), patterns.numbers((4900, 100))
    assert_solves(A, S.solve(B), B)
    assert S.report.steps < 130


def test_where_neither_keeping_nor_refactorising_pays_they_are_seldom_tried():
    gradient, rng = sp.vstack(hard.differences(150, 2)), np.random.default_rng(0)
    coefficients = 10 ** rng.uniform(0, 2, (12, gradient.shape[0]))
    later = life([gradient.T @ sp.diags_array(own) @ gradient for own in coefficients], 150)[4:]
    fresh = min(steps for steps, _ in later)
    assert all(len(recipes) == 1 for _, recipes in later)
    assert sum(steps for steps, _ in later) < 1.3 * fresh * len(later)


def drifting(side, peclet, count):
    """As in a training loop: each coupling changes by a few percent, and A stays dominant."""
    couplings, rng = convection(side, peclet), np.random.default_rng(0)
    walls = sp.diags_array(couplings.sum(axis=1))
    couplings.setdiag(0)
    for _ in range(count):
        A = couplings.copy()
        A.data *= rng.uniform(0.95, 1.05, A.nnz)
        yield sp.csr_array(A - sp.diags_array(A.sum(axis=1)) + walls)


@pytest.mark.parametrize(("solves", "is_exact"), [(2, False), (30, True)])
def test_exact_factors_are_chosen_only_if_each_matrix_has_many_solves(solves, is_exact):
    S, b, recipes = None, patterns.numbers(150**2), []
    for A in drifting(150, 0.15, 60 // solves):
        (S := S or trisolve.LinearSolver(A)).update(A)
        for trans in "NT" * (solves // 2):
            S.solve(b, trans)
            recipes += S.report.recipes
    assert any("splu" in recipe for recipe in recipes) == is_exact
    assert len(recipes) <= 12


def test_it_goes_back_for_good_to_a_rung_that_has_proved_cheaper(monkeypatch):
    def no_better(subject, rung):
        """As dear as IC(0), and as weak as the diagonal."""
        weak = A.copy()
        weak.data[weak.data < 0] = 0
        return subject.given(trisolve.ic0(weak))

    monkeypatch.setattr("trisolve._ladder.choice.factors", no_better)
    S, b, recipes = None, patterns.numbers(20**3), []
    for A in (cases.poisson(20, 3) * (1 + time / 1000) for time in range(100)):
        (S := S or trisolve.LinearSolver(A)).update(A)
        S.solve(b)
        recipes.append(S.report.recipes)
    built = [recipe for own in recipes for recipe in own]
    assert any("trisolve.ic" in recipe for recipe in built)
    assert "diags_array" in built[-1]
    assert not any(recipes[70:])


def test_an_update_with_the_same_numbers_changes_nothing(device):
    A, b = convection(6, 0.5), patterns.numbers(36)
    S, twin = solver(device, A), solver(device, A)
    for _ in range(2):
        S.update(device.matrix(A.tocoo()))
        assert_array_equal(solved(device, S, b), solved(device, twin, b))
    assert S.__getstate__()["ladder"] == twin.__getstate__()["ladder"]
    A.data[-1] = np.nextafter(A.data[-1], 0)
    S.update(device.matrix(A))
    assert S.__getstate__()["A"]["data"][-1] == A.data[-1]


def test_it_comes_down_again_when_the_matrices_become_easy():
    waves = hard.helmholtz(80)
    found = life([waves + shift * sp.eye_array(6400) for shift in (0, 0.01, 50, 500)], 80)
    assert "splu" in found[0][1][-1]
    assert not any("splu" in recipe for _, recipes in found[2:] for recipe in recipes)


def test_m_is_kept_for_a_small_change_and_refactorised_for_a_large_one(device):
    A, b = laplacian(6), patterns.numbers(36)
    M = device.build(trisolve.ic0, A)
    expected = device.apply(M, b)
    solved(device, S := solver(device, A, M), b)
    S.update(device.matrix(near := sp.csr_array(A + 1e-3 * sp.eye_array(36))))
    assert_solves(near, solved(device, S, b), b)
    assert (S.M, S.report.recipes) == (M, [])
    S.update(device.matrix(far := sp.csr_array(A + sp.diags_array(np.logspace(0, 6, 36)))))
    assert_solves(far, solved(device, S, b), b)
    assert S.report.recipes == ["M.with_values(A)"]
    assert_array_equal(device.apply(S.M, b), device.apply(device.build(trisolve.ic0, far), b))
    assert_array_equal(device.apply(M, b), expected)


def test_a_slow_drift_costs_little_more_than_the_better_fixed_rule():
    """A refactorisation of so small a matrix takes as long as 40 steps."""
    G, b = laplacian(30), patterns.numbers(900)
    drift = sp.diags_array(np.random.default_rng(0).random(900) ** 8)
    S, costs = trisolve.LinearSolver(G, first := trisolve.ic0(G)), np.zeros(3)
    for A in (G + time**2 / 50 * drift for time in range(40)):
        S.update(A)
        kept, fresh = (trisolve.LinearSolver(A, M) for M in (first, trisolve.ic0(A)))
        steps = [(own.solve(b), own.report.steps)[1] for own in (S, kept, fresh)]
        costs += np.add(steps, [40 * len(S.report.recipes), 0, 40])
    assert costs[0] <= 1.1 * min(costs[1:])


def test_its_own_m_is_built_anew_when_the_matrix_turns_complex_or_indefinite():
    G, b = laplacian(12), patterns.numbers(144)
    S = trisolve.LinearSolver(G)
    for A in G, G - 3.1 * sp.eye_array(144), G + 1j * sp.eye_array(144), G.astype(np.float32):
        S.update(A)
        assert_solves(A, S.solve(b), b)
        assert S.dtype == A.dtype


def test_a_failed_solve_does_not_leave_the_old_m_in_place_for_good():
    A, b = floating(30) @ sp.diags_array(np.logspace(0, 2, 900)), patterns.numbers(900)
    solvers = [trisolve.LinearSolver(laplacian(30), maxiter=200) for _ in range(2)]
    for S in solvers:
        S.solve(b)
        S.update(A)
    with pytest.raises(trisolve.ConvergenceError):
        solvers[0].solve(b + 1)
    assert_array_equal(*(S.solve(b - b.mean()) for S in solvers))


def test_an_update_from_a_callback_counts_for_the_next_solve():
    A, b = laplacian(12), patterns.numbers(144)
    S, far = trisolve.LinearSolver(A, trisolve.ic0(A)), A + sp.diags_array(np.logspace(0, 6, 144))
    assert_solves(A, S.solve(b, callback=lambda _: S.update(far)), b)
    assert_solves(far, S.solve(b), b)
    assert S.report.recipes == ["M.with_values(A)"]


def test_a_transpose_follows_its_solver():
    transposed, b = (S := trisolve.LinearSolver(laplacian(4))).T, np.ones(16)
    S.update(A := convection(4, 0.5) * 1j)
    assert_solves(A.T, transposed @ b, b)
    assert transposed.dtype == complex


def test_a_matrix_that_is_refused_leaves_the_solver_as_it_was(device):
    x = solved(device, S := solver(device, laplacian(3)), np.ones(9))
    broken = laplacian(3)
    broken.indices[4] = 99
    for A in laplacian(4), broken:
        with pytest.raises(ValueError, match=r"shape|indices"):
            S.update(device.matrix(A))
    assert_array_equal(solved(device, S, np.ones(9)), x)


def in_use(name="cpu"):
    """The fixtures are this dictionary, as formats 8 to 10 wrote it. Never rewrite one."""
    G, b, found = laplacian(3), np.arange(9.0), {}
    found["new"] = trisolve.LinearSolver(G.astype(np.int8), storage="float16", device=name)
    found["own"] = trisolve.LinearSolver(G, rtol=1e-3, method="bicgstab", device=name)
    found["given"] = trisolve.LinearSolver(G, trisolve.ilu0(G, device=name), maxiter=50)
    found["diagonal"] = trisolve.LinearSolver(G * 1j, np.eye(9) / 4j, device=name)
    for key in "own", "given":
        found[key].solve(b)
        found[key].update(convection(3, 0.25))
    return found | {"adjoint": found["diagonal"].H}


def on_each_rung(name="cpu"):
    """Fixtures from format 9 on have these too. Each is named for the last M that it has built."""
    G, waves = laplacian(12), hard.helmholtz(12, 5)
    lives = {
        "diags_array": [G + 9 * sp.eye_array(144)],
        "-trisolve.ic(-A": [-laplacian(4)],
        "splu(A": [waves],
        "from_superlu": [waves] * 60,
    }
    found = {}
    for key, matrices in lives.items():
        storage = "float32" if "ic" in key else None  # It rules out the diagonal.
        found[key] = S = trisolve.LinearSolver(A := matrices[0], device=name, storage=storage)
        recipes = []
        for _ in matrices:
            S.solve(patterns.numbers(A.shape[0]))
            recipes += S.report.recipes
        assert name != "cpu" or key in recipes[-1]
        S.update(A + 1e-3 * sp.eye_array(A.shape[0]))
    return found


def behaviour(S):
    before, b = getattr(S, "report", None), np.arange(float(S.shape[0]))
    return S.dtype, before, (S @ b).tolist(), getattr(S, "report", None)


@pytest.mark.parametrize("clone", [lambda S: pickle.loads(pickle.dumps(S)), copy.deepcopy])
def test_a_copy_goes_on_as_the_original_does(device, clone):
    for S in in_use(device.name).values():
        assert behaviour(clone(S)) == behaviour(S)


@pytest.mark.large
def test_it_does_so_on_each_rung_and_to_look_at_m_changes_nothing(device):
    for S in on_each_rung(device.name).values():
        twin, b = pickle.loads(pickle.dumps(S)), patterns.numbers(S.shape[0])
        assert 0.01 < abs(b @ (S.M @ b)) / abs(b @ (copy.deepcopy(S) @ b)) < 100
        for _ in range(3):
            assert behaviour(twin) == behaviour(S)


@pytest.mark.parametrize("version", [8, 9, 10])
def test_stored_solvers_and_errors_open_whole(version):
    stored, error = pickle.loads((STORED / f"version_{version}_linear_solver.pickle").read_bytes())
    assert (stored["own"].report.method, stored["new"].report) == ("bicgstab", None)
    assert stored["own"].M.info["method"] == ("ic" if version == 8 else "ilu0")
    for name, S in (in_use() | (on_each_rung() if version > 8 else {})).items():
        found, expected = behaviour(stored[name]), behaviour(S)
        assert found[0] == expected[0]
        if name == "own" and version == 8:  # It goes on with the M that was chosen then.
            assert_solves(convection(3, 0.25), np.array(found[2]), np.arange(9.0), rtol=1e-3)
        else:
            assert found[3] is expected[3] is None or found[3].steps == expected[3].steps
            assert_allclose(found[2], expected[2], rtol=1e-8)  # SuperLU's bits vary with its BLAS.
    assert isinstance(error, np.linalg.LinAlgError)
    assert (error.x.tolist(), error.report.reason, error.report.notes) == ([0, 0], "not finite", ())
    assert str(pickle.loads(pickle.dumps(error))).startswith("b has a NaN")


def test_a_damaged_solver_is_refused():
    state = (S := in_use()["new"]).__getstate__()
    state["A"]["indices"] = state["A"]["indices"] + 5
    with pytest.raises(ValueError, match="damaged"):
        S.__setstate__(state)
