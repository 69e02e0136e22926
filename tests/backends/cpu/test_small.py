"""A triangle that is too small to repay a plan gets none, and is a solver like any other."""

import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from oracle import assert_stable

import trisolve
from trisolve._backends.cpu.backend import FEWEST_PACKED

pytestmark = pytest.mark.as_shipped


@pytest.mark.parametrize(
    ("entries", "tiling"), [(FEWEST_PACKED - 1, "none"), (FEWEST_PACKED, "runs")]
)
def test_the_number_of_entries_alone_decides(entries, tiling):
    assert trisolve.TriangularSolver(sp.eye_array(entries)).info["tiling"] == tiling


@pytest.mark.parametrize("updated", [False, True])
@pytest.mark.parametrize("lower", [True, False])
def test_it_shares_no_array_with_the_users_matrix(lower, updated):
    A, b = patterns.triangle("random", 50, lower), patterns.numbers(50)
    own = A.copy()
    solver = trisolve.TriangularSolver(2 * A if updated else own)
    solver = solver.with_values(own) if updated else solver
    own.data[:], own.indices[:], own.indptr[:] = np.nan, 0, 0
    assert_stable(A, solver @ b, b)
    assert_stable(A.T, solver.T @ b, b)


def test_the_factors_that_it_hands_out_are_copies():
    M, b = trisolve.ilu0(patterns.system(hermitian=False)[:20, :20]), patterns.numbers(20)
    before = M @ b
    M.L.data[:] = M.U.data[:] = np.nan
    assert_array_equal(M @ b, before)
