"""The CPU back end, through the public interface, against MKL and SciPy in the same run."""

from functools import partial
from itertools import chain

import cases
import mkl_peer
import numpy as np
import report
import scipy.sparse as sp
from cases import NARROW
from scipy.sparse.linalg import splu, spsolve_triangular

import trisolve
from trisolve._backends.cpu.cores import usable_cores

COLUMNS, SPARSE_COLUMNS = 16, 64
MID_SIZE = 400_000  # Rows.
COLUMNS_MEAN = (
    "A column that names a peer is trisolve's speed over it. `streaming` only reads as many bytes "
    "as the plan holds, and copies b to x. `one thread` and the formats of `storage` are ratios to "
    "trisolve's own solve. `one-shot` is `spsolve_triangular`, over SciPy's or over MKL with no "
    "analysis."
)


def irregular(toy):
    """Name -> builder, for the triangles of meshes and for incomplete factors with fill."""
    plane, space, nodes, side = (300, 100, 50, 6) if toy else (100_000, 20_000, 6000, 46)

    def lower(build):
        return cases.tidy(sp.tril(build()))

    def factor(build, name, **settings):
        return cases.tidy(getattr(trisolve.ilu(build(), **settings), name))

    flat, solid = partial(cases.mesh, plane, 2), partial(cases.mesh, space, 3)
    wholes = cases.meshes(toy) | {
        "2-D mesh of 100,000": flat,
        "3-D mesh of 20,000": solid,
        "3 a node, 18,000": partial(cases.coupled_mesh, nodes),
        "3 a node, 120,000": partial(cases.coupled_mesh, 20 * nodes // 3),
    }
    cube = partial(cases.poisson, side, 3)
    return {name: partial(lower, build) for name, build in wholes.items()} | {
        "L of 2-D mesh, fill 2": partial(factor, flat, "L", fill=2),
        "U of 3-D mesh, fill 1": partial(factor, solid, "U", fill=1),
        "L of 3-D mesh, drop 0.001": partial(factor, solid, "L", drop=1e-3),
        "L of 7-point 46^3, fill 2, rcm": partial(factor, cube, "L", fill=2, ordering="rcm"),
    }


def compare(matrix, b, calls, yardsticks, seconds, rounds=5):
    """Check each call's result, and then time them all."""
    for name, call in calls.items():
        bound = cases.error_bound(matrix, name if name in NARROW else "float64")
        if not (error := trisolve.backward_error(matrix, call(), b)) <= bound:
            raise RuntimeError(f"{name} has a backward error of {error:g}")
    return report.interleaved(calls | yardsticks, seconds, rounds)


def mkl_calls(matrix, lower, b):
    layouts = {"C": b} if b.ndim == 1 else {"C": b, "F": np.asfortranarray(b)}
    return {
        f"mkl {order} {threads}": mkl_peer.Solver(matrix, lower, columns, threads)
        for order, columns in layouts.items()
        for threads in {1, usable_cores()}
    }


def fastest(times, peer):
    return min(time for name, time in times.items() if name.startswith(peer))


def planned(matrix, lower, solver, seconds):
    b = cases.right_hand_side(matrix)
    solvers = {"default": solver, "alone": trisolve.TriangularSolver(matrix, threads=1)}
    if matrix.shape[0] >= 10**6:
        solvers |= {name: trisolve.TriangularSolver(matrix, storage=name) for name in NARROW}
    calls = {name: partial(each.solve, b) for name, each in solvers.items()}
    plan, x = np.ones(solver.info["bytes"], np.uint8), np.empty_like(b)
    yardsticks = {"L @ b": lambda: matrix @ b, "streaming": lambda: (plan.max(), np.copyto(x, b))}
    times = compare(matrix, b, calls | mkl_calls(matrix, lower, b), yardsticks, seconds, rounds=21)
    own = times["default"]
    return {
        "ms": 1e3 * own,
        "MKL": fastest(times, "mkl") / own,
        "L @ b": times["L @ b"] / own,
        "streaming": times["streaming"] / times["alone"],
        "MKL, one thread": times["mkl C 1"] / times["alone"],
        "one thread": times["alone"] / own,
        "parallelism": solver.info["parallelism"],
        "threads": solver.info["threads"],
        **{name: own / times[name] if name in times else None for name in NARROW},
    }


def block(matrix, lower, solver, seconds):
    B = cases.right_hand_side(matrix, COLUMNS)
    calls = {"default": partial(solver.solve, B)} | mkl_calls(matrix, lower, B)
    times = compare(matrix, B, calls, {"L @ B": lambda: matrix @ B}, seconds)
    own = times["default"]
    return {f"MKL, {COLUMNS}": fastest(times, "mkl") / own, "L @ B": times["L @ B"] / own}


def splu_calls(matrix, b):
    """SciPy's way to solve often. Either the triangle or its transpose may factorise better."""
    settings = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
    return {
        f"splu {trans}": partial(splu(form.tocsc(), "NATURAL", **settings).solve, b, trans)
        for trans, form in (("N", matrix), ("T", matrix.T))
    }


def against_scipy(matrix, lower, solver, seconds):
    b, forms = cases.right_hand_side(matrix), {"CSR": matrix, "CSC": matrix.tocsc()}
    calls = {"planned": partial(solver.solve, b)} | splu_calls(matrix, b)
    for name, form in forms.items():
        calls[name] = partial(trisolve.spsolve_triangular, form, b, lower)
        calls[f"scipy {name}"] = partial(spsolve_triangular, form, b, lower)
    calls["mkl"] = lambda: mkl_peer.Solver(matrix, lower, b, 1, is_optimised=False)()
    planning = {"planning": partial(trisolve.TriangularSolver, matrix)}
    times = compare(matrix, b, calls, planning, seconds, rounds=9)
    return {
        "splu": fastest(times, "splu") / times["planned"],
        **{f"one-shot {name}": times[f"scipy {name}"] / times[name] for name in forms},
        "one-shot, MKL": times["mkl"] / times["CSR"],
        "planning / SciPy call": times["planning"] / times["scipy CSR"],
    }


def measure(matrix, seconds):
    lower, solver, row = cases.is_lower(matrix), trisolve.TriangularSolver(matrix), {}
    share = solver.info["bytes"] / cases.csr_bytes(matrix)  # Before a wide block adds its plan.
    for part in planned, block, against_scipy:
        row |= part(matrix, lower, solver, seconds)
    return row | {"bytes / CSR": share}


def tiny_overhead(seconds):
    """The time of a 10 x 10 solve over that of the product."""
    matrix = cases.random_triangle(10, per_row=3)
    b, solver = cases.right_hand_side(matrix), trisolve.TriangularSolver(matrix)
    times = compare(
        matrix, b, {"solve": lambda: solver.solve(b)}, {"@": lambda: matrix @ b}, seconds
    )
    return times["solve"] / times["@"]


def sparse_columns(toy, seconds):
    """Columns of a factor's inverse. The dense solve is given its b as a dense array already."""
    side, rng = 45 if toy else 450, np.random.default_rng(2)
    n, vecchia = side**2, cases.vecchia(side**2)
    B = sp.eye_array(n, format="csc")[:, rng.choice(n, SPARSE_COLUMNS, replace=False)]
    for name, matrix in {
        "Vecchia factor": vecchia,
        "its transpose": vecchia.T.tocsr(),
        f"L of splu {side}^2": cases.lu_factor(side, "L"),
    }.items():
        solver, dense = trisolve.TriangularSolver(matrix), B.toarray(order="C")
        X = solver.solve_sparse(B)
        if not np.array_equal(X.toarray(), solver.solve(dense)):
            raise RuntimeError(f"solve_sparse differs from solve on the {name}")
        calls = {"sparse": partial(solver.solve_sparse, B), "dense": partial(solver.solve, dense)}
        calls["first"] = lambda m=matrix, s=solver: s.with_values(m).solve_sparse(B)
        calls["update"] = partial(solver.with_values, matrix)
        times = report.interleaved(calls, seconds, rounds=9)
        yield {
            "case": name,
            "rows": n,
            "entries a column": X.nnz // SPARSE_COLUMNS,
            "ms": 1e3 * times["sparse"],
            "dense": times["dense"] / times["sparse"],
            "dense, first call": times["dense"] / (times["first"] - times["update"]),
        }


def main(arguments=None):
    parser = report.parser(__doc__)
    parser.add_argument("--min-rows", type=int, default=10_000, help="of a real matrix")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each comparison")
    args = parser.parse_args(arguments)
    rows, mid_size, more = [], [], cases.mid_size(args.toy) | irregular(args.toy)
    for name, matrix in chain(
        cases.triangles(args.matrices, args.toy, args.min_rows, [cases.LARGEST]),
        ((name, build()) for name, build in more.items()),
    ):
        rows.append({"case": name, **measure(matrix, args.seconds)})
        mid_size += [rows[-1]["MKL"]] * (matrix.shape[0] <= MID_SIZE)
        print(report.table(rows[-1:]).splitlines()[-1], flush=True)
    machine, ratios = report.machine(), [c for c in list(rows[0])[2:] if c != "threads"]
    text = (
        f"`python benchmarks/cpu.py{report.option(args)}` on {machine}. "
        f"{COLUMNS_MEAN}\n\n"
        f"{report.table(report.with_means(rows, ratios))}\n"
        f"Up to {MID_SIZE:,} rows, the column MKL has a mean of "
        f"{report.geometric_mean(mid_size):.2f}, and at least {min(mid_size):.2f}.\n\n"
        f"A 10 x 10 `solve` takes {tiny_overhead(args.seconds):.2f} of the time of `L @ b`.\n\n"
        f"`solve_sparse` for {SPARSE_COLUMNS} columns of an inverse:\n\n"
        f"{report.table([*sparse_columns(args.toy, args.seconds)])}"
    )
    report.save(args.out, "cpu.md", text)
    report.plot_ratios(
        args.out / "cpu.png",
        rows,
        ["MKL", f"MKL, {COLUMNS}"],
        f"Speed over MKL, for 1 and {COLUMNS} columns\n{machine}",
    )
    print(f"\n{text}")


if __name__ == "__main__":
    main()
