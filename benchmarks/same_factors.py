"""Factors with a level of fill against PETSc's: steps, the numeric step and one application.

PETSc comes from conda-forge, as petsc4py.
"""

from functools import partial

import numpy as np
import report
import systems
from isolation import isolated

SETTINGS = (0, None), (2, "rcm")
LIMIT = 600  # Seconds for each row.


def against_petsc(emit, system, fill, ordering):
    """Both get the same permutation, and the matrix as trisolve had to shift it.

    This runs in a child, since a process that has started MPI should not fork.
    """
    import petsc_peer

    first = system.builder(system.A, fill, ordering=ordering)
    A, order = system.shifted(first.shift), ordering and np.argsort(first.perm_c)
    M = system.builder(A, fill, ordering=order).with_values(A)
    peer = petsc_peer.Preconditioner(A, system.cholesky, fill, order)
    row = {"fill": fill, "ordering": ordering, "shift": first.shift or None}
    row |= {"steps": system.steps(M) or "fails", "PETSc's steps": system.steps(peer) or "fails"}
    pairs = {
        "refactorisation time": (partial(M.with_values, A), peer.refactorise),
        "application speed": (peer.apply_again, partial(M.matvec, system.b)),
    }
    for column, calls in pairs.items():
        times = report.interleaved(dict(enumerate(calls)), seconds=1, rounds=7)
        row[column] = times[0] / times[1]
    emit(row)


def main(arguments=None):
    parser = report.parser(__doc__)
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    args, rows = parser.parse_args(arguments), []
    for name, build in systems.builders(args.matrices, args.toy, hard=False).items():
        if args.only in name and (A := build()) is not None:
            for setting in SETTINGS:
                (row,) = isolated("fork", LIMIT, against_petsc, systems.System(A), *setting)
                rows.append({"case": name, **row})
    text = (
        f"`python benchmarks/same_factors.py{report.option(args)}` on {report.machine()}.\n\n"
        f"The same factors in PETSc: steps, of at most {systems.MOST_STEPS:,}; the time of "
        "`with_values` over PETSc's numeric step; and the speed of `M @ b` over `PCApply`.\n\n"
        f"{report.table(report.with_means(rows, list(rows[0])[-2:]))}"
    )
    report.save(args.out, "same_factors.md", text)
    print(text)


if __name__ == "__main__":
    main()
