"""The emulator can fail: each fault, planted in a copy of the shipped source, is caught."""

import cases
import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from oracle import all_ones, assert_stable
from planting import failures, planting, without

import trisolve

pytestmark = pytest.mark.cuda_tools


def many_tiles(solve):
    A, b = patterns.triangle("random", 6000), patterns.numbers(6000)
    assert_stable(A, solve(A, b), b)


def grid_in(dtype):
    def check(solve):
        A = patterns.triangle("grid", 400, formats=[dtype])
        b = patterns.numbers(400, formats=[dtype])
        assert_stable(A, solve(A, b, precision=dtype, scale=False), b, dtype)

    return check


def sentinel_in_b(solve):
    for A in patterns.counting(9), patterns.triangle("grid", 9):
        assert np.isnan(solve(A, all_ones("float64", (9,)))).all()


def complex_grid(solve):
    A, b = patterns.triangle("grid", 400, is_complex=True), patterns.numbers(400)
    assert_stable(A, solve(A, b), b)


def chains(solve):
    A, b = patterns.triangle("nodes", 2000), patterns.numbers(2000)
    assert_stable(A, solve(A, b), b)


def band(solve):
    A, b = patterns.triangle("band", 200), patterns.numbers(200)
    assert_stable(A, solve(A, b), b)


def chain_behind_free_rows(solve):
    """Blocks take the chain's tiles long before their turn."""
    A = cases.chain_behind(3000, 2000)
    assert_stable(A, solve(A, b := patterns.numbers(5000)), b)


def rounding_chain(solve):
    """Each sum is a tie that rounds back down."""
    b = np.r_[2048, np.ones(20)].astype("float16")
    assert_array_equal(solve(patterns.counting(21), b, precision="float16"), 2048)


def nan_beside_a_chain(solve):
    A = sp.block_diag([patterns.counting(9), patterns.counting(20)], "csr")
    b = np.where(np.arange(29) == 12, np.nan, 1)
    assert_array_equal(np.isnan(solve(A, b)), np.arange(29) >= 12)


def batch(solve):
    """It brings its own solve, since only a pattern takes a batch."""
    A, device = patterns.counting(3), solve.__self__
    values = device.array(np.arange(1.0, 302)[:, None] * A.data)
    x = trisolve.Pattern(A).solve(values, np.arange(1.0, 302)[:, None, None] * np.ones((3, 1)))
    assert abs(x[..., 0] - [1, 2, 3]).max() <= 3 * 6 * np.finfo(float).eps  # Six roundings a row.


WIDENED = r"found.bits == -1", "bits_of(converted<float>(found)) == ~0u"
IN_EVERY_SOLVE = {
    "float16 tested after widening": (WIDENED, grid_in("float16")),
    "bfloat16 tested after widening": (WIDENED, grid_in("bfloat16")),
    "only the real half tested": ((r" \| is_nan_exact\(value.im\)", ""), complex_grid),
    "launch bounds below the block": ((r"bounds__\(THREADS,", "bounds__(THREADS / 2,"), many_tiles),
    "the sentinel is not escaped": ((r">> REST\) - 1\)", ">> REST))"), sentinel_in_b),
}
WITH_SHARED_X = {
    "the sentinel stored as it is": ((r"escaped\((converted<X>\(value\))\)", r"\1"), sentinel_in_b),
    "no barrier before the refill": (without("No warp is still at work"), many_tiles),
    "no refill": ((r"in_shared\(near \+ at \+ threadIdx.x\).unsolve\(\)", ""), many_tiles),
}
DIRECT_FAULTS = {
    "work by blockIdx": (
        (r"Claim\(next_ticket\(counter\)", "Claim(blockIdx.x + gridDim.x * turns"),
        (r"(Claim &notice, X \(&near\)\[N\])", r"\1, u64 turns"),
        (
            r"for \(;;\) \{\s*(const Claim work =[^;]*)\);",
            r"for (u64 turns = 0;; ++turns) {\1, turns);",
        ),
        many_tiles,
    ),
    "no barrier after the refill": (without("No warp can see a value"), many_tiles),
    "a row does not wait for its team": ((r"!team.any\(share.left > 0\)", "share.left == 0"), band),
}
CLAIMED = r"= systems.claim\(\)"
SHALLOW_FAULTS = {
    "work by blockIdx": (
        (r"for \(int turn = 0;; ", "for (int turn = 0, own = blockIdx.x;; own += gridDim.x, "),
        (CLAIMED, "= Claim(own, 1)"),
        many_tiles,
    ),
    "the sentinel stored as it is": ((r"post\(escaped\(x\)\)", "post(x)"), sentinel_in_b),
    "no barrier after the notice": (without("The notice is written"), many_tiles),
    "one notice for every turn": ((r"turn \^= 1", "turn = 0"), many_tiles),
    "a row does not wait for its team": DIRECT_FAULTS["a row does not wait for its team"],
}
PLANNED_FAULTS = {
    "work by blockIdx": (
        (r"Staged &staged\) \{\s*const Claim work " + CLAIMED, "Staged &staged, Claim work) {"),
        (
            r"for \(;;\) \{(\s*if [^;]*look_up[^;]*)\);",
            r"for (u64 turn = blockIdx.x;; turn += gridDim.x) {\1, Claim(turn, 1));",
        ),
        many_tiles,
    ),
    "no barrier after staging": (without("The plan is staged"), many_tiles),
    "no barrier after the look-up": (without("The tile is looked up"), many_tiles),
    "no barrier after b": (without("b is staged"), many_tiles),
    "lanes that share an item's values": ((r"column\(\).values", "columns->values"), batch),
    "a group filled up with items": ((r"min\(wanted, count - 1\)", "wanted"), batch),
    "b goes to the places in the matrix's order": (
        (r"inside \? tile_slots\[at\]", "inside ? first + at"),
        many_tiles,
    ),
    "no wait for near entries": ((r"if \(any_near\) spin[^;]*;", ""), many_tiles),
    "no wait for the late half": ((r"spin<HALF>\(near", "spin<0>(near"), grid_in("float64")),
    "no wait for far entries": ((r"wait\(far, is_far, found[^;]*;", ""), many_tiles),
    "every gate is open": ((r"word.peek\(\) != ~0u", "false"), chain_behind_free_rows),
    "a chain's gate is open": (
        (r"gate\(pass.index, true\)", "gate(0, false)"),
        chain_behind_free_rows,
    ),
    "a step opens no gate": ((r"tile.staged.left_by\(index\).open\(\);", ""), chains),
    "a chain does not wait for its sums": (
        (r"spin<1>\(&cell[^;]*", "sum = cell.peek()"),
        chains,
    ),
    "no refill of the sums": (
        (r"in_shared\(staged.sums\(\) \+ threadIdx.x\).unsolve\(\)", ""),
        chains,
    ),
    "a sum stored as the sentinel": ((r"escaped\((sum_over_lanes[^;]*)\);", r"\1;"), sentinel_in_b),
    "a chain stops a round early": ((r"round < rounds", "round < rounds - 1"), chains),
    "a shuffle from the wrong lane": ((r"\(link.head \+ round\)", "(round)"), chains),
    "x shuffled before it is rounded": (
        (r"const Solved own = converted<Solved>", "Number own = "),
        rounding_chain,
    ),
    "a row of a chain takes what it does not need": (
        (r"if \(needed\) total =", "total ="),
        nan_beside_a_chain,
    ),
    "a shuffle by some lanes": (
        (r"(const Number found =) (from_lane[^;]*)", r"\1 needed ? \2 : total"),
        chains,
    ),
}


FAULTS = {
    "planned": IN_EVERY_SOLVE | WITH_SHARED_X | PLANNED_FAULTS,
    "shallow": IN_EVERY_SOLVE | SHALLOW_FAULTS,
    "direct": IN_EVERY_SOLVE | WITH_SHARED_X | DIRECT_FAULTS,
}


@pytest.mark.parametrize(
    ("path", "fault"), [(path, fault) for path, faults in FAULTS.items() for fault in faults]
)
def test_a_planted_fault_is_caught(emulated, path, fault):
    *edits, check = FAULTS[path][fault]
    solve = getattr(emulated, path)
    check(solve)
    with emulated.emulator.planted(planting(edits)):
        assert failures(emulated, check, solve)


@pytest.mark.parametrize("path", ["planned", "shallow"])
@pytest.mark.parametrize(
    "check", [many_tiles, sentinel_in_b, complex_grid, chains, chain_behind_free_rows]
)
def test_the_shipped_source_passes_under_every_seed(emulated, check, path):
    assert not failures(emulated, check, getattr(emulated, path))
