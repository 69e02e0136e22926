"""Each integer kernel of the set-up gives what its reference on the host gives."""

from functools import partial
from itertools import chain, pairwise
from types import SimpleNamespace

import cases
import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from gpu_passes import assert_first_colours, assert_same_factors, assert_same_plans
from numpy.testing import assert_array_equal

import trisolve
from trisolve._backends.boxes import Space
from trisolve._backends.cuda import passes, positions, probes
from trisolve._backends.cuda.planner.host import HOST_PASSES
from trisolve._backends.cuda.planner.layout import GROUP_COLUMNS
from trisolve._backends.cuda.runtime import find_gpu
from trisolve._data.noise import with_random_signs


def test_every_candidate_is_the_hosts_in_both_directions(cuda, seed):
    rng = np.random.default_rng(seed)
    pattern = [*patterns.PATTERNS][seed % len(patterns.PATTERNS)]
    n = int(2 ** rng.uniform(0, 17 if cuda.kind == "gpu" else 11))
    A = patterns.triangle(pattern, n, bool(rng.integers(2)), seed=seed)
    assert assert_same_plans(A, int(rng.choice([1, 1, 1, *GROUP_COLUMNS])))


@pytest.mark.parametrize(
    ("build", "tilings"),
    [
        (partial(cases.grid, 14, 3), {"shallow", "boxes", "bands", "ribbons", "levels"}),
        (partial(patterns.triangle, "nodes", 2500, False), {"chained levels", "chained boxes"}),
        (partial(cases.lu_factor, 20, "L"), {"chained levels"}),
        (partial(patterns.triangle, "arrow", 3000), {"shallow", "levels"}),
    ],
    ids=["grid", "nodes", "complete factor", "arrow"],
)
def test_each_kind_of_tiling_is_the_hosts(cuda, build, tilings):
    assert tilings <= assert_same_plans(build())


def test_the_boxes_that_have_a_row_are_counted(cuda):
    coordinates = np.random.default_rng(0).integers(0, 60, (3, 2000), np.int32)
    space, sides = Space(tuple(coordinates), [60] * 3, 0), (3, 4, 7)
    expected = len({tuple(point // sides) for point in coordinates.T})
    on_gpu = space._replace(coordinates=tuple(map(cuda.array, coordinates)))
    assert HOST_PASSES.filled_boxes(space, sides) == expected
    assert passes.DevicePasses(find_gpu(None)).filled_boxes(on_gpu, sides) == expected


def test_a_table_of_runs_may_come_in_two_parts(cuda, monkeypatch):
    monkeypatch.setattr(passes, "_ENTRIES_PER_RUN", 10**6)
    assert assert_same_plans(patterns.triangle("ragged", 600))


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint8", "uint64"])
def test_a_census_counts_the_sides_and_passes_only_sorted_csr(cuda, dtype, seed):
    """One word of a matrix with empty rows is replaced, which may leave it valid."""
    rng = np.random.default_rng(seed)
    A = sp.random_array((n := int(rng.integers(1, 15)),) * 2, density=0.3, format="csr", rng=rng)
    A.data[::3], limits = 0, np.iinfo(dtype)
    indptr, indices = arrays = A.indptr.astype(dtype), A.indices.astype(dtype)
    if seed % 4 and (own := arrays[seed % 2]).size:
        words = 0, 1, n - 1, n, A.nnz + 1, limits.max, limits.min, min(2**32, limits.max)
        own[rng.integers(own.size)] = words[rng.integers(len(words))]
    starts = indptr.tolist()
    rows = [indices[begin:end].tolist() for begin, end in pairwise(starts)]
    is_valid = starts[0] == 0 and starts == sorted(starts) and starts[-1] <= A.nnz
    is_valid &= all(row == sorted({j for j in row if 0 <= j < n}) for row in rows)
    found = positions.inspected(*map(cuda.array, (indptr, indices, A.data)))
    assert (found is not None) == is_valid
    if found:
        sides = np.sign([j - i for i, row in enumerate(rows) for j in row])
        nonzeros = sides[A.data[: len(sides)] != 0]
        assert found.census == tuple((a == s).sum() for a in (sides, nonzeros) for s in (-1, 0, 1))
        assert_array_equal(found.indptr.get(), starts)
        assert_array_equal(found.indices.get(), [*chain(*rows)])


def test_a_matrix_of_no_rows_has_no_entry_to_follow(cuda):
    assert positions.inspected(*map(cuda.array, (np.array([3]), np.full(3, 100)))) is None


def clique(n, size):
    """A path, whose last vertices are all joined."""
    A = sp.diags_array([1.0, 1], offsets=[-1, 1], shape=(n, n)).tolil()
    A[-size:, -size:] = 1
    return (A + 2 * n * sp.eye_array(n)).tocsr()


@pytest.mark.parametrize(
    "build",
    [
        partial(cases.poisson, 11, 3),
        partial(patterns.system, 1200, False),
        partial(clique, 600, 64),
        partial(clique, 200, 140),
        partial(patterns.arrow, 1500, 1499),
        partial(sp.eye_array, 1, format="csr"),
    ],
    ids=["grid", "unsymmetric", "64 colours", "140 colours", "a long row", "one row"],
)
def test_both_devices_colour_greedily(device, build):
    assert_first_colours(device, build())


@pytest.mark.parametrize("ordering", ["multicolor", "blocks"])
@pytest.mark.parametrize("lower", [None, True, False, "both"])
def test_the_colours_are_those_of_what_is_read(cuda, lower, ordering):
    A = patterns.system(1300)
    other = sp.random_array(A.shape, density=2e-4, rng=np.random.default_rng(0)) / 999
    A = A if lower is None else A + (sp.triu(other, 1) if lower else sp.tril(other, -1))
    build = trisolve.ilu if lower == "both" else partial(trisolve.ic, lower=lower)
    build = partial(build, ordering=ordering)
    assert_same_factors(cuda.build(build, A.tocsr()), build(A))


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("ordering", [None, "multicolor"])
def test_the_estimate_of_instability_is_the_hosts(cuda, ordering, is_complex):
    """The two sum in other orders. Half the digits leave room for the cancellation in M A z - z."""
    units = sp.diags_array(np.geomspace(1, 30, 300))
    A = patterns.system(300, is_complex=is_complex) @ units
    A = (A - sp.triu(A, 1) / 3).tocsr()
    found = cuda.build(trisolve.ilu, A, ordering=ordering).info["instability"]
    expected = trisolve.ilu(A, ordering=ordering).info["instability"]
    assert 0 < found == pytest.approx(expected, rel=np.finfo(float).eps ** 0.5)


def test_a_gpus_probe_has_the_hosts_signs(cuda):
    given = positions.inspected(*map(cuda.array, (np.arange(1001), np.arange(1000))))
    ones = cuda.array(np.ones(1000))
    matrix = SimpleNamespace(indptr=given.indptr, indices=given.indices, data=ones)
    probe, is_fair = probes.probe_by_pivots(matrix, ones, None, False, 1.0)
    assert is_fair
    assert_array_equal(probe.get(), with_random_signs(np.ones(1000)))
    assert not probes.probe_by_pivots(matrix, ones, None, False, 0.99)[1]


def test_a_probe_is_multiplied_by_long_rows_and_short_ones(cuda):
    """Small integers add up exactly in any order."""
    A = cases.tidy(patterns.arrow(1000, 40) + patterns.arrow(1000, 45) + patterns.arrow(1000, 999))
    A.data, z = np.arange(A.nnz) % 7 + 1j, np.arange(1000.0) % 5
    found = positions.inspected(*map(cuda.array, (A.indptr, A.indices)))
    matrix = SimpleNamespace(indptr=found.indptr, indices=found.indices, data=cuda.array(A.data))
    assert_array_equal(probes.product(matrix, cuda.array(z)).get(), A @ z)
