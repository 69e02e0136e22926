"""GPU plans are proved free of deadlock, and keep the figures that make them fast."""

from dataclasses import replace

import cases
import numpy as np
import patterns
import plans
import pytest
from oracle import assert_stable
from plan_graph import PlanError, checked_graph

from trisolve._backends.cuda.schedule import TILINGS


@pytest.mark.parametrize("tiling", TILINGS)
def test_a_random_triangle_has_a_sound_and_tight_plan(seed, tiling):
    rng = np.random.default_rng(seed)
    pattern, n = rng.choice(list(patterns.PATTERNS)), int(2 ** rng.uniform(0, 15))
    A = patterns.triangle(pattern, n, bool(rng.integers(2)), seed=seed)
    schedule, places, (values, diagonal) = plans.planned(A, tiling)
    checked_graph(schedule, places)
    assert np.count_nonzero(places >= 0) == np.count_nonzero(values) == A.nnz - n
    assert len(values) + len(diagonal) <= 1.3 * A.nnz


@pytest.mark.parametrize("columns", [1, 3, 9])
@pytest.mark.parametrize("pattern", ["grid", "ragged", "dense tail"])
@pytest.mark.parametrize("tiling", TILINGS)
def test_one_kernel_solves_under_either_tiling(cuda, tiling, pattern, columns):
    A, b = patterns.triangle(pattern, 1500), patterns.numbers((1500, columns))
    solver = plans.tiled_solver(A, tiling)
    assert solver.info["tiling"] == tiling
    assert_stable(A, cuda.apply(solver, b), b)


def test_the_checker_refuses_plans_that_could_hang():
    schedule, places, _ = plans.planned(patterns.triangle("grid", 2000))
    for place in len(schedule.rows) - 1, 1:  # A later tile, and the entry's own slice.
        with pytest.raises(PlanError, match="waits only for earlier"):
            checked_graph(schedule, np.r_[place, places[1:]])
    with pytest.raises(PlanError, match="one place"):
        checked_graph(replace(schedule, rows=np.r_[1, schedule.rows[1:]]), places)


@pytest.mark.parametrize(
    ("build", "levels_per_hop"),
    [
        (lambda: cases.grid(300, 2), 4),
        (lambda: cases.lu_factor(100, "L"), 4),
        (lambda: cases.lu_factor(100, "U"), 4),
        (lambda: cases.bidiagonal(100_000), 256),
    ],
)
def test_a_deep_factor_keeps_its_critical_path_in_shared_memory(build, levels_per_hop):
    figures = plans.figures(build())
    assert 0 < figures["global hops"] <= figures["levels"] / levels_per_hop
    assert max(figures["bytes / CSR, float64"], figures["float16"]) <= 1.5


def test_a_wide_factor_keeps_its_parallelism():
    figures = plans.figures(cases.red_black(300))
    assert (figures["tiling"], figures["global hops"]) == ("levels", 1)
    assert figures["MB on a path"] < figures["MB in all"] / 50
