"""Seeded small systems, well posed or not, against exact arithmetic: no x that returns is wrong."""

from typing import NamedTuple

import numpy as np
import pytest
import rational
import scipy.sparse as sp
from devices import Device
from general import METHODS, solved
from oracle import roundoff
from scipy.sparse.linalg import LinearOperator

import trisolve

KINDS = "definite", "indefinite", "general", "graded", "penalty", "units", "consistent", "no solution"
SOLVABLE = KINDS[:3]  # These are well conditioned, so that failing is a fault too.


def draw(rng, shape, is_complex):
    parts = rng.integers(-4, 5, (2, *shape)) * (rng.random(shape) < 0.7)
    return parts[0] + 1j * parts[1] if is_complex else parts[0].astype(float)


def system(rng, kind, is_complex):
    """Singular matrices have small whole numbers, so that they are so in every format."""
    n = rng.integers(2, 9)
    B, b = draw(rng, (n, n), is_complex), draw(rng, (n,), is_complex) + 0.5
    dominant = np.diag(1 + abs(B + B.conj().T).sum(axis=1) + abs(B).sum(axis=1))
    if kind in ("consistent", "no solution"):
        B += dominant.round()
        B[:, -1] = -B[:, :-1].sum(axis=1)
        A = B.conj().T @ B if rng.random() < 0.5 else B.T  # Its columns add up to zero.
        return A, A @ b + (kind == "no solution") * 2.0 ** -rng.integers(0, 4) * abs(A).max()
    if kind == "graded":
        Q = np.linalg.qr(B + dominant)[0]
        return (Q * np.logspace(0, -rng.uniform(4, 17), n)) @ Q.conj().T, b
    if kind == "indefinite":
        dominant *= rng.choice([-1, 1], n)
    A = dominant + (B if kind == "general" else B + B.conj().T)
    if kind == "penalty":
        penalty = 10 ** rng.uniform(6, 25) * (rng.random(n) < 0.4)
        return A + np.diag(penalty), b * (1 + penalty)
    if kind == "units":
        rows, columns = 10 ** (rng.uniform(-6, 6, (2, n)) * (rng.random((2, 1)) < 0.7))
        return rows[:, None] * A * columns, rows * b
    return A, b


def preconditioner(rng, device, A):
    """Good, weak, nonlinear or misleading. None if there are no such factors."""
    n, dense, choice = A.shape[0], A.toarray(), rng.integers(7)
    if choice < 3:
        precision = "bfloat16" if choice == 2 and A.dtype.kind == "f" else None
        try:
            return device.build(trisolve.ilu, A, n * (choice == 1), precision=precision)
        except np.linalg.LinAlgError:
            return None
    if choice == 3:
        return sp.diags_array(1 / np.where(dense.diagonal() == 0, 1, dense.diagonal()))
    if choice == 4:
        return np.linalg.inv(dense + 2.0**-20 * np.diag(abs(dense).sum(axis=1) + 1e-30))
    noise = np.random.default_rng(0)
    if choice == 5:
        return LinearOperator((n, n), lambda r: r * noise.uniform(0.9, 1.1, n), dtype=A.dtype)
    return sp.eye_array(n)


class Case(NamedTuple):
    kind: str
    A: sp.csr_array
    b: np.ndarray
    rtol: float
    x: np.ndarray | None


def attempt(device, seed):
    rng, kind = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    dtype = np.dtype(rng.choice(["d", "d", "D", "f", "F"]))
    A, b = (own.astype(dtype) for own in system(rng, kind, dtype.kind == "c"))
    A, trans = sp.csr_array(A), rng.choice([*"NNTH"])
    stored = {"N": A, "T": A.T, "H": A.conj().T}[trans]
    rtol = rng.choice([1e-4, 1e-8, 1e-12] if dtype.char in "dD" else [1e-3, 1e-5])
    if (M := preconditioner(rng, device, stored)) is None:
        M = sp.eye_array(len(b))
    if isinstance(M, LinearOperator) and not hasattr(M, "solve"):
        stored, trans = A, "N"
    x0 = None if rng.random() < 0.7 else (b * 10 ** rng.uniform(-3, 9)).astype(dtype)
    settings = {"rtol": rtol, "method": rng.choice([None, *METHODS]), "device": device.name}
    settings["maxiter"] = 1000 if device.kind == "cpu" or kind in SOLVABLE else 40
    S = trisolve.LinearSolver(device.matrix(stored), M, **settings)
    try:
        return Case(kind, A, b, rtol, solved(device, S, b, str(trans), x0))
    except trisolve.ConvergenceError:
        return Case(kind, A, b, rtol, None)


def is_right(case):
    """Its residual meets the tolerance, or else it is the exact x as nearly as that asks.

    In single precision it may be the rounding of such an x. The factor is for complex rows' sizes.
    """
    A, x, b = rational.real_form(case.A, case.x, case.b)
    unit = roundoff(case.x.real.dtype) * (case.x.dtype.char in "fF")
    r = np.maximum(abs((b - A @ x).astype(float)) - unit * (abs(A) @ abs(x)).astype(float), 0)
    sizes, b = abs(A).sum(axis=1).astype(float), b.astype(float)
    norms = [np.linalg.norm(r / d) / np.linalg.norm(b / d) for d in (1, np.where(sizes, sizes, 1))]
    if max(norms[0], norms[1] / (1 + np.iscomplexobj(case.x))) <= case.rtol:
        return True
    return rational.forward_error(case.A, case.x, case.b) * 2.0**-53 <= case.rtol + unit


def check(case):
    if case.x is None:
        assert case.kind not in SOLVABLE, case
    else:
        assert case.kind != "no solution", case
        assert is_right(case), case


def test_no_returned_x_is_wrong(device, seed):
    check(attempt(device, seed))


@pytest.mark.parametrize("first", range(1000, 3000, 400))
def test_nor_in_thousands_of_cases_of_which_most_are_solved(first):
    failures = dict.fromkeys(KINDS, 0)
    for seed in range(first, first + 400):
        case = attempt(Device("cpu"), seed)
        failures[case.kind] += case.x is None
        check(case)
    assert failures.pop("no solution") == 50
    assert max(failures.values()) < 25


def test_the_judgement_can_fail():
    A, b = sp.csr_array([[1e20, 0], [0, 1]]), np.array([1e20, 1])
    verdicts = [is_right(Case("", A, b, 1e-8, np.array([1.0, x]))) for x in (1, 1 + 1e-7, 0)]
    assert verdicts == [True, False, False]
