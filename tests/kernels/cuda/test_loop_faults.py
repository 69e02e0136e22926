"""The tests of a Krylov loop's kernels can fail: each fault, planted in their source, is caught."""

import general
import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from planting import failures, planting, without
from scipy.sparse.linalg import gmres

import trisolve

pytestmark = pytest.mark.cuda_tools


def history_of(A, steps):
    """The residuals of gmres must be SciPy's."""
    b, expected = patterns.numbers(A.shape[0]), []
    gmres(A, b, rtol=0, restart=steps, maxiter=1, callback=expected.append, callback_type="pr_norm")

    def check(device):
        S = general.solver(device, A, sp.eye_array(len(b)), method="gmres", maxiter=steps)
        with pytest.raises(trisolve.ConvergenceError):
            general.solved(device, S, b)
        np.testing.assert_allclose(S.report.history, expected, rtol=1e-9)

    return check


def halts(device):
    """A callback makes the host look after every step."""
    S, b = general.solver(device, general.laplacian(7), general.diagonal), patterns.numbers(49)
    reports = [(general.solved(device, S, b, callback=own), S.report)[1] for own in (None, id)]
    assert reports[0] == reports[1]


BLOCKS = history_of(general.convection(40, 0.5), 6)
LANES = history_of(patterns.triangle("band", 70) + patterns.triangle("ragged", 70, False), 3)
LONG_ROW = history_of(patterns.arrow(300, 7) + patterns.triangle("chain", 300), 3)
COMPLEX = history_of(patterns.system(20, False, True), 4)
FAULTS = {
    "the flag is ignored": ((r"if \(word_of\(s, op::HALTED\) != op::RUNNING\) return;", ""), halts),
    "the first block to finish adds up": ((r"== gridDim.x - 1;", "== 0;"), BLOCKS),
    "the ticket is not reset": ((r"store_relaxed\(ticket, 0u\);", ""), BLOCKS),
    "no barrier after the ticket": (without("All warps learn"), BLOCKS),
    "no barrier before the warps' sums are read": (without("Every warp has written"), BLOCKS),
    "no barrier before the next warps' sums": (without("They have been read"), BLOCKS),
    "a row's lanes are not added": ((r"sum_over_lanes\(own, lanes, 1\)", "own"), LANES),
    "a long row is dropped": ((r"if \(lane == owner\) result = whole;", ""), LONG_ROW),
    "no conjugate": ((r"fused\(conjugated\(a\), b, total\)", "fused(a, b, total)"), COMPLEX),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_of_a_loop_is_caught(emulated, fault):
    *edits, check = FAULTS[fault]
    with emulated.emulator.planted(planting(edits, "krylov")):
        assert failures(emulated, check, emulated)


@pytest.mark.parametrize("check", [halts, BLOCKS, LANES, LONG_ROW, COMPLEX])
def test_the_shipped_loop_passes_under_every_seed(emulated, check):
    assert not failures(emulated, check, emulated)
