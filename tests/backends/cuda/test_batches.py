"""Large batches on a GPU, whose lanes run across the items."""

import cases
import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from oracle import FORMATS, all_ones, assert_stable, bits, dependants, flipped, representable

import trisolve

ITEMS = 301  # More than the blocks that the cost model's GPU holds, and no multiple of a group.
TREE = cases.river(10)


def batch_of(A, shape, dtype=np.float64):
    is_complex = np.dtype(dtype).kind == "c"
    factors = patterns.numbers((*shape, A.nnz), np.random.default_rng(5), is_complex)
    return (A.data * factors).astype(dtype)


def solved(cuda, A, values, b, trans="N"):
    x = trisolve.Pattern(A).solve(cuda.array(values), cuda.array(b), trans).get()
    if cuda.kind == "emulated":
        assert [what for what, _ in cuda.emulator.log if what.endswith(("_x8", "_x16"))]
    return x


def assert_each_stable(A, values, x, b, trans="N", precision="float64"):
    """The items are the blocks on the diagonal of one matrix."""
    values = np.broadcast_to(values, (*x.shape[:-2], A.nnz)).reshape(-1, A.nnz)
    whole = sp.block_diag([A] * len(values), "csr")
    whole.data = representable(values.ravel().astype(np.result_type(values, float)), precision)
    x, b = (np.broadcast_to(v, x.shape).reshape(-1, x.shape[-1]) for v in (x, b))
    assert_stable(flipped(whole, trans), x, b, precision)


@pytest.mark.parametrize("dtype", [*FORMATS, "complex128", "complex64"])
def test_each_item_gets_its_own_values_in_every_format(cuda, dtype):
    values = batch_of(TREE, (ITEMS,), dtype)
    b = patterns.numbers((ITEMS, 10, 1), is_complex=values.dtype.kind == "c").astype(dtype)
    precision = values.real.dtype.name
    for trans in "NH":
        x = solved(cuda, TREE, values, b, trans)
        assert_each_stable(TREE, values, x, b, trans, precision)


@pytest.mark.parametrize(
    ("of_values", "of_b", "k", "is_complex"),
    [
        ((ITEMS,), (ITEMS,), 3, False),
        ((ITEMS,), (), 1, False),
        ((), (ITEMS,), 1, False),
        ((43, 1), (7,), 1, False),
        ((ITEMS,), (ITEMS,), 1, True),
    ],
    ids=["columns", "one b", "one triangle", "tables of offsets", "parts of a complex b"],
)
def test_a_group_may_span_columns_and_broadcast_items(cuda, of_values, of_b, k, is_complex):
    values, b = batch_of(TREE, of_values), patterns.numbers((*of_b, 10, k), is_complex=is_complex)
    assert_each_stable(TREE, values, solved(cuda, TREE, values, np.asfortranarray(b)), b)


@pytest.mark.parametrize(
    ("of_values", "of_b", "k", "dtype"),
    [((101,), (101,), 1, "d"), ((3, 1), (7,), 3, "d"), ((21,), (), 1, "D"), ((), (21,), 1, "f")],
)
def test_a_batch_of_shallow_triangles_takes_a_shallow_plan(cuda, of_values, of_b, k, dtype):
    A = cases.red_black(35)
    values, b = batch_of(A, of_values, dtype), patterns.numbers((*of_b, 35**2, k)).astype(dtype)
    x = trisolve.Pattern(A).solve(cuda.array(values), cuda.array(b)).get()
    assert cuda.kind == "gpu" or any("_shallow" in what for what, _ in cuda.emulator.log)
    assert_each_stable(A, values, x, b, precision=values.real.dtype.name)


@pytest.mark.parametrize("A", [cases.river(256), patterns.triangle("ragged", 150)])
def test_items_of_several_tiles_keep_their_nans_to_themselves(cuda, A):
    n = A.shape[0]
    values, b = batch_of(A, (ITEMS,)), patterns.numbers((ITEMS, n, 1))
    clean, reached = solved(cuda, A, values, b), np.zeros(b.shape, bool)
    assert_each_stable(A, values, clean, b)
    b[17, 0], values[-1, A.indptr[3] - 1] = all_ones(b.dtype), np.nan
    for item, row in (17, 0), (-1, 2):
        reached[item, :, 0] = dependants(A, np.arange(n) == row, True)
    x = solved(cuda, A, values, b)
    assert_array_equal(np.isnan(x), reached)
    assert_array_equal(bits(x[~reached]), bits(clean[~reached]))
