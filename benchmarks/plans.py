"""What a GPU plan promises, read from the plan alone. It needs no GPU and measures none."""

import argparse
from pathlib import Path

import cases
import plan_graph
import report
from scipy.sparse.linalg import spsolve_triangular

from trisolve import TriangularSolver
from trisolve._backends.cuda.backend import CudaBackend
from trisolve._backends.cuda.schedule import TILINGS, Schedule
from trisolve._data.options import Options
from trisolve._data.triangle import triangle_of
from trisolve._solve.factor import Factor


def planned(matrix, tiling=None):
    """All the host's work for a solver on a GPU."""
    triangle = triangle_of(matrix, None, unit=False, check=True)
    schedule = Schedule.of(triangle, tiling)
    return schedule, schedule.places(triangle), schedule.values(triangle)


def tiled_solver(matrix, tiling):
    """A solver on the current GPU, with the planner's choice overruled."""
    options = Options.checked(None, None, True, "cuda", None)
    backend, solver = CudaBackend(None, tiling), TriangularSolver.__new__(TriangularSolver)
    with backend.active():
        triangle = triangle_of(matrix, None, unit=False, check=True)
        solver._adopt(Factor(triangle, options, backend), unit=False, check=True)
    return solver


def figures(matrix, tiling=None):
    schedule, places, values = planned(matrix, tiling)
    graph = plan_graph.checked_graph(schedule, places)
    path, total = plan_graph.streamed_bytes(graph)
    padded = sum(array.size for array in values)
    pattern = sum(a.nbytes for a in (schedule.tiles, schedule.slices, schedule.rows, places))
    return {
        "tiling": schedule.tiling,
        "levels": schedule.levels,
        "global hops": plan_graph.global_hops(graph),
        "MB on a path": path / 1e6,
        "MB in all": total / 1e6,
        "padded / nonzeros": padded / matrix.nnz,
        "bytes / CSR, float64": (pattern + 8 * padded) / cases.csr_bytes(matrix),
        "float16": (pattern + 2 * padded) / cases.csr_bytes(matrix, 2),
    }


def planning_cost(matrix):
    b, lower = cases.right_hand_side(matrix), cases.is_lower(matrix)
    calls = {"plan": lambda: planned(matrix), "scipy": lambda: spsolve_triangular(matrix, b, lower)}
    times = report.interleaved(calls, seconds=0.3, rounds=3)
    return times["plan"] / times["scipy"]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--matrices", type=Path, help="a folder of Matrix Market files")
    parser.add_argument("--tiling", choices=TILINGS, help="overrule the planner")
    parser.add_argument("--toy", action="store_true", help="tiny cases, to try the script")
    parser.add_argument("--out", type=Path, default=report.RESULTS)
    args = parser.parse_args(arguments)
    rows = []
    for name, matrix in cases.triangles(args.matrices, args.toy):
        row = figures(matrix, args.tiling)
        rows.append({"case": name, **row, "planning / SciPy call": planning_cost(matrix)})
    command = f"python benchmarks/plans.py{report.option(args)}"
    text = f"`{command}`; planning was timed on {report.machine()}.\n\n"
    report.save(args.out, "plans.md", text + report.table(rows))
    print(report.table(rows))


if __name__ == "__main__":
    main()
