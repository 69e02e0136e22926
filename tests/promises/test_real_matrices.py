"""Matrices from the SuiteSparse collection, read from the folder that ``--matrices`` names."""

from functools import lru_cache
from itertools import product

import cases
import general
import krylov
import numpy as np
import pytest
import scipy.sparse as sp
import textbook
from numpy.linalg import LinAlgError
from oracle import (
    FORMATS,
    assert_factors_match,
    assert_stable,
    normwise_error,
    representable,
    roundoff,
    row_errors,
)
from scipy.optimize import linear_sum_assignment
from scipy.sparse.linalg import aslinearoperator, cg, gmres, splu

import trisolve

pytestmark = pytest.mark.matrices

COMPLEX = ["qc324", "mhd1280b"]
SMALL = ["1138_bus", "bcsstk13", "sherman5", "sherman3", "ex15", "bcsstk18", "poisson3Da"]
LARGE = ["wang4", "cage11", "Andrews", "shallow_water1", "epb3", "G3_circuit"]
BEYOND_THE_EMULATOR = [pytest.param(name, marks=pytest.mark.large) for name in LARGE]
SINGULAR = ["west0479", "adder_dcop_05", "bayer10", "onetone1", "juba40k"]
BEYOND_FLOAT16 = ["bcsstk13", "sherman3", "ex15", "bcsstk18", "shallow_water1"]
SHIFTS = {"bcsstk13": 0.256, "bcsstk18": 0.032, "ex15": 0.256}  # What IC(0) needs.
# The iterations that both trisolve and ``textbook`` must take: cg with SSOR and with IC(0), and
# gmres with ILU(0).
CG = {
    "1138_bus": (429, 127),
    "bcsstk13": (443, 348),
    "bcsstk18": (334, 240),
    "ex15": (278, 251),
    "shallow_water1": (7, 7),
}
GMRES = {"sherman5": 33, "sherman3": 114, "poisson3Da": 55, "wang4": 72, "cage11": 5, "epb3": 120}

cached_read = lru_cache(16)(cases.read)


@pytest.fixture
def A(request, name):
    return cached_read(cases.matrix_files(request.config.getoption("matrices"))[name]) * 1.0


def right_hand_side(A, seed=0):
    return A @ np.random.default_rng(seed).standard_normal(A.shape[0])


def steps_taken(method, A, b, M, **options):
    steps = []
    _, failed = method(A, b, M=M, rtol=1e-8, callback=steps.append, **options)
    assert not failed
    return len(steps)


def iterations(method, A, M, seeds=6, **options):
    """The mean over several b: on ex15, cg stops near 220 or near 250 as rounding has it."""
    sides = (right_hand_side(A, seed) for seed in range(seeds))
    return sum(steps_taken(method, A, b, M, **options) for b in sides) / seeds


def about(count):
    """Rounding alone moves a count, by about a tenth on ex15, and by a step or two on any."""
    return pytest.approx(count, abs=0.1 * count + 2)


@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("name", COMPLEX + SMALL + BEYOND_THE_EMULATOR)
def test_both_triangles_are_backward_stable_in_every_format(solve, A, name, lower):
    """Where the entries overflow float16, it gets rows whose largest entry is 1."""
    for dtype in FORMATS[: 2 if name in COMPLEX else 4]:
        triangle = (sp.tril if lower else sp.triu)(A, format="csr")
        if dtype == "float16" and name in BEYOND_FLOAT16:
            triangle = sp.diags_array(1 / abs(triangle).max(axis=1).toarray()) @ triangle
        b = representable(right_hand_side(triangle) / 16, dtype)
        triangle.data = representable(triangle.data, dtype)
        assert_stable(triangle, solve(triangle, b, lower, precision=dtype, scale=False), b, dtype)


@pytest.mark.parametrize(
    ("name", "lower"),
    [
        *product(LARGE[:-1] + SINGULAR, [True, False]),
        # Each of these takes the emulator two minutes.
        *(pytest.param("G3_circuit", lower, marks=pytest.mark.large) for lower in (True, False)),
    ],
)
def test_the_other_patterns_pass_through_the_planned_kernel(cuda, A, name, lower):
    """With a dominant diagonal, and in one format, which the emulated device has time for."""
    strict = sp.tril(A, -1) if lower else sp.triu(A, 1)
    triangle = (strict + sp.diags_array(1 + abs(strict).sum(axis=1))).tocsr()
    b = right_hand_side(triangle)
    assert_stable(triangle, cuda.planned(triangle, b, lower), b)


@pytest.mark.parametrize("ordering", [None, "multicolor"])
@pytest.mark.parametrize("name", COMPLEX + SMALL + LARGE[:-1] + BEYOND_THE_EMULATOR[-1:])
def test_both_incomplete_factors_pass_through_the_planned_kernel(cuda, A, name, ordering):
    build = trisolve.ic if name in (*CG, "mhd1280b", "Andrews", "G3_circuit") else trisolve.ilu
    M, b = build(A, ordering=ordering), right_hand_side(A)
    first, second = M.to(cuda.name).split()
    between = cuda.apply(first, b)
    x = cuda.apply(second, between)
    order = np.argsort(M.perm_c) if ordering else slice(None)
    assert_stable(M.L, between, b[order])
    assert_stable(M.U, x[order], between)


@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("name", SINGULAR)
def test_the_first_zero_diagonal_is_named(solve, A, name, lower):
    with pytest.raises(LinAlgError, match=f"row {np.argmax(A.diagonal() == 0)} is zero"):
        solve(A, np.ones(A.shape[0]), lower, check_triangular=False)


@pytest.mark.parametrize("size", [1, 1e20, 1e-20])
@pytest.mark.parametrize("name", SMALL + BEYOND_THE_EMULATOR)
def test_scaling_makes_every_format_solve(device, A, name, size):
    """A, b and x are each rounded once, and one more roundoff is left for the arithmetic."""
    triangle = sp.tril(A, format="csr")
    b, triangle = right_hand_side(triangle), triangle * size
    for dtype in FORMATS:
        x = device.planned(triangle, b, precision=dtype)
        assert normwise_error(triangle, x, b) <= 4 * roundoff(dtype)


@pytest.mark.parametrize("name", [*CG, "mhd1280b"])
def test_ic0_matches_the_shifted_matrix(A, name):
    M = trisolve.ic0(A)
    assert M.shift == SHIFTS.get(name, 0)
    assert_factors_match(M, A + M.shift * sp.diags_array(A.diagonal()))


@pytest.mark.parametrize("name", [*GMRES, "qc324"])
def test_ilu0_matches_the_matrix(A, name):
    assert_factors_match(trisolve.ilu0(A), A)


@pytest.mark.parametrize("name", CG)
def test_the_textbook_takes_the_expected_iterations_of_cg(A, name):
    shifted = A + SHIFTS.get(name, 0) * sp.diags_array(A.diagonal())
    found = [iterations(cg, A, M) for M in (textbook.ssor(A), textbook.ilu0(shifted))]
    assert found == [*map(about, CG[name])]


@pytest.mark.parametrize("name", CG)
def test_cg_takes_the_expected_iterations_in_every_format(A, name):
    """Narrow storage may cost what rounding does. 2.2 is the most that docs/precision.md gives."""
    found = [iterations(cg, A, build(A)) for build in (trisolve.ssor, trisolve.ic0)]
    assert found == [*map(about, CG[name])]
    for dtype in FORMATS[1:]:
        assert iterations(cg, A, trisolve.ic0(A, storage=dtype)) <= 1.1 * found[1] + 2
        assert iterations(cg, A, trisolve.ic0(A, precision=dtype)) <= 2.2 * found[1]


@pytest.mark.parametrize("build", [trisolve.ilu0, textbook.ilu0], ids=["trisolve", "textbook"])
@pytest.mark.parametrize("name", GMRES)
def test_gmres_takes_the_expected_iterations(A, name, build):
    found = iterations(gmres, A, build(A), 1, restart=30, callback_type="pr_norm")
    assert found == about(GMRES[name])


def steps_of_cg_near(A, b):
    """SciPy's, as b moves by a roundoff. On ex15 that decides between about 220 and 250."""
    M, rng = trisolve.ic0(A), np.random.default_rng(0)
    for _ in range(12):
        moved = b * (1 + np.finfo(float).eps * rng.integers(-1, 2, len(b)))
        yield steps_taken(cg, A, moved, M)


# The emulated device takes up to two minutes over each of the others, and 50 over G3_circuit.
FOR_THE_EMULATOR = ["1138_bus", "mhd1280b", "sherman5", "sherman3", "qc324"]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.large] * (name not in FOR_THE_EMULATOR))
        for name in [*CG, "mhd1280b", "G3_circuit", *GMRES, "qc324"]
    ],
)
def test_cupys_cg_and_gmres_solve_from_a_cupy_matrix(cuda, A, name):
    """In about the steps that SciPy's take on the CPU. CuPy's gmres has M on the right."""
    import cupyx.scipy.sparse.linalg

    b, solvers, calls = right_hand_side(A), cupyx.scipy.sparse.linalg, []
    matrix, options = cupyx.scipy.sparse.csr_matrix(A), {"rtol": 1e-8, "callback": calls.append}
    if name in [*GMRES, "qc324"]:
        x, failed = solvers.gmres(
            matrix, cuda.array(b), M=trisolve.ilu0(matrix), restart=30, **options
        )
        on_the_right = aslinearoperator(A) @ trisolve.ilu0(A)
        steps = steps_taken(gmres, on_the_right, b, None, restart=30, callback_type="pr_norm")
        assert len(calls) == pytest.approx(steps / 30, abs=1)  # It calls once a cycle.
    else:
        x, failed = solvers.cg(matrix, cuda.array(b), M=trisolve.ic0(matrix), **options)
        assert len(calls) in map(about, steps_of_cg_near(A, b))
    assert not failed
    # The residual that cg updates drifts from the true one.
    assert np.linalg.norm(b - A @ x.get()) <= 2e-8 * np.linalg.norm(b)


@pytest.mark.parametrize("name", ["sherman5", "shallow_water1", "epb3", "ex15"])
def test_narrow_lu_factors_are_refined_unless_a_is_too_ill_conditioned(A, name):
    """The limits on solves guard against a slowdown: they are what these take, with some room."""
    lu, b = splu(A.tocsc()), right_hand_side(A)
    for precision, solves in {"float32": 4, "float16": 10, "bfloat16": 13}.items():
        M = trisolve.from_superlu(lu, precision=precision)
        for method in "ir", "fgmres":
            result = trisolve.refine(A, b, M, method=method, maxiter=solves)
            assert result.converged == (name != "ex15"), (precision, method, result.history)
            assert result.converged == (normwise_error(A, result.x, b) <= 1e-14)


@pytest.mark.parametrize(("name", "precision"), [("bcsstk18", "float16"), ("bcsstk13", "bfloat16")])
def test_going_on_for_the_small_rows_does_not_spoil_x(A, name, precision):
    """Minimising the scaled rows' residual from the start would, on these."""
    b, M = right_hand_side(A), trisolve.from_superlu(splu(A.tocsc()), precision=precision)
    result = trisolve.refine(A, b, M, method="fgmres")
    solves = np.flatnonzero(np.array(result.history) <= 1e-14)[0] + 1
    in_norm = trisolve.refine(A, b, M, method="fgmres", maxiter=solves)
    assert normwise_error(A, result.x, b) <= 1e-14
    assert row_errors(A, result.x, b)[0] < row_errors(A, in_norm.x, b)[0]


@pytest.mark.parametrize("name", ["1138_bus"])
def test_a_longer_cycle_converges_where_the_default_gives_up(A, name):
    b, M = right_hand_side(A), trisolve.ic0(A)
    assert not trisolve.refine(A, b, M, method="fgmres", maxiter=900).converged
    result = trisolve.refine(A, b, M, method="fgmres", restart=300)
    assert result.converged
    assert row_errors(A, result.x, b)[0] <= 1e-14


@pytest.mark.parametrize("build", [trisolve.ic0, trisolve.ilu0, trisolve.ssor])
@pytest.mark.parametrize("name", ["west0479", "bayer10"])
def test_a_zero_pivot_is_sent_to_a_factorisation_that_works(A, name, build):
    with pytest.raises(LinAlgError, match=r"[Uu]se preconditioner\(A\)"):
        build(A)
    assert krylov.steps(A, trisolve.preconditioner(A)) <= krylov.MOST_STEPS


@pytest.mark.parametrize("name", COMPLEX + SMALL + LARGE + SINGULAR[:-1])
def test_the_chosen_preconditioner_solves(A, name):
    M = trisolve.preconditioner(A)
    is_definite = name in (*CG, "mhd1280b", "Andrews", "G3_circuit")
    assert M.info["method"].startswith("ic" if is_definite else "ilu")
    assert krylov.steps(A, M, is_definite) < krylov.MOST_STEPS
    general.assert_solves(A, trisolve.linsolve(A, b := right_hand_side(A), M), b)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", [*SMALL, "wang4"])
def test_linsolve_converges_with_a_16_bit_m_in_few_more_steps(A, name, precision):
    """sherman3's rows span more than float16 does. On ex15 cg wanders before it hands over."""
    build, b, steps = trisolve.ic0 if name in CG else trisolve.ilu0, right_hand_side(A), []
    for own in None, precision:
        S = trisolve.LinearSolver(A, build(A, precision=own))
        general.assert_solves(A, S.solve(b), b)
        steps.append(S.report.steps)
    assert steps[1] <= 1.5 * steps[0] or name == "ex15" or (name, own) == ("sherman3", "float16")


@pytest.mark.parametrize("name", ["west0479", "adder_dcop_05"])
def test_the_matching_has_the_largest_product(A, name):
    with np.errstate(divide="ignore"):
        logs = np.log2(abs(A.toarray()))
    rows = np.argsort(trisolve.ilu(A, drop=1e-3, matching=True).perm_r)
    best = logs[linear_sum_assignment(logs, maximize=True)].sum()
    assert best - logs[rows].trace() <= len(rows) * 2.0**-32  # The step in which costs are counted.


@pytest.mark.parametrize("build", [trisolve.ilu0, trisolve.ic0])
@pytest.mark.parametrize("name", ["juba40k"])
def test_a_structurally_singular_matrix_is_sent_to_a_call_that_says_so(A, name, build):
    with pytest.raises(LinAlgError, match=r"use preconditioner\(A\).*If A is singular"):
        build(A)
    with pytest.raises(LinAlgError, match=r"A is structurally singular: row \d+"):
        trisolve.preconditioner(A)


@pytest.mark.parametrize("name", ["west0479"])
def test_hiding_solved_rows_from_m_does_not_stall_plain_refinement(A, name):
    M = trisolve.from_superlu(splu(A.tocsc()), precision="bfloat16")
    assert trisolve.refine(A, np.ones(479), M).converged
