"""What ``refine``'s errors advise works, and so does what the example advises for each reason."""

import re
import runpy
import sys
from pathlib import Path

import advice
import numpy as np
import pytest
import scipy.sparse as sp

import trisolve

L, b = np.array([[2.0, 0], [1, 4]]), np.array([2.0, 5])


def solves(**settings):
    result = trisolve.refine(L, b, trisolve.TriangularSolver(L), **settings)
    return result.converged and result.x.tolist() == [1, 1]


CASES = {
    "residual": (
        lambda: solves(residual="float128"),
        "residual='float128' is not known; use 'float64' or 'double-double'",
        lambda: all(solves(residual=name) for name in ("float64", "double-double")),
    ),
    "rows of x0": (
        lambda: solves(x0=np.ones(3)),
        r"x0 has shape \(3,\).*pass shape \(2,\)",
        lambda: solves(x0=np.ones(2)),
    ),
    "columns of x0": (
        lambda: solves(x0=np.ones((2, 1))),
        r"x0 has shape \(2, 1\) and b has \(2,\); pass arrays of one shape",
        lambda: solves(x0=np.ones(2)),
    ),
    "masked x0": (
        lambda: solves(x0=np.ma.array(b, mask=[0, 1])),
        "x0.*filled",
        lambda: solves(x0=np.ma.array(b, mask=[0, 1]).filled(0)),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_advice_works(name):
    advice.follow(*CASES[name])


def test_the_example_says_why_runs_stopped_and_its_advice_works(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setattr(sys, "argv", ["mixed_precision.py", "--device=cpu"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "mixed_precision.py"))
    output = capsys.readouterr().out
    rows = re.findall(r"^(\w+) +(ir|fgmres) +(\S+) +\d+ +\S+ +(\S+)  (.+)$", output, re.M)
    assert len(rows) == 16
    failures = {reason for *_, reason in rows} - {"converged"}
    assert failures
    assert all(re.search(f"^{reason}: .*wider format", output, re.M) for reason in failures)
    for precision, _, residual, error, reason in rows:
        assert reason == "converged" or precision.endswith("16")
        is_accurate = float(error) <= 4 * 2.0**-53  # One more for the reference's own rounding.
        assert reason != "converged" or is_accurate == (residual == "double-double")


@pytest.mark.parametrize("residual", ["float64", "double-double"])
def test_a_format_with_more_range_cures_an_overflow(residual):
    A = sp.csc_array(sp.eye_array(30) - 3 * sp.eye_array(30, k=-1))
    reasons = [
        trisolve.refine(
            A, np.eye(30)[0], trisolve.TriangularSolver(A, precision=p), residual=residual
        ).reason
        for p in ("float16", "float32")
    ]
    assert reasons == ["not finite", "converged"]
