"""The CPU's graph of tiles: every tiling is sound, and a tile waits for those that it needs.

The limits on parallelism are the planner's design limits, not derived bounds.
"""

import re
from functools import partial

import cases
import numba
import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from oracle import all_ones, assert_stable, bits

import trisolve
from trisolve._backends.cpu import backend, plan, threads, tilings
from trisolve._data.sparsity import Sparsity
from trisolve.kernels.cpu import encode
from trisolve.kernels.cpu.ordering import levels_of
from trisolve.kernels.cpu.planned import solve_tiles
from trisolve.kernels.cpu.tickets import ALONE, DONE, NEXT
from trisolve.kernels.cpu.tiles import CODE, TILE_COST

SHAPES = {
    "runs": lambda: cases.lu_factor(130, "L"),
    "boxes": lambda: patterns.triangle("cube", 120_000),
    "bands": lambda: patterns.triangle("grid", 160_000),
    "levels": lambda: patterns.triangle("random", 140_000),
}


@pytest.fixture(autouse=True)
def all_are_large(monkeypatch):
    monkeypatch.setattr(threads, "WORK_PER_THREAD", 1)
    monkeypatch.setattr(backend, "FEWEST_PACKED", 0)
    monkeypatch.setattr(plan, "FEWEST_PREFETCHED", 0)


def mirrored(A, lower):
    return A if lower else cases.tidy(A[::-1, ::-1])


def plan_of(solver):
    found = solver._values.analysis.first[0]
    return found, solver._values._arrays[found]


def tickets_of_rows(solver):
    """Found by solving the tiles one at a time, and seeing which entries of x change."""
    (packed, values), n = plan_of(solver), solver.shape[0]
    tickets = np.full(n, -1)
    for ticket, tile in enumerate(packed.tickets[0]):
        x = all_ones("float64", (n,))
        own = packed.tiles[tile : tile + 2], packed.lines, packed.code
        solve_tiles(packed.tickets, ALONE, *own, values, np.ones(n), x, None)
        solved = bits(x) != bits(all_ones("float64", (1,)))
        assert (tickets[solved] == -1).all()
        tickets[solved] = ticket
    assert (tickets >= 0).all()
    return tickets


def assert_sound(A, solver):
    """Each ticket waits for all that it needs, and the reported parallelism is the graph's."""
    tickets, needs, entries = tickets_of_rows(solver), plan_of(solver)[0].tickets[1], A.tocoo()
    own, needed = tickets[entries.row], tickets[entries.col]
    assert ((needed == own) | (needed < needs[own])).all()
    assert (needs <= np.arange(len(needs))).all()
    graph = sp.csr_array((np.ones(A.nnz), (own, needed)))
    work, finish = np.bincount(own) + TILE_COST, np.zeros(len(needs), int)
    for ticket, others in enumerate(np.split(graph.indices, graph.indptr[1:-1])):
        assert finish[others].max() == finish[: needs[ticket]].max(initial=0)
        finish[ticket] = work[ticket] + finish[others].max()
    assert solver.info["parallelism"] == work.sum() / finish.max()
    b = A @ patterns.numbers(A.shape[0])
    assert_stable(A, solver @ b, b)


@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("name", SHAPES)
def test_each_tiling_is_chosen_for_its_shape_and_is_sound(name, lower):
    A = mirrored(SHAPES[name](), lower)
    solver = trisolve.TriangularSolver(A)
    assert solver.info["tiling"] == name
    assert solver.info["parallelism"] > 1.25
    assert_sound(A, solver)


def test_every_tiling_is_sound_on_any_pattern(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    pattern, n = rng.choice(list(patterns.CPU_PATTERNS)), int(2 ** rng.uniform(6, 15.5))
    A = patterns.triangle(pattern, n, lower := bool(rng.integers(2)), seed=seed)
    sparsity = Sparsity.of(A, lower, copy=True)
    found = [tilings.Tiling.cut("runs", sparsity, tilings.runs(sparsity, at_gaps=True))]
    for name, tiling in tilings.TILINGS.items():
        if cells := tiling(sparsity, levels_of(*sparsity.csr, n), found[0].tiles):
            found.append(tilings.Tiling.cut(name, sparsity, cells))
    for tiling in found:
        monkeypatch.setattr(backend, "choose", lambda _, tiling=tiling: tiling)
        assert_sound(A, trisolve.TriangularSolver(A, lower))
        # The back end takes a tiling of the other triangle in reverse.
        assert_sound(flipped := cases.tidy(A.T), trisolve.TriangularSolver(flipped, not lower))


def test_a_mesh_is_not_cut_into_boxes(monkeypatch):
    """They would scatter its rows, and a solve would take more than twice as long."""
    A = cases.tidy(sp.tril(cases.mesh(150_000, 2)))
    sparsity = Sparsity.of(A, True, copy=True)
    # Whether a sample of this mesh suggests a grid depends on the platform's order of ties.
    monkeypatch.setattr(tilings, "find_strides", lambda _: [24, 107])
    assert tilings.boxes(sparsity, levels_of(*sparsity.csr, A.shape[0]), None) is None


@pytest.mark.parametrize("lower", [True, False])
def test_the_unknowns_of_a_mesh_node_share_their_columns(lower):
    A = mirrored(cases.tidy(sp.tril(cases.coupled_mesh(1000))), lower)
    solver = trisolve.TriangularSolver(A)
    assert len(plan_of(solver)[0].code) < A.nnz / 2
    assert_sound(A, solver)


@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("pattern", ["mesh nodes", "runs"])
def test_lanes_that_read_past_their_entries_pass_on_no_nan(pattern, lower):
    """A NaN among A's values reaches its own row and that row's dependants."""
    A = patterns.triangle(pattern, 500, lower)
    solver, b = trisolve.TriangularSolver(A), patterns.numbers(500)
    for offset in range(0, A.nnz, 97):
        changed = A.copy()
        changed.data[offset], row = np.nan, A.tocoo().row[offset]
        reached = sp.csgraph.breadth_first_order(abs(A.T), row, return_predecessors=False)
        x = solver.with_values(changed) @ b
        assert_array_equal(np.flatnonzero(np.isnan(x)), np.sort(reached))


def test_slots_undo_the_sources_and_then_list_the_padding(seed):
    rng = np.random.default_rng(seed)
    pattern, n = rng.choice(list(patterns.CPU_PATTERNS)), int(2 ** rng.uniform(3, 13))
    A = patterns.triangle(pattern, n, lower := bool(rng.integers(2)), seed=seed)
    sparsity, packed = Sparsity.of(A, lower, True), plan_of(trisolve.TriangularSolver(A, lower))[0]
    slots = packed.slots(sparsity)
    assert np.array_equal(packed.sources(sparsity)[slots[: A.nnz]], np.arange(A.nnz))
    assert np.array_equal(np.sort(slots), np.arange(packed.entries))


class SlowThread:
    """Takes the next ticket whenever it can, and solves it only when the other thread has to wait.

    It runs between that thread's calls of the kernel, so nothing is left to a scheduler.
    """

    def __init__(self, waits):
        self.held, self.turns, self.waits = None, 0, waits

    def __call__(self, tickets, progress, tiles, *arrays):
        queue = tickets[0]
        if self.held is not None:
            solve_tiles(tickets, ALONE, tiles[queue[self.held] :][:2], *arrays)
            progress[DONE + self.held], self.held = 1, None
        if progress[NEXT] < len(queue):
            self.held, self.turns = progress[NEXT], self.turns + 1
            progress[NEXT] += 1
        finished = solve_tiles(tickets * [[1], [self.waits]], progress, tiles, *arrays)
        return finished and self.held is None


@pytest.mark.parametrize("waits", [True, False], ids=["as shipped", "without the wait"])
@pytest.mark.parametrize("name", SHAPES)
def test_a_tile_waits_for_one_that_a_slow_thread_holds(name, waits, monkeypatch):
    """x starts as NaN, so a row that is read too soon spoils the result."""
    A, slow = SHAPES[name](), SlowThread(waits)
    b, x = A @ patterns.numbers(A.shape[0]), np.full(A.shape[0], np.nan)
    expected = trisolve.TriangularSolver(A, threads=1) @ b
    monkeypatch.setattr(plan, "solve_tiles", slow)
    monkeypatch.setattr(plan, "share", lambda work, threads: work())
    trisolve.TriangularSolver(A, threads=2).solve(b, out=x)
    if waits:
        assert slow.turns > 2
        assert_array_equal(x, expected)
    else:
        assert np.isnan(x).any()


def test_flags_are_stored_with_release_and_loaded_with_acquire():
    """x86 would hide weaker ones, so this reads the kernel's IR, compiled without the cache."""
    solver = trisolve.TriangularSolver(sp.eye_array(50_000), threads=2)
    solver @ np.ones(50_000)
    fresh = numba.njit(solve_tiles.py_func)
    fresh.compile(solve_tiles.signatures[0])
    (code,) = fresh.inspect_llvm().values()
    orders = set(re.findall(r"(load|store) atomic i64.* (\w+), align", code))
    assert orders == {("load", "acquire"), ("store", "release")}


@pytest.mark.parametrize("name", SHAPES)
def test_the_bits_depend_neither_on_the_threads_nor_on_solving_in_place(name):
    A = SHAPES[name]()
    b, found = patterns.numbers(A.shape[0]), set()
    for count in 1, 2, 64, None:
        solver = trisolve.TriangularSolver(A, threads=count)
        for trans in "NTNT":
            x = b.copy()
            found |= {solver.solve(b, trans).tobytes(), solver.solve(x, trans, out=x).tobytes()}
    assert len(found) == 2


@pytest.mark.parametrize("builder", [trisolve.ic0, partial(trisolve.ilu, ordering="multicolor")])
def test_a_preconditioner_and_its_update_use_threads_without_changing_a_bit(builder):
    A = cases.poisson(350, 2)
    b = patterns.numbers(A.shape[0])
    shared = builder(3 * A, threads=3).with_values(A)
    assert shared.info["L"]["threads"] > 1
    assert_array_equal(shared @ b, builder(A, threads=1) @ b)


@pytest.mark.parametrize(
    ("build", "least"),
    [
        (lambda: cases.grid(1000, 2), 4),
        (lambda: cases.grid(70, 3), 4),
        (lambda: cases.box_stencil(50), 2),
        (lambda: cases.red_black(300), 10),
        (lambda: cases.tidy(sp.block_diag([cases.grid(30, 2)] * 100)), 4),
    ],
)
@pytest.mark.parametrize("lower", [True, False])
def test_a_grid_has_tiles_for_several_threads(build, least, lower):
    assert trisolve.TriangularSolver(mirrored(build(), lower)).info["parallelism"] >= least


def kinds_in(packed):
    """By the table in ``encode``."""
    code, at, found = packed.code.tolist(), 0, set()
    while at < packed.tiles[-1, CODE]:
        length, kind = divmod(code[at], 16)
        found.add(kind)
        runs = code[at + 2] if kind == encode.LONG else 0
        sizes = 1, 2 + runs, 8 + 7 * length, 8, 8 + 7 * length, 1, 2 - length, 2, 0
        at += 1 + length + sizes[kind]
    return found


@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("dtype", ["float64", "float16", "complex64"])
def test_every_kind_of_slice_solves_and_passes_a_nan_on_to_its_dependants_alone(dtype, lower):
    shape = {"formats": [dtype.replace("complex64", "float32")], "is_complex": dtype[0] == "c"}
    sizes = {"random": 1 << 17, "grid": 3000, "diagonal": 5000, "chain": 20_000, "band": 100}
    sizes |= {"mesh nodes": 6000, "runs": 1000}
    blocks = [patterns.triangle(name, n, **shape) for name, n in sizes.items()]
    A = mirrored(cases.tidy(sp.block_diag(blocks)), lower)
    solver = trisolve.TriangularSolver(A, precision=dtype, scale=False)
    assert kinds_in(plan_of(solver)[0]) == set(range(9))
    b = patterns.numbers(A.shape[0], **shape).astype(dtype)
    assert_stable(A, solver @ b, b, *shape["formats"])
    poisoned = np.arange(len(b)) % 4001 == 2000
    b[poisoned] = all_ones(dtype)
    x = solver @ b
    graph = sp.vstack([abs(A.T), poisoned[None]]).tocsr()
    graph.resize(len(b) + 1, len(b) + 1)
    reached = sp.csgraph.breadth_first_order(graph, len(b), return_predecessors=False)[1:]
    assert_array_equal(np.flatnonzero(np.isnan(x)), np.sort(reached))
    assert not trisolve.is_nan_exact(x).any()
