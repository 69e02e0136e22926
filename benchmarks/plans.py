"""Counts from the GPU's plans and machine code. It needs NVRTC but no GPU, and measures none.

The first three are the most along any path of dependencies.

global hops             dependencies that pass from one tile to another
waits                   steps that poll
serial loads            loads of the matrix that can start only after an earlier row is published
cache lines of b        those that a warp meets in one read of a float64 vector
planning / SciPy call   the time of the GPU's planner when NumPy runs it
passes                  how often the matrix is read, where the columns' bulk sets the time
direct steps / levels   the one-shot kernel's serial steps, given the rows that an H100 holds
lanes at work           those of a warp's 32 that have a row, in the average step
trips                   loads from global memory that each wait for the one before, from a ticket on
cycles                  from publish to publish, by the stalls that the code states, and 30 cycles
                        for a load from shared memory
instructions, barriers  what a warp of a shallow plan runs for rows of up to four solved entries
"""

import json
from functools import cache, partial
from itertools import product

import cases
import machine_code
import plan_graph
import report
from direct_steps import serial_steps
from plan_model import modelled_time
from scipy.sparse.linalg import spsolve_triangular

from trisolve import TriangularSolver
from trisolve._backends.cuda.backend import CudaBackend
from trisolve._backends.cuda.planner import choose
from trisolve._backends.cuda.planner.encode import lay_out
from trisolve._backends.cuda.planner.graph import plain_graph
from trisolve._backends.cuda.planner.host import HOST_PASSES
from trisolve._backends.cuda.planner.layout import GROUP_COLUMNS, THREADS
from trisolve._backends.cuda.planner.tilings import TILINGS
from trisolve._backends.cuda.source import KernelSpec
from trisolve._backends.cuda.team import Team
from trisolve._data.formats import FORMATS, as_dtype
from trisolve._data.options import Options
from trisolve._data.triangle import triangle_of

# What goes into plans.json. The model's time is no measurement, so the table leaves it out.
COUNTS = "levels", "global_hops", "waits", "serial_loads", "serial_loads_8", "model_us"
FEW_COLUMNS = 2, 3, 4
BATCHES = 64, 256, 4096
ARCHITECTURE, PROCESSORS, REGISTERS, PROCESSOR_THREADS = 90, 132, 2**16, 2048  # Of an H100.


def _triangle(matrix):
    return triangle_of(matrix, None, unit=False, check=True)


def graph(matrix, columns=1):
    return plain_graph(_triangle(matrix).sparsity, columns, HOST_PASSES)


def shallow(matrix, columns=1):
    """The plan with no tiles, which any triangle can have."""
    return choose.shallow(graph(matrix, columns), columns)


def candidates_of(plain, columns):
    """Every plan that the planner could choose for a graph, with so many columns at a time."""
    if choose.may_be_shallow(plain, columns):
        yield choose.shallow(plain, columns)
    for own, tiling in product(choose.graphs(plain, columns), TILINGS):
        yield from reversed(choose.tiled_candidates(own, tiling, plain.space, columns))


def candidates(matrix, columns=1):
    return candidates_of(graph(matrix, columns), columns)


def planned(matrix, candidate=None):
    """All the host's work for a solver on a GPU: the candidate, its arrays and its values."""
    triangle = _triangle(matrix)
    candidate = candidate or choose.choose(triangle.sparsity, 1, HOST_PASSES)
    arrays, sources = lay_out(candidate.graph, candidate.cut)
    return candidate, arrays, triangle.data[sources]


def solver_with(matrix, candidate, precision=None, storage=None, scale=True):
    """A solver on the current GPU that uses this candidate for any b, and has no transpose."""
    options = Options.checked(precision, storage, scale, "cuda", None)
    backend = CudaBackend(None, lambda *_: candidate)
    solver = TriangularSolver.__new__(TriangularSolver)
    with backend.active():
        solver._analyse(_triangle(matrix), options, False, True, backend)
    return solver


def counts(candidate, arrays=None):
    if candidate.cut.is_shallow:  # Every dependency is a hop, and a wait.
        hops = candidate.space.depth - 1
        return {"global_hops": hops, "waits": hops, "serial_loads": None}
    arrays = arrays or lay_out(candidate.graph, candidate.cut)[0]
    return plan_graph.counts(plan_graph.read_graph(arrays))


def planner(matrix):
    """What gives the chosen candidate for so many columns at a time, and remembers it."""
    return cache(partial(choose.choose, _triangle(matrix).sparsity, passes=HOST_PASSES))


def passes(plan_for, k):
    """Over the matrix, for k columns; None unless their bulk would set the time one by one."""
    single = plan_for(1).estimate
    return (
        choose.for_columns(plan_for, k).estimate.groups(k) if single.bulk(k) > single.path else None
    )


def batch_figures(matrix, items):
    chosen = choose.for_columns(planner(matrix), 1, items)
    graph = plan_graph.read_graph(lay_out(chosen.graph, chosen.cut)[0])
    return {
        "items": items,
        "items at a time": chosen.estimate.columns,
        "lanes at work, of 32": plan_graph.lanes_at_work(graph, chosen.estimate.columns, items),
    }


def _cubin(spec):
    return machine_code.compiled(spec.source(), ARCHITECTURE)[1]


@cache
def direct_blocks():
    """Those of the direct kernel that the GPU holds at once. Registers go in eights."""
    registers = -(-machine_code.registers(_cubin(KernelSpec("direct"))) // 8) * 8
    return PROCESSORS * (min(REGISTERS // registers, PROCESSOR_THREADS) // THREADS)


def direct_steps(matrix):
    team = Team.of(matrix.shape[0], matrix.nnz, 1, direct_blocks())
    return serial_steps(matrix, cases.is_lower(matrix), team.tile_rows, direct_blocks())


def start_figures(columns):
    _, staged, with_b = machine_code.tile_start(_cubin(KernelSpec("planned", columns=columns)))
    return {
        "columns at a time": columns,
        "trips to the first step": staged,
        "to its entries and b": with_b,
    }


def poll_figures(name):
    spins = [*machine_code.spins(_cubin(KernelSpec("planned", *[as_dtype(name)] * 2)))]
    return {
        "format": name,
        "instructions in the longest poll": max(spin.instructions for spin in spins),
        "cycles from publish to publish": min(spin.alone for spin in spins if spin.alone),
        "with two lanes a row": min(spin.shuffled for spin in spins if spin.shuffled),
    }


def shallow_figures():
    found = machine_code.shallow_turn(_cubin(KernelSpec("planned", shallow=True)))
    return dict(zip(("instructions", "barriers"), found, strict=True))


def figures(matrix, plan_for=None):
    plan_for = plan_for or planner(matrix)
    candidate, arrays, values = planned(matrix, plan_for(1))
    block = choose.for_columns(plan_for, 8)
    single = counts(candidate, arrays)
    wide = single if block is candidate else counts(block)
    pattern, held = sum(array.nbytes for array in arrays), values.size
    return {
        "tiling": candidate.tiling,
        "levels": candidate.space.depth,
        **single,
        "tiling_8": "the same" if block is candidate else block.tiling,
        "serial_loads_8": wide["serial_loads"],
        "cache lines of b": plan_graph.cache_lines(arrays),
        "model_us": modelled_time(candidate, arrays) / 1000,
        "bytes / CSR, float64": (pattern + 8 * held) / cases.csr_bytes(matrix),
        "float16": (pattern + 2 * held) / cases.csr_bytes(matrix, 2),
    }


def planning_cost(matrix):
    b, lower = cases.right_hand_side(matrix), cases.is_lower(matrix)
    calls = {"plan": lambda: planned(matrix), "scipy": lambda: spsolve_triangular(matrix, b, lower)}
    times = report.interleaved(calls, seconds=0.3, rounds=3)
    return times["plan"] / times["scipy"]


def _heading(key):
    return key.replace("_8", ", 8 columns").replace("_", " ")


def main(arguments=None):
    parser = report.parser(__doc__)
    parser.add_argument("--only", default="", help="take the cases whose name contains this")
    args = parser.parse_args(arguments)
    rows, costs, records = [], [], []
    others = [
        name for name in (*cases.names(args.matrices), *cases.meshes()) if args.only not in name
    ]
    for name, matrix in cases.triangles(
        args.matrices, args.toy, without=others, more=cases.meshes()
    ):
        found = figures(matrix, plan_for := planner(matrix))
        records.append({"name": name, **{key: found[key] for key in COUNTS}})
        shown = {_heading(key): value for key, value in found.items() if key != "model_us"}
        rows.append({"case": name, **shown, "planning / SciPy call": planning_cost(matrix)})
        few = {f"passes, {k} columns": passes(plan_for, k) for k in FEW_COLUMNS}
        direct = {"direct steps / levels": direct_steps(matrix) / found["levels"]}
        costs.append({"case": name, **few, **direct})
    if not rows:
        parser.error(f"no case has {args.only!r} in its name and a full diagonal")
    command = f"python benchmarks/plans.py{report.option(args)}"
    sections = {
        f"`{command}`; planning was timed on {report.machine()}.": rows,
        "A few columns, where their bulk sets the time; and the direct kernel on an H100.": costs,
        "A batch of trees of 256 rows.": [batch_figures(cases.river(256), n) for n in BATCHES],
        f"A tile's start in the machine code for sm_{ARCHITECTURE}, in float64.": [
            *map(start_figures, GROUP_COLUMNS)
        ],
        "Its waits on shared memory. Cycles are counted, not measured.": [
            *map(poll_figures, FORMATS)
        ],
        "A warp's way through its rows of a shallow plan.": [shallow_figures()],
    }
    text = "\n".join(f"{title}\n\n{report.table(table)}" for title, table in sections.items())
    report.save(args.out, "plans.md", text)
    report.save(args.out, "plans.json", json.dumps(records, indent=1) + "\n")
    print(text)


if __name__ == "__main__":
    main()
