"""An ILU knows how unstable it is, in any units, and no error sends anyone to one that is."""

import pickle
import warnings

import cases
import hard_problems
import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from krylov import in_units, steps
from numpy.linalg import LinAlgError
from oracle import roundoff
from scipy.linalg import LinAlgWarning

import trisolve

pytestmark = pytest.mark.filterwarnings("error::scipy.linalg.LinAlgWarning")
UNITS = [(True, False), (False, True), (True, True), ("same", True)]


def flow(side, peclet):
    """Central differences. Past a cell Peclet number of 1, ILU(0)'s solves can grow."""
    line = sp.diags_array([-1.0 - peclet, 2, peclet - 1], offsets=[-1, 0, 1], shape=(side, side))
    return cases.tidy(sp.kronsum(line, line.T))


def estimate(build, *arguments, **keywords):
    with warnings.catch_warnings(action="ignore"):
        return build(*arguments, **keywords).info["instability"]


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
    plain, scaled = (estimate(trisolve.ilu0, own) for own in (A, in_units(A, rows, columns)))
    assert plain > 1e10
    assert 1 / 3 < scaled / plain < 3


def test_an_ill_conditioned_matrix_or_a_tiny_diagonal_is_no_instability():
    saddle = hard_problems.saddle_point(8, 2)
    for A in hard_problems.random_diffusion(20, 12), saddle - 1e-30 * sp.eye_array(saddle.shape[0]):
        assert trisolve.ilu(A, 1).info["instability"] < 1e3


def test_a_pivot_that_is_only_rounding_error_warns(device):
    A = 0.1 * cases.poisson(20, 2)
    with pytest.warns(LinAlgWarning, match="unstable.*Leave out modified") as caught:
        device.build(trisolve.ilu, A, ordering="multicolor", modified=1)
    assert "trisolve/_" not in caught[0].filename
    assert steps(A, trisolve.ilu(A, ordering="multicolor")) < 50


def test_growing_solves_warn_and_the_advice_works():
    A, good = flow(100, 30), trisolve.ilu0(flow(100, 0.5))
    for build in trisolve.ilu0, good.with_values:
        with pytest.warns(LinAlgWarning, match=r"ILU\(0\) are unstable.*Use preconditioner\(A\)"):
            M = build(A)
        assert steps(A, M) == np.inf
    assert steps(A, trisolve.preconditioner(A)) < 50


@pytest.mark.parametrize("build", [trisolve.ic0, trisolve.ssor])
def test_an_error_never_advises_what_merely_factorises(build):
    A = hard_problems.optimal_control(30)
    with warnings.catch_warnings(action="ignore"):
        assert steps(A, trisolve.ilu0(A)) == np.inf
    with pytest.raises(LinAlgError, match=r"Instead use preconditioner\(A\), which here is ilu"):
        build(A)
    assert steps(A, trisolve.preconditioner(A)) < 50


def test_a_zero_pivot_is_sent_to_matching_only_where_that_works():
    shuffled = patterns.system(hermitian=False)[::-1]
    with pytest.raises(LinAlgError, match="Instead pass matching=True"):
        trisolve.ilu(shuffled, 1, ordering="rcm")
    assert steps(shuffled, trisolve.ilu(shuffled, 1, ordering="rcm", matching=True)) < 50
    waves = hard_problems.helmholtz(40)[::-1]
    with warnings.catch_warnings(action="ignore"):
        assert steps(waves, trisolve.ilu(waves, matching=True)) == np.inf
    with pytest.raises(LinAlgError, match=r"zero pivot.*Instead use preconditioner\(A\)"):
        trisolve.ilu0(waves)
    assert steps(waves, trisolve.preconditioner(waves)) < 50
