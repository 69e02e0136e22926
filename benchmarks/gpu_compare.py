"""This checkout's solves against another's, on the current GPU, in under three minutes.

Each side runs in a process of its own, on the same matrices, and through public calls alone.
"""

import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import cases
import report
import scipy.sparse as sp
from gpu_tables import FAULT, mishap_lists, mishaps, record, starvation
from isolation import HERE, emulate, isolated

# Time may run out, so they go by what they teach. A kernel that starves stops at the last.
NAMES = (
    "3-D 7-point 100^3",
    "red-black 1000^2",
    "2-D 5-point 1000^2",
    "G3_circuit",
    "bcsstk18",
    "cage11",
    "2-D mesh",
    "3-D mesh",
    "L of splu 300^2",
    "3-D 27-point 100^3",
    cases.CHAIN,
    cases.CHAIN_BEHIND,
)
FILES = "G3_circuit", "bcsstk18", "cage11"
SOLVES = {
    "trisolve": "one vector",
    "trisolve_8": "8 columns",
    "vectors_float16": "float16",
    "vectors_bfloat16": "bfloat16",
    "direct": "one-shot",
}


def work(emit, checkout, paths, args):
    """In a child, whose ``trisolve`` is that checkout's."""
    if args.emulate:
        emulate(checkout)
    from gpu_solves import Solves

    import trisolve

    if not Path(trisolve.__file__).is_relative_to(checkout / "trisolve"):
        raise ImportError(f"{checkout} has no trisolve")
    for name, path in paths.items():
        emit({"name": name})
        solves = Solves(matrix := sp.load_npz(path), emit, args.toy)
        solver = solves.build()
        solves.own("trisolve", lambda own=solver: own, solves.b)
        if name not in (cases.CHAIN, cases.CHAIN_BEHIND):
            solves.own("trisolve_8", lambda own=solver: own, cases.right_hand_side(matrix, 8))
            solves.with_narrow_vectors(["float16", "bfloat16"])
            solves.one_shot("direct", trisolve.spsolve_triangular, own=True)


def measured(checkout, paths, seconds, args):
    """Name -> the figures of that case."""
    found, case = {}, {"name": "the start", "stops": []}
    sys.path.insert(0, str(checkout))  # A child starts with its parent's path.
    try:
        for figures in isolated("spawn", seconds, work, checkout, paths, args):
            if "name" in figures:
                case = {"stops": []}
            record(case, figures, "set-up")
            found[case["name"]] = case
    finally:
        del sys.path[0]
    return found


def row(name, own, other):
    def times(key):
        return (side.get(name, {}).get(f"{key}_ms") for side in (own, other))

    def ratio(ms, other_ms):
        return ms and other_ms and other_ms / ms

    found = dict(zip(("ms", "the other's ms"), times("trisolve"), strict=True))
    return {"case": name, **found} | {title: ratio(*times(key)) for key, title in SOLVES.items()}


def main(arguments=None):
    parser = report.parser(__doc__)
    parser.add_argument("other", type=Path, help="the folder of another checkout")
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--total-seconds", type=float, default=165)
    parser.add_argument("--emulate", action="store_true", help="the same, without a GPU")
    args = parser.parse_args(arguments)
    args.toy |= args.emulate
    if not (args.other / "trisolve").is_dir():
        parser.error(f"{args.other} is no checkout; make one with git worktree add or git archive")
    deadline, files = time.monotonic() + args.total_seconds, cases.matrix_files(args.matrices)
    names = [name for name in NAMES if args.only in name and (name in files or name not in FILES)]
    with TemporaryDirectory() as folder:
        paths = {name: Path(folder, f"{at}.npz") for at, name in enumerate(names)}
        for name, path in paths.items():
            sp.save_npz(path, cases.triangle(name, args.matrices, args.toy), compressed=False)
        side = partial(measured, paths=paths, args=args)
        # The first also compiles CuPy's own kernels, for both.
        own = side(HERE, seconds=0.6 * (deadline - time.monotonic()))
        other = side(args.other.resolve(), seconds=deadline - time.monotonic())
    rows = report.with_means([row(name, own, other) for name in names], SOLVES.values())
    text = f"Speed over the checkout in {args.other.name}."
    text += " This is a rehearsal, whose times mean nothing." * args.toy
    text += f"\n\n{report.table(rows)}"
    text += starvation({name: case.get("trisolve_ms") for name, case in own.items()})
    for title, found in ("This checkout", own), ("The other", other):
        text += f"\n## {title}\n{mishap_lists(found.values())}"
    report.save(args.out, "toy_compare.md" if args.toy else "gpu_compare.md", text)
    print(text)
    if failed := [name for name, case in own.items() if FAULT in dict(mishaps(case))]:
        sys.exit(f"trisolve failed in: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
