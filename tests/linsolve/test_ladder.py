"""With no M, ``linsolve`` solves any system that has a solution, and builds only what pays."""

import gc
import logging
import subprocess
import sys
from functools import partial
from unittest.mock import Mock

import cases
import hard_problems as hard
import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from general import assert_solves, convection, floating, laplacian, solved, solver
from krylov import in_units
from numpy.testing import assert_array_equal
from scipy.sparse.csgraph import laplacian as of_graph

import trisolve
from trisolve._ladder import choice, direct, offers, upkeep
from trisolve._solve.reading import Source

pytestmark = pytest.mark.filterwarnings("error")


def plus(A, shift):
    return sp.csr_array(A + shift * sp.eye_array(A.shape[0]))


def free(*sides):
    lines = [cases.poisson(side, 1) for side in sides]
    return sp.csr_array(of_graph(abs(sp.kronsum(*lines) if sides[1:] else lines[0])))


def with_unused_nodes(A):
    spread = sp.eye_array(2 * A.shape[0], format="csr")[:, ::2]
    return sp.csr_array(spread @ A @ spread.T)


def periodic(side, peclet):
    ahead = sp.eye_array(side, k=1) + sp.eye_array(side, k=1 - side)
    line = (2 + peclet) * sp.eye_array(side) - (1 + peclet) * ahead - ahead.T
    return sp.kronsum(line, line)


def report_of(A, b=None, **keywords):
    b = cases.right_hand_side(A) if b is None else b
    x = (S := trisolve.LinearSolver(A, **keywords)).solve(b)
    assert np.linalg.norm(b - A @ x) <= 1e-8 * np.linalg.norm(b)
    return S.report


# The matrix, a part of the last recipe, and a ceiling on the steps.
CASES = {
    "a short time step": (lambda: plus(laplacian(150), 2), "diags_array", 25),
    "a scale-free graph": (lambda: hard.scale_free(20_000), "diags_array", 80),
    "a plane grid": (lambda: laplacian(200), "modified", 130),
    "its negative": (lambda: -laplacian(200), "-trisolve.ic(-A", 130),
    "a free chain": (lambda: free(20_000), "shift=1e-10", 50),
    "a free strip": (lambda: free(4, 10_000), "shift=1e-10", 300),
    "unused nodes": (lambda: with_unused_nodes(-laplacian(200)), "-trisolve.ic", 300),
    "a few negative eigenvalues": (lambda: plus(laplacian(200), -9 * (np.pi / 201) ** 2), "", 400),
    "a fast flow": (lambda: convection(150, 5), "ilu(A, drop", 100),
    "an upwind flow": (lambda: convection(150, 0.2), "modified", 130),
    "a periodic flow": (lambda: plus(periodic(300, 3), 1e-3), "drop=0.003)", 100),
    "a Markov chain": (lambda: hard.queues(150), "ilu(A, drop", 200),
    "waves": (lambda: hard.helmholtz(90), "splu", 80),
    "damped waves": (lambda: plus(hard.helmholtz(90), 1e-3j), "splu", 200),
    "a saddle point": (lambda: hard.saddle_point(14), "ilu(A)", 100),
    "optimal control": (lambda: hard.optimal_control(50), "", 200),
    "shuffled rows": (lambda: laplacian(70)[np.random.default_rng(0).permutation(4900)], "", 200),
    "unstable pivots": (lambda: sp.csr_array((laplacian(52) @ laplacian(52) != 0) * 1.0), "", 400),
    "a random graph": (
        lambda: plus(sp.random_array((3000,) * 2, density=1e-3, rng=0), 0.1),
        "",
        400,
    ),
    "mixed units": (lambda: in_units(convection(70, 0.5), True, True, 4), "", 400),
}


@pytest.mark.parametrize("name", CASES)
def test_it_ends_on_a_rung_that_suits(name):
    build, recipe, most = CASES[name]
    report = report_of(build())
    assert recipe in report.recipes[-1]
    assert len(report.recipes) <= 4
    assert report.steps <= most


@pytest.mark.parametrize("scale", [1e-150, 1, 1e150])
def test_large_modified_factors_are_stored_in_single_precision_unless_a_is_singular(scale):
    A, b = laplacian(230), patterns.numbers(230**2)
    S = trisolve.LinearSolver(scale * A)
    assert_solves(A, S.solve(b) * scale, b)
    assert "storage='float32'" in S.report.recipes[-1]
    assert "storage" not in report_of(scale * free(230, 230), b - b.mean()).recipes[-1]


def test_a_matrix_with_no_entries_solves_only_zero(device):
    S = solver(device, sp.csr_array((8, 8)))
    assert not solved(device, S, np.zeros(8)).any()
    with pytest.raises(trisolve.ConvergenceError, match="singular"):
        solved(device, S, np.ones(8))


def test_curl_curl_gets_no_dear_factors():
    """The curl is that of a staggered grid in three dimensions."""
    edge, same = sp.eye_array(21, 20) - sp.eye_array(21, 20, k=-1), sp.eye_array

    def along(axis, component):
        sizes = [20 + (k == component) for k in range(3)]
        first, second, third = (edge if k == axis else same(sizes[k]) for k in range(3))
        return sp.kron(first, sp.kron(second, third))

    blocks = [[None] * 3 for _ in range(3)]
    for row, (i, j) in enumerate([(0, 1), (1, 2), (2, 0)]):
        blocks[row][i], blocks[row][j] = along(j, i), -along(i, j)
    curl = sp.block_array(blocks)
    recipes = report_of(plus(curl.T @ curl, 1 / 400)).recipes
    assert len(recipes) <= 2
    assert not any(dear in recipes[-1] for dear in ("amd", "splu"))


def test_a_negative_definite_matrix_takes_the_steps_of_its_negative():
    A, b = hard.random_diffusion(120, 3), patterns.numbers(120**2)
    S, negated = trisolve.LinearSolver(A), trisolve.LinearSolver(-A)
    for _ in range(2):
        assert_array_equal(negated.solve(-b), S.solve(b))
        assert (negated.report.method, negated.report.steps) == ("cg", S.report.steps)
        assert_array_equal(negated.M @ b, -(S.M @ b))
        A = A + sp.diags_array(np.logspace(0, 4, len(b)))
        S.update(A), negated.update(-A)


def test_the_negated_laplacian_of_a_path_gives_no_warning(device, seed):
    weights = np.random.default_rng(seed).uniform(0.1, 1, 4)
    A = -sp.csr_array(of_graph(sp.diags_array([weights] * 2, offsets=[-1, 1])))
    assert_solves(A, solved(device, solver(device, A), b := np.arange(5) - 2.0), b)


@pytest.mark.parametrize("name", ["a plane grid", "a fast flow", "shuffled rows", "waves"])
def test_a_climb_leaves_no_cycle_to_hold_its_arrays(name):
    b = cases.right_hand_side(A := CASES[name][0]())
    for call in partial(trisolve.linsolve, A, b), partial(trisolve.preconditioner, A):
        call()
        gc.collect()
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            call()
            gc.collect()
            assert not [own for own in gc.garbage if type(own).__module__.startswith("trisolve")]
        finally:
            gc.set_debug(0)
            gc.garbage.clear()


def test_progress_carries_over_from_rung_to_rung():
    report = report_of(laplacian(200))
    left_at = int(report.notes[0].split("at step ")[1].split(",")[0])
    assert report.history[left_at] < 10 * report.history[left_at - 1] < 0.1


def test_the_report_and_the_log_say_what_was_tried_and_why(caplog):
    with caplog.at_level(logging.DEBUG, "trisolve.solve"):
        report = report_of(hard.helmholtz(90))
    assert report.notes[0].startswith("the diagonal was left at step")
    assert report.notes[-1] == f"splu finished at step {report.steps}"
    assert set(report.notes) < set(caplog.messages)
    assert {record.levelno for record in caplog.records} == {logging.DEBUG}


@pytest.mark.parametrize("is_given", [False, True])
def test_a_long_solve_shows_its_progress(caplog, monkeypatch, is_given):
    monkeypatch.setattr("trisolve._ladder.choice._LONG", 1e6)
    monkeypatch.setattr("trisolve._ladder.climb._SILENCE", 2e6)
    A = laplacian(150)
    with caplog.at_level(logging.INFO, "trisolve.solve"):
        report_of(A, M=trisolve.ic0(A) if is_given else None)
    lines = [text for text in caplog.messages if text.startswith("step ")]
    assert len(lines) >= 3
    assert "steps to go" in lines[-1]


def test_splu_is_not_called_past_the_bounds_and_the_error_says_so(monkeypatch):
    monkeypatch.setattr(upkeep, "BOUNDS", upkeep.BOUNDS._replace(fill=4, fill_floor=0))
    monkeypatch.setattr(direct, "splu", Mock(side_effect=AssertionError))
    A = hard.helmholtz(120, 8)
    with pytest.raises(trisolve.ConvergenceError, match="splu would pass the bounds") as caught:
        trisolve.linsolve(A, np.ones(120**2), maxiter=400)
    assert caught.value.report.steps == 400


def test_a_system_with_no_m_within_the_bounds_says_what_to_pass(monkeypatch):
    monkeypatch.setattr(upkeep, "BOUNDS", upkeep.BOUNDS._replace(fill=0, fill_floor=0))
    A = sp.csr_array(laplacian(70)[::-1])
    with pytest.raises(trisolve.ConvergenceError, match=r"pass one, such as trisolve.from_superlu"):
        trisolve.linsolve(A, b := np.ones(4900))
    assert_solves(A, trisolve.linsolve(A, b, trisolve.from_superlu(sp.linalg.splu(A.tocsc()))), b)


@pytest.mark.parametrize("name", ["waves", "optimal control", "shuffled rows"])
def test_the_fill_of_splu_is_as_forecast(name, monkeypatch):
    forecasts, size = {}, choice.size_of
    monkeypatch.setattr(
        choice, "size_of", lambda A, rung: forecasts.setdefault(rung, size(A, rung))
    )
    monkeypatch.setattr(choice, "factors", Mock(side_effect=OverflowError))
    S = trisolve.LinearSolver(A := CASES[name][0]())
    S.solve(patterns.numbers(A.shape[0]))
    assert S.M.info["method"] == "from_superlu"
    entries = forecasts[max(forecasts)].entries
    assert entries / 4 < S.M.L.nnz + S.M.U.nnz < 1.1 * entries


def test_a_b_that_is_out_of_balance_is_refused_before_anything_is_built():
    with pytest.raises(trisolve.ConvergenceError, match="take off its mean") as caught:
        trisolve.linsolve(floating(200), patterns.numbers(40_000) + 1)
    assert len(caught.value.report.recipes) == 1


@pytest.mark.parametrize("maxiter", [1, 7, 30])
def test_maxiter_counts_the_steps_on_all_rungs(maxiter):
    with pytest.raises(trisolve.ConvergenceError, match="larger maxiter") as caught:
        trisolve.linsolve(cases.poisson(40, 3), np.ones(64_000), maxiter=maxiter, rtol=1e-13)
    assert caught.value.report.steps == maxiter


@pytest.mark.parametrize("trans", "NTH")
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
def test_exact_factors_serve_every_kind_of_b(device, dtype, trans):
    A = sp.csr_array(convection(5, 3)[::-1].astype(dtype) * (1j if dtype[0] == "c" else 1))
    S, b = solver(device, A), patterns.numbers(25, is_complex=True)
    assert_solves({"N": A, "T": A.T, "H": A.conj().T}[trans], solved(device, S, b, trans), b)
    assert S.report.recipes == ["splu(A)"]


SINGULAR = """
import numpy as np, scipy.sparse as sp, trisolve
rng, solved = np.random.default_rng(0), 0
for _ in range(300):
    n = rng.integers(2, 120)
    A = sp.csr_array(rng.integers(-1, 2, (n, n)) * (rng.random((n, n)) < rng.uniform(2, 8) / n))
    b = A @ rng.integers(1, 5, n)
    try:
        x = trisolve.linsolve(A, b)
    except trisolve.ConvergenceError:
        continue
    assert np.linalg.norm(b - A @ x) <= 1e-8 * np.linalg.norm(b)
    solved += 1
print(solved)
"""


def test_singular_patterns_that_crash_superlu_are_solved():
    done = subprocess.run([sys.executable, "-c", SINGULAR], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "300\n", "")


@pytest.mark.parametrize(
    ("A", "recipe"),
    [
        (laplacian(40), "ic(A, ordering='blocks', modified=0.97"),
        (cases.poisson(12, 3), "ic(A, modified=0.97"),
        (cases.convection(12), "ilu(A, modified=0.97"),
        (cases.mesh(600, 2, ordered=False), "ic(A, ordering='multicolor', device"),
    ],
    ids=["plane", "cube", "flow", "mesh"],
)
def test_on_a_gpu_the_first_rungs_do_not_use_the_host(cuda, A, recipe, monkeypatch):
    """The prices are those of a large matrix, for which the host is far away."""
    prices = offers.GPU._replace(step=0, level=0, build=0, no_fill=0.01)
    monkeypatch.setattr(offers, "GPU", prices)
    monkeypatch.setattr(Source, "to_scipy", Mock(side_effect=AssertionError))
    S, b = solver(cuda, A, rtol=1e-3), patterns.numbers(A.shape[0])
    assert_solves(A, solved(cuda, S, b), b, rtol=1e-3)
    # A colouring of single rows saves too few steps for one solve.
    assert ("diags_array" if "multicolor" in recipe else recipe) in S.report.recipes[-1]
    assert recipe in trisolve.preconditioner(cuda.matrix(A)).info["recipe"]
