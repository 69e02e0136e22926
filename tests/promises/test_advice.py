"""The advice of every error works. Each case fails, and then does what the message says."""

import gc
import pickle
import sys
from fractions import Fraction
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import advice
import general
import growing
import hard_problems
import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from oracle import FORMATS, roundoff, row_errors
from scipy.linalg import ldl, lu_factor
from scipy.sparse.csgraph import laplacian
from scipy.sparse.linalg import LinearOperator, aslinearoperator, splu

import trisolve
from trisolve import (
    LinearSolver,
    Pattern,
    from_factors,
    from_superlu,
    ic,
    ic0,
    ilu,
    ilu0,
    linsolve,
    preconditioner,
    refine,
    ssor,
)
from trisolve import TriangularSolver as Solver
from trisolve import spsolve_triangular as solve
from trisolve._backends.cuda import runtime
from trisolve._factor.faults import Cause
from trisolve._ladder.subject import Bounds, Subject

L, F, b = np.array([[2.0, 0], [1, 4]]), np.array([[2.0, 1], [1, 4]]), np.array([2.0, 5])
STRICT, SWAP = np.array([[0.0, 0], [1.5, 0]]), np.array([[0.0, 2], [5, 0]])
KERSHAW = np.array([[3.0, -2, 0, 2], [-2, 3, -2, 0], [0, -2, 3, -2], [2, 0, -2, 3]])
PATH = laplacian(sp.eye_array(4, k=1) + sp.eye_array(4, k=-1))
ISOLATED = sp.block_diag([PATH, [[0.0]]], format="csr")
MASKED = np.ma.array([0.0, 4], mask=[True, False])
MIXED, LISTED = sp.csr_array(sp.block_diag([L.T, L]).toarray()), sp.csr_array(L)
ARROW, STAR = patterns.arrow(4000, 0), np.array([[1.0, 1, 1], [1, 2, 0], [1, 0, 3]])
PACKED, TURN = np.array([[4, 2], [0.5, 4]]), np.eye(3)[[1, 2, 0]]
PIVOTED, LDL = lu_factor([[2, 5], [4, 2]])[0], ldl([[0.5, 2], [2, 16]])
SHARED = sp.csr_array([[1.0, 0, 0], [2, 0, 0], [1, 1, 1]])  # Two rows have one column between them.
CANCELS = np.array([[1.0, 1, 0], [1, 1, 1], [0, 1, 1]])
BACKWARDS = sp.coo_array(([4.0, 1, 2], ([1, 1, 0], [1, 0, 0])))
UNIT, TURNED = np.array([[1, 0], [0.5, 1]]), np.array([[1, 0], [1j, 1]])
SWAMPED, WAVES = np.array([[1e-17, 1, 1], [1, 4, 0], [1, 0, 4]]), hard_problems.helmholtz(40)
SWEPT = sp.kronsum(*[sp.diags_array([-4.0, 2, 2], offsets=[-1, 0, 1], shape=(60, 60))] * 2)
RISING = np.eye(30) - 2 * np.eye(30, k=-1)
FOUR_ROWS = np.kron(np.tri(2), L)
BUILDERS = {"ic0": ic0, "ilu0": ilu0, "ssor": ssor}
CORNER = sp.coo_array(([1.0], ([0], [0])), shape=(1 << 22,) * 2)  # Dense, it exceeds any address.


def vast():
    return Solver(sp.eye_array(CORNER.shape[0], format="csr"))


class Variable:
    def __array__(self, dtype=None, copy=None):
        return MASKED


def ones(x):
    return np.array_equal(x, [1, 1])


def inverts(M, A):
    return np.array_equal(M @ A, np.eye(len(A)))


def is_solution(A, x, rhs=b):
    return np.linalg.norm(rhs - A @ x) <= 1e-8 * np.linalg.norm(rhs)


def helps(M, A):
    """Whether M leads flexible GMRES to a solution of a system with A."""
    A = sp.csr_array(A)
    rhs = A @ patterns.numbers(A.shape[0])
    x = refine(A, rhs, M, method="fgmres").x
    return abs(rhs - A @ x).max() <= 1e-12 * abs(rhs).max()


def solves(A, **options):
    """Whether both rows are solved, as well as the narrowest format can."""
    rhs = np.sum(A, axis=1)
    return row_errors(A, solve(A, rhs, **options), rhs)[0] <= 4 * roundoff("float16")


def pivoted(A):
    return helps(from_superlu(splu(sp.csc_array(A, dtype=float))), A)


def shifted(build, A, **options):
    return build(A + 1e-3 * sp.eye_array(A.shape[0]), **options)


def with_index(A, index):
    A = sp.csr_array(A)
    A.indices[0] = index
    return A


def without_zeros(A):
    A.eliminate_zeros()
    return A


def summed(A, is_flagged=False):
    A.has_canonical_format = is_flagged
    A.sum_duplicates()
    return A


def loaded(operator, **changes):
    operator.__setstate__(operator.__getstate__() | changes)


def with_two_rows_at_most(call):
    with patch("trisolve._data.validation.MAX_ROWS", 2):
        return call()


def without_room(call):
    with (
        patch("trisolve._calls.builders.BOUNDS", Bounds(1, 0, 1, 0)),
        patch.object(Subject, "is_small", False),
    ):
        return call()


def in_blocks(A, rhs):
    """Block substitution, two rows at a time."""
    first = solve(A[:2, :2], rhs[:2])
    return np.r_[first, solve(A[2:, 2:], rhs[2:] - A[2:, :2] @ first)]


def look_alike(**changes):
    return SimpleNamespace(**{"L": L, "U": np.eye(2), "perm_r": [0, 1], "perm_c": [0, 1]} | changes)


def option(name, wrong, *right):
    """A case whose message names the values that are then tried."""
    return (
        lambda: solve(L, b, **{name: wrong}),
        ".*".join(str(value).partition(":")[0] for value in right),
        lambda: all(ones(solve(L, b, **{name: value})) for value in right),
    )


# What fails, the advice that it must get, and whether that advice leads to the right answer.
CASES = {
    "format": option("precision", "fp16", *FORMATS),
    "flag": option("scale", "no", True, False),
    "count": option("threads", 0, 1),
    "device": option("device", "gpu", "cpu", "auto", None),
    "trans": (
        lambda: Solver(L).solve(b, "C"),
        "'N', 'T' or 'H'",
        lambda: all(ones(Solver(np.diag(b)).solve(b, trans)) for trans in "NTH"),
    ),
    "long double": (
        lambda: solve(sp.csr_array(L, dtype=np.longdouble), b),
        "float64 or complex128, with astype",
        lambda: ones(solve(sp.csr_array(L, dtype=np.longdouble).astype("float64"), b)),
    ),
    "list of fractions": (
        lambda: solve(L, [Fraction(2), 5]),
        "numpy.array if it is a list",
        lambda: ones(solve(L, np.array([Fraction(2), 5], "complex128"))),
    ),
    "sparse b too large to be dense": (
        lambda: vast() @ CORNER,
        r"shape \(4194304, 4194304\).* TriangularSolver.solve_sparse",
        lambda: vast().solve_sparse(CORNER).data.tolist() == [1],
    ),
    "dense x too large": (
        lambda: vast().solve(np.broadcast_to(1.0, CORNER.shape)),
        "fewer columns at a time.* TriangularSolver.solve_sparse",
        lambda: vast().solve(np.broadcast_to(1.0, CORNER.shape)[:, :1]).all(),
    ),
    "no sentinel": (
        lambda: trisolve.is_nan_exact([-1]),
        ", ".join(FORMATS),
        lambda: all(trisolve.is_nan_exact(np.array([trisolve.sentinel(f)])) for f in FORMATS),
    ),
    "complex in 16 bits": (
        lambda: solve(L * 1j, b, storage="float16"),
        "use 'float32'",
        lambda: ones(solve(L * 1j, b * 1j, precision="float32", storage="float32")),
    ),
    "mask": (
        lambda: solve(L, Variable()),
        r"numpy.ma.filled\(numpy.asanyarray\(b\), 0\)",
        lambda: all(
            solve(L, np.ma.filled(np.asanyarray(given), 0)).tolist() == [0, 1]
            for given in (Variable(), MASKED)
        ),
    ),
    "masked items": (
        lambda: solve([MASKED[::-1], [1, 4]], [4, 5]),
        "put numbers in their place",
        lambda: ones(solve([[4, 0], [1, 4]], [4, 5])),
    ),
    "operator for a matrix": (
        lambda: solve(aslinearoperator(L), b),
        "pass a sparse or dense array",
        lambda: ones(solve(sp.coo_array(L), b)),
    ),
    "shape of A": (lambda: solve(L[1:], b), "square", lambda: ones(solve(L, b))),
    "shape of b": (
        lambda: solve(L, [b]),
        r"pass shape \(2,\) or \(2, k\)",
        lambda: ones(solve(L, b[:, None])[:, 0]),
    ),
    "too many rows": (
        lambda: with_two_rows_at_most(lambda: solve(FOUR_ROWS, [2, 5, 4, 10])),
        "in blocks",
        lambda: (with_two_rows_at_most(lambda: in_blocks(FOUR_ROWS, [2, 5, 4, 10])) == 1).all(),
    ),
    "broken index": (
        lambda: solve(with_index(L, 7), b),
        "rebuild it from its entries",
        lambda: ones(solve(sp.coo_array(([2, 1, 4], ([0, 1, 1], [0, 0, 1]))), b)),
    ),
    "both triangles": (
        lambda: Solver(F),
        "tril or triu.*lower=.*check_triangular=False",
        lambda: (
            ones(Solver(sp.tril(sp.coo_array(F))) @ b)
            and ones(Solver(F, True, check_triangular=False) @ b)
        ),
    ),
    "other triangle": (
        lambda: solve(L.T, [3, 4]),
        "takes lower=False",
        lambda: ones(solve(L.T, [3, 4], lower=False)),
    ),
    "other triangle in with_values": (
        lambda: Solver(L).with_values(L.T),
        "takes lower=False.*build anew",
        lambda: ones(Solver(L.T, lower=False).solve([3, 4])),
    ),
    "permuted triangle": (
        lambda: solve(MIXED, np.ones(4)),
        r"use TriangularSolver\(A, reorder=True\), with any unit_diagonal=",
        lambda: (Solver(MIXED, reorder=True).solve([3, 4, 2, 5]) == 1).all(),
    ),
    "permuted triangle with a unit diagonal": (
        lambda: solve(MIXED, np.ones(4), unit_diagonal=True),
        "with any unit_diagonal= that you gave and without lower=",
        lambda: (Solver(MIXED, unit_diagonal=True, reorder=True).solve([2, 1, 1, 2]) == 1).all(),
    ),
    "stored zero on a cycle": (
        lambda: Pattern(sp.block_diag([L]), reorder=True),
        "Remove one entry.*stored zero",
        lambda: ones(
            Pattern(A := without_zeros(sp.block_diag([L])), reorder=True).solve(A.data, b)
        ),
    ),
    "permuted pattern": (
        lambda: Pattern(MIXED),
        r"use Pattern\(A, reorder=True\), with any unit_diagonal=",
        lambda: (Pattern(MIXED, reorder=True).solve(MIXED.data, [3, 4, 2, 5]) == 1).all(),
    ),
    "permuted factor": (
        lambda: from_factors(MIXED),
        r"use TriangularSolver\(L, reorder=True\), with any unit_diagonal=",
        lambda: (Solver(MIXED, reorder=True).solve([3, 4, 2, 5]) == 1).all(),
    ),
    "swapped factors": (
        lambda: from_factors(L.T, L),
        "the lower factor as L and the upper one as U",
        lambda: ones(from_factors(L, L.T) @ (L @ L.T).sum(axis=1)),
    ),
    "reorder with lower": (
        lambda: Solver(L, True, reorder=True),
        "leave out lower=",
        lambda: ones(Solver(L, reorder=True) @ b),
    ),
    "cycle": (
        lambda: Solver(F, reorder=True),
        "rows 0, 1 form a cycle.*Remove one entry.*splu",
        lambda: ones(Solver(L, reorder=True) @ b) and pivoted(F),
    ),
    "both triangles in a pattern": (
        lambda: Pattern(sp.coo_array(F)),
        r"is stored.*eliminate_zeros.*tril or triu\)$",
        lambda: ones(Pattern(A := sp.tril(sp.coo_array(F))).solve(A.data, b)),
    ),
    "stored zeros in a pattern": (
        lambda: Pattern(sp.block_diag([L])),
        r"A.eliminate_zeros\(\)",
        lambda: ones(Pattern(A := without_zeros(sp.block_diag([L]))).solve(A.data, b)),
    ),
    "no diagonal in a pattern": (
        lambda: Pattern(sp.csr_array(STRICT)),
        "pass unit_diagonal=True",
        lambda: ones(Pattern(sp.csr_array(STRICT), unit_diagonal=True).solve([1.5], [1, 2.5])),
    ),
    "pattern without a list": (
        lambda: Pattern(sp.dok_array(L)),
        r"scipy.sparse.csr_array\(A\), and then values in the order of A.data",
        lambda: ones(Pattern(A := sp.csr_array(sp.dok_array(L))).solve(A.data, b)),
    ),
    "unsorted pattern": (
        lambda: Pattern(BACKWARDS),
        r"first call A.sum_duplicates\(\), or pass as_listed=True.* P.values\(A\)",
        lambda: (
            ones(Pattern(A := summed(BACKWARDS.copy())).solve(A.data, b))
            and ones((P := Pattern(BACKWARDS, as_listed=True)).solve(P.values(L), b))
        ),
    ),
    "unsorted pattern that SciPy takes for sorted": (
        lambda: Pattern(summed(BACKWARDS.copy(), is_flagged=True)),
        r"set A.has_canonical_format = False and call A.sum_duplicates\(\)",
        lambda: ones(Pattern(A := summed(summed(BACKWARDS.copy(), True), False)).solve(A.data, b)),
    ),
    "values of another shape": (
        lambda: Pattern(LISTED).values(np.eye(3)),
        r"one of the pattern's, \(2, 2\)",
        lambda: Pattern(LISTED).values(np.eye(2)).tolist() == [1, 0, 1],
    ),
    "values outside the pattern": (
        lambda: Pattern(LISTED).values(L.T),
        r"entry \(0, 1\).*build a new Pattern",
        lambda: Pattern(LISTED.T).values(L.T).tolist() == [2, 1, 4],
    ),
    "matrix for values": (
        lambda: Pattern(LISTED).solve(LISTED, b),
        r"pass P.values\(A\), or its .data",
        lambda: all(
            ones(Pattern(LISTED).solve(v, b)) for v in (LISTED.data, Pattern(LISTED).values(L))
        ),
    ),
    "shape of values": (
        lambda: Pattern(LISTED).solve(L, b),
        r"pass shape \(3,\) or \(..., 3\)",
        lambda: ones(Pattern(LISTED).solve([LISTED.data], b)[0]),
    ),
    "batch of vectors": (
        lambda: Pattern(LISTED).solve(LISTED.data, np.stack([b] * 3)),
        r"b\[..., None\] makes columns",
        lambda: ones(Pattern(LISTED).solve(LISTED.data, np.stack([b] * 3)[..., None])[2, :, 0]),
    ),
    "two batches": (
        lambda: Pattern(LISTED).solve([LISTED.data] * 2, [b[:, None]] * 3),
        "same length in both, or length 1 in one",
        lambda: ones(Pattern(LISTED).solve([LISTED.data], [b[:, None]] * 3)[2, :, 0]),
    ),
    "wrong out": (
        lambda: Solver(L).solve([2, 5], out=np.zeros(2, int)),
        r"x is a NumPy array of shape \(2,\) and dtype float64; pass such an array",
        lambda: ones(Solver(L).solve([2, 5], out=np.zeros(2, "float64"))),
    ),
    "read-only out": (
        lambda: Solver(L).solve(b, out=np.broadcast_to(0.0, 2)),
        r"pass out.copy\(\)",
        lambda: ones(Solver(L).solve(b, out=np.broadcast_to(0.0, 2).copy())),
    ),
    "no checks": (
        lambda: Solver(F, check_triangular=False),
        "pass lower=True or lower=False",
        lambda: ones(Solver(F, lower=False, check_triangular=False).solve([3, 4])),
    ),
    "no diagonal": (
        lambda: solve(STRICT, b),
        "nonzero value, or pass unit_diagonal=True",
        lambda: ones(solve(STRICT, [1, 2.5], unit_diagonal=True)),
    ),
    "no diagonal in a factor": (
        lambda: from_factors(STRICT, np.eye(2)),
        "pass unit_diagonal=True",
        lambda: ones(from_factors(STRICT, np.eye(2), unit_diagonal=True).solve([1, 2.5])),
    ),
    "no diagonal in U": (
        lambda: from_factors(np.eye(2), STRICT.T),
        "add the identity",
        lambda: ones(from_factors(np.eye(2), STRICT.T + np.eye(2)).solve([2.5, 1])),
    ),
    "new size": (
        lambda: Solver(np.eye(3)).with_values(L),
        "build a new solver",
        lambda: ones(Solver(L) @ b),
    ),
    "new pattern": (
        lambda: Solver(np.eye(2)).with_values(L),
        "build a new solver",
        lambda: ones(Solver(L) @ b),
    ),
    "overflow": (
        lambda: solve(L * 1e9, b, storage="float16", scale=False),
        "pass scale=True",
        lambda: solves(L * 1e9, storage="float16", scale=True),
    ),
    "overflow in a wide row": (
        lambda: solve([[1, 0], [1e60, 1]], b, storage="float16", scale=False),
        "where one row spans more.*wider storage, up to 'float64'",
        lambda: solves(np.array([[1, 0], [1e60, 1]]), storage="float64", scale=False),
    ),
    "lost diagonal": (
        lambda: solve([[1, 0], [1, 1e-20]], b, storage="float16"),
        "so pass a wider storage",
        lambda: solves(np.array([[1, 0], [1, 1e-20]]), storage="float32"),
    ),
    "lost diagonal in the widest storage": (
        lambda: solve([[1, 0], [1e300, 1e-300]], b, storage="float64", precision="float32"),
        "so pass precision='float64'",
        lambda: solves(np.array([[1, 0], [1e300, 1e-300]]), storage="float64", precision="float64"),
    ),
    "shift": (
        lambda: ic0(F, -1),
        "'auto' or a number from 0",
        lambda: helps(ic0(F, 0), F) and helps(ic0(F, "auto"), F),
    ),
    "omega": (lambda: ssor(F, 2), "between 0 and 2", lambda: helps(ssor(F, 1.99), F)),
    "not finite": (lambda: ilu0(F * np.inf), "replace it", lambda: helps(ilu0(F), F)),
    "lower half": (lambda: ic0(L), "pass lower=True", lambda: helps(ic0(L, lower=True), F)),
    "upper half": (lambda: ic0(L.T), "pass lower=False", lambda: helps(ic0(L.T, lower=False), F)),
    "not Hermitian": (
        lambda: ic0(F + STRICT),
        r"\d\. Try ilu0\(A\)",
        lambda: helps(ilu0(F + STRICT), F + STRICT),
    ),
    "negative definite": (lambda: ic0(-F), "pass -A", lambda: helps(ic0(F), -F)),
    "indefinite": (
        lambda: ic0(F - 3 * np.eye(2)),
        r"that\. Use preconditioner\(A\)",
        lambda: helps(preconditioner(F - 3 * np.eye(2)), F - 3 * np.eye(2)),
    ),
    "indefinite half": (
        lambda: ic0([[1, 0], [1e9, 1]], lower=True),
        r"Use preconditioner\(A\) with both triangles in A",
        lambda: helps(preconditioner([[1, 1e9], [1e9, 1]]), [[1, 1e9], [1e9, 1]]),
    ),
    "small shift": (
        lambda: ic0(KERSHAW, 0.1),
        "a larger shift or shift='auto'",
        lambda: helps(ic0(KERSHAW, 0.3), KERSHAW) and helps(ic0(KERSHAW, "auto"), KERSHAW),
    ),
    "diagonal that fills in": (
        lambda: ssor([[1, 1], [1, 0]]),
        r"Use preconditioner\(A\)",
        lambda: helps(preconditioner([[1, 1], [1, 0]]), [[1, 1], [1, 0]]),
    ),
    "entries near the largest": (
        lambda: ilu0(np.float32([[3e38, 3e38], [-3e38, 3e38]])),
        "scale them toward 1",
        lambda: helps(ilu0(np.float32([[3, 3], [-3, 3]])), [[3, 3], [-3, 3]]),
    ),
    "tiny pivot": (
        lambda: ilu0([[1e-310, 1], [1, 1]]),
        r"Otherwise use preconditioner\(A\)",
        lambda: helps(preconditioner([[1e-310, 1], [1, 1]]), [[1e-310, 1], [1, 1]]),
    ),
    "singular": (
        lambda: ilu0(PATH),
        r"If A is singular, factorise A \+ s \*",
        lambda: helps(shifted(ilu0, PATH), PATH),
    ),
    "empty column": (
        lambda: ilu0(L * [1, 0]),
        r"column 1 of A is empty.*A \+ s \*",
        lambda: helps(shifted(ilu0, L * [1, 0]), L * [1, 0]),
    ),
    "empty row of a half": (
        lambda: ic0(sp.triu(ISOLATED), lower=False),
        r"row 4 of A is empty.*A \+ s \*",
        lambda: helps(shifted(ic0, sp.triu(ISOLATED), lower=False), ISOLATED),
    ),
    **{
        f"empty row in {name}": (
            lambda build=build: build(ISOLATED),
            r"^row 4 of A is empty.*factorise A \+ s \* scipy.sparse.eye_array\(n\), for a small s",
            lambda build=build: helps(shifted(build, ISOLATED), ISOLATED),
        )
        for name, build in BUILDERS.items()
    },
    **{
        f"zero pivot in {name}": (
            lambda build=build: build(SWAP),
            r"[Uu]se preconditioner\(A\)",
            lambda: helps(preconditioner(SWAP), SWAP),
        )
        for name, build in [("ic0", ic0), ("ssor", ssor)]
    },
    "zero pivot in ilu0": (
        lambda: ilu0(SWAP),
        "has zeros, pass matching=True to ilu",
        lambda: helps(ilu(SWAP, matching=True), SWAP),
    ),
    "zero pivot that only pivoting cures": (
        lambda: ilu(CANCELS, matching=True),
        r"if that fails too, from_superlu\(splu\(A\)\)",
        lambda: pivoted(CANCELS),
    ),
    "structurally singular": (
        lambda: ilu(SHARED, matching=True),
        r"structurally singular: row 1 .*A \+ s \*",
        lambda: helps(shifted(ilu, SHARED, matching=True), SHARED),
    ),
    "drop": (lambda: ilu(F, drop=-1), "a number from 0 up", lambda: helps(ilu(F, drop=0), F)),
    "drop and fill": (
        lambda: ic(F, 1, drop=0.1),
        "pass only one of them",
        lambda: helps(ic(F, 1), F) and helps(ic(F, drop=0.1), F),
    ),
    "too small a drop": (
        lambda: ilu(ARROW, drop=0),
        "a larger drop, or an ordering that puts dense rows and columns last, as 'amd'",
        lambda: all(
            helps(ilu(ARROW, drop=d, ordering=o), ARROW) for d, o in [(0.1, None), (0, "amd")]
        ),
    ),
    "fill": (lambda: ilu(F, 0.5), "a whole number from 0 up", lambda: helps(ilu(F, 1), F)),
    "modified": (
        lambda: ic(F, modified=2),
        "a number from 0 to 1",
        lambda: helps(ic(F, modified=1), F),
    ),
    "too much fill": (
        lambda: ilu(ARROW, 1),
        "a lower fill, or an ordering that puts dense rows and columns last, as 'amd'.*'rcm'",
        lambda: all(
            helps(ilu(ARROW, fill, ordering=o), ARROW)
            for fill, o in [(0, None), (1, "amd"), (1, "rcm")]
        ),
    ),
    "ordering": (
        lambda: ic(F, ordering="metis"),
        "pass None, 'rcm', 'amd', 'multicolor', 'blocks' or an array that holds each row's "
        "number once",
        lambda: all(
            helps(ic(F, ordering=o), F)
            for o in (None, "rcm", "amd", "multicolor", "blocks", [1, 0])
        ),
    ),
    "perm": (
        lambda: from_factors(L, perm=[1, 2]),
        r"the factors are those of A\[perm\]\[:, perm\]",
        lambda: ones(from_factors(L, perm=[1, 0]) @ (L @ L.T)[::-1].sum(axis=1)),
    ),
    "pivot that modification takes away": (
        lambda: ilu(STAR, modified=1),
        "zero pivot in row 1. Leave out modified",
        lambda: helps(ilu(STAR), STAR),
    ),
    "pivot that rounding takes away": (
        lambda: ilu([[1, 1], [1, 1.0001]], factor_precision="float16"),
        "Leave out factor_precision",
        lambda: helps(ilu([[1, 1], [1, 1.0001]]), [[1, 1], [1, 1.0001]]),
    ),
    "factorisation out of range": (
        lambda: ilu(1e9 * F, factor_precision="float16", scale=False),
        "range of float16. Leave out factor_precision. Pass scale=True",
        lambda: helps(ilu(1e9 * F, factor_precision="float16", scale=True), 1e9 * F),
    ),
    "packed factors": (
        lambda: from_factors(PACKED, PACKED),
        r"pass scipy.sparse.tril\(W\), scipy.sparse.triu\(W\) and unit_diagonal=True",
        lambda: ones(from_factors(sp.tril(PACKED), sp.triu(PACKED), unit_diagonal=True) @ [6, 7]),
    ),
    "packed factors that look like a permuted triangle": (
        lambda: from_factors(MIXED, MIXED),
        "packed into one matrix W",
        lambda: (
            from_factors(sp.tril(MIXED), sp.triu(MIXED), unit_diagonal=True) @ [3, 4, 2, 6] == 1
        ).all(),
    ),
    "a Cholesky factor below what is left of A": (
        lambda: from_factors([[2, 2], [1, 2]]),
        r"pass tril\(W\) if it is the lower one",
        lambda: ones(from_factors(sp.tril([[2, 2], [1, 2]])) @ [6, 7]),
    ),
    "a Cholesky factor above what is left of A": (
        lambda: from_factors([[2, 1], [2, 2]]),
        r"triu\(W\).T.conj\(\) if it is the upper, as cho_factor's is",
        lambda: ones(from_factors(sp.triu([[2, 1], [2, 2]]).T.conj()) @ [6, 7]),
    ),
    "the factors of lu_factor": (
        lambda: from_factors(PIVOTED, PIVOTED),
        r"with perm=\(rows, None\) if it pivoted",
        lambda: ones(
            from_factors(
                sp.tril(PIVOTED), sp.triu(PIVOTED), unit_diagonal=True, perm=([1, 0], None)
            )
            @ [7, 6]
        ),
    ),
    "the factors of ldl": (
        lambda: from_factors(LDL[0], D=LDL[1], perm=LDL[2]),
        r"L of scipy.linalg.ldl, pass L\[perm\]",
        lambda: ones(from_factors(LDL[0][LDL[2]], D=LDL[1], perm=LDL[2]) @ [2.5, 18]),
    ),
    "D that leaves a pivot few digits": (
        lambda: from_factors(*[np.float32([[2.0**-70]])] * 2, D=np.float32([2.0**-70])),
        "range of float32; pass D in double precision",
        lambda: from_factors(*[np.float32([[2.0**-70]])] * 2, D=[2.0**-70]) @ [2.0**-210] == 1,
    ),
    "upper factor as L": (
        lambda: from_factors([[2, 1j], [0, 2]]),
        r"pass R.T.conj\(\) as L",
        lambda: ones(from_factors(np.array([[2, 1j], [0, 2]]).T.conj()) @ [4 + 2j, 5 - 2j]),
    ),
    "vector as U": (
        lambda: from_factors(L, [1, 0]),
        "a permutation as perm=, and the diagonal of L D L.H as D=",
        lambda: (
            ones(from_factors(L, perm=[1, 0]) @ [19, 6])
            and ones(from_factors(L, D=[4, 1]) @ [24, 28])
        ),
    ),
    "permutation matrix as U": (
        lambda: from_factors(np.tri(3), TURN),
        r"pass perm=P @ numpy.arange\(n\)",
        lambda: inverts(
            from_factors(np.tri(3), perm=TURN @ np.arange(3)),
            TURN.T @ np.tri(3) @ np.tri(3).T @ TURN,
        ),
    ),
    **{
        f"permutation matrix as perm, {form.__name__}": (
            lambda form=form: from_factors(np.tri(3), perm=form(TURN)),
            r"array of indices.* P @ A @ Q they are P @ numpy.arange\(n\) and Q.T @ numpy.arange",
            lambda form=form: inverts(
                from_factors(
                    np.tri(3), perm=(form(TURN) @ np.arange(3), form(TURN).T @ np.arange(3))
                ),
                TURN.T @ np.tri(3) @ np.tri(3).T @ TURN.T,
            ),
        )
        for form in (np.array, sp.csc_array)
    },
    "permutation matrix of two rows as perm": (
        lambda: from_factors(L, perm=[[0, 1], [1, 0]]),
        r"or a tuple \(rows, columns\)",
        lambda: ones(from_factors(L, np.eye(2), perm=([0, 1], [1, 0])) @ b),
    ),
    "matrix as equilibration": (
        lambda: from_factors(L, equilibration=sp.diags_array([1.0, 2])),
        r"of a diagonal matrix, its .diagonal\(\)",
        lambda: ones(
            from_factors(L, equilibration=sp.diags_array([1.0, 2]).diagonal()) @ [5, 5.25]
        ),
    ),
    "zero in the equilibration": (
        lambda: from_factors(L, np.eye(2), equilibration=([1, 0], None)),
        r"entry 1 of equilibration\[0\] is 0; pass 2 real numbers r, finite and nonzero",
        lambda: ones(from_factors(L, np.eye(2), equilibration=([1, 5], None)) @ [2, 1]),
    ),
    "D of another size": (
        lambda: from_factors(L, D=[[4], [1]]),
        r"pass a vector of shape \(2,\), or a diagonal matrix",
        lambda: ones(from_factors(L, D=np.diag([4, 1])) @ [24, 28]),
    ),
    "D with a pivot of two rows": (
        lambda: from_factors(np.eye(2), D=SWAP),
        r"entry \(0, 1\) is 2.0.*use from_superlu\(splu\(A\)\)",
        lambda: pivoted(SWAP),
    ),
    "zero in D": (
        lambda: from_factors(np.tri(2), D=[1, 0]),
        r"entry 1 is zero. Factorise A \+ s \*",
        lambda: helps(
            shifted(lambda A: from_factors(np.linalg.cholesky(A)), np.ones((2, 2))), np.ones((2, 2))
        ),
    ),
    "D out of range": (
        lambda: from_factors(*[np.float32([[2.0**100]])] * 2, D=np.float32([2.0**100])),
        "range of float32; pass D in double precision",
        lambda: from_factors(*[np.float32([[2.0**100]])] * 2, D=[2.0**100]) @ [2.0**300] == 1,
    ),
    "D out of the range of double precision": (
        lambda: from_factors([[1]], [[2.0**-600]], D=[2.0**-600]),
        "divide both D and b by a number",
        lambda: from_factors([[1]], [[2.0**-600]], D=[1]) @ [2.0**-1000 / 2.0**-600] == 2.0**200,
    ),
    "D as U": (
        lambda: from_factors(UNIT, np.diag([4, 4])),
        r"pass from_factors\(L, D=D\), or if A is L times that diagonal, pass A= too",
        lambda: (
            ones(from_factors(UNIT, D=np.diag([4, 4])) @ [6, 7])
            and ones(from_factors(UNIT, np.diag([4, 4]), A=4 * UNIT) @ [4, 6])
        ),
    ),
    "L packed with D": (
        lambda: from_factors(np.tril(PACKED), D=[4, 4]),
        "pass unit_diagonal=True, or if L's diagonal does count, pass A= too",
        lambda: (
            ones(from_factors(np.tril(PACKED), D=[4, 4], unit_diagonal=True) @ [6, 7])
            and ones(from_factors(np.tril(PACKED), D=[4, 4], A=[[64, 8], [8, 65]]) @ [72, 73])
        ),
    ),
    "complex D": (
        lambda: from_factors(TURNED, D=[1j, 2]),
        r"pass U=L.T for a complex symmetric one, or U=L.T.conj\(\)",
        lambda: (
            ones(from_factors(TURNED, TURNED.T, D=[1j, 2]) @ [-1 + 1j, 1 - 1j])
            and ones(from_factors(TURNED, TURNED.T.conj(), D=[1j, 2]) @ [1 + 1j, 1 + 1j])
        ),
    ),
    "A of another size": (
        lambda: from_factors(L, A=np.eye(3)),
        "the factors' own A",
        lambda: ones(from_factors(L, A=L @ L.T) @ [6, 19]),
    ),
    "factors in another convention": (
        lambda: from_factors(np.tril(PACKED), np.triu(PACKED), A=[[4, 2], [2, 5]]),
        "They fit with unit_diagonal=True$",
        lambda: ones(
            from_factors(np.tril(PACKED), np.triu(PACKED), unit_diagonal=True, A=[[4, 2], [2, 5]])
            @ [6, 7]
        ),
    ),
    "factors of another matrix": (
        lambda: from_factors(L, A=100 * L @ L.T),
        "Pass the perm, equilibration and D for which.*or leave out A=",
        lambda: ones(
            from_factors(L, equilibration=[0.1, 0.1], A=100 * L @ L.T).solve([600, 1900]).round(12)
        ),
    ),
    "the triangle that is not read": (
        lambda: ic0(L.T, lower=True),
        r"build it with lower=False, or pass A.T.conj\(\)",
        lambda: helps(ic0(L.T, lower=False), F) and helps(ic0(L, lower=True), F),
    ),
    "unstable factors": (
        lambda: ilu0(SWAMPED),
        r"Use preconditioner\(A\); or if that fails too, from_superlu",
        lambda: helps(preconditioner(SWAMPED), SWAMPED) and pivoted(SWAMPED),
    ),
    "unstable factors in single precision": (
        lambda: ilu0(SWEPT.astype("float32")),
        "Pass A in double precision",
        lambda: ilu0(SWEPT).info["instability"] > 1e4,
    ),
    "unstable solves in a narrow format": (
        lambda: ilu0(SWEPT, precision="float16"),
        "Leave out precision",
        lambda: ilu0(SWEPT).info["instability"] > 1e4,
    ),
    "entries that run away": (
        lambda: ilu(growing.lopsided_flow(20_000), drop=0.01, matching=True),
        r"entries grow to .* Use preconditioner\(A\)",
        lambda: helps(preconditioner(A := growing.lopsided_flow(20_000)), A),
    ),
    "no useful factors": (
        lambda: without_room(lambda: preconditioner(WAVES)),
        r"Use ilu with a smaller drop and ordering='amd', or from_superlu",
        lambda: helps(ilu(WAVES, drop=1e-5, ordering="amd"), WAVES) and pivoted(WAVES),
    ),
    "factors of two sizes": (
        lambda: from_factors(L, np.eye(3)),
        "factors of one matrix",
        lambda: ones(from_factors(L, np.eye(2)) @ b),
    ),
    "new values for given factors": (
        lambda: from_factors(L).with_values(F),
        "call from_factors with new factors",
        lambda: ones(from_factors(L, np.eye(2)) @ b),
    ),
    "no factorisation": (lambda: from_superlu(F), "result of splu", lambda: pivoted(F)),
    "no permutation": (
        lambda: from_superlu(look_alike(perm_r=[0, 0])),
        "factorise the matrix again",
        lambda: pivoted(L),
    ),
    "scaled rows": (
        lambda: from_superlu(look_alike(solve=lambda v: np.linalg.solve(L, v / [2, 5]))),
        r"pass scipy.sparse.linalg.splu\(A\), or give its parts to from_factors.*equilibration=",
        lambda: (
            pivoted(L)
            and ones(from_factors(L, np.eye(2), equilibration=([1 / 2, 1 / 5], None)) @ [4, 25])
        ),
    ),
    "callback": (
        lambda: refine(L, b, Solver(L), callback=[]),
        "a list's append",
        lambda: refine(L, b, Solver(L), callback=[].append).converged,
    ),
    "later format": (
        lambda: loaded(Solver(L), version=99),
        "upgrade trisolve",
        lambda: ones(pickle.loads(pickle.dumps(Solver(L))) @ b),
    ),
    "damaged pickle": (
        lambda: loaded(Solver(L), triangle=Solver(L).__getstate__()["triangle"] | {"lower": False}),
        r"is 1.0; build it again from the matrix$",
        lambda: ones(Solver(L) @ b),
    ),
    "shapes of x and b": (
        lambda: trisolve.backward_error(L, [[1], [1]], b),
        "one shape",
        lambda: trisolve.backward_error(L, [1, 1], b) == 0,
    ),
    "method": (
        lambda: refine(L, b, Solver(L), method="gmres"),
        "'ir', 'fgmres' or 'cg'",
        lambda: all(refine(F, b, ic0(F), method=own).converged for own in ("ir", "fgmres", "cg")),
    ),
    "rtol": (
        lambda: refine(L, b, Solver(L), rtol=-1),
        "from 0 up",
        lambda: ones(refine(L, b, Solver(L), rtol=0).x),
    ),
    "no matvec": (
        lambda: refine(F, b, splu(sp.csc_array(F))),
        r"from_superlu\(lu\)",
        lambda: pivoted(F),
    ),
    "shape of M": (lambda: refine(F, b, ic0(KERSHAW)), "from A", lambda: helps(ic0(F), F)),
    "M with options": (
        lambda: linsolve(F, b, ic0(F), storage="float16"),
        "pass them to M's builder",
        lambda: is_solution(F, linsolve(F, b, ic0(F, storage="float16"))),
    ),
    "update of another shape": (
        lambda: LinearSolver(KERSHAW).update(F),
        "make a new LinearSolver",
        lambda: is_solution(F, LinearSolver(F) @ b),
    ),
    "complex M": (
        lambda: linsolve(F, b, ilu0(F * 1j)),
        r"M is complex.*pass b \+ 0j",
        lambda: is_solution(F, linsolve(F, b + 0j, ilu0(F * 1j))),
    ),
    "complex x0": (
        lambda: linsolve(F, b, x0=b * 1j),
        r"x0 is complex.*pass b \+ 0j",
        lambda: is_solution(F, linsolve(F, b + 0j, x0=b * 1j)),
    ),
    "SuperLU as M": (
        lambda: linsolve(F, b, splu(sp.csc_array(F))),
        r"has no matvec.*from_superlu\(lu\)",
        lambda: is_solution(F, linsolve(F, b, from_superlu(splu(sp.csc_array(F))))),
    ),
    "M with no transpose": (
        lambda: LinearSolver(L, LinearOperator((2, 2), np.copy)).solve(b, "T"),
        "no rmatvec.*give it one",
        lambda: is_solution(L.T, LinearSolver(L, LinearOperator((2, 2), np.copy, np.copy)).T @ b),
    ),
    "M returns too little": (
        lambda: linsolve(F, b, SimpleNamespace(shape=(2, 2), matvec=sum)),
        "return one number for each",
        lambda: is_solution(F, linsolve(F, b, SimpleNamespace(shape=(2, 2), matvec=np.copy))),
    ),
    "M returns complex numbers": (
        lambda: linsolve(F, b, SimpleNamespace(shape=(2, 2), matvec=lambda r: r * 1j)),
        r"pass b \+ 0j",
        lambda: is_solution(
            F, linsolve(F, b + 0j, SimpleNamespace(shape=(2, 2), matvec=lambda r: r * 1j))
        ),
    ),
    "rows that overflow": (
        lambda: linsolve(F * 4e307, b),
        "scale A toward 1",
        lambda: is_solution(F, linsolve(F, b)),
    ),
    "Krylov method": (
        lambda: linsolve(F, b, method="minres"),
        "use 'cg', 'gmres' or 'bicgstab'",
        lambda: all(is_solution(F, linsolve(F, b, method=own)) for own in general.METHODS),
    ),
    "too few steps": (
        lambda: linsolve(F, b, np.eye(2), maxiter=1),
        r"pass a larger maxiter, or pass a stronger M, such as trisolve.from_superlu\(splu\(A\)\)",
        lambda: (
            is_solution(F, linsolve(F, b, np.eye(2), maxiter=2))
            and is_solution(F, linsolve(F, b, from_superlu(splu(sp.csc_array(F))), maxiter=1))
        ),
    ),
    "no solution": (
        lambda: linsolve(PATH, np.arange(4)),
        "take off its mean",
        lambda: is_solution(PATH, linsolve(PATH, np.arange(4) - 1.5), np.arange(4) - 1.5),
    ),
    "x beyond single precision": (
        lambda: linsolve(np.float32(F * 1e-30), np.float32(b * 1e30)),
        "pass A or b in double precision",
        lambda: is_solution(
            np.float32(F * 1e-30), linsolve(np.float32(F * 1e-30), b * 1e30) / 1e30
        ),
    ),
    "M overflows": (
        lambda: linsolve(RISING, np.eye(30)[0], Solver(RISING, precision="float16")),
        "wider precision in M",
        lambda: linsolve(RISING, np.eye(30)[0], Solver(RISING, precision="float32"))[-1] == 2**29,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_advice_works(name):
    advice.follow(*CASES[name])


def test_every_message_has_a_case():
    """Those about a GPU follow below, and ``test_environment`` has the one about the JIT."""
    assert advice.messages_without(CASES, of_frameworks=False) == set()


def test_every_cause_of_a_failed_factorisation_has_a_case():
    causes = set()
    for fails, _, _ in CASES.values():
        with pytest.raises(advice.ERRORS) as caught:
            fails()
        causes.add(getattr(caught.value.__context__, "cause", None))
    assert causes >= set(Cause)


def test_wording_an_error_factorises_nothing(caplog):
    with caplog.at_level("DEBUG", "trisolve.setup"), pytest.raises(np.linalg.LinAlgError):
        ilu0(SWAP)
    steps = [record.getMessage() for record in caplog.records]
    assert sum(step.startswith(("computing", "matching")) for step in steps) == 1


@pytest.mark.cuda_tools
def test_the_advice_on_a_missing_gpu_works(emulated, monkeypatch):
    import cupy

    def refuse(*_):
        raise cupy.cuda.runtime.CUDARuntimeError(46)

    with pytest.raises(RuntimeError, match="use 'cuda:0' to 'cuda:1'"):
        solve(L, b, device="cuda:2")
    assert all(ones(solve(L, b, device=name)) for name in ("cuda:0", "cuda:1"))
    for fault, remedy in [
        (
            patch.object(cupy.cuda.runtime, "getDeviceCount", refuse),
            "device='cpu' or device='auto'",
        ),
        (patch.object(emulated.emulator, "streamIsCapturing", refuse), "choose another device"),
        (patch.object(runtime, "Kernel", refuse), "compiled.*or pass device='cpu'"),
        (patch.dict(sys.modules, cupy=None), "needs CuPy.*or pass device='cpu'"),
    ]:
        monkeypatch.setattr(runtime, "_gpu", runtime.Gpu)  # Neither of these is then cached.
        monkeypatch.setattr(runtime, "import_late", import_module)
        with fault:
            with pytest.raises(RuntimeError, match=remedy):
                solve(L, b, device="cuda")
            assert all(ones(solve(L, b, device=name)) for name in ("cpu", "auto"))


@pytest.mark.cuda_tools
def test_the_advice_on_an_array_elsewhere_works(emulated):
    import cupy

    with cupy.cuda.Device(1):
        elsewhere = emulated.array(b)
    solver = emulated.solver(L)
    with pytest.raises(ValueError, match=r"cupy.asarray inside `with cupy.cuda.Device\(0\)`"):
        solver @ elsewhere
    with cupy.cuda.Device(0):
        assert ones((solver @ cupy.asarray(elsewhere)).get())


@pytest.mark.cuda_tools
def test_the_advice_on_a_full_gpu_works(emulated, monkeypatch):
    import cupy

    def release():
        gc.collect()
        cupy.get_default_memory_pool().free_all_blocks()

    A, machine = patterns.triangle("band", 2000), emulated.emulator
    emulated.solver(L, storage="float16")
    room = Solver(A, storage="float32", device="cuda").info["bytes"]
    release()
    monkeypatch.setattr(machine, "capacity", machine.allocated + room)
    with pytest.raises(MemoryError, match="narrower storage or device='cpu'"):
        Solver(A, device="cuda")
    release()
    assert Solver(A, storage="float16", device="cuda").info["bytes"] < room
    assert Solver(A, device="cpu").info["device"] == "cpu"


def test_the_advice_on_a_sparse_cupy_b_works(cuda):
    sparse = cuda.matrix(sp.csr_array(L))
    with pytest.raises(TypeError, match=r"pass b.toarray\(\)"):
        cuda.solver(L) @ sparse
    assert_array_equal((cuda.solver(L) @ sparse.toarray()).get(), np.eye(2))
