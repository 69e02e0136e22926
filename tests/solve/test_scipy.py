"""SciPy's own tests of ``spsolve_triangular``, pointed at trisolve."""

import warnings
from functools import partial

import pytest

import trisolve

with warnings.catch_warnings(action="ignore", category=pytest.PytestUnknownMarkWarning):
    from scipy.sparse.linalg._dsolve.tests import test_linsolve


class TestSpsolveTriangular(test_linsolve.TestSpsolveTriangular):
    @pytest.fixture(autouse=True)
    def pointed_at_trisolve(self, device, monkeypatch):
        solve = partial(trisolve.spsolve_triangular, device=device.name)
        monkeypatch.setattr(test_linsolve, "spsolve_triangular", solve)
