"""``solve_sparse``: the dense solve's numbers, on the rows that b reaches and no others."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from oracle import FORMATS, assert_stable, dependants, flipped, widened

import trisolve
from trisolve._backends.cpu import reach

N = 300
L = patterns.triangle("random", N, formats=["float32"])


def columns(n, is_complex=False, k=9):
    """One of them is empty."""
    rng = np.random.default_rng(5)
    positions = rng.choice(n, 2 * k, replace=False), rng.integers(1, k, 2 * k)
    values = patterns.numbers(2 * k, rng, is_complex, ["float16"])
    return sp.csc_array((values, positions), shape=(n, k))


def assert_clean(X, shape):
    assert type(X) is sp.csc_array
    assert X.shape == shape
    X.check_format()
    assert sp.csc_array((X.data, X.indices, X.indptr), shape).has_canonical_format


def stored(X):
    return sp.csc_array((np.ones(X.nnz, bool), X.indices, X.indptr), X.shape).toarray()


@pytest.mark.parametrize("trans", "NTH")
@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("pattern", patterns.PATTERNS)
def test_x_is_stable_and_stores_exactly_the_rows_that_are_reached(pattern, lower, trans):
    A, B = patterns.triangle(pattern, N, lower, is_complex=trans == "H"), columns(N, trans == "H")
    X = trisolve.TriangularSolver(A).solve_sparse(B, trans)
    assert_clean(X, B.shape)
    A = sp.csr_array(flipped(A, trans))
    reached = [dependants(A, column, lower == (trans == "N")) for column in stored(B).T]
    assert_array_equal(stored(X).T, reached)
    assert_stable(A, X.toarray(), B.toarray())


def assert_as_dense(solver, B, trans="N"):
    """A wide block is added up in the same order, so even the bits agree."""
    X, dense = solver.solve_sparse(B, trans), solver.solve(B, trans)
    assert_clean(X, B.shape)
    assert X.dtype == (dense.dtype if dense.itemsize > 2 else np.float32)
    assert_array_equal(X.toarray(), widened(dense))


@pytest.mark.parametrize("trans", "NT")
@pytest.mark.parametrize("reorder", [False, True])
@pytest.mark.parametrize("is_complex", [False, True], ids=["real b", "complex b"])
@pytest.mark.parametrize(
    "options",
    [
        *({"precision": name} for name in FORMATS),
        {"storage": "float16"},
        {"storage": "bfloat16", "precision": "float32"},
    ],
    ids=str,
)
def test_it_rounds_and_scales_as_the_dense_solve_does(options, is_complex, reorder, trans):
    """Rows and columns far outside float16's range, and outside float32's comfort."""
    rows = sp.diags_array(1e20 * 3.0 ** (np.arange(N) % 7))
    A, B = rows @ L, columns(N, is_complex) @ sp.diags_array(10.0 ** np.arange(-9, 16, 3))
    A = patterns.scrambled(A)[0] if reorder else A
    assert_as_dense(trisolve.TriangularSolver(A, reorder=reorder, **options), B, trans)


@pytest.mark.parametrize("trans", "NTH")
@pytest.mark.parametrize("precision", ["float64", "float32"])
def test_a_complex_matrix_rounds_as_the_dense_solve_does(precision, trans):
    solver = trisolve.TriangularSolver(
        patterns.triangle("grid", N, is_complex=True), precision=precision
    )
    for is_complex in False, True:
        assert_as_dense(solver, columns(N, is_complex), trans)


@pytest.mark.parametrize("dtype", [*FORMATS, "int8", "bool", ">f8"])
@pytest.mark.parametrize("options", [{}, {"precision": "float16", "scale": False}], ids=str)
def test_b_may_have_any_dtype(dtype, options):
    solver = trisolve.TriangularSolver(L.astype(np.float32), **options)
    assert_as_dense(solver, patterns.restored(4 * columns(N), dtype))


@pytest.mark.parametrize(("precision", "digits"), [("float16", 11), ("bfloat16", 8)])
def test_b_is_rounded_once_on_its_way_to_16_bits(precision, digits):
    """Just above a tie. Rounded to nearest in float32 first, it would be the tie, and go down."""
    solver = trisolve.TriangularSolver(np.eye(1), precision=precision)
    X = solver.solve_sparse(sp.csc_array([[1 + 2.0**-digits + 2.0**-40]]))
    assert X.data.tolist() == [1 + 2.0 ** (1 - digits)]


FORMS = {
    **patterns.LISTINGS,
    **{form: lambda B, form=form: B.asformat(form) for form in ("lil", "dok", "dia", "bsr")},
    "dense": lambda B: B.toarray(),
    "list": lambda B: B.toarray().tolist(),
}


@pytest.mark.parametrize("form", FORMS)
def test_b_may_come_in_any_form_and_is_not_changed(form):
    solver, B = trisolve.TriangularSolver(L), FORMS[form](columns(N))
    before = pickle.dumps(B)
    X, expected = solver.solve_sparse(B), solver.solve_sparse(columns(N))
    assert pickle.dumps(B) == before
    assert_clean(X, expected.shape)
    assert_array_equal(X.toarray(), expected.toarray())


def test_b_may_be_a_sparse_tensor():
    torch = pytest.importorskip("torch")
    solver, B = trisolve.TriangularSolver(L), columns(N)
    tensor = torch.from_numpy(B.toarray())
    assert (solver.solve_sparse(tensor.to_sparse()) != solver.solve_sparse(B)).nnz == 0
    assert (
        solver.solve_sparse(tensor[:, 1].to_sparse()) != solver.solve_sparse(B[:, [1]])
    ).nnz == 0


@pytest.mark.parametrize("form", [np.array, sp.coo_array, sp.csr_array, sp.dok_array])
def test_a_vector_counts_as_one_column(form):
    X = trisolve.TriangularSolver([[2.0, 0], [1, 4]]).solve_sparse(form(np.array([0.0, 4])))
    assert_clean(X, (2, 1))
    assert (X.indices.tolist(), X.data.tolist()) == ([1], [1])


@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (N, 0), (N, 3)])
@pytest.mark.parametrize("options", [{}, {"precision": "float16"}], ids=str)
def test_no_entries_give_none(shape, options):
    solver = trisolve.TriangularSolver(L[: shape[0], : shape[0]], **options)
    for trans in "NT":
        X = solver.solve_sparse(sp.csc_array(shape, dtype=complex), trans)
        assert_clean(X, shape)
        assert X.nnz == 0


def test_a_solver_on_any_device_gives_the_same_with_new_values_and_after_loading(device):
    B = columns(N)
    for options in {}, {"precision": "float16"}:
        first = device.solver(2 * L, unit_diagonal=True, **options)
        first.solve_sparse(B)
        updated = first.with_values(device.matrix(L))
        expected = trisolve.TriangularSolver(L, unit_diagonal=True, **options).solve(B)
        for solver in updated, pickle.loads(pickle.dumps(updated)):
            assert_array_equal(solver.solve_sparse(device.matrix(B)).toarray(), expected)


def test_a_nan_reaches_its_dependants_and_leaves_no_trace_in_other_columns_or_calls():
    solver, B = trisolve.TriangularSolver(L, precision="float32"), columns(N)
    clean, poisoned = solver.solve_sparse(B), B.copy()
    poisoned.data[[0, -1]] = np.nan, np.inf
    assert_as_dense(solver, poisoned)
    assert_array_equal(solver.solve_sparse(B).data, clean.data)


@pytest.mark.parametrize("trans", "NT")
def test_a_chain_of_a_million_rows_needs_no_recursion(trans):
    n = 10**6
    X = trisolve.TriangularSolver(patterns.counting(n)).solve_sparse(
        sp.coo_array(([1, 2], ([0, n - 1], [0, 1]))), trans
    )
    expected = [1] * n + [2] if trans == "N" else [1] + [2] * n
    assert_array_equal(X.data, expected)


def test_the_memory_of_a_call_does_not_depend_on_n():
    """It would if anything of n items were cleared or converted."""
    n = 10**6
    A = sp.eye_array(n) - sp.diags_array(np.arange(1, n) % 10 > 0, offsets=-1, dtype=float)
    B = sp.coo_array(([1.0], ([n // 2], [0])), shape=(n, 1))
    solver = trisolve.TriangularSolver(A, precision="float32", reorder=True)
    for trans, form in ("N", B), ("T", B.tocsc()):
        solver.solve_sparse(form, trans)
        tracemalloc.start()
        X = solver.solve_sparse(form, trans)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert X.nnz <= 10
        assert peak < n / 10


def test_a_sparse_identity_gives_the_inverse_where_a_dense_one_would_not_fit():
    n = 200_000
    A = sp.kron(sp.eye_array(n // 2), [[2.0, 0], [1, 4]], format="csr")
    X = trisolve.TriangularSolver(A).solve_sparse(sp.eye_array(n))
    assert (sp.kron(sp.eye_array(n // 2), [[0.5, 0], [-0.125, 0.25]]) != X).nnz == 0


def test_an_interrupted_call_does_not_spoil_the_next(monkeypatch):
    def interrupted(*arguments):
        assert kernel(*arguments)[2]  # Rows are left in the heap.
        raise KeyboardInterrupt

    solver, B, kernel = trisolve.TriangularSolver(L), sp.eye_array(N), reach.solve_reached
    expected = solver.solve_sparse(B)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(reach, "solve_reached", interrupted)
        solver.solve_sparse(B)
    assert_array_equal(solver.solve_sparse(B).data, expected.data)


def test_eight_callers_share_a_solver():
    A = patterns.triangle("grid", 20_000)
    solver, jobs = (
        trisolve.TriangularSolver(A),
        [(columns(20_000) * i, "NT"[i % 2]) for i in range(1, 17)],
    )
    with ThreadPoolExecutor(8) as pool:
        found = [*pool.map(lambda job: solver.solve_sparse(*job), jobs)]
    for job, X in zip(jobs, found, strict=True):
        assert_array_equal(X.toarray(), solver.solve(*job))


def test_bad_input_is_refused():
    solver, broken = trisolve.TriangularSolver(L), columns(N)
    broken.indices[0] = N
    for B, trans, error, cause in [
        (columns(N + 1), "N", ValueError, r"B has shape \(301, 9\)"),
        (np.ones((2, N, 2)), "N", ValueError, "B has shape"),
        (broken, "N", ValueError, "B is not a valid sparse matrix"),
        (columns(N), "C", ValueError, "trans='C'"),
        (columns(N).astype(np.longdouble), "N", TypeError, "B has dtype"),
        (np.ma.masked_all(N), "N", ValueError, "B has masked entries"),
    ]:
        with pytest.raises(error, match=cause):
            solver.solve_sparse(B, trans)
