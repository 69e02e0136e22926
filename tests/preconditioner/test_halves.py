"""What an operator's list of stages gives: ``split``, ``solve_sparse`` and ``to``."""

import copy
import pickle
import pickletools
import tracemalloc
from functools import partial

import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from oracle import FORMATS, assert_stable, flipped, roundoff, widened
from scipy.sparse.linalg import splu

import trisolve

N = 80
ORDER, OTHER = (np.random.default_rng(seed).permutation(N) for seed in (1, 2))
POWERS = 2.0 ** np.random.default_rng(3).integers(-3, 4, (2, N))  # They scale exactly.
A, COMPLEX, GENERAL = patterns.system(N), patterns.system(N, True, True), patterns.system(N, False)
L, D = patterns.triangle("random", N), patterns.numbers(N)
given = partial(trisolve.from_factors, L)
HERMITIAN = {
    "ic0": partial(trisolve.ic0, A),
    "ic, complex, ordered": partial(trisolve.ic, COMPLEX, 1, ordering="rcm"),
    "ssor": partial(trisolve.ssor, A, ordering=ORDER),
    "L D L^H": partial(given, D=abs(D), perm=(ORDER, ORDER), equilibration=POWERS[0]),
}
BUILDS = HERMITIAN | {
    "ilu, ordered": partial(trisolve.ilu, GENERAL, ordering=ORDER),
    "ssor, negative": partial(trisolve.ssor, -A),
    "superlu": partial(trisolve.from_superlu, splu(GENERAL[::-1].tocsc())),
    "indefinite": partial(given, D=D, perm=ORDER),
    "two orders": partial(given, perm=(ORDER, OTHER)),
    "two scalings": partial(given, perm=ORDER, equilibration=tuple(POWERS)),
}
B = sp.csc_array(([1.0, -0.5, 2], ([70, 9, 41], [0, 2, 2])), shape=(N, 3))


def order_of(rank):
    return np.arange(N) if rank is None else np.argsort(rank)


@pytest.mark.parametrize("name", BUILDS)
def test_the_halves_solve_with_l_and_with_u_on_every_device(device, name):
    M = BUILDS[name](device=device.name)
    (first, second), b = M.split(), patterns.numbers(N)
    between, rows, columns = device.apply(first, b), order_of(M.perm_r), order_of(M.perm_c)
    assert_stable(M.L, between, b[rows])
    assert_stable(M.U, (x := device.apply(second, between))[columns], between)
    assert_array_equal(x, device.apply(M, b))
    assert_stable(M.L.conj().T, device.apply(first.H, b)[rows], b)
    assert_stable(M.U.T, device.apply(second, b, "T"), b[columns])
    assert (second.H is first) == (name in HERMITIAN)


def test_the_second_half_gives_white_noise_the_covariance_of_m(device):
    root = device.apply(HERMITIAN["L D L^H"](device=device.name).split()[1], np.eye(N))
    (Q := np.zeros((N, N)))[np.ix_(ORDER, ORDER)] = (L * abs(D) @ L.T).toarray()
    Q /= np.outer(POWERS[0], POWERS[0])
    assert abs(root @ root.T @ Q - np.eye(N)).max() <= N * roundoff("float64") * np.linalg.cond(Q)


@pytest.mark.parametrize("dtype", FORMATS[1:])
@pytest.mark.parametrize("name", ["ic0", "L D L^H", "two orders"])
def test_a_half_rounds_its_result_to_a_narrow_b(device, name, dtype):
    b = patterns.numbers(N, formats=[dtype])
    for half in BUILDS[name](device=device.name, precision=dtype).split():
        x, wide = (device.apply(half, b.astype(own)) for own in (dtype, "float32"))
        assert x.dtype == dtype
        assert_array_equal(widened(x), widened(wide.astype(dtype)))
        half.solve(out := b.astype(dtype), out=out)
        assert_array_equal(widened(out), widened(x))


def all_of(M):
    return [M, M.T, M.H, M.T.H, *M.split(), M.split()[1].T]


@pytest.mark.as_shipped
@pytest.mark.parametrize("name", BUILDS)
def test_solve_sparse_gives_the_dense_solve_on_the_rows_that_are_reached(device, name):
    """The CPU adds up a small block in the same order, so even the bits agree."""
    on_cpu = all_of(BUILDS[name]())
    for operator, reference in zip(all_of(BUILDS[name](device=device.name)), on_cpu, strict=True):
        for trans in "NTH":
            X = operator.solve_sparse(B, trans)
            assert type(X) is sp.csc_array
            assert sp.csc_array((X.data, X.indices, X.indptr), X.shape).has_canonical_format
            assert_array_equal(X.toarray(), dense := reference.solve(B, trans))
            assert X.nnz == np.count_nonzero(dense)


@pytest.mark.as_shipped
@pytest.mark.parametrize("b", ["float64", "complex64", "float16", "int8"])
@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
def test_solve_sparse_rounds_as_solve_does(precision, b):
    M, columns = BUILDS["two scalings"](precision=precision), (2 * B).toarray().astype(b)
    for operator in M, *M.split():
        X, dense = operator.solve_sparse(columns), operator.solve(columns)
        assert X.dtype == (dense.dtype if dense.itemsize > 2 else np.float32)
        assert_array_equal(X.toarray(), widened(dense))


@pytest.mark.parametrize("trans", "TH")
def test_a_solvers_transpose_has_solve_sparse(trans):
    T = trisolve.TriangularSolver(triangle := patterns.triangle("random", N, is_complex=True))
    assert_stable(
        flipped(triangle, trans), getattr(T, trans).solve_sparse(B).toarray(), B.toarray()
    )


def test_solve_sparse_leaves_b_alone_and_makes_no_pass_over_the_rows():
    n = 200_000
    order = np.random.default_rng(0).permutation(n)
    M = trisolve.from_factors(
        2 * sp.eye_array(n), perm=(order, order[::-1]), equilibration=np.full(n, 4)
    )
    b = sp.csc_array(([1.0, 2.0], ([5, 7], [0, 0])), shape=(n, 1))
    M.solve_sparse(b)
    tracemalloc.start()
    X = M.solve_sparse(b)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < n  # Less than a byte for each row.
    assert (sorted(X.data), b.indices.tolist(), b.data.tolist()) == ([4, 8], [5, 7], [1, 2])


@pytest.mark.parametrize("name", ["L D L^H", "superlu"])
def test_a_half_is_stored_in_public_names(device, name):
    halves, b = BUILDS[name](device=device.name).split(), patterns.numbers(N)
    stored = pickle.dumps(halves)
    for half, loaded in zip(halves, pickle.loads(stored), strict=True):
        for same in loaded, copy.copy(half), copy.deepcopy(half):
            assert_array_equal(device.apply(same, b), device.apply(half, b))
    texts = {str(argument) for _, argument, _ in pickletools.genops(stored)}
    assert {text for text in texts if "trisolve" in text} == {"trisolve._preconditioner"}


MOVED = {
    **{name: BUILDS[name] for name in ("ssor", "ic, complex, ordered", "two scalings")},
    "narrow": partial(trisolve.ilu, GENERAL, 1, storage="float16", threads=1),
    "solver": partial(trisolve.TriangularSolver, patterns.scrambled(L)[0], reorder=True),
}


@pytest.mark.parametrize("name", MOVED)
def test_to_gives_what_was_built_there(cuda, name):
    b, built = patterns.numbers(N), {place: MOVED[name](device=place) for place in ("cpu", "cuda")}
    for source, target in ("cpu", "cuda"), ("cuda", "cpu"), ("cpu", "auto"):
        there, moved = built[target.replace("auto", "cuda")], built[source].to(target)
        assert type(moved) is type(there)
        assert moved.info["device"] == there.info["device"]
        assert built[source].info["device"].startswith(source)
        assert pickle.loads(pickle.dumps(moved)).info["device"] == there.info["device"]
        assert_array_equal(moved @ b, there @ b)
        assert_array_equal(built[source].H.to(target) @ b, there.H @ b)


def test_what_was_moved_takes_new_values_and_splits(cuda):
    M, b = trisolve.ilu(GENERAL, 1, ordering="rcm"), patterns.numbers(N)
    there = trisolve.ilu(2 * GENERAL, 1, ordering="rcm", device="cuda")
    assert_array_equal(M.to("cuda").with_values(cuda.matrix(2 * GENERAL)) @ b, there @ b)
    for half, wanted in zip(M.with_values(2 * GENERAL).split(), there.split(), strict=True):
        assert half.to("cuda")._backend.name == "cuda:0"
        assert_array_equal(half.to("cuda") @ b, wanted @ b)


def test_to_returns_an_operator_that_is_there_already(device):
    M = BUILDS["two orders"](device=device.name)
    for operator in all_of(M):
        assert all(
            operator.to(place) is operator for place in (None, device.name, M.info["device"])
        )
        with pytest.raises(ValueError, match="device='gpu' is not known"):
            operator.to("gpu")
