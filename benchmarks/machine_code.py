"""A kernel's machine code, from NVRTC and nvdisasm, and what can be counted in it without a GPU."""

import re
import subprocess
from importlib.metadata import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from trisolve._backends.cuda.source import COMPILE_OPTIONS

SCOREBOARDS = 6
ENDLESS = 20  # Trips. Only a loop with a load in it comes to so many.


def compiled(source, architecture):
    """The PTX and the cubin, with the option that CuPy appends. A warning is an error."""
    from cupy_backends.cuda.libs import nvrtc

    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        try:
            options = [*COMPILE_OPTIONS, "-ftz=true", f"-arch=sm_{architecture}"]
            nvrtc.compileProgram(program, options)
        finally:
            if log := nvrtc.getProgramLog(program).strip():
                raise RuntimeError(log)
        return nvrtc.getPTX(program).decode(), nvrtc.getCUBIN(program) + b"\0"
    finally:
        nvrtc.destroyProgram(program)


def disassembled(code, *options):
    (tool,) = (file for file in files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm")
    with TemporaryDirectory() as folder:
        (path := Path(folder, "code")).write_bytes(code)
        return subprocess.check_output([tool.locate(), *options, path], text=True)


def registers(cubin):
    """Those that each thread of the one kernel is given."""
    return int(re.search(r"EIATTR_REGCOUNT.*?\.word\s+0x(\w+)", disassembled(cubin), re.S)[1], 16)


class Instruction(NamedTuple):
    """A load names a scoreboard, and a later instruction waits until that one has no load left."""

    text: str
    signals: int
    waits: list[int]
    successors: list[int]


def _program(cubin):
    pattern = r"^(\.L_x_\d+):|\*/\s+(\S.*?) ?;.*\n\s*/\* 0x(\w{16}) \*/"
    labels, lines = {}, []
    for label, text, high in re.findall(pattern, disassembled(cubin, "-c", "-hex"), re.M):
        if label:
            labels[label] = len(lines)
        else:
            lines.append((text, int(high, 16)))
    for at, (text, high) in enumerate(lines):
        jumps = [labels[label] for label in re.findall(r"\bBRA\b.*`\((\S+)\)", text)]
        stops = re.match(r"BRA `|EXIT|RET", text)
        # A routine that is called may wait for any load.
        mask = ~0 if re.search(r"\b(CALL|DEPBAR)\b", text) else high >> 52
        waits = [board for board in range(SCOREBOARDS) if mask >> board & 1]
        yield Instruction(text, high >> 46 & 7, waits, jumps + [at + 1] * (not stops))


def tile_start(cubin):
    """The dependent trips to global memory before each barrier of the planned kernel's start.

    The barriers follow the ticket, the tile's look-up, its staging, and b with the first entries.
    Loads that are under way together make one trip, and taking the ticket is one too. Every branch
    counts as possible, so this is the most for any tile and any arguments.
    """
    program = [*_program(cubin)]
    stops = [at for at, line in enumerate(program) if "BAR.SYNC" in line.text][:4]
    # Before each instruction: the trips made, and those after which each scoreboard is clear.
    states, work = {0: (0,) * (1 + SCOREBOARDS)}, [0]
    while work:
        line, (made, *clear) = program[at := work.pop()], states[at]
        made = max([made, *(clear[board] for board in line.waits)])
        if re.search(r"\b(LDG?|ATOMG?)\.E", line.text) and line.signals < SCOREBOARDS:
            clear[line.signals] = min(made + 1, ENDLESS)
        state = max(made, *clear) if at in stops else made, *clear
        for successor in (successor for successor in line.successors if successor <= stops[-1]):
            known = states.get(successor)
            states[successor] = tuple(map(max, state, known or state))
            if states[successor] != known:
                work.append(successor)
    return [max(states[at]) for at in stops]
