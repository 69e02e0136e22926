"""What a GPU plan promises, read from the plan alone. It needs no GPU and measures none."""

import json
from functools import cache, partial

import cases
import plan_graph
import report
from scipy.sparse.linalg import spsolve_triangular

from trisolve import TriangularSolver
from trisolve._backends.cuda.backend import CudaBackend
from trisolve._backends.cuda.planner import choose
from trisolve._backends.cuda.planner.encode import lay_out
from trisolve._data.options import Options
from trisolve._data.triangle import triangle_of
from trisolve._solve.prepared import PreparedTriangle
from trisolve._solve.update import Updater

# What goes into plans.json. The model's time is no measurement, so the table leaves it out.
COUNTS = "levels", "global_hops", "waits", "serial_loads", "serial_loads_8", "model_us"


def _triangle(matrix):
    return triangle_of(matrix, None, unit=False, check=True)


def candidates(matrix, columns=1):
    """Every plan that the planner could choose for so many columns at a time."""
    return choose.candidates(_triangle(matrix).sparsity, columns)


def planned(matrix, candidate=None):
    """All the host's work for a solver on a GPU: the candidate, its arrays and its values."""
    triangle = _triangle(matrix)
    candidate = candidate or choose.choose(triangle.sparsity, 1)
    arrays, sources = lay_out(candidate.graph, candidate.cut)
    return candidate, arrays, triangle.data[sources]


def solver_with(matrix, candidate, precision=None, storage=None, scale=True):
    """A solver on the current GPU that uses this candidate for any b, and has no transpose."""
    options = Options.checked(precision, storage, scale, "cuda", None)
    backend = CudaBackend(None, lambda *_: candidate)
    solver = TriangularSolver.__new__(TriangularSolver)
    with backend.active():
        prepared = PreparedTriangle.of(_triangle(matrix), options, backend)
    solver._set_up(prepared, Updater(prepared, unit=False, check=True))
    return solver


def counts(arrays):
    return plan_graph.counts(plan_graph.read_graph(arrays))


def figures(matrix):
    plan_for = cache(partial(choose.choose, _triangle(matrix).sparsity))
    candidate, arrays, values = planned(matrix, plan_for(1))
    block = choose.for_columns(plan_for, 8)
    single = counts(arrays)
    wide = single if block is candidate else counts(lay_out(block.graph, block.cut)[0])
    pattern, held = sum(array.nbytes for array in arrays), values.size
    return {
        "tiling": candidate.tiling,
        "levels": candidate.levels,
        **single,
        "tiling_8": "the same" if block is candidate else block.tiling,
        "serial_loads_8": wide["serial_loads"],
        "model_us": candidate.time / 1000,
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
    rows, records = [], []
    others = [name for name in cases.names(args.matrices) if args.only not in name]
    for name, matrix in cases.triangles(args.matrices, args.toy, without=others):
        found = figures(matrix)
        records.append({"name": name, **{key: found[key] for key in COUNTS}})
        shown = {_heading(key): value for key, value in found.items() if key != "model_us"}
        rows.append({"case": name, **shown, "planning / SciPy call": planning_cost(matrix)})
    if not rows:
        parser.error(f"no case has {args.only!r} in its name and a full diagonal")
    command = f"python benchmarks/plans.py{report.option(args)}"
    text = f"`{command}`; planning was timed on {report.machine()}.\n\n"
    report.save(args.out, "plans.md", text + report.table(rows))
    report.save(args.out, "plans.json", json.dumps(records, indent=1) + "\n")
    print(report.table(rows))


if __name__ == "__main__":
    main()
