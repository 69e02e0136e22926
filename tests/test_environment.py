"""Machines unlike this one: without CuPy or a driver, with a plain processor, or read-only."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import trisolve

PRELUDE = "import sys, numpy as np, trisolve\n"
SOLVE = "print(trisolve.spsolve_triangular(np.tri(2), [1, 3], **options))"


def python(*arguments, cwd=None, **environment):
    command, env = [sys.executable, *arguments], os.environ | environment
    done = subprocess.run(command, cwd=cwd, env=env, text=True, capture_output=True)
    return done.stdout + done.stderr


def solve_on(*devices):
    return "".join(f"options = {{'device': {device!r}}}; {SOLVE}\n" for device in devices)


def test_cupy_and_ml_dtypes_are_imported_only_when_they_are_needed():
    loaded = "print({'cupy', 'ml_dtypes'} & set(sys.modules))\n"
    narrow = f"options = {{'storage': 'bfloat16'}}; {SOLVE}\n"
    output = python("-c", PRELUDE + solve_on(None) + loaded + narrow + loaded)
    assert output.splitlines() == ["[1. 2.]", "set()", "[1. 2.]", "{'ml_dtypes'}"]


def test_without_cupy_auto_falls_back_and_cuda_says_what_to_install():
    output = python("-c", f"{PRELUDE}sys.modules['cupy'] = None\n{solve_on('auto', 'cuda')}")
    assert output.startswith("[1. 2.]\n")
    assert "[cuda12] or [cuda13]" in output.splitlines()[-1]


@pytest.mark.cuda_tools
def test_without_a_gpu_auto_falls_back_and_cuda_says_what_to_install():
    output = python("-c", PRELUDE + solve_on("auto", "cuda"), CUDA_VISIBLE_DEVICES="")
    assert output.startswith("[1. 2.]\n")
    assert "install an NVIDIA driver" in output.splitlines()[-1]


def test_an_installation_where_nothing_can_be_cached_solves(tmp_path):
    package = tmp_path / "trisolve"
    shutil.copytree(Path(trisolve.__file__).parent, package, ignore=lambda *_: ["__pycache__"])
    for module in package.rglob("__init__.py"):
        module.with_name("__pycache__").touch()  # Unlike a permission, this stops root too.
    nowhere = {"NUMBA_CACHE_DIR": "", "HOME": os.devnull, "XDG_CACHE_HOME": os.devnull}
    program = f"{PRELUDE}{solve_on(None)}print(trisolve.__path__[0])"
    assert python("-c", program, cwd=tmp_path, **nowhere) == f"[1. 2.]\n{package}\n"


def test_a_processor_without_fma_or_half_conversions_rounds_the_same():
    tests = Path(__file__).parent
    output = python(
        *("-m", "pytest", "-q", "-p", "no:cacheprovider"),
        *(tests / name for name in ("test_rounding.py", "test_promises.py")),
        *("-k", "planned-cpu and (-float16 or -bfloat16) and (16_bit or once) and not float32"),
        NUMBA_CPU_NAME="generic",
        PYTEST_ADDOPTS="",
    )
    assert " passed" in output.splitlines()[-1], output
    assert "failed" not in output.splitlines()[-1], output
