"""Machines unlike this one: without CuPy or a driver, with a plain processor, or with no JIT."""

from pathlib import Path

import pytest
from processes import python

PRELUDE = "import sys, numpy as np, trisolve\n"
SOLVE = "print(trisolve.spsolve_triangular(np.tri(2), [1, 3], **options))"


def solve_on(*devices):
    return "".join(f"options = {{'device': {device!r}}}; {SOLVE}\n" for device in devices)


def test_other_libraries_are_imported_only_when_they_are_needed():
    loaded = "print({'cupy', 'ml_dtypes', 'torch', 'jax'} & set(sys.modules))\n"
    narrow = f"options = {{'storage': 'bfloat16'}}; {SOLVE}\n"
    output = python("-c", PRELUDE + solve_on(None) + loaded + narrow + loaded)
    assert output.splitlines() == ["[1. 2.]", "set()", "[1. 2.]", "{'ml_dtypes'}"]


def test_a_binding_without_its_framework_names_the_missing_module():
    for name in "torch", "jax":
        output = python("-c", f"{PRELUDE}sys.modules['{name}'] = None\ntrisolve.{name}")
        assert output.splitlines()[-1].startswith(f"ModuleNotFoundError: import of {name} ")


def test_without_cupy_auto_falls_back_and_cuda_says_what_to_install():
    output = python("-c", f"{PRELUDE}sys.modules['cupy'] = None\n{solve_on('auto', 'cuda')}")
    assert output.startswith("[1. 2.]\n")
    assert "[cuda12] or [cuda13]" in output.splitlines()[-1]


@pytest.mark.cuda_tools
def test_without_a_gpu_auto_falls_back_and_cuda_says_what_to_install():
    output = python("-c", PRELUDE + solve_on("auto", "cuda"), CUDA_VISIBLE_DEVICES="")
    assert output.startswith("[1. 2.]\n")
    assert "install an NVIDIA driver" in output.splitlines()[-1]


def test_with_the_jit_disabled_a_solve_says_so_and_the_import_works():
    program = f"{PRELUDE}print(trisolve.sentinel('float32'))\n{solve_on(None)}"
    first, *_, last = python("-u", "-c", program, NUMBA_DISABLE_JIT="1").splitlines()
    assert first == "nan"
    assert last.startswith("RuntimeError: NUMBA_DISABLE_JIT is set")
    assert "set it to 0" in last
    assert python("-c", program, NUMBA_DISABLE_JIT="0") == "nan\n[1. 2.]\n"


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
