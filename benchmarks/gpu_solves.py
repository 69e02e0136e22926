"""Timing trisolve's solves on a GPU between checks, by public calls that every release has."""

import traceback
from contextlib import contextmanager, nullcontext
from functools import partial

import cases
import cupy
import cupyx.scipy.sparse
import numpy as np
from gpu_machine import back_to_back_ms, median_ms, overwrite
from isolation import watched

import trisolve

HANG_SECONDS = 30  # No solve of ours that is planned and compiled can take this long.


class WrongResultError(Exception):
    pass


def device_csr(matrix):
    """CuPy has found it to be canonical, so that no contestant pays for that."""
    (result := cupyx.scipy.sparse.csr_matrix(matrix)).sum_duplicates()
    return result


@contextmanager
def attempt(emit, key):
    """Whatever one contestant does, the others are still measured."""
    emit({"running": key})
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        emit({f"{key}_error": f"{type(error).__name__}: {error}"})
    emit({"running": None})


class Solves:
    """Those with one triangle. ``emit`` takes each figure as soon as it is known."""

    def __init__(self, matrix, emit, toy):
        self.matrix, self.emit, self.toy, self.lower = matrix, emit, toy, cases.is_lower(matrix)
        self.attempt = partial(attempt, emit)
        self.repeats, self.races = (1, 1) if toy else (50, 10)
        self.b, self.device_matrix = cases.right_hand_side(matrix), device_csr(matrix)
        self.build = partial(trisolve.TriangularSolver, self.device_matrix, self.lower)

    def check(self, x, b, dtype="float64"):
        # A random sum of the columns shows a fault in any of them.
        weights = np.random.default_rng(2).uniform(1, 2, b.size // len(b))
        error = trisolve.backward_error(
            self.matrix, *(v.reshape(len(v), -1).astype(float) @ weights for v in (x, b))
        )
        if not error <= len(weights) * cases.error_bound(self.matrix, dtype):
            raise WrongResultError(f"its backward error is {error:g}")

    def measure(self, key, call, b, rhs, dtype="float64", own=True):
        """Time a call that solves for ``rhs``, the GPU's copy of b, between two checks.

        The second has another b, so that a result that was left in a reused buffer does not pass.
        """
        watch = partial(watched, HANG_SECONDS) if own else nullcontext

        def result():
            with watch():
                return call().get(order="A")

        self.check(x := result(), b, dtype)
        races = own * (self.races if b.ndim == 1 else 1)
        if not all(np.array_equal(result(), x) for _ in range(races)):
            raise WrongResultError("a race: two solves gave different bits")
        with watch():
            times = {f"{key}_ms": (single := median_ms(call, self.repeats))}
            times[f"{key}_back_to_back_ms"] = back_to_back_ms(call, self.repeats, single)
        overwrite(rhs, -b)
        self.check(result(), -b, dtype)
        self.emit(times)

    def own(self, key, build, b, dtype="float64"):
        with self.attempt(key):
            call = partial(build().solve, rhs := cupy.asarray(b))
            call()  # It may plan and compile, which a slow host can take long over.
            self.measure(key, call, b, rhs, dtype)

    def one_shot(self, key, solve, own):
        with self.attempt(key):
            call = partial(solve, self.device_matrix, rhs := cupy.asarray(self.b), self.lower)
            self.measure(key, call, self.b, rhs, own=own)

    def with_narrow_vectors(self, formats):
        """A, b and x all in one format. The values are new, since the old may not fit 16 bits."""
        tame = Solves(cases.tamed(self.matrix), self.emit, self.toy)
        for name in formats:
            build = partial(tame.build, precision=name)
            tame.own(f"vectors_{name}", build, tame.b.astype(name), name)
