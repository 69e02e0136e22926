"""The tests of the set-up's kernels can fail: each fault, planted in their source, is caught."""

import cases
import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from gpu_passes import assert_first_colours, assert_same_factors, assert_same_plans
from numpy.testing import assert_array_equal
from oracle import all_ones
from planting import failures, planting, without

import trisolve
from trisolve._backends.cuda import backend, positions
from trisolve._backends.cuda.backend import CudaBackend
from trisolve._backends.cuda.passes import DevicePasses
from trisolve._data.sparsity import Sparsity

pytestmark = pytest.mark.cuda_tools


def levels(device):
    """Long rows, in which one early entry has the highest level; and several tiles."""
    chain, n = np.arange(1, 40), 2000
    rows = np.r_[chain, np.repeat([1000, n - 1], [600, n - 1]), 1001:n]
    columns = np.r_[chain - 1, :600, : n - 1, 1000 : n - 1]
    A = (sp.coo_array((np.ones(len(rows)), (rows, columns)), (n, n)) + sp.eye_array(n)).tocsr()
    with (gpu := CudaBackend(0)).active():
        sparsity = Sparsity.of(A, True, False).moved(gpu.fetched)
        found = [own.get() for own in DevicePasses(gpu.gpu).trace(sparsity, [1, 1])[0].coordinates]
    expected = np.r_[:40, [0] * 960, 40 : 40 + n - 1000]
    assert_array_equal(found, [expected] * 3)


def factors_in(dtype):
    def check(device):
        A = patterns.system(150, False, np.dtype(dtype).kind == "c")
        assert_array_equal(device.build(trisolve.ilu, A, 1).U.data, trisolve.ilu(A, 1).U.data)

    return check


def breakdown(device):
    """Two blocks break down, the later one at once. The sentinel's bits are among the entries."""
    blocks = [patterns.counting(30) @ patterns.counting(30).T, [[0.0, 1], [1, 1]]]
    A = sp.block_diag(blocks, "csr")
    A[20, 20], A[25, 25] = 1, all_ones("float64")
    matrix, verdicts = device.matrix(A), []
    with pytest.MonkeyPatch.context() as patched:
        launch = backend.factorise
        patched.setattr(backend, "factorise", lambda *a: verdicts.append(launch(*a)) or verdicts[0])
        with pytest.raises(ValueError, match="finite"):
            trisolve.ilu0(matrix)
    assert verdicts[0].breakdown == 20


def colours(device):
    """Several tiles; rows that the warp helps; and more colours than a word holds."""
    path = sp.diags_array([1.0, 1], offsets=[-1, 1], shape=(1200, 1200)).tolil()
    path[:65, :65] = path[70:135, 70:135] = path[135:200, 135:200] = 1
    path[134, 64] = 1  # It meets colour 64 before all the lower ones.
    path[-1, 200::2] = path[-1, 251] = 1  # That is its one neighbour of the other colour.
    assert_first_colours(device, (path + 2400 * sp.eye_array(1200)).tocsr())


def modified_in(dtype):
    def check(device):
        """The hub is a pivot row that is too long to be read by each of its readers."""
        A = patterns.system(120, False, np.dtype(dtype).kind == "c") + patterns.arrow(120, 3)
        for build, own in (trisolve.ilu, A), (trisolve.ic, A + A.conj().T):
            expected = build(own, modified=1)
            assert_same_factors(device.build(build, own.tocsr(), modified=1), expected)

    return check


def broken_indices(device):
    for name, at, value in [
        *(("indices", at, value) for at, value in ((0, -1), (-1, 40), (-1, 2**32 + 39))),
        *(("indptr", at, value) for at, value in ((0, 1), (20, 18), (-1, 10**6))),
    ]:
        A = sp.eye_array(40, format="csr")
        setattr(A, name, getattr(A, name).astype(np.int64))
        getattr(A, name)[at] = value
        assert positions.inspected(*map(device.array, (A.indptr, A.indices, A.data))) is None


def duplicates(device):
    A = sp.csr_array(([1.0, 2, 1, 3], [0, 0, 1, 1], [0, 1, 4]))
    assert_array_equal(device.solver(A) @ np.array([1.0, 6]), [1, 1])


def missing_diagonal(device):
    A = cases.tidy(sp.tril(sp.block_diag([patterns.counting(5)] * 2), -1))
    assert_array_equal(device.solver(A, unit_diagonal=True) @ np.ones(10), [1, 2, 3, 4, 5] * 2)


def plans_of(pattern, n, lower=True):
    return lambda _: assert_same_plans(patterns.triangle(pattern, n, lower))


GRID, RAGGED = plans_of("cube", 1500), plans_of("ragged", 900)
CHAINS = plans_of("nodes", 900, False)


def chains_side_by_side(_):
    assert "chained bands" in assert_same_plans(sp.block_diag([patterns.counting(99)] * 40, "csr"))


SETUP_FAULTS = {
    "positions": {
        "a column past the end passes": ((r" \|\| column >= n;", ";"), broken_indices),
        "a falling indptr passes": ((r"start < starts\[row - 1\] \|\| ", ""), broken_indices),
        "indptr's end is trusted": (
            (r"min\(starts\[n\], size\)", "starts[n]"),
            broken_indices,
        ),
        "a duplicate passes": ((r"before >= column;", "before > column;"), duplicates),
        "an empty row is skipped": (
            (r" \|\| start == starts\[row - 1\]", ""),
            missing_diagonal,
        ),
        "a warp's counts do not meet": ((r"value \+= exchanged[^;]*;", ";"), missing_diagonal),
    },
    "tilings": {
        "no barrier after the reset": (without("The maxima are reset"), GRID),
        "no barrier before the maxima are read": (without("The maxima are complete"), GRID),
        "a point counts for each of its rows": ((r"\]\) return false;", "]) return true;"), CHAINS),
        "a chain is split": (
            (r"lanes\[at - back\]", "lanes[at]"),
            chains_side_by_side,
        ),
    },
    "runs": {
        "the last to arrive sets how far a run reaches back": (
            (r"atomicMax\(table", "store_relaxed(table"),
            GRID,
        ),
        "the table is not cleared": ((r", table\[place\] = 0", ""), GRID),
    },
    "encode": {
        "a link overwrites the others": ((r"atomicOr\(", "store_relaxed("), CHAINS),
        "a long row keeps its order": ((r"> ONE_BATCH \?", "< 0 ?"), RAGGED),
    },
    "paths": {
        "work by blockIdx": (
            (
                r"for \(;;\) \{\s*const i64 start = (claim[^;]*)\.tile",
                r"for (i64 own = blockIdx.x;; own += gridDim.x) { \1;"
                " const i64 start = own",
            ),
            levels,
        ),
        "no barrier before the refill": (without("No warp is still at work"), levels),
        "only the level tested": (
            (r"!is_nan_exact\(found\[word\]\)", "!is_nan_exact(found[0])"),
            levels,
        ),
        "a helped row loses what the warp saw": (
            (r"max\(at\[axis\], largest\)", "at[axis]"),
            levels,
        ),
        "a helped row loses the colours that the warp saw": (
            (r"if \(wanted\) taken \|= part.taken;", ""),
            colours,
        ),
        "the next colours are not looked for from the start": (
            (r"passed = left - entries", "passed += 0"),
            colours,
        ),
    },
    "incomplete": {
        "a pivot does not wait for its spills": ((r" && !side.term.first", ""), modified_in(float)),
        "a spill does not wait for its term": (
            (r" \|\| is_nan_exact\(first\)", ""),
            modified_in(float),
        ),
        "a spill is read before it is there": (
            (r"\(term.second && is_nan_exact\(second\)\)", "false"),
            modified_in(float),
        ),
        "Cholesky's compensation is not conjugated": (
            (r"COMPENSATION && of.cholesky", "NONE"),
            modified_in(complex),
        ),
        "work by blockIdx": (
            (
                r"for \(;;\) \{(\s*const i64 wanted =) claim_for_warp\(ticket\)",
                r"for (i64 turn = blockIdx.x * WARPS + threadIdx.x / WARP;;"
                r" turn += gridDim.x * WARPS) {\1 turn",
            ),
            factors_in(float),
        ),
        "no wait for the left factor": ((r" && !is_nan_exact\(left\)", ""), factors_in(float)),
        "no wait for the pivot": ((r" && !unseen_pivot", ""), factors_in(float)),
        "only the real half tested": ((r" \| is_nan_exact\(value.im\)", ""), factors_in(complex)),
        "the sentinel stored as it is": ((r"post\(escaped\(total\)\)", "post(total)"), breakdown),
        "a zero pivot is not published": (
            (r"(anywhere\(own\).post)", r"if (!is_zero(total)) \1"),
            breakdown,
        ),
        "the last breakdown counts": (
            (r"atomicMin\(verdict \+ BREAKDOWN,", "store_relaxed(verdict + BREAKDOWN,"),
            breakdown,
        ),
    },
}


@pytest.mark.parametrize(
    ("file", "fault"), [(file, fault) for file, faults in SETUP_FAULTS.items() for fault in faults]
)
def test_a_planted_fault_of_the_set_up_is_caught(emulated, file, fault):
    *edits, check = SETUP_FAULTS[file][fault]
    check(emulated)
    with emulated.emulator.planted(planting(edits, file)):
        assert failures(emulated, check, emulated)


@pytest.mark.parametrize(
    "check",
    [
        *(levels, colours, factors_in(float), factors_in(complex), breakdown),
        *(modified_in(float), modified_in(complex), broken_indices, GRID, CHAINS, RAGGED),
    ],
)
def test_the_shipped_set_up_passes_under_every_seed(emulated, check):
    assert not failures(emulated, check, emulated)
