"""The options of pytest that make a short run count: the README's, and those of ``.ci/gpu``."""

import shutil
from pathlib import Path

import pytest
from processes import python

TESTS = Path(__file__).parents[1]
DOOMED = """
import os

def test_first():
    assert 6 * 7 == 43

def test_second():
    os._exit(1)
"""
MANY = """
import pytest

@pytest.mark.parametrize("case", range(50))
def test_often(case): pass

def test_once(): pass

@pytest.mark.slow
def test_slow(): pass
"""


@pytest.fixture(autouse=True)
def without_this_runs_options(monkeypatch):
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)


def test_a_failure_is_printed_before_a_later_test_ends_the_run(tmp_path):
    shutil.copy(TESTS / "conftest.py", tmp_path)
    (tmp_path / "test_doomed.py").write_text(DOOMED)
    for options in [], ["--failures-at-once"]:
        output = python("-m", "pytest", "--gpu", *options, cwd=tmp_path)
        assert ("assert (6 * 7) == 43" in output) == bool(options)


def test_no_stream_is_held_up_without_the_pool(cuda):
    """There cudaFree would wait for it."""
    collect = "-m", "pytest", "--gpu", "--collect-only", "-q", "solve/test_pattern.py"
    for options in [], ["--no-pool"]:
        assert ("is_held_up" in python(*collect, *options, cwd=TESTS)) == (not options)


def test_the_sample_has_a_few_cases_of_each_test_and_a_choice_gets_all(tmp_path):
    shutil.copy(TESTS / "conftest.py", tmp_path)
    (tmp_path / "test_many.py").write_text(MANY)
    here = {"cwd": tmp_path, "PYTHONPATH": str(TESTS)}

    def collected(*options):
        output = python("-m", "pytest", "--collect-only", "-q", *options, **here)
        return [output.count(f"test_many.py::test_{name}") for name in ("often", "once", "slow")]

    assert collected() == collected("--sample", ".") == [3, 1, 0]
    assert collected("--all") == collected(".") == collected("-k", "many") == [50, 1, 1]
