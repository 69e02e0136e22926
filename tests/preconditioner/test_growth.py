"""The matching and minimum degree take nearly linear work, which counts toward the bound.

Each ceiling is in products for each of A's entries, and holds at one size and at ten times that.
It is about one and a half times the most that its cases take.
"""

from contextlib import suppress

import growing
import numpy as np
import pytest
import scipy.sparse as sp
from krylov import steps
from numpy.linalg import LinAlgError

import trisolve
from trisolve._factor import matching, orderings, prepared
from trisolve._factor.budget import Budget, OverBudgetError
from trisolve._factor.faults import FactorError
from trisolve._factor.multigrid import Multigrid
from trisolve._factor.recipe import Recipe
from trisolve._ladder import subject, trial
from trisolve._solve.reading import Source

SIZES = [10_000, pytest.param(100_000, marks=pytest.mark.slow)]


def source_of(A):
    return Source(A.data, A.indices, A.indptr, A.dtype)


@pytest.fixture
def budgets(monkeypatch):
    """All that the ladder makes."""
    made = []
    monkeypatch.setattr(subject, "Budget", lambda *sizes: made.append(Budget(*sizes)) or made[-1])
    return made


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize(
    ("build", "ceiling"),
    [
        pytest.param(build, ceiling, id=name)
        for kind, ceiling in [(growing.FLOWS, 2000), (growing.TIES, 250), (growing.DENSE, 200)]
        for name, build in kind.items()
    ],
)
def test_the_matching_is_nearly_linear(build, ceiling, n):
    A = build(n)
    matching.match(source_of(A), budget := Budget())
    assert A.nnz < budget.spent < ceiling * A.nnz


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize("dimensions", [2, 3])
def test_a_flow_without_vortices_is_matched_at_once_and_gets_stable_factors(dimensions, n):
    A = growing.flow(n, dimensions=dimensions)
    matching.match(source_of(A), budget := Budget())
    assert budget.spent < 400 * A.nnz
    assert steps(A, trisolve.ilu(A, drop=0.01, matching=True)) < 30


@pytest.mark.parametrize("n", [20_000, pytest.param(200_000, marks=pytest.mark.slow)])
def test_factors_that_run_away_after_a_matching_are_given_up(n):
    """They would fill the band, in n^2 products. It is noticed within 1e9 of those."""
    A, recipe, budget = (
        growing.lopsided_flow(n),
        Recipe("ilu", drop=0.01, matching=True),
        Budget(10**9),
    )
    with pytest.raises(FactorError, match="entries grow"):
        prepared.Prepared(source_of(A), recipe, budget).by_size(recipe, None, budget)
    assert budget.spent < 2000 * A.nnz


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize("name", growing.DENSE)
def test_a_choice_is_linear_with_dense_rows(name, n, budgets):
    A = growing.DENSE[name](n)
    trisolve.preconditioner(A)
    trisolve.linsolve(A, A @ np.ones(A.shape[0]))
    assert 0 < sum(budget.spent for budget in budgets) < 400 * A.nnz


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize("name", [name for name in growing.GRAPHS if "hubs" in name])
def test_minimum_degree_is_nearly_linear_with_hubs(name, n):
    A = growing.GRAPHS[name](n)
    orderings.by_minimum_degree(orderings.pattern_of(A), budget := Budget())
    assert A.nnz < budget.spent < 250 * A.nnz


@pytest.mark.parametrize("n", SIZES)
def test_minimum_degree_stops_at_its_bound_in_a_core_that_fills_in(n, monkeypatch):
    """It passes the bound by the last pivot, which reads no list more than once."""
    monkeypatch.setattr(orderings, "AMD_WORK_RATIO", 100)
    monkeypatch.setattr(orderings, "AMD_WORK_FLOOR", 0)
    A = growing.scale_free(n, 5)
    order = orderings.by_minimum_degree(orderings.pattern_of(A), budget := Budget()).order
    assert 100 * A.nnz <= budget.spent < 110 * A.nnz
    assert np.array_equal(np.sort(order), np.arange(n))


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize("parts", [1, 3])
def test_ten_steps_of_multigrid_find_a_slope_of_any_length(parts, n):
    grid = abs(growing.flow(n // parts, 0.0))
    graph = sp.block_diag([grid - sp.diags_array(grid.diagonal())] * parts + [[[0]]], "csr")
    graph.eliminate_zeros()
    slope = np.arange(graph.shape[0]) // grid.shape[0] ** 0.5
    laplacian = sp.diags_array(graph.sum(axis=1)) - graph
    error = Multigrid(graph, budget := Budget()).solve(laplacian @ slope, 10) - slope
    assert error @ laplacian @ error < 1e-4 * (slope @ laplacian @ slope)
    assert budget.spent < 600 * graph.nnz


@pytest.mark.parametrize(
    ("step", "A"),
    [
        (lambda A, budget: matching.match(source_of(A), budget), growing.flow(10_000, noise=0.5)),
        (
            lambda A, budget: orderings.by_minimum_degree(orderings.pattern_of(A), budget),
            growing.scale_free(10_000, 5),
        ),
    ],
    ids=["matching", "minimum degree"],
)
def test_a_step_ends_with_its_budget(step, A):
    with pytest.raises(OverBudgetError):
        step(A, budget := Budget(products=50 * A.nnz))
    assert budget.products < budget.spent < 1.1 * budget.products


def bound_work(monkeypatch, ratio):
    bounds = trial.BOUNDS._replace(work=ratio, work_floor=0)
    monkeypatch.setattr("trisolve._calls.builders.BOUNDS", bounds)


@pytest.mark.parametrize("ratio", [30, 100, 300, 1000])
def test_the_matching_and_the_ordering_count_toward_the_bound(ratio, budgets, monkeypatch):
    """A try may pass its share by the products between two looks at its budget."""
    A = growing.shuffled(growing.flow(10_000, noise=0.5))
    bound_work(monkeypatch, ratio)
    with suppress(LinAlgError):
        trisolve.preconditioner(A)
    assert any(budget.spent > budget.products for budget in budgets)
    assert ratio * A.nnz / 2 < sum(budget.spent for budget in budgets) < 1.25 * ratio * A.nnz


def test_a_matching_that_the_bound_ends_raises_nothing_new(monkeypatch, recwarn, budgets):
    bound_work(monkeypatch, 1)
    with suppress(LinAlgError):
        trisolve.preconditioner(growing.shuffled(growing.flow(2500)))
    assert any(budget.spent > budget.products and not budget.entries for budget in budgets)
