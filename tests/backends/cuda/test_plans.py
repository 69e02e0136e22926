"""GPU plans are proved free of deadlock, and keep the counts that make them fast.

The limits on counts, bytes and modelled time are the planner's design limits, not derived bounds.
"""

import json
from functools import partial, reduce
from itertools import pairwise

import cases
import cost_model
import numpy as np
import patterns
import plans
import pytest
import report
import scipy.sparse as sp
from direct_steps import serial_steps
from numpy.testing import assert_array_equal
from plan_checker import PlanError, checked_graph, rows_by_place
from plan_graph import cache_lines, counts
from plan_model import modelled_time

import trisolve
from trisolve._backends.cuda.planner import choose
from trisolve._backends.cuda.planner.cost import FITTED, PROCESSORS, TIE
from trisolve._backends.cuda.planner.encode import lay_out
from trisolve._backends.cuda.planner.host import HOST_PASSES
from trisolve._backends.cuda.planner.layout import (
    CHAIN,
    ENTRY,
    GROUP_COLUMNS,
    SOLVE,
    SUM,
    THREADS,
    Arrays,
)
from trisolve._backends.cuda.team import Team


def rebuilt(arrays, values):
    """The matrix that a plan holds, by the description of the layout."""
    arrays = arrays._replace(rows=rows_by_place(arrays))
    diagonal = values[arrays.tiles[-1, -1] :]
    entries = [(row, row, value) for row, value in zip(arrays.rows, diagonal, strict=True)]
    for (place, _, entry, value), (end, _, last_entry, _) in pairwise(arrays.tiles):
        link, begin = value + last_entry - entry, 0
        for at in range(place, end):
            row, needs = arrays.rows[at], int(arrays.links[at]) if len(arrays.links) else 0
            for nth in range(begin, begin := arrays.ends[at]):
                entries.append((row, arrays.rows[arrays.places[entry + nth]], values[value + nth]))
            for bit in (bit for bit in range(32) if needs >> bit & 1):
                entries.append((row, arrays.rows[at - needs.bit_length() + bit], values[link]))
                link += 1
    rows, columns, data = zip(*entries, strict=True)
    return sp.csr_array((data, (rows, columns)))


@pytest.mark.parametrize("grouped", [False, True])
def test_every_candidate_is_sound_and_holds_the_matrix(seed, grouped):
    columns = GROUP_COLUMNS[1 + seed % 4] if grouped else 1
    rng = np.random.default_rng(seed)
    pattern, n = rng.choice(list(patterns.PATTERNS)), int(2 ** rng.uniform(0, 15))
    A = patterns.triangle(pattern, n, bool(rng.integers(2)), seed=seed)
    for candidate in *plans.candidates(A, columns), plans.shallow(A, columns):
        _, arrays, values = plans.planned(A, candidate)
        checked_graph(arrays, columns)
        assert len(values) == A.nnz
        assert (rebuilt(arrays, values) != A).nnz == 0


def test_every_candidate_in_reverse_is_sound_and_holds_the_transpose(seed, monkeypatch):
    monkeypatch.setattr(choose, "REVERSAL_SLACK", np.inf)
    rng = np.random.default_rng(seed)
    pattern, n = rng.choice(list(patterns.PATTERNS)), int(2 ** rng.uniform(0, 14))
    A = patterns.triangle(pattern, n, bool(rng.integers(2)), seed=seed)
    for candidate in *plans.candidates(A), plans.shallow(A):
        transpose, offsets = candidate.graph.sparsity.transposed()
        own = choose.reversed_candidate(candidate, transpose)
        arrays, sources = lay_out(own.graph, own.cut)
        checked_graph(arrays, 1)
        assert (rebuilt(arrays, cases.tidy(A).data[offsets][sources]) != A.T).nnz == 0


@pytest.mark.parametrize("pattern", patterns.PATTERNS)
def test_the_model_finds_a_plan_in_reverse_nearly_as_fast_as_a_new_one(pattern):
    chosen = plans.planner(patterns.triangle(pattern, 20_000))(1)
    transpose = chosen.graph.sparsity.transposed()[0]
    new = choose.choose(transpose, 1, HOST_PASSES)
    own = choose.reversed_candidate(chosen, transpose) or new
    assert own.time + chosen.time <= choose.REVERSAL_SLACK * (new.time + chosen.time)


def step(first, rows, kind=SOLVE, link=0):
    return first | (rows - 1) << 10 | kind << 18 | link << 20


def by_hand(**changes):
    """Rows 0 and 1 in a tile each. In a third, the chain 2, 3, 4, whose rows 2 and 4 need row 1."""
    fields = {
        "tiles": [[0, 0, 0, 0], [1, 1, 0, 0], [2, 2, 1, 1], [5, 4, 3, 5]],
        "steps": [step(0, 1), step(0, 1), step(0, 3, SUM), step(0, 3, CHAIN)],
        "rows": range(5),
        "slots": [0, 0, 0, 1, 2],
        "ends": [0, 1, 1, 1, 2],
        "links": [0, 0, 0, 0b1, 0b10],
        "places": [0, 1, 1],
    }
    return Arrays(**{name: np.array(value) for name, value in (fields | changes).items()})


def test_the_counts_of_a_plan_that_is_written_by_hand():
    assert counts(checked_graph(by_hand())) == {"global_hops": 2, "waits": 3, "serial_loads": 0}


@pytest.mark.parametrize(("rows", "loads"), [(16, 0), (17, 1), (33, 2)])
def test_a_warps_second_step_is_a_serial_load(rows, loads):
    tiles, steps = [[0] * 4, [rows, rows, rows - 1, rows - 1]], [step(r, 1) for r in range(rows)]
    every = np.arange(rows)
    line = by_hand(
        tiles=tiles, steps=steps, rows=every, slots=every, ends=every, links=[], places=every[:-1]
    )
    assert_array_equal(list(counts(checked_graph(line)).values()), [0, rows - 1, loads])


@pytest.mark.parametrize(
    ("changes", "claim"),
    [
        ({"places": [4, 1, 1]}, "waits only for earlier"),
        ({"places": [1, 1, 1]}, "waits only for earlier"),
        ({"places": [0, 1, 2]}, "waits only for earlier"),
        ({"rows": [0, 1, 2, 3, 3]}, "one place"),
        ({"slots": [0, 0, 0, 1, 1]}, "one row"),
        ({"slots": [1, 0, 0, 1, 2]}, "in its tile"),
        ({"links": [0, 0, 0b1, 0, 0b1]}, "links stay in their step"),
        ({"links": [0, 0, 0, 0, 0b11]}, "follow each other"),
        ({"links": [0, 0, 0, 0b1, 0b11]}, "each link has one value"),
        ({"steps": [step(0, 1), step(0, 1), step(0, 2, SUM), step(0, 3, CHAIN)]}, "one sum"),
        ({"steps": [step(0, 1), step(0, 1), step(0, 3, CHAIN), step(0, 3, SUM)]}, "follows its"),
        ({"steps": [step(0, 1), step(0, 1), step(0, 3, SUM), step(0, 3, CHAIN, 1)]}, "its links"),
    ],
)
def test_the_checker_refuses_a_plan_that_could_hang_or_go_wrong(changes, claim):
    with pytest.raises(PlanError, match=claim):
        checked_graph(by_hand(**changes))


def test_the_checker_refuses_chains_in_a_plan_for_blocks():
    with pytest.raises(PlanError, match="each kind of step"):
        checked_graph(by_hand(), columns=8)


@pytest.mark.parametrize("places", [[0, 2], [0, 1]])
def test_the_checker_refuses_a_shallow_plan_that_could_hang(places):
    fields = {"tiles": [[0] * 4, [3, 0, 2, 2]], "steps": [], "rows": range(3), "slots": []}
    checked_graph(by_hand(**fields, ends=[0, 1, 2], places=[0, 1]))
    with pytest.raises(PlanError, match="waits only for earlier"):
        checked_graph(by_hand(**fields, ends=[0, 2, 2], places=places))


def proved_figures(A):
    checked_graph(plans.planned(A)[1])
    return plans.figures(A)


def brick(sides, box):
    """The lower triangle of a 7-point or 27-point stencil."""
    lines = [sp.diags_array([1.0, 3, 1], offsets=[-1, 0, 1], shape=(s, s)) for s in sides]
    whole = reduce(partial(sp.kron if box else sp.kronsum, format="csr"), lines)
    whole.eliminate_zeros()
    return sp.tril(whole, format="csr")


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize(
    ("sides", "box", "hops"),
    [((60, 60, 60), False, 0.4), ((150, 23, 71), False, 0.4), ((31, 70, 45), True, 0.3)],
)
def test_a_3d_grid_keeps_its_critical_path_in_shared_memory(sides, box, hops, upper):
    A = brick(sides, box)
    figures = proved_figures(cases.tidy(A.T if upper else A))
    assert figures["tiling"].startswith("boxes")
    assert figures["global_hops"] <= hops * figures["levels"]
    assert figures["serial_loads"] <= 0.35 * figures["levels"]
    assert figures["serial_loads_8"] <= figures["levels"]


def test_a_warp_reads_b_in_few_cache_lines_on_a_3d_grid():
    arrays = plans.planned(cases.grid(100, 3))[1]
    assert cache_lines(arrays) <= 8 < cache_lines(arrays._replace(rows=rows_by_place(arrays)))


@pytest.mark.parametrize(
    ("build", "hops", "waits"),
    [
        (lambda: cases.grid(300, 2), 1 / 4, 1),
        (lambda: cases.lu_factor(100, "L"), 1 / 4, 0.15),
        (lambda: cases.lu_factor(100, "U"), 1 / 4, 0.15),
        (lambda: cases.bidiagonal(100_000), 1 / 256, 0.15),
        (lambda: patterns.triangle("nodes", 50_000), 1 / 4, 0.5),
    ],
)
def test_a_deep_factor_has_few_hops_and_waits(build, hops, waits):
    figures = proved_figures(build())
    assert 0 < figures["global_hops"] <= hops * figures["levels"]
    assert figures["waits"] <= waits * figures["levels"]
    assert max(figures["bytes / CSR, float64"], figures["float16"]) <= 1.5


@pytest.mark.parametrize("pattern", ["cube", "nodes", "random", "band"])
def test_the_estimate_from_runs_is_near_the_model_of_every_entry(pattern):
    A = patterns.triangle(pattern, 30_000)
    for candidate in plans.candidates(A):
        assert 0.9 < candidate.time / modelled_time(candidate, plans.planned(A, candidate)[1]) < 1.2


def test_in_a_huge_triangle_a_row_of_unknown_length_starts_a_tile(monkeypatch):
    n, long = 40_000, 4
    rows, columns = np.repeat(np.arange(n - long, n), n - long), np.tile(np.arange(n - long), long)
    A = cases.tidy(sp.coo_array((np.ones(len(rows)), (rows, columns)), (n, n)) + sp.eye_array(n))
    usual = len(plans.planned(A)[1].tiles)
    monkeypatch.setattr(choose, "TILE_ENTRIES", n)
    checked_graph(arrays := plans.planned(A)[1])
    assert len(arrays.tiles) > usual
    assert np.diff(arrays.tiles[:, ENTRY]).max() < n


@pytest.mark.parametrize("columns", [1, 8])
@pytest.mark.parametrize("grid", [(300, 2), (41, 3)])
def test_a_coloured_grid_gets_a_shallow_plan_and_no_tiling_is_tried(grid, columns, monkeypatch):
    A = cases.poisson(*grid)
    order = np.argsort(trisolve.ssor(A, ordering="multicolor").perm_c)
    monkeypatch.delattr(type(HOST_PASSES), "runs")
    for triangle in sp.tril, sp.triu:
        candidate = plans.planner(cases.tidy(triangle(A[order][:, order])))(columns)
        assert candidate.tiling == "shallow"
        assert candidate.estimate.blocks * THREADS >= A.shape[0] * columns


def test_a_shallow_triangle_with_a_dense_row_keeps_its_tiles():
    """A lane of a shallow plan would take that row alone."""
    assert plans.planned(patterns.triangle("arrow", 30_000))[0].tiling != "shallow"


def test_a_deep_mesh_gets_fewer_hops_from_ribbons_than_from_bands():
    A = cases.tidy(sp.tril(cases.mesh(30_000, 3)))
    hops = {own.tiling: plans.counts(own)["global_hops"] for own in plans.candidates(A)}
    assert hops["ribbons, whole"] < 0.8 * hops["bands, whole"]


@pytest.mark.slow
def test_the_fitted_model_is_within_a_quarter_of_each_recorded_time():
    results = json.loads((report.RESULTS / "gpu.json").read_text())
    rows = cost_model.rows(cost_model.recorded(results, None), FITTED)
    ratios = [row["predicted / measured"] for row in rows if row["case"] != cost_model.SCATTERED]
    assert len(ratios) >= 50
    assert 0.75 <= min(ratios) <= max(ratios) <= 1.25


@pytest.mark.slow
def test_the_planner_chooses_what_was_the_fastest_on_a_gpu():
    """Among the tilings that were timed for one group."""
    for case in json.loads((report.RESULTS / "gpu.json").read_text())["cases"]:
        records = [record for key, record in case.items() if key.startswith("candidate ")]
        for k in 1, 8:
            times = {r["tiling"]: r["ms"] for r in records if r["k"] == r["columns at a time"] == k}
            if len(times) > 1 and case["name"] in cases.generated():
                chosen = plans.planner(cases.triangle(case["name"], None))(k).tiling
                assert chosen not in times or times[chosen] <= TIE * min(times.values())


def test_blocks_share_processors_for_bulk_but_not_beside_a_long_chain():
    chain, bulk = cases.chain_behind(100_000, 300_000), cases.random_triangle(10**6)
    assert (
        plans.planner(chain)(1).estimate.blocks
        <= PROCESSORS
        < plans.planner(bulk)(1).estimate.blocks
    )


def test_a_few_columns_take_one_pass_where_their_bulk_sets_the_time():
    wide, deep = plans.planner(cases.red_black(700)), plans.planner(cases.grid(100, 2))
    assert [plans.passes(wide, k) for k in (2, 3, 4)] == [1, 1, 1]
    assert [plans.passes(deep, k) for k in (2, 3, 4)] == [None] * 3
    assert choose.for_columns(deep, 4) is deep(1)
    assert deep.cache_info().currsize == 1  # Nothing else was planned.


def test_a_large_batch_of_trees_fills_its_warps():
    few, many = (plans.batch_figures(cases.river(256), items) for items in (16, 256))
    assert few["items at a time"] == 1
    assert few["lanes at work, of 32"] < 4 < 24 <= many["lanes at work, of 32"]


@pytest.mark.parametrize(("tile_rows", "blocks", "steps"), [(4, 3, 6), (4, 1, 12), (1, 1, 12)])
def test_the_direct_kernels_steps_on_a_grid_that_is_counted_by_hand(tile_rows, blocks, steps):
    A = brick((4, 3), box=False)
    for lower, matrix in (True, A), (False, cases.tidy(A.T)):
        assert serial_steps(matrix, lower, tile_rows, blocks) == steps


@pytest.mark.cuda_tools
@pytest.mark.parametrize(
    ("name", "levels"),
    [("2-D 5-point 1000^2", 1999), ("3-D 7-point 100^3", 298), ("3-D 27-point 100^3", 694)],
)
def test_the_direct_kernel_keeps_enough_of_a_grid_resident(name, levels):
    assert levels <= plans.direct_steps(cases.generated()[name]()) <= 2.5 * levels


@pytest.mark.parametrize(
    ("n", "per_row", "k", "lanes"),
    [(10**6, 14, 1, 1), (10**5, 14, 1, 2), (10**4, 14, 1, 4), (10**6, 100, 1, 8), (9, 900, 8, 4)],
)
def test_a_row_of_the_direct_kernel_gets_the_lanes_that_there_is_room_for(n, per_row, k, lanes):
    assert 1 << Team.of(n, n * per_row, k, 528).log_lanes == lanes


@pytest.mark.parametrize("pattern", patterns.PATTERNS)
def test_the_choice_is_near_the_best_candidate_and_small(pattern):
    A = patterns.triangle(pattern, 30_000)
    figures = proved_figures(A)
    times = (modelled_time(found, plans.planned(A, found)[1]) for found in plans.candidates(A))
    assert 1000 * figures["model_us"] <= 1.05 * min(times)
    assert max(figures["bytes / CSR, float64"], figures["float16"]) <= 1.5
