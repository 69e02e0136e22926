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

KINDS = (
    "definite",
    "indefinite",
    "general",
    "graded",
    "penalty",
    "units",
    "consistent",
    "no solution",
)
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
        b = A @ b + (kind == "no solution") * 2.0 ** -rng.integers(0, 4) * abs(A).max()
        signs = np.where(rng.random(n) < rng.choice([0, 0.5, 0.5]), -1, 1)  # They may hide that.
        return signs[:, None] * A * signs, signs * b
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
        return rows[:, None] * A * columns, rows ** rng.integers(2) * b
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


def length(vector):
    return np.linalg.norm(vector.astype(float))


def is_right(case):
    """Whether x meets the tolerance; or else leaves only rounding, and is near the exact one.

    It is then the rounding of an x that leaves of b that tolerance, or 1e-10. A complex number's
    size is that of its larger part, which costs each norm of scaled rows a factor of 2.
    """
    A, x, b = rational.real_form(case.A, case.x, case.b)
    unit, slack = roundoff(case.x.real.dtype), 1 + np.iscomplexobj(case.x)
    sizes = np.where((sums := abs(A).sum(axis=1).astype(float)), sums, 1)
    r, rounding = b - A @ x, (unit + 4 * roundoff("float64")) * (abs(A) @ abs(x))
    for d, rtol in (1, case.rtol), (sizes, slack * case.rtol):
        if length(r / d) > rtol * length(b / d) + length(rounding / d):
            return False
    if length(r) <= case.rtol * length(b) or (exact := rational.solved(A, b)) is None:
        return True
    inverse = np.array([rational.solved(A, e) for e in rational.exactly(np.diag(sizes))], float)
    left = slack * max(case.rtol, 1e-10) * abs(b / sizes).max()
    return abs(x - exact).max() <= abs(inverse).sum(axis=0).max() * left + unit * abs(exact).max()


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
    A, b = sp.csr_array([[1, 1], [1, 1 + 2.0**-50]]), np.array([0.0, 1])
    verdicts = [is_right(Case("", A, b, 1e-8, x * np.array([-1.0, 1]))) for x in (2**50, 2**49)]
    assert verdicts == [True, False]
