"""An ILU knows how unstable it is, in any units, and no error sends anyone to one that is."""

import pickle
from contextlib import suppress
from functools import partial
from unittest.mock import patch

import cases
import hard_problems
import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from krylov import however_unstable, in_units, steps
from numpy.linalg import LinAlgError
from oracle import roundoff
from scipy.sparse.linalg import bicgstab

import trisolve

pytestmark = pytest.mark.filterwarnings("error")
UNITS = [(True, False), (False, True), (True, True), ("same", True)]


def flow(side, peclet):
    """Central differences. Past a cell Peclet number of 1, ILU(0)'s solves can grow."""
    line = sp.diags_array([-1.0 - peclet, 2, peclet - 1], offsets=[-1, 0, 1], shape=(side, side))
    return cases.tidy(sp.kronsum(line, line.T))


def swept(side, peclet):
    """The same with the flow along both axes."""
    line = sp.diags_array([-1.0 - peclet, 2, peclet - 1], offsets=[-1, 0, 1], shape=(side, side))
    return cases.tidy(sp.kronsum(line, line))


@pytest.mark.parametrize("dtype", ["float64", "complex128", "float32"])
def test_the_estimate_is_the_size_of_the_error_that_m_a_makes(device, dtype):
    """Where all units are alike, it samples the root mean square of the rows of M A - I."""
    A = flow(24, 0.5).astype(dtype)
    M = device.build(trisolve.ilu0, A)
    expected = (
        np.linalg.norm(np.linalg.solve((M.L @ M.U).toarray(), A.toarray()) - np.eye(576)) / 24
    )
    assert expected / 2 < M.info["instability"] < 2 * expected
    assert pickle.loads(pickle.dumps(M)).info["instability"] == M.info["instability"]
    assert device.build(trisolve.ilu, A, drop=0).info["instability"] < 576 * roundoff(dtype)


def test_other_preconditioners_have_none():
    for build in trisolve.ic0, trisolve.ssor, trisolve.from_factors:
        assert build(np.eye(2)).info["instability"] is None


@pytest.mark.parametrize(("rows", "columns"), UNITS)
@pytest.mark.parametrize("keywords", [{}, {"fill": 1, "ordering": "rcm"}, {"drop": 0.01}])
def test_units_leave_a_small_estimate_small(device, keywords, rows, columns):
    A = flow(20, 0.5)
    plain = device.build(trisolve.ilu, A, **keywords)
    found = [device.build(trisolve.ilu, in_units(A, rows, columns), **keywords)]
    if "drop" not in keywords:
        found.append(plain.with_values(A).with_values(device.matrix(in_units(A, rows, columns))))
    for M in found:
        assert 1 / 3 < M.info["instability"] / plain.info["instability"] < 3


@pytest.mark.parametrize(("rows", "columns"), UNITS)
def test_and_a_large_one_large(rows, columns):
    A = flow(100, 30)
    both = (however_unstable()(trisolve.ilu0)(own) for own in (A, in_units(A, rows, columns)))
    plain, scaled = (M.info["instability"] for M in both)
    assert plain > 1e10
    assert 1 / 3 < scaled / plain < 3


def test_an_ill_conditioned_matrix_or_a_tiny_diagonal_is_no_instability():
    saddle = hard_problems.saddle_point(8, 2)
    for A in hard_problems.random_diffusion(20, 12), saddle - 1e-30 * sp.eye_array(saddle.shape[0]):
        assert trisolve.ilu(A, 1).info["instability"] < 1e3


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_exact_factors_of_a_singular_matrix_are_not_unstable(device, dtype):
    links = np.r_[0, 1 + np.random.default_rng(0).random(99), 0]
    A = sp.diags_array([-links[1:-1], links[1:] + links[:-1], -links[1:-1]], offsets=[-1, 0, 1])
    assert device.build(trisolve.ilu0, cases.tidy(A).astype(dtype)).info["instability"] < 1e3
    assert steps(A, trisolve.ilu0(A)) < 5


def test_a_pivot_that_is_only_rounding_error_is_refused(device):
    A = 0.1 * cases.poisson(20, 2)
    with pytest.raises(LinAlgError, match=r"unstable.*Leave out modified"):
        device.build(trisolve.ilu, A, ordering="multicolor", modified=1)
    assert steps(A, trisolve.ilu(A, ordering="multicolor")) < 50


@pytest.mark.parametrize("A", [flow(100, 30), swept(100, 3)], ids=["flow", "swept"])
def test_growing_solves_are_refused_and_the_advice_works(A):
    good = trisolve.ilu0(mild := flow(100, 0.5))
    with pytest.raises(LinAlgError, match=r"ILU\(0\) are unstable.*\. Use preconditioner\(A\)"):
        trisolve.ilu0(A)
    with pytest.raises(LinAlgError, match=r"unstable.*Keep the old M, or build anew. Use precond"):
        good.with_values(A)
    assert steps(mild, good) == steps(mild, good.with_values(mild)) < np.inf
    assert steps(A, trisolve.preconditioner(A)) < 50


@pytest.mark.parametrize("is_symmetric", [False, True])
def test_ssor_with_too_weak_a_diagonal_is_refused(device, is_symmetric):
    good = cases.poisson(30, 2)
    A = cases.tidy(good - 2.8 * sp.eye_array(900)) if is_symmetric else swept(30, 3)
    for build in (
        partial(device.build, trisolve.ssor),
        device.build(trisolve.ssor, good).with_values,
    ):
        with pytest.raises(LinAlgError, match=r"SSOR are unstable.*preconditioner\(A\)"):
            build(A)
    assert steps(A, trisolve.preconditioner(A)) < 50


@pytest.mark.parametrize(("rows", "columns"), UNITS)
def test_no_units_make_ssor_seem_unstable(rows, columns):
    with patch("trisolve._preconditioner.stability.most_instability", return_value=3):
        A = in_units(cases.poisson(20, 2), rows, columns)
        assert trisolve.ssor(A).with_values(A).shape == A.shape


def test_factors_that_still_solve_are_legal_and_single_precision_bears_less():
    A, b = swept(60, 3), np.ones(3600)
    with pytest.raises(
        LinAlgError, match=r"Pass A in double precision\. Otherwise use preconditioner"
    ):
        trisolve.ilu0(A.astype("float32"))
    M = trisolve.ilu0(A)
    assert M.info["instability"] > 1e7
    x, failed = bicgstab(A, b, M=M, rtol=1e-6)
    assert not failed
    assert np.linalg.norm(b - A @ x) <= 2e-6 * np.linalg.norm(b)  # Its own residual drifts.


def test_unstable_factors_that_were_stored_still_open():
    M, b = however_unstable()(trisolve.ilu0)(swept(100, 3)), np.ones(10**4)
    assert (pickle.loads(pickle.dumps(M)) @ b == M @ b).all()


@pytest.mark.parametrize("units", [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("keywords", [{}, {"fill": 1}, {"ordering": "multicolor"}])
@pytest.mark.parametrize("tiny", [1e-17, 1e-30 * (1 + 2j)])
def test_a_tiny_pivot_that_swamps_the_next_rows_is_unstable(device, tiny, keywords, units):
    good = cases.poisson(20, 2).astype(type(tiny))
    (A := good.copy())[0, 0] = tiny
    A, good = (in_units(own, *units, decades=2) for own in (A, good))
    M = device.build(trisolve.ilu, good, **keywords)
    for build in partial(device.build, trisolve.ilu, **keywords), M.with_values(good).with_values:
        with pytest.raises(LinAlgError, match=r"unstable|zero pivot"):
            build(A)
    assert steps(A, trisolve.preconditioner(A)) < 50


@pytest.mark.parametrize("build", [trisolve.ic0, trisolve.ssor])
def test_an_error_never_advises_what_merely_factorises(build):
    A = hard_problems.optimal_control(30)
    assert steps(A, however_unstable()(trisolve.ilu0)(A)) == np.inf
    with pytest.raises(LinAlgError, match=r"Use preconditioner\(A\)"):
        build(A)
    assert steps(A, trisolve.preconditioner(A)) < 50


def test_a_zero_pivot_is_sent_to_matching_and_then_to_a_call_that_works_where_that_does_not():
    shuffled = patterns.system(hermitian=False)[::-1]
    with pytest.raises(LinAlgError, match="has zeros, pass matching=True"):
        trisolve.ilu(shuffled, 1, ordering="rcm")
    assert steps(shuffled, trisolve.ilu(shuffled, 1, ordering="rcm", matching=True)) < 50
    waves = hard_problems.helmholtz(40)[::-1]
    assert steps(waves, however_unstable()(trisolve.ilu)(waves, matching=True)) == np.inf
    with pytest.raises(LinAlgError, match=r"zero pivot.*Otherwise use preconditioner\(A\)"):
        trisolve.ilu0(waves)
    assert steps(waves, trisolve.preconditioner(waves)) < 50


@pytest.mark.parametrize("peclet", [30, 3.5], ids=["refused", "barely legal"])
def test_one_bad_update_does_not_make_a_later_change_of_units_seem_unstable(device, peclet):
    M = device.build(trisolve.ilu0, mild := swept(30, 0.3))
    with suppress(LinAlgError):
        assert M.with_values(device.matrix(swept(30, peclet))).info["instability"] > 1e3
    assert M.with_values(device.matrix(in_units(mild, False, True, 3))).info["instability"] < 1


@pytest.mark.parametrize("build", [trisolve.ilu0, trisolve.ssor])
def test_the_host_takes_over_where_a_gpu_has_no_room_for_the_probe(cuda, build):
    A, b = swept(6, 0.3), np.ones(36)
    with patch("trisolve._backends.cuda.probes.product", side_effect=MemoryError):
        M = build(cuda.matrix(A))
    assert (M @ b == build(cuda.matrix(A)) @ b).all()
