"""The emulator can fail: each fault, planted in a copy of the shipped source, is caught."""

import re
from itertools import product

import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from oracle import all_ones, assert_stable

import trisolve

pytestmark = pytest.mark.cuda_tools

SEEDS = range(8)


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


def without(comment):
    return rf"__sync\w+\(\);\s*// {comment}", "// "


WIDENED = r"bits_of\(value\) == Word<T>\(~0ull\)", "bits_of(converted<float>(value)) == ~0u"
FAULTS = {
    "work by blockIdx": (
        (r"atomicAdd\(ticket, 1ull\) \+ 1", "blockIdx.x + gridDim.x * turns"),
        (r"X \(&near\)\[N\]\)", "X (&near)[N], u64 turns)"),
        (
            r"for \(;;\) \{\s*(const Claim work =[^;]*)\);",
            r"for (u64 turns = 0;; ++turns) {\1, turns);",
        ),
        many_tiles,
    ),
    "float16 tested after widening": (WIDENED, grid_in("float16")),
    "bfloat16 tested after widening": (WIDENED, grid_in("bfloat16")),
    "the sentinel stored as it is": ((r"escaped\((converted<X>\(value\))\)", r"\1"), sentinel_in_b),
    "no barrier before the refill": (without("No warp is still at work"), many_tiles),
    "no barrier after the refill": (without("No warp can see a value"), many_tiles),
    "no refill": ((r"in_shared\(near \+ at \+ threadIdx.x\).unsolve\(\)", ""), many_tiles),
    "only the real half tested": ((r" \| is_nan_exact\(value.im\)", ""), complex_grid),
    "launch bounds below the block": ((r"bounds__\(THREADS,", "bounds__(THREADS / 2,"), many_tiles),
}
PLANNED_FAULTS = {
    "no barrier after staging": (without("The plan is staged"), many_tiles),
    "no barrier after the look-up": (without("The tile is looked up"), many_tiles),
    "no barrier after b": (without("b is staged"), many_tiles),
    "lanes that share an item's values": (
        (r"column\(\).first_value", "staged.columns->first_value"),
        batch,
    ),
    "a group filled up with items": ((r"min\(wanted, count - 1\)", "wanted"), batch),
    "no wait for near entries": ((r"wait\(near, is_near, found\);", ""), many_tiles),
    "no wait for far entries": ((r"wait\(far, is_far, found\);", ""), many_tiles),
    "a chain does not wait for its sums": (
        (r"wait\(\{(in_shared\([^;]*\))\}, \{active\}, sum\)", r"sum[0] = \1.peek()"),
        chains,
    ),
    "no refill of the sums": (
        (r"in_shared\(staged.sums\(\) \+ threadIdx.x\).unsolve\(\)", ""),
        chains,
    ),
    "a sum stored as the sentinel": ((r"escaped\(total\)", "total"), sentinel_in_b),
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


def planting(edits):
    def plant(source):
        if not re.search(r"#define KERNEL (planned|direct)_", source):
            return source
        for pattern, replacement in edits:
            source, count = re.subn(pattern, replacement, source)
            if count != 1:
                raise LookupError(f"{pattern} matches the source {count} times")
        return source

    return plant


def failures(device, check, solve):
    """Try seeds, under both NaN models, until one fails."""
    from emulator import KernelError

    for seed in SEEDS:
        device.emulator.reset(seed, canonical_nans=seed % 2 == 1)
        try:
            check(solve)
        except (AssertionError, KernelError) as error:
            return [error]
    return []


@pytest.mark.parametrize(
    ("fault", "path"),
    [*product(FAULTS, ["planned", "direct"]), *product(PLANNED_FAULTS, ["planned"])],
)
def test_a_planted_fault_is_caught(emulated, fault, path):
    *edits, check = (FAULTS | PLANNED_FAULTS)[fault]
    solve = getattr(emulated, path)
    check(solve)
    with emulated.emulator.planted(planting(edits)):
        assert failures(emulated, check, solve)


@pytest.mark.parametrize("check", [many_tiles, sentinel_in_b, complex_grid, chains])
def test_the_shipped_source_passes_under_every_seed(emulated, check):
    assert not failures(emulated, check, emulated.planned)
