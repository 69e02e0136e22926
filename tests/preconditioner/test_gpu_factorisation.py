"""The GPU's factorisation of a CuPy matrix: the CPU's bits, the CPU's errors, and few waits."""

from functools import partial

import numpy as np
import patterns
import pytest
import scipy.sparse as sp
import textbook
from gpu_passes import assert_same_factors
from krylov import however_unstable
from oracle import all_ones

import trisolve


def whole(pattern, n, hermitian, dtype="float64"):
    """Diagonally dominant. Unless it is Hermitian, its triangles have different patterns."""
    is_complex = np.dtype(dtype).kind == "c"
    lower = patterns.triangle(pattern, n, is_complex=is_complex)
    other = patterns.triangle(pattern, n, is_complex=is_complex, seed=1)
    A = sp.tril(lower, -1) + sp.triu((lower if hermitian else other).conj().T, 1)
    return (A + sp.diags_array(1 + abs(A).sum(axis=1))).tocsr().astype(dtype)


def launched(cuda):
    return cuda.kind == "gpu" or "factorise" in dict(cuda.emulator.log)


@pytest.mark.parametrize("modified", [0, 0.99])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("pattern", patterns.PATTERNS)
@pytest.mark.parametrize("build", [trisolve.ic, trisolve.ilu])
def test_the_factors_have_the_cpus_bits_on_every_run(cuda, build, pattern, dtype, modified):
    A = whole(pattern, 50_000 if cuda.kind == "gpu" else 130, build is trisolve.ic, dtype)
    M, expected = cuda.build(build, A, modified=modified), build(A, modified=modified)
    assert launched(cuda)
    assert_same_factors(M, expected)
    assert_same_factors(M.with_values(cuda.matrix(A)), expected)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("ordering", [None, "rcm", "multicolor"])
@pytest.mark.parametrize("fill", [0, 2])
@pytest.mark.parametrize("build", [trisolve.ic, trisolve.ilu])
def test_so_they_have_with_fill_an_ordering_and_single_precision(
    cuda, build, fill, ordering, dtype
):
    A = whole("cube", 100, build is trisolve.ic, dtype)
    M = cuda.build(build, A, fill, ordering=ordering)
    assert launched(cuda)
    assert_same_factors(M, build(A, fill, ordering=ordering))
    assert_same_factors(
        M.with_values(cuda.matrix(3 * A.tocsc())), build(3 * A, fill, ordering=ordering)
    )


@pytest.mark.parametrize("dtype", ["float64", "float32", "complex128"])
@pytest.mark.parametrize(
    ("build", "options"),
    [
        (trisolve.ic, {"fill": 1, "ordering": "rcm"}),
        (trisolve.ic, {"ordering": "multicolor", "lower": False}),
        (trisolve.ic, {"drop": 0.05}),
        (trisolve.ic, {"drop": 0.05, "lower": True, "ordering": "amd"}),
        (trisolve.ilu, {"fill": 2}),
        (trisolve.ilu, {"drop": 0.05, "ordering": "rcm"}),
        (trisolve.ilu, {"matching": True}),
    ],
)
def test_new_values_are_modified_on_the_gpu_with_the_cpus_bits(cuda, build, options, dtype):
    """The second matrix has other units, so a scaling is found anew."""
    A = whole("ragged", 120, build is trisolve.ic, dtype)
    units = sp.diags_array(2.0 ** (np.arange(120) % 3 * 4), dtype=dtype)
    M, expected = (own(A, modified=1, **options) for own in (partial(cuda.build, build), build))
    for new in A, (units @ A @ units).tocsr():
        M, expected = M.with_values(cuda.matrix(new)), expected.with_values(new)
        assert launched(cuda)
        assert_same_factors(M, expected)


@pytest.mark.parametrize("build", [trisolve.ic, trisolve.ilu])
def test_a_gpus_modified_factors_keep_the_row_sums(cuda, build):
    A = whole("cube", 200, build is trisolve.ic)
    M, ones = cuda.build(build, A, modified=1), np.ones(200)
    bound = 4 * 7 * np.finfo(float).eps * (abs(M.L) @ (abs(M.U) @ ones))  # A row has 7 entries.
    assert (abs(M.L @ (M.U @ ones) - A @ ones) <= bound).all()


@pytest.mark.parametrize("is_complex", [False, True])
def test_the_factors_are_the_textbooks(cuda, is_complex):
    A = whole("random", 60, True, complex if is_complex else float)
    kept, dense = textbook.levels(A.toarray() != 0) <= 1, A.toarray()
    bound = 4 * kept.sum(axis=1).max() * np.finfo(float).eps * abs(dense).max()
    assert abs(cuda.build(trisolve.ic, A, 1).L - textbook.dense_cholesky(dense, kept)).max() < bound
    assert abs(cuda.build(trisolve.ilu, A, 1).U - textbook.dense_lu(dense, kept)[1]).max() < bound


@pytest.mark.parametrize("modified", [0, 1])
@pytest.mark.parametrize("hub", [0, 700, 1499])
@pytest.mark.parametrize("build", [trisolve.ic, trisolve.ilu])
def test_a_dense_row_and_column_strand_no_reader(cuda, build, hub, modified):
    A = patterns.arrow(1500, hub)
    assert_same_factors(cuda.build(build, A, modified=modified), build(A, modified=modified))


@however_unstable()  # For such entries the estimate is rounding alone, which differs by device.
def outcome(call):
    try:
        return call()
    except (ValueError, OverflowError) as error:
        return type(error), str(error)


@pytest.mark.parametrize("where", ["diagonal", "below", "above", "both"])
@pytest.mark.parametrize("value", [0, -1, 1e-40, 3e38, 1e308, np.inf, np.nan, "sentinel"])
@pytest.mark.parametrize(
    ("build", "dtype", "options"),
    [
        (trisolve.ic, "float64", {}),
        (trisolve.ic, "complex128", {"shift": 0, "lower": True, "ordering": np.arange(40)[::-1]}),
        (trisolve.ilu, "float32", {}),
        (trisolve.ilu, "complex128", {"fill": 1}),
        (trisolve.ic, "float64", {"modified": 1, "ordering": "multicolor"}),
        (trisolve.ilu, "complex128", {"modified": 0.5}),
        (trisolve.ssor, "float64", {}),
    ],
)
def test_a_bad_entry_has_the_outcome_that_it_has_on_the_cpu(
    cuda, build, dtype, options, value, where
):
    good = whole("grid", 40, True, dtype)
    A = good.copy()
    value = (
        all_ones(dtype)
        if value == "sentinel"
        else np.dtype(dtype).type(
            min(value, float(np.finfo(dtype).max)) if value == 1e308 else value
        )
    )
    places = {"diagonal": [(0, 0), (23, 23)], "below": [(23, 22)], "above": [(22, 23)]}
    for place in places.get(where, [(23, 22), (22, 23)]):
        A[place] = value
    on_cpu, on_gpu = build(good, **options), cuda.build(build, good, **options)
    on_gpu.with_values(cuda.matrix(good))
    for expected, found in (
        (lambda: build(A, **options), lambda: cuda.build(build, A, **options)),
        (lambda: on_cpu.with_values(A), lambda: on_gpu.with_values(cuda.matrix(A))),
    ):
        expected, found = outcome(expected), outcome(found)
        if isinstance(expected, tuple):
            assert found == expected
        else:
            assert_same_factors(found, expected)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("listing", ["csr", "unsorted"])
@pytest.mark.parametrize(
    ("build", "options"),
    [
        (trisolve.ic, {}),
        (trisolve.ic, {"lower": False, "fill": 1}),
        (trisolve.ic, {"modified": 0.99, "ordering": "multicolor"}),
        (trisolve.ilu, {}),
        (trisolve.ilu, {"fill": 2, "ordering": "rcm", "modified": 0.5}),
    ],
)
def test_new_values_cost_a_wait_or_two_and_a_few_bytes(emulated, build, options, listing, dtype):
    A = patterns.LISTINGS[listing](whole("grid", 100, True, "float32").astype(float))
    given, machine = emulated.matrix(patterns.restored(A, dtype)), emulated.emulator
    M = build(given, **options).with_values(given)
    machine.reset()
    before, M = machine.transferred, M.with_values(given)
    done = [what for what, _ in machine.log]
    waits = 2 if build is trisolve.ilu else 1  # The second is for the estimate of instability.
    assert (done.count("synchronize"), done[-1], done.count("factorise")) == (
        waits,
        "synchronize",
        1,
    )
    assert machine.transferred - before < 100
    rhs = emulated.array(np.ones(100))
    machine.reset()
    M @ rhs
    assert [what for what, _ in machine.log if what in ("synchronize", "gather")] == []


def test_rounding_errors_between_the_triangles_keep_a_on_the_gpu(emulated):
    A = whole("grid", 300, True)
    A.data *= 1 + np.finfo(float).eps * patterns.numbers(A.nnz).round()
    M, given = emulated.build(trisolve.ic0, A), emulated.matrix(A)
    before, M = emulated.emulator.transferred, M.with_values(given)
    assert emulated.emulator.transferred - before < A.data.nbytes / 4
    assert_same_factors(M, trisolve.ic0(A))


@pytest.mark.parametrize("build", [trisolve.ic0, trisolve.ilu0, trisolve.ssor])
def test_another_listing_of_the_same_size_is_noticed(cuda, build):
    """The kernel has by then run on the values in the wrong places."""
    A = whole("random", 80, True)
    first, second = A.tocoo(), patterns.LISTINGS["shuffled"](A)
    M = cuda.build(build, A).with_values(cuda.matrix(first))
    assert_same_factors(M.with_values(cuda.matrix(second)), build(A))
    second.col[7] = 80
    with pytest.raises(ValueError, match=r"col\[7\] is 80"):
        M.with_values(cuda.matrix(second))
