"""Set-up on a GPU gives what the host's gives, and leaves the matrix where it is.

The limits on bytes and memory are design limits, not derived bounds.
"""

import gc
import os
import pickle
import sys
from collections import Counter
from functools import partial
from itertools import product
from textwrap import dedent

import cases
import gpu_setup
import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from oracle import assert_stable, bits
from patterns import LISTINGS
from plan_checker import checked_graph
from processes import python

import trisolve
from trisolve._backends.cuda import backend
from trisolve._backends.cuda.planner.choose import choose
from trisolve._backends.cuda.planner.encode import lay_out
from trisolve._backends.cuda.planner.host import HOST_PASSES
from trisolve._backends.cuda.planner.layout import Arrays
from trisolve._data.sparsity import Sparsity

WHOLE = cases.poisson(14, 3)
LOWER, b = cases.tidy(sp.tril(WHOLE)), patterns.numbers(14**3)
ORDER = np.random.default_rng(0).permutation(14**3)


def moved_by(emulated, call):
    """The bytes that pass to and from the host."""
    before = emulated.emulator.transferred
    call()
    return emulated.emulator.transferred - before


def plan_of(solver, transpose, columns):
    analysis = solver._values.analysis
    with analysis.backend.active():
        sparsity = analysis.transposed()[0] if transpose else analysis.sparsity
        plan = analysis.backend.plan(sparsity, analysis.backend.tile(sparsity, columns))
    return Arrays(*(array.get() for array in plan._arrays)), plan.sources(sparsity).get()


@pytest.mark.parametrize(("transpose", "columns"), [(False, 1), (True, 1), (False, 8)])
@pytest.mark.parametrize("pattern", patterns.PATTERNS)
def test_cupy_makes_the_plan_that_numpy_does_on_every_run(cuda, pattern, transpose, columns):
    A = patterns.triangle(pattern, 200_000 if cuda.kind == "gpu" else 1500)
    planned = Sparsity.of(cases.tidy(A.T if transpose else A), not transpose, copy=False)
    chosen = choose(planned, columns, HOST_PASSES)
    (expected, sources), solver = lay_out(chosen.graph, chosen.cut), cuda.solver(A)
    for _ in range(2):
        arrays, own_sources = plan_of(solver, transpose, columns)
        checked_graph(arrays, columns)
        for found, wanted in zip((*arrays, own_sources), (*expected, sources), strict=True):
            assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("pattern", ["chain", "cube", "arrow", "ragged", "dense tail"])
def test_the_levels_are_the_longest_paths(cuda, pattern, lower):
    A = patterns.triangle(pattern, 1100, lower)
    levels = np.zeros(1100, int)
    for row in range(1100)[:: 1 if lower else -1]:
        levels[row] = max((levels[j] + 1 for j in A[[row]].indices if j != row), default=0)
    assert_array_equal(cuda.solver(A)._values.analysis.first[0].levels.get(), levels)


BUILDS = {
    "solver": (LOWER, trisolve.TriangularSolver),
    "upper": (cases.tidy(LOWER.T), trisolve.TriangularSolver),
    "one side": (WHOLE, partial(trisolve.TriangularSolver, lower=False, check_triangular=False)),
    "unit": (LOWER, partial(trisolve.TriangularSolver, unit_diagonal=True, reorder=True)),
    "scaled": (LOWER * 1e9, partial(trisolve.TriangularSolver, precision="float16")),
    "ic0": (WHOLE, trisolve.ic0),
    "half": (cases.tidy(LOWER.T), partial(trisolve.ic0, lower=False)),
    "shifted": (cases.tidy(WHOLE - 2 * sp.eye_array(14**3)), trisolve.ic0),
    "ilu0": (WHOLE.astype("complex64"), trisolve.ilu0),
    "narrow": (WHOLE * 1e12, partial(trisolve.ilu0, storage="float16")),
    "ssor": (WHOLE, partial(trisolve.ssor, omega=1.2)),
    "modified": (WHOLE, partial(trisolve.ic, modified=0.99)),
    "coloured": (WHOLE, partial(trisolve.ilu, ordering="multicolor")),
    "blocks": (WHOLE, partial(trisolve.ic, ordering="blocks", modified=0.99)),
    "factors": (LOWER, trisolve.from_factors),
}


@pytest.mark.parametrize("name", BUILDS)
def test_a_cupy_matrix_stays_on_the_gpu_and_gives_the_hosts_bits(emulated, name):
    A, build = BUILDS[name]
    given, rhs, built = emulated.matrix(A), emulated.array(b), []

    def use():
        built.append(build(given))
        built.append(built[0] if name == "factors" else built[0].with_values(given))
        built[:] = [operator.solve(rhs, trans) for operator in built for trans in "NT"]

    assert moved_by(emulated, use) < 0.05 * cases.csr_bytes(A) * 2  # Each direction is planned.
    by_the_host = build(A, device="cuda")
    for x, trans in zip(built, "NTNT", strict=True):
        assert_array_equal(bits(x.get()), bits(by_the_host.solve(b, trans)))


@pytest.mark.parametrize("listing", LISTINGS)
@pytest.mark.parametrize("name", ["solver", "ic0", "one shot"])
def test_any_listing_stays_on_the_gpu(emulated, name, listing):
    A, rhs, found = WHOLE if name == "ic0" else LOWER, emulated.array(b), []

    def solved(matrix):
        if name == "one shot":
            return trisolve.spsolve_triangular(matrix, rhs, device="cuda")
        return BUILDS[name][1](matrix, device="cuda") @ rhs

    given = emulated.matrix(LISTINGS[listing](A))
    assert moved_by(emulated, lambda: found.append(solved(given))) < 0.05 * cases.csr_bytes(A)
    assert_array_equal(found[0].get(), solved(A).get())


@pytest.mark.parametrize("D", [abs(b), b], ids=["definite", "indefinite"])
def test_d_goes_into_the_factors_on_the_gpu_and_gives_the_hosts_bits(emulated, D):
    given, built = emulated.matrix(LOWER), []
    moved = moved_by(emulated, lambda: built.append(trisolve.from_factors(given, D=D)))
    assert moved < D.nbytes + 0.05 * cases.csr_bytes(LOWER) * 2
    assert_array_equal(built[0] @ b, trisolve.from_factors(LOWER, D=D, device="cuda") @ b)


@pytest.mark.parametrize("build", [trisolve.ic, trisolve.ilu, trisolve.ssor])
def test_applying_an_ordering_moves_only_that(emulated, build):
    given = emulated.matrix(WHOLE)
    moved = moved_by(emulated, partial(build, given, ordering=ORDER))
    assert moved < 4 * len(ORDER) + 0.06 * cases.csr_bytes(WHOLE)  # It leaves short runs.


def moved_by_refine(emulated, copies, method):
    """The bytes, and the result, for so many copies of one system."""
    given = emulated.matrix(sp.block_diag([LOWER.T] * copies, "csc"))
    M, found = trisolve.TriangularSolver(given, precision="float32"), []
    rhs = emulated.array(np.tile(b, copies))
    moved = moved_by(emulated, lambda: found.append(trisolve.refine(given, rhs, M, method=method)))
    return moved, found[0]


@pytest.mark.parametrize("method", ["ir", "fgmres"])
def test_refine_keeps_a_cupy_matrix_on_the_gpu(emulated, method):
    """A Krylov method's instructions and scalars travel too, but do not grow with the matrix."""
    (moved, result), (for_two, _) = (moved_by_refine(emulated, k, method) for k in (1, 2))
    assert for_two == moved < (2000 if method == "ir" else 2**16)
    assert result.converged
    assert abs(LOWER.T @ result.x.get() - b).max() < 1e-14 * 9 * abs(b).max()  # rtol |A| |x|


# Launches, waits, allocations outside the pool, traffic and peak memory; the last two over A's.
CEILINGS = {
    "TriangularSolver": (35, 8, 3, 15, 5),
    "ic0": (60, 8, 4, 19, 5),
    "ilu0": (70, 8, 4, 26, 5),
    "first with_values": (40, 8, 4, 19, 5),
    "ic, modified": (60, 8, 4, 20, 5),
    "ilu, modified": (70, 8, 4, 26, 5.5),
    "ic, ordering": (60, 8, 5, 21, 5),
    "ilu, ordering": (70, 8, 5, 32, 5),
}
COUNTS = "launches", "waits", "cudaMalloc", "traffic / A's", "peak memory / A's"


def costs_of(emulated, A, keywords=()):
    with emulated.emulator.with_shortcuts(**gpu_setup.SHORTCUTS):
        found = dict(gpu_setup.calls(emulated.emulator, A, keywords))
    return {name: figures for name, figures in found.items() if name != "with_values"}


@pytest.mark.parametrize("side", [24, 45])
@pytest.mark.parametrize("is_symmetric", [True, False])
def test_a_set_up_keeps_under_its_ceilings(emulated, is_symmetric, side):
    A = cases.poisson(side, 3)
    A = A if is_symmetric else cases.tidy(A - sp.triu(A, 1) / 3)
    for name, found in costs_of(emulated, A, gpu_setup.KEYWORDS).items():
        counts = np.array([found[key] for key in COUNTS])
        assert (counts <= CEILINGS[name]).all(), (name, counts)
        assert found["over A's, %"] < 5


@pytest.mark.parametrize("is_symmetric", [True, False])
@pytest.mark.parametrize("dimensions", [2, 3])
def test_a_mesh_takes_at_most_half_as_many_launches_again(emulated, dimensions, is_symmetric):
    A = cases.tidy(cases.mesh(8000, dimensions))
    A = A if is_symmetric else cases.tidy(A - sp.triu(A, 1) / 3)
    for name, found in costs_of(emulated, A).items():
        assert found["launches"] <= 1.5 * CEILINGS[name][0], name


def test_a_shallow_triangle_needs_only_its_levels(emulated):
    assert emulated.solver(cases.red_black(60)).info["tiling"] == "shallow"
    launched = {what for what, _ in emulated.emulator.log}
    assert "trace" in launched
    assert not launched & {"section", "key_places", "key_tiles"}


@pytest.mark.cuda_tools
def test_a_first_ic0_compiles_few_programs():
    """Each takes a tenth or two of a second. Six are trisolve's own."""
    program = """
        import cases, devices, trisolve
        A, compiled = devices.Device("emulated").matrix(cases.poisson(14, 3)), []
        import cupy
        build = cupy.cuda.compiler._compile_with_cache_cuda
        def watched(*given, **named):
            compiled.append(given[0])
            return build(*given, **named)
        cupy.cuda.compiler._compile_with_cache_cuda = watched
        trisolve.ic0(A)
        print(len(compiled))
    """
    assert 6 <= int(python("-c", dedent(program), PYTHONPATH=os.pathsep.join(sys.path))) <= 14


@pytest.mark.parametrize(
    ("A", "uploads"),
    [
        (LOWER, True),
        (LOWER.tocoo(), True),
        (LOWER[:99, :99], False),
        (cases.bidiagonal(3000), False),
    ],
    ids=["large", "COO", "small", "a narrow band"],
)
def test_a_scipy_matrix_takes_the_shorter_road(emulated, monkeypatch, A, uploads):
    monkeypatch.setattr(backend, "UPLOAD_PAYS", 5000)
    rhs = np.ones(A.shape[0])
    build = partial(trisolve.TriangularSolver, A, device="cuda")
    for make in build, partial(pickle.loads, pickle.dumps(build())):
        emulated.emulator.reset()
        solver = make()
        assert ("trace" in dict(emulated.emulator.log)) == uploads
        assert_stable(A.tocsr() * 2, solver.with_values(2 * A) @ rhs, rhs)
    x = trisolve.Pattern(A).solve(emulated.array(A.data), rhs, "T")
    assert_stable(A.T.tocsr(), x, rhs)


@pytest.mark.parametrize("options", [{}, {"fill": 1, "ordering": "rcm"}, {"modified": 0.5}])
def test_both_roads_give_a_scipy_matrix_the_same_factors(cuda, monkeypatch, options):
    A = patterns.system(1100, hermitian=False)
    expected = trisolve.ilu(A, device="cuda", **options)
    monkeypatch.setattr(backend, "UPLOAD_PAYS", 1)
    M = trisolve.ilu(A.tocsc(), device="cuda", **options)
    for own in M, M.with_values(A), pickle.loads(pickle.dumps(M)).with_values(cuda.matrix(A)):
        assert own.info["device_bytes"] > expected.info["device_bytes"]
        assert_array_equal(own @ b[:1100], expected @ b[:1100])


@pytest.mark.parametrize(
    ("call", "name"),
    [*product(["build", "with_values"], ["solver", "ic0", "ilu0"]), ("transpose", "solver")],
)
def test_the_host_takes_over_where_the_gpu_lacks_the_memory(emulated, monkeypatch, call, name):
    import cupy

    (A, build), machine = BUILDS[name], emulated.emulator
    given, trans = emulated.matrix(A.tocsc()), "T" if call == "transpose" else "N"
    expected, first = build(A, device="cuda").solve(b, trans), build(given)
    calls = {"build": build, "with_values": first.with_values, "transpose": lambda _: first}
    gc.collect()
    pool, before = cupy.cuda.MemoryPool(), machine.transferred  # It has nothing to spare.
    monkeypatch.setattr(cupy, "get_default_memory_pool", lambda: pool)
    monkeypatch.setattr(machine, "capacity", machine.allocated + 4 * cases.csr_bytes(A))
    with cupy.cuda.using_allocator(pool.malloc):
        assert_array_equal(calls[call](given).solve(b, trans), expected)
    pool.free_all_blocks()
    assert machine.transferred - before > A.indices.nbytes / 2


@pytest.mark.parametrize("name", ["solver", "ic0", "ilu0", "blocks"])
def test_the_host_takes_over_for_more_rows_than_the_kernels_keys_hold(emulated, monkeypatch, name):
    A, build = BUILDS[name]
    expected = build(emulated.matrix(A)) @ b
    monkeypatch.setattr("trisolve._backends.cuda.passes.ROW_BITS", 11)
    emulated.emulator.reset()
    assert_array_equal(build(emulated.matrix(A)) @ b, expected)
    assert "lay_out" not in dict(emulated.emulator.log)


@pytest.mark.parametrize("scale", [1e-300, 1e-42, 1e60])
def test_rows_are_scaled_beyond_the_range_of_float32(cuda, scale):
    A = LOWER[:300, :300] * scale
    solver, rhs = cuda.solver(A, storage="float32"), b[:300] * scale
    assert_array_equal(
        solver @ rhs, trisolve.TriangularSolver(A, storage="float32", device="cuda") @ rhs
    )
    assert trisolve.refine(cuda.matrix(A), cuda.array(rhs), solver).converged


@pytest.mark.parametrize("name", ["solver", "scaled", "one side", "ic0", "ssor", "blocks"])
def test_the_users_arrays_can_be_overwritten_afterwards(cuda, name):
    A, build = BUILDS[name]
    A, given = A[:300, :300], cuda.matrix(A[:300, :300])
    first = build(given)
    second = first.with_values(given)
    for array in given.data, given.indices, given.indptr:
        array.data.memset(0x7F, array.nbytes)
    expected = build(A, device="cuda").solve(b[:300], "T")
    for own in (
        first,
        second,
        second.with_values(cuda.matrix(A)),
        pickle.loads(pickle.dumps(second)),
    ):
        assert_array_equal(own.solve(b[:300], "T"), expected)


def test_float32_subnormals_survive_the_set_up(cuda):
    tiny = np.finfo("float32").smallest_subnormal
    A = sp.coo_array((np.float32([3, 1, 1, 4]) * tiny, ([0, 1, 1, 1], [0, 0, 0, 1])))
    assert_array_equal(cuda.solver(A) @ (np.float32([3, 6]) * tiny), [1, 1])
    with pytest.raises(np.linalg.LinAlgError, match=r"entry \(1, 0\)"):
        cuda.solver(A, lower=False)


@pytest.mark.parametrize("listing", ["csc", "unsorted"])
def test_set_up_keeps_to_the_current_stream(emulated, listing):
    import cupy

    given = emulated.matrix(LISTINGS[listing](WHOLE[:500, :500]))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        emulated.emulator.reset()
        trisolve.ic0(given, storage="float32").with_values(given)
    assert Counter(on for _, on in emulated.emulator.log).keys() == {stream.ptr}
    assert emulated.emulator.log[-1][0] == "synchronize"
