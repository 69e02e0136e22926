"""A kernel's machine code, from NVRTC and nvdisasm, and what can be counted in it without a GPU."""

import heapq
import re
import subprocess
from importlib.metadata import files
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from trisolve._backends.cuda.planner.layout import BATCH
from trisolve._backends.cuda.source import COMPILE_OPTIONS

SCOREBOARDS = 6
# Cycles that the code does not state: for a load from shared memory or a shuffle to return, and
# what a branch costs more if it is taken. They are the usual figures, and not measured here.
LATENCY, JUMP = 30, 7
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
    stall: int  # Cycles until the next one may issue.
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
        yield Instruction(
            text, high >> 41 & 15, high >> 46 & 7, waits, jumps + [at + 1] * (not stops)
        )


def tile_start(cubin):
    """The dependent trips to global memory before each barrier of the planned kernel's start.

    The barriers follow the tile's look-up, its staging, and b with the first entries.
    Loads that are under way together make one trip, and taking the ticket is one too. Every branch
    counts as possible, so this is the most for any tile and any arguments.
    """
    program = [*_program(cubin)]
    stops = [at for at, line in enumerate(program) if "BAR.SYNC" in line.text][:3]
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


def _shortest(program, start, advance, is_goal, state=()):
    """The fewest instructions from one to a goal, as their numbers; None if there is no way.

    ``advance(state, text)`` gives the state after an instruction, or None to bar it.
    """
    queue, seen = [(0, start, state, ())], set()
    while queue:
        length, at, state, path = heapq.heappop(queue)
        if path and is_goal(at, state):
            return [*path, at]
        if (at, state) not in seen and (after := advance(state, program[at].text)) is not None:
            seen.add((at, state))
            for successor in program[at].successors:
                heapq.heappush(queue, (length + 1, successor, after, (*path, at)))
    return None


def shallow_turn(cubin):
    """A warp's instructions and barriers for its rows of a shallow plan in float64.

    Each row has one lane and one batch, and finds its entries solved. Another warp has the ticket.
    """
    program = [*_program(cubin)]
    barriers = [at for at, line in enumerate(program) if "BAR.SYNC" in line.text]
    whole = BATCH + 5, True  # A reciprocal takes five fused products.

    def advance(state, text):
        products = min(state[0] + ("DFMA" in text), whole[0])
        return products, state[1] or bool(re.search(r"\bSTG?\.E\S*STRONG", text))

    def is_back(at, state):
        return at == barriers[0] and state == whole

    return len(_shortest(program, barriers[0], advance, is_back, (0, False))) - 1, len(barriers)


def _cycles(program, path):
    """Until the last instruction of a path issues, if the warp has its processor to itself."""
    now, ready = 0, [0] * (SCOREBOARDS + 2)
    for at, following in pairwise(path):
        ready[program[at].signals] = now + LATENCY
        now += program[at].stall + JUMP * (following != at + 1)
        now = max([now, *(ready[board] for board in program[following].waits)])
    return now


class Spin(NamedTuple):
    """A loop that polls shared memory, and the cycles from a publish, through it, to the next.

    They are for a row with one lane and for one with two, and None if it leads to no such publish.
    """

    instructions: int
    alone: int | None
    shuffled: int | None


def _to_next_publish(program, loop, shuffles):
    def advance(state, text):
        if re.search(r"\bLD|VOTE", text):
            return None
        return state[0] or "SHFL" in text, state[1] or bool(re.search("[DF]MUL", text))

    def publishes(at, state):
        return "STS" in program[at].text and state == (shuffles, True)

    if (tail := _shortest(program, loop[-1] + 1, advance, publishes, (False, False))) is None:
        return None
    # The store takes half a load's time, and arrives halfway through a look.
    return (LATENCY + _cycles(program, loop + loop[:1])) // 2 + _cycles(program, loop + tail)


def spins(cubin):
    program = [*_program(cubin)]
    for end, line in enumerate(program):
        loop = [*range(min(line.successors, default=end + 1), end + 1)]
        text = " ".join(program[at].text for at in loop)
        if "LDS" in text and "VOTE" in text and not re.search("SHFL|SLEEP|LDG", text):
            yield Spin(len(loop), *(_to_next_publish(program, loop, own) for own in (False, True)))
