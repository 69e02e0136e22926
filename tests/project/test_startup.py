"""The first minute: what is compiled, what is reported, and ``python -m trisolve``."""

import gc
import logging
import re
import sys
import tomllib
from pathlib import Path

import cases
import numpy as np
import pytest
import startup
from processes import python
from scipy.sparse.linalg import cg

import trisolve
from trisolve import __main__ as command
from trisolve._backends.cuda.runtime import NoGpuError
from trisolve._data import progress
from trisolve.kernels.cpu.jit import kernel

ROOT = Path(__file__).parents[2]
REPORTING = "import logging; logging.basicConfig(level='INFO', format='%(name)s %(message)s')\n"


def test_the_readmes_example_plans_nothing_and_reports_only_if_asked(tmp_path):
    (example,) = startup.programs(ROOT, toy=True).values()
    program = f"{startup.WITHOUT_CUPY}{example}\nprint(x.tobytes().hex())"
    cold, *lines = python("-c", REPORTING + program, NUMBA_CACHE_DIR=str(tmp_path)).splitlines()
    names = [re.fullmatch(r"trisolve.compile compiling (\w+) for the CPU", n)[1] for n in lines]
    assert len(names) == len([*(tmp_path / "trisolve").iterdir()])
    assert "solve_by_rows" in names
    assert not {"cut_tiles", "encode", "solve_tiles"} & {*names}
    assert python("-c", REPORTING + program, NUMBA_CACHE_DIR=str(tmp_path)) == f"{cold}\n"
    for entry in tmp_path.glob("*/gather*"):
        entry.unlink()
    assert python("-c", program, NUMBA_CACHE_DIR=str(tmp_path)) == f"{cold}\n"


@pytest.mark.parametrize("is_long", [False, True])
def test_the_steps_of_a_long_set_up_are_information(is_long, caplog, monkeypatch):
    A = cases.poisson(10, 2)
    monkeypatch.setattr(progress, "LONG_WORK", 100 if is_long else 10**6)
    with caplog.at_level(logging.DEBUG, "trisolve.setup"):
        trisolve.ilu(A, 1, matching=True, ordering="rcm")
    records = [record for record in caplog.records if record.name == "trisolve.setup"]
    steps = [record.message.split()[0] for record in records]
    assert steps == ["matching", "finding", "finding", "planning", "computing"]
    assert {record.levelname for record in records} == {"INFO" if is_long else "DEBUG"}


@pytest.mark.parametrize("collects", [True, False])
def test_compiling_leaves_the_collector_as_it_was_even_if_it_fails(collects):
    def untypable():
        return object()

    (gc.enable if collects else gc.disable)()
    try:
        with pytest.raises(Exception, match="object"):
            kernel(untypable)()
        assert gc.isenabled() == collects
    finally:
        gc.enable()


@pytest.fixture
def without_gpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)


def test_the_command_names_the_versions_and_passes_its_checks(without_gpu, capsys):
    assert command.main([]) == 0
    output = capsys.readouterr().out
    assert f"trisolve {trisolve.__version__}," in output
    assert f"numpy {np.__version__}," in output
    assert "no GPU (" in output
    assert len(re.findall(r"cpu: solves in b?float\d+ \.* ok", output)) == 4


def test_the_command_checks_each_format_on_each_gpu(cuda, capsys, monkeypatch):
    import cupy

    if cuda.kind == "emulated":
        monkeypatch.setattr(command, "SMALL", (8, 2))
    assert command.main([]) == 0
    passed = re.findall(r"(cuda:\d+): solves in (\w+) \.* ok", capsys.readouterr().out)
    assert len({*passed}) == 4 * cupy.cuda.runtime.getDeviceCount()


def test_a_gpu_that_cannot_compile_fails_its_checks(cuda, capsys, monkeypatch):
    def refuse(_):
        raise NoGpuError("kernels cannot be compiled")

    monkeypatch.setattr("trisolve._backends.cuda.backend.find_gpu", refuse)
    assert command.main([]) == 1
    assert "kernels cannot be compiled" in capsys.readouterr().out


@pytest.mark.parametrize("verdict", ["WRONG", "FAILED"])
def test_the_command_reports_a_fault_and_goes_on(verdict, without_gpu, capsys, monkeypatch):
    solve = trisolve.spsolve_triangular

    def faulty(A, b, precision):
        x = solve(A, b, precision=precision)
        if precision == "float16":
            x[-1 if verdict == "WRONG" else len(x)] *= 1 + 2**-10
        return x

    monkeypatch.setattr(trisolve, "spsolve_triangular", faulty)
    assert command.main([]) == 1
    output = capsys.readouterr().out
    assert re.search(rf"solves in float16 \.* {verdict}", output)
    assert output.endswith("1 of 9 checks FAILED.\n")


def test_the_commands_cg_would_fail_without_a_preconditioner(monkeypatch):
    monkeypatch.setattr(command, "cg", lambda A, b, M, maxiter: cg(A, b, maxiter=maxiter))
    assert not command._preconditions("cpu")


def test_the_command_runs_as_a_module():
    assert python("-m", "trisolve", "--help").startswith("usage: python -m trisolve")


def test_the_version_is_written_once():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert settings["tool"]["setuptools"]["dynamic"]["version"] == {"attr": "trisolve.__version__"}
    assert re.fullmatch(r"\d+\.\d+\.\d+", trisolve.__version__)
