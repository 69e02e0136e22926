"""The compile layer: NVRTC builds every kernel for every architecture, and the SASS is read."""

import re
import subprocess
from importlib.metadata import files
from itertools import product

import numpy as np
import pytest
from oracle import FORMATS

from trisolve._backends.cuda.source import COMPILE_OPTIONS, Unit

pytestmark = pytest.mark.cuda_tools

ARCHITECTURES = 75, 80, 90, 100, 120
COMPLEX = np.dtype(np.complex128), np.dtype(np.complex64)
PAIRS = [*product(map(np.dtype, FORMATS), repeat=2), *product(COMPLEX, repeat=2)]
UNITS = [Unit(file, *pair) for file in ("planned", "direct") for pair in PAIRS]
UNITS += [Unit("convert"), Unit("vectors"), Unit("vectors", COMPLEX[0], COMPLEX[0])]


def compiled(source, architecture):
    """The PTX and the cubin, with the option that CuPy appends."""
    from cupy_backends.cuda.libs import nvrtc

    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*COMPILE_OPTIONS, "-ftz=true", f"-arch=sm_{architecture}"])
        assert not nvrtc.getProgramLog(program).strip()
        return nvrtc.getPTX(program).decode(), nvrtc.getCUBIN(program) + b"\0"
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    finally:
        nvrtc.destroyProgram(program)


def disassembled(cubin, folder):
    (tool,) = (file for file in files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm")
    (folder / "kernel.cubin").write_bytes(cubin)
    return subprocess.check_output([tool.locate(), "-c", folder / "kernel.cubin"], text=True)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("unit", UNITS, ids=lambda unit: unit.kernel)
def test_the_machine_code_polls_strongly_keeps_subnormals_and_does_not_spill(
    unit, architecture, tmp_path
):
    ptx, cubin = compiled(unit.source(), architecture)
    sass = disassembled(cubin, tmp_path)
    assert not re.search(r"\.ftz\S*\.f(32|16)", ptx)
    assert not re.search(r"\b(FFMA|FMUL|F2F|HADD2)\S*\.FTZ", sass)
    if unit.stored.kind != "c":
        assert not re.search(r"\b(LDL|STL)\b", sass)
    if unit.file in ("planned", "direct"):
        width = {2: r"\.U16", 4: "", 8: r"\.64"}[
            unit.solved.itemsize // (1 + (unit.solved.kind == "c"))
        ]
        assert re.search(rf"\bLD\.E{width}\.STRONG\.GPU", sass)
        assert re.search(rf"\bSTG?\.E{width}\.STRONG\.GPU", sass)
        assert "NANOSLEEP" in sass
        assert not re.search(r"\bMEMBAR\b|\bLDG\S*\.CONSTANT", sass)


def test_float32_arithmetic_outside_the_primitives_would_be_seen(tmp_path):
    source = Unit("planned", np.dtype("float32"), np.dtype("float32")).source()
    ptx, cubin = compiled(source.replace("product(total, operand)", "total * operand"), 90)
    assert "mul.ftz.f32" in ptx
    assert "FMUL.FTZ" in disassembled(cubin, tmp_path)
