"""Seeded cases over everything at once. ``--campaign`` sets how many."""

import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from oracle import FORMATS, assert_stable, flipped, normwise_error, read_triangle, roundoff

import trisolve

LAYOUTS = (
    lambda b: b,
    np.asfortranarray,
    lambda b: np.repeat(b, 2, axis=0)[::2],
    lambda b: b[::-1].copy()[::-1],
)


def chooser(seed):
    rng = np.random.default_rng(seed)
    return rng, lambda *options: options[rng.integers(len(options))]


def disguised(A, rng, pick):
    """The same matrix in some format, with some index type, perhaps unsorted and duplicated."""
    A = A.asformat(pick("csr", "csr", "csc", "coo", "bsr"), copy=True)
    if A.format in ("csr", "csc"):
        if pick(True, False, False):
            major = np.repeat(np.arange(A.shape[0]), np.diff(A.indptr))
            order = np.lexsort((rng.random(2 * A.nnz), np.tile(major, 2))) % A.nnz
            A = type(A)((A.data[order] / 2, A.indices[order], 2 * A.indptr), shape=A.shape)
        index = pick(np.int32, np.int64)
        A.indices, A.indptr = A.indices.astype(index), A.indptr.astype(index)
    return A


def test_a_random_case_is_backward_stable(device, seed):
    rng, pick = chooser(seed)
    is_complex, lower, trans, scale = pick(0, 0, 0, 1), pick(True, False), pick(*"NNTH"), pick(0, 1)
    precision, storage = (pick(*FORMATS[: 2 if is_complex else 4]) for _ in range(2))
    columns = pick((), (), (), (1,), (2,), (3,), (5,), (8,), (16,), (19,), (40,))
    largest = 2000 // sum(columns, 1) if device.kind == "emulated" else 20_000
    n = int(largest ** rng.random())
    A = patterns.triangle(pick(*patterns.PATTERNS), n, lower, [storage], is_complex, seed)
    if unit := pick(True, False, False):
        A = (sp.diags_array(2.0 ** -np.ceil(np.log2(abs(A.diagonal())))) @ A).tocsr()
        A.data = patterns.representable(A.data, storage)
        A.setdiag(7)
    b = patterns.numbers((n, *columns), rng, pick(0, 0, 1), ["float32"])
    size = 10.0 ** rng.integers(-100, 100) if scale else 1
    given = disguised(A * (1 if unit else size), rng, pick)
    options = {"precision": precision, "storage": storage, "scale": scale, "unit_diagonal": unit}
    solve = pick(device.planned, device.direct)
    x = solve(given, pick(*LAYOUTS)(b * size), lower, trans, threads=pick(None, 1, 3), **options)
    if unit:
        A.setdiag(1)
    A = flipped(A, trans)
    if not scale:
        assert_stable(A, x, b, precision, storage)
        return
    arithmetic = "float64" if "float64" in (precision, storage) else "float32"
    entries = np.diff(sp.csr_array(A).indptr).max()
    # That of ``assert_stable``, and the rounding of A and b, which the formats no longer hold.
    bound = (entries + 6) * roundoff(arithmetic) + 2 * roundoff(precision) + roundoff(storage)
    assert normwise_error(A, x / size if unit else x, b) <= (3 if is_complex else 1) * bound


def test_random_damage_gives_the_verdict_of_validation(device, seed):
    """The direct kernels check as they go; they accept and refuse just what validation does."""
    rng, pick = chooser(seed)
    n, lower = int(rng.integers(1, 70)), pick(True, False)
    A = patterns.triangle(pick(*patterns.PATTERNS), n, lower, seed=seed).asformat(
        pick("csr", "csc")
    )
    for _ in range(pick(1, 1, 3)):
        array = pick(A.indices, A.indices, A.indptr, A.data)
        at = rng.integers(len(array))
        array[at] = pick(0, -1, n, array[at] + 1, array[at] - 1, rng.integers(n), 2**30)
    options = {"unit_diagonal": pick(True, False), "check_triangular": pick(True, False)}
    b = patterns.numbers((n, pick(1, 20)))
    if (triangle := read_triangle(A, lower, **options)) is None:
        with pytest.raises(ValueError, match=r"not a valid|triangular|singular") as refused:
            trisolve.TriangularSolver(A, lower, **options)
        with pytest.raises(refused.type) as raised:
            device.direct(A, b, lower, **options)
        assert_array_equal(raised.value.args, refused.value.args)
    else:
        assert_stable(triangle, trisolve.TriangularSolver(A, lower, **options).solve(b), b)
        assert_stable(triangle, device.direct(A, b, lower, **options), b)
