"""Solves with complete Cholesky factors, against CHOLMOD's own and cholespy's.

It needs scikit-sparse 0.5 and cholespy.
"""

from functools import partial

import cases
import cholespy
import numpy as np
import report
import scipy.sparse as sp
from sksparse.cholmod import cho_factor

import trisolve

WIDTHS = 1, 2, 3, 4


def systems(args):
    small, plane, cube = (8, 30, 8) if args.toy else (150, 400, 36)
    yield "2-D 5-point 150^2", cases.poisson(small, 2)
    yield "2-D 5-point 400^2", cases.poisson(plane, 2)
    yield "3-D 7-point 36^3", cases.poisson(cube, 3)
    for name, path in cases.matrix_files(args.matrices).items():
        if name in ("bcsstk18", "shallow_water1"):
            yield name, cases.read(path)


def of_cholespy(A):
    solver = cholespy.CholeskySolverD(
        A.shape[0], A.indptr, A.indices, A.data, cholespy.MatrixType.CSC
    )

    def solve(B):
        solver.solve(B, X := np.empty_like(B))
        return X

    return solve


def checked(A, solve, B):
    """Elimination is backward stable, within the longest inner product's rounding."""
    if not (error := trisolve.backward_error(A, solve(B), B)) <= len(B) * np.finfo(float).eps:
        raise SystemExit(f"{solve} has a backward error of {error:g}.")
    return partial(solve, B)


def measure(A, seconds):
    factorise = partial(cho_factor, A, lower=True, order="default")
    L, order = (factor := factorise()).get_factor("LL"), factor.perm
    build = partial(trisolve.from_factors, L, perm=order)
    M, alone, blocks = build(), build(threads=1), {k: cases.right_hand_side(A, k) for k in WIDTHS}
    blocks[1] = blocks[1].ravel()
    sides = {
        "own": M.solve,
        "alone": alone.solve,
        "CHOLMOD": factor.solve,
        "cholespy": of_cholespy(A),
    }
    solves = {
        (side, k): checked(A, solve, blocks[k])
        for side, solve in sides.items()
        for k in (WIDTHS if side == "own" else (1, 3))
    }
    t = report.interleaved(solves, seconds, rounds=9)
    set_up = report.interleaved({"own": build, "CHOLMOD": factorise}, 4 * seconds, rounds=9)
    return {
        "entries": L.nnz,
        "ms": 1e3 * t["own", 1],
        **{f"{k} over 1": t["own", k] / t["own", 1] for k in WIDTHS[1:]},
        "3 over 1, one thread": t["alone", 3] / t["alone", 1],
        **{
            f"{peer}, {k}": t[peer, k] / t["own", k]
            for peer in ("CHOLMOD", "cholespy")
            for k in (1, 3)
        },
        "cholespy, 3, one thread": t["cholespy", 3] / t["alone", 3],
        "set-up ms": 1e3 * set_up["own"],
        "set-up / CHOLMOD's": set_up["own"] / set_up["CHOLMOD"],
        "bytes / values": M.info["host_bytes"] / L.data.nbytes,
    }


def main(arguments=None):
    args = report.parser(__doc__).parse_args(arguments)
    seconds = 0.01 if args.toy else 3
    rows = [{"case": name, **measure(sp.csc_array(A), seconds)} for name, A in systems(args)]
    text = (
        f"`python benchmarks/factors.py{report.option(args)}` on {report.machine()}.\n"
        "`k over 1` is the time of k columns over that of one. A peer's column is trisolve's speed "
        "over that peer's, for so many columns.\n\n"
    ) + report.table(
        report.with_means(rows, [name for name in list(rows[0])[2:] if "ms" not in name])
    )
    report.save(args.out, "factors.md", text)
    print(text)


if __name__ == "__main__":
    main()
