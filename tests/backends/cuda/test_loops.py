"""What a step of a Krylov loop costs on the emulated GPU, and when its host waits."""

from collections import Counter
from contextlib import suppress

import numpy as np
import patterns
import pytest
from general import METHODS, convection, diagonal, laplacian, solved, solver
from numpy.testing import assert_array_equal

import trisolve
from trisolve._backends.cuda.machine import CudaMachine


def costs(device, A, M, method, steps):
    """Launches, waits and bytes of traffic, for a solve that is cut off after so many steps."""
    S, b = solver(device, A, M, method=method, maxiter=steps, rtol=0), patterns.numbers(A.shape[0])
    machine, b = device.emulator, device.array(b)
    for _ in range(2):
        machine.reset()
        machine.traffic = 0
        with suppress(trisolve.ConvergenceError):
            S.solve(b)
    assert S.report.steps == steps
    done = Counter(what for what, _ in machine.log)
    waits = done.pop("synchronize")
    return np.array([done.total() - done["download"], waits, machine.traffic])


def test_a_step_of_cg_moves_a_and_twelve_vectors_and_seldom_waits(emulated):
    """The diagonal itself is one more, and the kernel's row pointers have 64 bits."""
    A, vector = laplacian(32), 8 * 1024
    first, second = (costs(emulated, A, diagonal, "cg", steps) for steps in (46, 110))
    _, waits, traffic = (second - first) / 64
    of_A, of_scalars = 12 * A.nnz + vector, vector / 4
    assert traffic <= of_A + (12 + 1) * vector + of_scalars
    assert waits <= 1 / 32
    assert second[1] <= 110 / 16 + 1


@pytest.mark.parametrize(("method", "most"), [("cg", 4), ("gmres", 3), ("bicgstab", 5)])
def test_a_step_adds_few_launches_to_those_of_m(emulated, method, most):
    A = laplacian(16)
    M, b = emulated.build(trisolve.ssor, A, 0.1), emulated.array(np.ones(256))
    for _ in range(2):
        emulated.emulator.reset()
        M.solve(b)
    of_m = len(emulated.emulator.log) * (1 + (method == "bicgstab"))
    first, second = (costs(emulated, A, M, method, steps) for steps in (16, 24))
    assert (second - first)[0] / 8 - of_m <= most


@pytest.mark.parametrize("method", METHODS)
def test_how_often_the_host_looks_changes_no_bit(cuda, monkeypatch, method):
    A, b, found = convection(8, 0.3 * (method != "cg")), patterns.numbers(64), []
    monkeypatch.setattr("trisolve._krylov.search._forecast", lambda *_: 1000)
    for steps in 1, 7, 100:
        monkeypatch.setattr(CudaMachine, "most_steps", steps)
        x = solved(cuda, S := solver(cuda, A, trisolve.ssor, method=method), b)
        found.append([*x, *S.report.history])
    assert_array_equal(found, [found[0]] * 3)


def test_a_solve_stays_on_the_current_stream_and_moves_no_vector(emulated):
    import cupy

    A, machine = laplacian(64), emulated.emulator
    S = solver(emulated, A, diagonal, rtol=0.2)
    S.solve(b := emulated.array(patterns.numbers(4096)))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        machine.reset()
        before = machine.transferred
        S.solve(b)
    assert {own for _, own in machine.log} == {stream.ptr}
    assert machine.transferred - before < b.nbytes / 2
