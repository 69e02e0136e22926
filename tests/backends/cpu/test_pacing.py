"""Helpers that do not help are left out, and tried again. The tests supply the clock."""

from functools import partial

import cases
import numpy as np
import patterns
import pytest
from numpy.testing import assert_array_equal

import trisolve
from trisolve._backends.cpu import pacing, plan, threads
from trisolve._backends.cpu.pacing import ALLOWANCE, MOST_OWED, MOST_SAVED, ROUND, STAKE, Pacer


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(pacing, "usable_cores", lambda: 2)


class Machine:
    """A call takes ``alone`` seconds on one thread, and ``ratio`` times that on several."""

    def __init__(self, ratio, alone=1.0):
        self.now, self.ratio, self.alone, self.shared = 0.0, ratio, alone, []
        self.pacer = Pacer(lambda: self.now)

    def work(self, threads):
        self.shared.append(threads > 1)
        self.now += self.alone * (self.ratio if threads > 1 else 1)

    def run(self, calls):
        """The share of them that had helpers."""
        for _ in range(calls):
            self.pacer.run(self.work, 4)
        return np.mean(self.shared[-calls:])


@pytest.mark.parametrize("ratio", [0.2, 0.7, 0.9])
def test_helpers_that_gain_serve_all_but_the_calls_that_time_one_thread(ratio):
    assert Machine(ratio).run(4 * ROUND) == 1 - 4 / ROUND


@pytest.mark.parametrize("calls", [10, 100, 1000, 20_000])
@pytest.mark.parametrize("ratio", [1.0, 1.1, 1.7, 4.0, 9.0])
def test_helpers_that_lose_cost_the_allowance_and_two_calls(ratio, calls):
    """The first call knows nothing yet, and the last may have overdrawn the account."""
    (machine := Machine(ratio)).run(calls)
    assert machine.now - calls <= ALLOWANCE * calls + STAKE + 2 * (ratio - 1)


def test_helpers_that_lose_now_and_then_cost_no_more(seed):
    machine, rng, calls = Machine(1.0), np.random.default_rng(seed), 5000
    for machine.ratio in rng.choice([0.7, 1.2, 6.0], calls, p=rng.dirichlet([1, 1, 1])):
        machine.run(1)
    assert machine.now - calls <= ALLOWANCE * calls + STAKE + 2 * 5


def test_a_solver_notices_that_the_other_cores_get_busy_and_later_free():
    machine = Machine(0.6)
    machine.run(100)
    machine.ratio = 1.5
    machine.run(int(MOST_SAVED / 0.5) + 1)
    assert machine.run(40) == 0
    machine.ratio = 0.6
    machine.run(int((STAKE + 0.6) / ALLOWANCE))
    assert machine.run(ROUND) == 1 - 4 / ROUND


def test_one_slow_call_does_not_end_a_good_run():
    machine = Machine(0.6)
    machine.run(50)
    machine.ratio = 3.0
    machine.run(1)
    machine.ratio = 0.6
    assert machine.run(50) == 1


def test_a_long_pause_is_forgotten():
    machine = Machine(0.6)
    machine.run(50)
    machine.ratio = 1e9
    machine.run(1)
    machine.ratio = 0.6
    machine.run(int((MOST_OWED + STAKE) / ALLOWANCE) + 2)
    assert machine.run(ROUND) == 1 - 4 / ROUND


def test_the_time_of_one_thread_is_measured_anew():
    """At first it is held up, so that helpers which lose seem to gain."""
    machine = Machine(0.3, alone=5.0)
    machine.run(10)
    machine.alone, machine.ratio = 1.0, 1.5
    machine.run(ROUND + 10)
    assert machine.run(40) == 0


def test_helpers_that_only_beat_a_cold_start_are_soon_left_out():
    machine = Machine(1.15 / 1.3, alone=1.3)
    machine.run(8)
    machine.alone, machine.ratio = 1.0, 1.15
    machine.run(40)
    assert machine.run(100) < 0.1


def test_the_first_call_which_compiles_does_not_count():
    machine = Machine(1e6)
    machine.run(1)
    machine.ratio = 0.6
    assert machine.run(ROUND) == 1 - 4 / ROUND


def test_no_call_has_more_threads_than_there_are_cores(monkeypatch):
    pacer, counts = Pacer(lambda: 0.0), []
    for cores in 3, 3, 3, 9, 1:
        monkeypatch.setattr(pacing, "usable_cores", lambda cores=cores: cores)
        pacer.run(counts.append, 4)
    assert counts == [3, 1, 1, 4, 1]


def test_a_clock_that_is_too_coarse_changes_nothing():
    assert Machine(2.0, alone=0.0).run(ROUND) == 1 - 4 / ROUND


@pytest.mark.parametrize("ratio", [0.5, 2.0])
@pytest.mark.parametrize(
    ("kind", "chosen"),
    [("vector", None), ("block", None), ("batch", None), ("vector", 2), ("block", 2)],
)
def test_solves_follow_the_rule_unless_threads_are_given_and_keep_their_bits(
    kind, chosen, ratio, monkeypatch
):
    machine, share = Machine(ratio), threads.share

    def timed_share(work, count):
        machine.shared.append(True)
        machine.now += 2 * (ratio - 1)  # The clock's own two ticks stand for one thread.
        share(work, count)

    def clock():
        machine.now += 2
        return machine.now

    monkeypatch.setattr(pacing, "Pacer", partial(Pacer, clock))
    monkeypatch.setattr(threads, "WORK_PER_THREAD", 1)
    A = cases.red_black(100) if kind == "vector" else patterns.triangle("band", 300)
    shape = {"vector": A.shape[:1], "block": (300, 40), "batch": (8, 300, 1)}[kind]
    b = patterns.numbers(shape)
    if kind == "batch":
        solve = partial(trisolve.Pattern(A).solve, np.tile(A.data, (8, 1)), b)
    else:
        solve = partial(trisolve.TriangularSolver(A, threads=chosen).solve, b)
    for module in plan, threads:
        monkeypatch.setattr(module, "share", timed_share)
    first = solve()
    for _ in range(19):
        assert_array_equal(solve(), first)
    assert len(machine.shared) == (20 if chosen else 16 if ratio < 1 else 2)
