"""``TriangularSolver.with_values``: new values on an analysis that is shared."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from numpy.linalg import LinAlgError
from numpy.testing import assert_array_equal
from oracle import assert_stable, flipped
from patterns import LISTINGS

import trisolve

L = patterns.triangle("random", 50, is_complex=True)
b = patterns.numbers(50, is_complex=True)

pytestmark = pytest.mark.unpacked_too


@pytest.mark.parametrize("precision", ["float64", "float16"])
@pytest.mark.parametrize("pattern", ["ragged", "dense tail"])
def test_new_values_give_the_bits_of_a_new_solver(device, pattern, precision):
    A, rhs = patterns.triangle(pattern, 300, lower=False), patterns.numbers((300, 5))
    new = A.copy()
    new.data *= 1e9 * abs(patterns.numbers(A.nnz))
    first = device.solver(A, precision=precision)
    before = device.apply(first, rhs, "T")
    second, fresh = first.with_values(new.tocoo()), device.solver(new, precision=precision)
    for trans in "NT":
        for v in rhs, rhs[:, 0]:
            assert_array_equal(device.apply(second, v, trans), device.apply(fresh, v, trans))
    assert_array_equal(device.apply(first, rhs, "T"), before)


@pytest.mark.parametrize("trans", "NH")
def test_new_values_may_lack_entries_and_change_dtype(device, trans):
    fewer = sp.triu(L, -9)
    solver = device.solver(abs(L).astype("float32")).with_values(fewer)
    assert solver.dtype == np.complex128
    assert_stable(flipped(fewer, trans), device.apply(solver, b, trans), b)


def test_new_values_keep_the_flags_and_are_checked(device):
    solver = device.solver(np.tri(2), True, True, check_triangular=False)
    assert_array_equal(device.apply(solver.with_values([[0, 9], [3, 0]]), np.ones(2)), [1, -2])
    diagonal = device.solver(np.eye(2))
    for A, error, message in [
        (np.tri(2), ValueError, r"entry \(1, 0\).*outside the pattern"),
        (np.eye(3), ValueError, "3 rows"),
        (np.diag([1, 0]), LinAlgError, "row 1"),
    ]:
        with pytest.raises(error, match=message):
            diagonal.with_values(A)


@pytest.mark.parametrize("listing", LISTINGS)
@pytest.mark.parametrize(
    ("dtype", "size", "options"),
    [
        ("float64", 1, {}),
        ("complex64", 1, {}),
        ("float32", 1, {"storage": "float64"}),
        ("float32", 1, {"precision": "float32"}),
        ("float32", 2**-70, {"precision": "float32"}),
        ("float64", 1, {"storage": "float64", "precision": "float16"}),
        ("float64", 2**30, {"storage": "float16"}),
        ("float16", 1, {}),
        ("int64", 2**12, {}),
    ],
    ids=str,
)
def test_every_listing_and_format_gives_what_a_new_solver_does(
    device, listing, dtype, size, options
):
    A = patterns.triangle("ragged", 120, formats=["float16"], is_complex=dtype == "complex64")
    listed, first = LISTINGS[listing](A), device.solver(A, **options)
    listed.data = (listed.data * size).astype(dtype)
    fresh = device.solver(listed, **options)
    # The second call finds the listing and its maps remembered.
    second = first.with_values(device.matrix(listed)).with_values(device.matrix(listed))
    for solver in second, pickle.loads(pickle.dumps(second)):
        assert solver.dtype == fresh.dtype
        for shape, trans in (120, "N"), (120, "H"), ((120, 5), "N"), ((120, 5), "T"):
            rhs = patterns.numbers(shape) * size
            assert_array_equal(*(device.apply(T, rhs, trans) for T in (solver, fresh)), strict=True)


@pytest.mark.parametrize("options", [{}, {"storage": "float32"}], ids=str)
@pytest.mark.parametrize("listing", ["csr", "shuffled"])
def test_the_solver_keeps_its_own_copy(device, listing, options):
    A = LISTINGS[listing](L)
    given = device.matrix(A)
    solver = device.solver(L, **options).with_values(given)
    given.data.set(A.data * np.nan) if hasattr(given.data, "set") else given.data.fill(np.nan)
    for trans in "NT":
        rhs = np.c_[b, b, b, b]
        assert_array_equal(
            device.apply(solver, rhs, trans), device.planned(L, rhs, True, trans, **options)
        )


def test_a_listing_that_changes_in_place_is_not_mistaken_for_the_last(device):
    solver, A = device.solver(np.tri(3)), sp.coo_array([[1.0, 0, 0], [0, 1, 0], [2, 0, 1]])
    given = device.matrix(A)
    assert_array_equal(device.apply(solver.with_values(given), np.arange(3)), [0, 1, 2])

    def move_to(column):
        A.col[2] = column
        if device.kind != "cpu":
            given.col.set(A.col)
        return solver.with_values(given)

    assert_array_equal(device.apply(move_to(1), np.arange(3)), [0, 1, 0])
    with pytest.raises(ValueError, match=r"col\[2\] is 3"):
        move_to(3)


def test_csc_with_the_arrays_of_the_last_csr_is_its_transpose(device):
    solver = device.solver(L).with_values(device.matrix(L))
    with pytest.raises(LinAlgError, match="not lower triangular"):
        solver.with_values(device.matrix(L.T))


@pytest.mark.parametrize("options", [{}, {"storage": "float16"}], ids=str)
def test_values_are_checked_on_every_call_with_duplicates_summed(device, options):
    rows, columns = [0, 1, 1, 2, 1, 1, 0, 0], [0, 1, 1, 2, 0, 0, 2, 2]
    solver = device.solver(np.eye(3), **options)

    def update(*changes):
        data = np.array([1.0, 3, -1, 4, 5, -5, 6, -6])
        data[[*changes[::2]]] = changes[1::2]
        return solver.with_values(device.matrix(sp.coo_array((data, (rows, columns)))))

    for changes, error, message in [
        ((2, -3), LinAlgError, "row 1 is zero"),
        ((5, 0), ValueError, r"entry \(1, 0\) .* outside"),
        ((4, np.nan), ValueError, r"entry \(1, 0\) .* outside"),
        ((7, 0), LinAlgError, r"not lower triangular: entry \(0, 2\) is 6"),
    ]:
        assert_array_equal(device.apply(update(), np.array([1, 2, 4])), [1, 1, 1])
        with pytest.raises(error, match=message):
            update(*changes)


@pytest.mark.parametrize("form", ["coo", "csr", "csc"])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_duplicates_add_up_in_the_order_that_a_new_solver_takes(device, dtype, form):
    """Rows are long, and each position has several values whose sum depends on their order."""
    rng = np.random.default_rng(0)
    columns, rows = np.sort(rng.integers(20, size=(2, 3000)), axis=0)
    values = (rng.uniform(1, 2, 3000) * np.where(rows == columns, 50, 1)).astype(dtype)
    A = sp.coo_array((values, (rows, columns)))
    if form != "coo":
        major, minor = (rows, columns) if form == "csr" else (columns, rows)
        order = np.argsort(major, kind="stable")
        arrays = values[order], minor[order], np.searchsorted(major[order], np.arange(21))
        A = getattr(sp, f"{form}_array")(arrays)
    solver, identity = device.solver(A), np.eye(20)
    updated = solver.with_values(device.matrix(A))
    assert_array_equal(device.apply(updated, identity), device.apply(solver, identity))


def test_a_transposed_plan_is_shared_and_gets_its_values_when_it_is_used(device, monkeypatch):
    first = device.solver(L)
    one_way, expected = first.info["bytes"], device.apply(first, b, "T")
    monkeypatch.setattr(type(first._backend), "plan", None)  # Any further analysis would raise.
    second = first.with_values(device.matrix(L / 2))
    assert second.info["bytes"] == one_way < first.info["bytes"]
    assert_array_equal(device.apply(second, b, "T"), 2 * expected)
    assert second.info["bytes"] == first.info["bytes"]


def test_threads_update_one_solver_with_different_listings(device):
    A = patterns.triangle("grid", 300, formats=["float32"])
    solver, rhs = device.solver(A), patterns.numbers(300)
    expected = device.planned(A, rhs, trans="T")

    def solve(number):
        listed = [*LISTINGS.values()][number % len(LISTINGS)](A / 2**number)
        return device.apply(solver.with_values(device.matrix(listed)), rhs, "T") / 2**number

    with ThreadPoolExecutor(8) as pool:
        assert all(np.array_equal(x, expected) for x in pool.map(solve, range(48)))


@pytest.mark.parametrize("listing", ["csr", "csc", "duplicated"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"storage": "float64"},
        {"precision": "float32"},
        {"unit_diagonal": True},
        {"reorder": True},
    ],
    ids=str,
)
def test_no_transfer_grows_with_the_matrix(emulated, listing, options):
    def moved(n):
        A = patterns.triangle("grid", n).astype("float32") / 8
        A = LISTINGS[listing](patterns.scrambled(A)[0] if "reorder" in options else A)
        A.data = A.data.astype("float32")
        given, rhs = emulated.matrix(A), emulated.array(np.ones(n))
        solver = trisolve.TriangularSolver(given, **options)
        P = trisolve.Pattern(given, reorder="reorder" in options, as_listed=True)
        for _ in range(2):  # The first round builds the maps.
            before = emulated.emulator.transferred
            for trans in "NT":
                solver.with_values(given).solve(rhs, trans)
                P.solve(given.data, rhs, trans)
        return emulated.emulator.transferred - before

    assert 0 < moved(30) == moved(3000)


def test_a_known_listing_on_the_gpu_costs_what_the_manual_says(emulated):
    given = emulated.matrix(L.tocsc())
    solver = emulated.solver(L).with_values(given)
    emulated.emulator.reset()
    solver.with_values(given)
    done = [what for what, _ in emulated.emulator.log if what not in ("memset", "download")]
    checks = ["gather", "survey", "synchronize"]
    assert done == ["compare", "compare", "synchronize", "gather", "synchronize", *checks]


def test_values_that_must_be_rounded_stay_on_the_gpu(emulated):
    solver, given = emulated.solver(L, storage="float32"), emulated.matrix(L)
    solver.with_values(given)
    before = emulated.emulator.transferred
    solver.with_values(given)
    assert emulated.emulator.transferred - before < 100


def test_values_from_another_gpu_or_for_the_cpu_are_fetched(emulated):
    import cupy

    with cupy.cuda.Device(1):
        given = emulated.matrix(L)
    for device in "cpu", "cuda:0", "cuda:1":
        solver = trisolve.TriangularSolver(2 * L, device=device).with_values(given)
        assert_stable(L, solver @ b, b)


def test_16_bit_duplicates_that_add_up_past_the_format_are_refused(device, solve):
    A, one = sp.csr_array((np.float16([2**15, 2**15]), [0, 0], [0, 2])), np.ones(1)
    for call in lambda: solve(A, one), lambda: device.solver(np.eye(1)).with_values(A):
        with pytest.raises(OverflowError, match=r"entry \(0, 0\) is 65536.*wider storage"):
            call()
    assert solve(A, one, storage="float32") == 2**-16
