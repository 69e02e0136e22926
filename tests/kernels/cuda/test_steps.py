"""The planned kernel under plans that the planner would not choose for triangles this small."""

import numpy as np
import patterns
import plans
import pytest
import scipy.sparse as sp
from devices import Device
from numpy.testing import assert_array_equal
from oracle import FORMATS, all_ones, assert_stable, dependants, widened

# The columns that a block takes at a time, and whether rows are chained; None for no steps at all.
KINDS = {
    "solve": (1, False),
    "chain": (1, True),
    "block": (8, False),
    "shallow": (1, None),
    "shallow block": (4, None),
}


def solver_of(kind, A, **options):
    columns, chained = KINDS[kind]
    if chained is None:
        return plans.solver_with(A, plans.shallow(A, columns), **options)
    tiled = (c for c in plans.candidates(A, columns) if not c.cut.is_shallow)
    found = (c for c in tiled if c.graph.chained == chained)
    return plans.solver_with(A, next(found), **options)


@pytest.mark.parametrize(("columns", "k"), [(1, 1), (1, 2), (2, 2), (4, 3), (8, 9), (16, 17)])
@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("pattern", ["cube", "nodes", "ragged", "dense tail"])
def test_every_candidate_solves(cuda, pattern, lower, columns, k):
    import cupy

    n = 40_000 if cuda.kind == "gpu" else 4000 // k
    A, b = patterns.triangle(pattern, n, lower), patterns.numbers((n, k))
    for candidate in *plans.candidates(A, columns), plans.shallow(A, columns):
        solver = plans.solver_with(A, candidate)
        assert solver.info["tiling"] == candidate.tiling
        with cupy.cuda.using_allocator(None):  # So that the scratch memory has no slack.
            assert_stable(A, cuda.apply(solver, b), b)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("precision", "storage", "is_complex"),
    [
        *((name, name, False) for name in FORMATS),
        ("bfloat16", "float64", False),
        ("float64", "float16", False),
        ("float64", "float64", True),
        ("float32", "float32", True),
    ],
)
def test_each_kind_of_step_is_stable_and_passes_on_the_sentinel_as_nan(
    cuda, kind, precision, storage, is_complex
):
    A = patterns.triangle("nodes", 300, formats=[storage], is_complex=is_complex)
    b = patterns.numbers((300, 2), is_complex=is_complex, formats=["float32"])
    solver = solver_of(kind, A, precision=precision, storage=storage, scale=False)
    clean = cuda.apply(solver, b)
    assert_stable(A, clean, b, precision, storage)
    b[[131], 1] = all_ones(b.dtype)
    reached = np.c_[np.zeros(300, bool), dependants(A, np.arange(300) == 131, True)]
    x = cuda.apply(solver, b)
    assert_array_equal(np.isnan(widened(x)), reached)
    assert_array_equal(x[~reached], clean[~reached])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("precision", FORMATS)
def test_each_kind_of_step_scales_and_rounds_as_the_cpu_does(cuda, kind, precision):
    A = patterns.triangle("chain", 150) * 1e9
    b = patterns.numbers((150, 5), is_complex=True) * 10.0 ** np.arange(-20, 30, 10)
    x = cuda.apply(solver_of(kind, A, precision=precision), b[:, ::-1])
    assert_array_equal(x, Device("cpu").planned(A, b[:, ::-1], precision=precision))


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_step_divides_by_a_diagonal_that_has_no_reciprocal(cuda, kind):
    sizes = np.resize([1, 2.0**-1060, 2.0**1023, 4], 70)
    A = (sp.diags_array(sizes) @ (sp.eye_array(70) + sp.eye_array(70, k=-1))).tocsr()
    assert_array_equal(cuda.apply(solver_of(kind, A), sizes), np.resize([1, 0], 70))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_the_quotient_by_an_extreme_diagonal_is_ieees(solve, dtype):
    """Subnormal, huge or infinite, against every size of b. A subnormal x may be off by one."""
    rng, limits, n = np.random.default_rng(0), np.finfo(dtype), 1500
    least, most = limits.minexp - limits.nmant, limits.maxexp
    exponents = rng.choice([*range(least + 1, limits.minexp + 1), *[most - 1, most] * 12], n)
    pivots, b = (
        np.ldexp(patterns.numbers(n, rng).astype(dtype), sizes)
        for sizes in (exponents, np.r_[exponents[: n // 2], rng.integers(least, most, n // 2)])
    )
    pivots[:4], b[2:8] = np.inf, [np.inf, 0, -0.0, 0, -np.inf, np.nan]
    with np.errstate(all="ignore"):
        expected, x = b / pivots, solve(sp.diags_array(pivots).tocsr(), b)
        subnormal = abs(expected) < limits.smallest_normal
    assert_array_equal(x[~subnormal], expected[~subnormal])
    assert (abs(x[subnormal] - expected[subnormal]) <= limits.smallest_subnormal).all()
    assert_array_equal(np.signbit(x[subnormal]), np.signbit(expected[subnormal]))
