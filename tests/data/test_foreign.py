"""Matrices, arrays and dtypes of PyTorch, JAX and pydata's sparse, in the NumPy functions."""

import pickle

import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from oracle import HALVES

import trisolve

torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
jsparse, jnp = pytest.importorskip("jax.experimental.sparse"), jax.numpy
sparse = pytest.importorskip("sparse")
pytestmark = pytest.mark.filterwarnings("ignore:Sparse .*:UserWarning")

# Whole numbers with a diagonal of powers of two, so that every order of operations is exact.
DENSE = np.tril(np.random.default_rng(0).integers(-1, 2, (6, 6)), -1) + 2.0 * np.eye(6)
X = np.arange(6.0) - 2
B = DENSE @ X


def in_halves(dense):
    """The values and positions, backwards and each in two parts."""
    places = np.tile(np.array(dense.nonzero())[:, ::-1], 2)
    return dense[tuple(places)] / 2, places


def padded(dense):
    """With entries that JAX ignores before, among and after the others."""
    values, places = in_halves(dense)
    at, n = [0, 3, len(values)], len(dense)
    places = np.insert(places, at, [[n, 0, n], [n, n + 1, 1]], axis=1)
    return jsparse.BCOO(
        (jnp.array(np.insert(values, at, np.nan)), jnp.array(places.T)), shape=(n, n)
    )


def uncoalesced(dense):
    return torch.sparse_coo_tensor(*map(torch.tensor, in_halves(dense)[::-1]), dense.shape)


LISTS = {
    "torch coo": uncoalesced,
    "torch csr": lambda dense: torch.tensor(dense).to_sparse_csr(),
    "torch csc": lambda dense: torch.tensor(dense).to_sparse_csc(),
    "jax bcoo": lambda dense: jsparse.BCOO.fromdense(dense),
    "jax bcoo, room to spare": lambda dense: jsparse.BCOO.fromdense(dense, nse=40),
    "jax bcoo, padded": padded,
    "jax bcsr": lambda dense: jsparse.BCSR.fromdense(dense, nse=40),
    **{f"jax {name}": getattr(jsparse, name).fromdense for name in ("COO", "CSR", "CSC")},
    "pydata coo": sparse.COO,
    "pydata by rows": lambda dense: sparse.GCXS(sp.csr_matrix(dense)),
    "pydata by columns": lambda dense: sparse.GCXS(sp.csc_matrix(dense)),
}
FORMS = LISTS | {
    "torch bsr": lambda dense: torch.tensor(dense).to_sparse_bsr((2, 3)),
    "torch bsc": lambda dense: torch.tensor(dense).to_sparse_bsc((2, 3)),
    "torch hybrid": lambda dense: torch.tensor(dense).to_sparse(1),
    "torch dense": lambda dense: torch.tensor(dense.T).T,
    "jax rows as a batch": lambda dense: jsparse.BCOO.fromdense(dense, n_batch=1),
    "jax dense rows": lambda dense: jsparse.BCOO.fromdense(dense, n_dense=1),
    "jax dense": jnp.array,
    "pydata dok": sparse.DOK,
}


def values_of(A):
    return (A._values() if A.is_sparse else A.values()) if torch.is_tensor(A) else A.data


@pytest.mark.parametrize("form", FORMS)
def test_every_function_takes_every_form_of_a_matrix(form):
    A, whole = FORMS[form](DENSE), DENSE + DENSE.T + 4 * np.eye(6)
    solver = trisolve.TriangularSolver(A)
    assert_array_equal(trisolve.spsolve_triangular(A, B), X, strict=True)
    assert_array_equal(solver @ B, X)
    assert_array_equal(solver.with_values(FORMS[form](2 * DENSE)) @ B, X / 2)
    assert_array_equal(trisolve.refine(A, B, solver).x, X)
    assert_array_equal(trisolve.linsolve(A, B, solver), trisolve.linsolve(DENSE, B, solver))
    assert_array_equal(trisolve.from_factors(A, FORMS[form](np.eye(6))) @ B, X)
    assert trisolve.backward_error(A, X, B) == 0
    for build in trisolve.ic0, trisolve.ilu0, trisolve.ssor:
        M = build(FORMS[form](whole))
        assert_array_equal(M @ B, build(whole) @ B)
        assert_array_equal(M.with_values(FORMS[form](4 * whole)) @ B, build(4 * whole) @ B)


@pytest.mark.parametrize("unit", [False, True])
@pytest.mark.parametrize("form", LISTS)
def test_a_pattern_follows_the_order_of_the_values(device, form, unit):
    A = LISTS[form](DENSE)
    P = pickle.loads(
        pickle.dumps(trisolve.Pattern(A, unit_diagonal=unit, as_listed=form == "torch coo"))
    )
    values = np.asarray(values_of(A))
    assert P.nnz == len(values)
    assert_array_equal(P.solve(device.array(values), B - unit * X), X)


@pytest.mark.parametrize("form", FORMS)
def test_values_pass_between_the_listings_of_any_two_libraries(form):
    A = FORMS[form](DENSE)
    assert_array_equal(trisolve.Pattern(L := sp.csc_array(DENSE)).values(A), L.data)
    if form in LISTS:
        P = trisolve.Pattern(A, as_listed=True)
        assert_array_equal(P.solve(P.values(L), B), X)


def test_a_tensor_that_coalescing_would_reorder_is_refused_with_advice_that_works():
    A = uncoalesced(DENSE)
    with pytest.raises(ValueError, match=r"take A = A.coalesce\(\), or pass as_listed=True"):
        trisolve.Pattern(A)
    assert_array_equal(trisolve.Pattern(A.coalesce()).solve(A.coalesce().values(), B), X)
    P = trisolve.Pattern(A, as_listed=True)
    assert_array_equal(P.solve(P.values(A.coalesce()), B), X)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_a_tensor_that_pytorch_takes_for_sorted_is_refused_with_advice_that_works(layout):
    A = torch.sparse_csr_tensor([0, 1, 3], [0, 1, 0], [2.0, 4, 1])
    A = {"csr": A, "csc": A.t(), "coo": A.to_sparse_coo()}[layout]
    with pytest.raises(ValueError, match=r"C = A.to_sparse_coo\(\) and A = torch.sparse_coo_t"):
        trisolve.Pattern(A)
    C = A.to_sparse_coo()
    A = torch.sparse_coo_tensor(C._indices(), C._values(), C.shape).coalesce()
    assert trisolve.Pattern(A).solve(A.values(), A.to_dense().sum(axis=1)).tolist() == [1, 1]


def test_padding_gets_no_gradient_and_values_that_are_traced_are_not_read():
    def loss(values):
        P = trisolve.Pattern(jsparse.BCOO((values, A.indices), shape=A.shape))
        return trisolve.jax.solve(P, values, B).sum()

    def dense_loss(values):
        return jnp.linalg.solve(jsparse.BCOO((values, A.indices), shape=A.shape).todense(), B).sum()

    A = padded(DENSE)
    assert_array_equal(jax.jit(jax.grad(loss))(A.data), jax.grad(dense_loss)(A.data))
    assert_array_equal(*(jax.jvp(f, (A.data,), (A.data,)) for f in (loss, dense_loss)))


def test_the_values_of_a_sparse_leaf_lead_the_gradient_back_to_it():
    A = torch.tensor([[2.0, 0], [1, 4]]).to_sparse_csr().requires_grad_()
    trisolve.torch.solve(trisolve.Pattern(A), A.values(), torch.tensor([2.0, 5])).sum().backward()
    assert A.grad.values().tolist() == [-0.375, -0.25, -0.25]


@pytest.mark.parametrize("dtype", [*HALVES, "int8", "complex64"])
def test_the_dtype_of_a_matrix_is_kept(dtype):
    solver = trisolve.TriangularSolver(DENSE.astype(dtype))
    tensor = torch.tensor(DENSE).to(getattr(torch, dtype))
    for A in tensor, tensor.to_sparse_csr(), jsparse.BCOO.fromdense(DENSE.astype(dtype)):
        assert trisolve.TriangularSolver(A).info["storage"] == solver.info["storage"]
        assert_array_equal(trisolve.spsolve_triangular(A, B), solver @ B, strict=True)


def test_b_of_any_of_them_gives_numpy():
    solver, tensor = trisolve.TriangularSolver(DENSE), torch.tensor(B)
    views = tensor.bfloat16(), (tensor * -1j).conj().imag, tensor.to_sparse()
    for b in tensor, *views, jnp.array(B), jsparse.BCOO.fromdense(B), sparse.COO(B):
        for x in solver @ b, solver.solve(b), trisolve.spsolve_triangular(DENSE, b):
            assert type(x) is np.ndarray
            assert_array_equal(x, X)


@pytest.mark.parametrize("library", [torch, jnp], ids=["torch", "jax"])
@pytest.mark.parametrize("name", ["bfloat16", "float16", "float32"])
def test_their_dtypes_name_formats(library, name):
    dtype = getattr(library, name)
    info = trisolve.TriangularSolver(DENSE, precision=dtype, storage=dtype).info
    assert (info["precision"], info["storage"], trisolve.sentinel(dtype).dtype.name) == (name,) * 3


def test_the_sentinel_is_found_in_a_bfloat16_tensor():
    tensor = torch.tensor([0, -1], dtype=torch.int16).view(torch.bfloat16)
    assert trisolve.is_nan_exact(tensor).tolist() == [False, True]


def test_no_gradient_is_dropped_in_silence():
    b, A = torch.tensor(B), torch.tensor(DENSE).to_sparse_csr()
    solver, P = trisolve.TriangularSolver(A), trisolve.Pattern(A)
    for function, given in [
        (solver.solve, b),
        (solver.__matmul__, b),
        (lambda b: b @ solver, b),
        (lambda values: P.solve(values, B), A.values()),
        (lambda A: trisolve.spsolve_triangular(A, B), A.to_dense()),
        (lambda b: trisolve.refine(DENSE, b, solver), b),
        (lambda b: trisolve.linsolve(DENSE, b, solver), b),
    ]:
        leaf = given.clone().requires_grad_()
        with pytest.raises(TypeError, match=r"trisolve\.torch"):
            function(leaf)
        with pytest.raises(TypeError, match=r"trisolve\.torch"):
            torch.func.jvp(function, (given,), (given,))
        with torch.no_grad():
            function(leaf)
    with pytest.raises(TypeError, match=r"trisolve\.torch"):
        trisolve.ilu0(A.clone().requires_grad_())


def test_broken_indices_are_refused_before_they_are_followed():
    arrays = torch.tensor([0, 1, 2]), torch.tensor([0, 9]), torch.ones(2)
    broken = torch.sparse_csr_tensor(*arrays, (2, 2), check_invariants=False)
    negative = jsparse.BCOO((jnp.ones(2), jnp.array([[0, 0], [-1, 1]])), shape=(2, 2))
    for A in broken, negative:
        for build in trisolve.Pattern, trisolve.TriangularSolver:
            with pytest.raises(ValueError, match="not a valid sparse matrix"):
                build(A)


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
@pytest.mark.parametrize("index", [-1, 4, 10**8])
def test_a_broken_tensor_is_refused_before_pytorch_converts_it(layout, index):
    solver, eye = trisolve.TriangularSolver(np.eye(4)), torch.eye(4).double()
    form = {"layout": getattr(torch, f"sparse_{layout}")}
    form |= {"blocksize": (2, 1)} if layout[0] == "b" else {}
    axis = "row" if layout.endswith("c") else "col"
    starts = {"row": "ccol_indices", "col": "crow_indices"}[axis]
    for array in ["_indices"] if layout == "coo" else [f"{axis}_indices", starts]:
        tensor = eye.to_sparse(**form)
        assert_array_equal(solver.solve(tensor), eye)
        getattr(tensor, array)().numpy().flat[0] = index
        for call in solver.solve, solver.solve_sparse, trisolve.TriangularSolver:
            with pytest.raises(ValueError, match="not a valid sparse matrix"):
                call(tensor)


def test_a_batch_of_matrices_is_refused_by_its_shape():
    batch = np.stack([DENSE] * 2)
    for A in torch.tensor(batch).to_sparse_csr(), jsparse.BCOO.fromdense(batch), sparse.COO(batch):
        for build in trisolve.Pattern, trisolve.TriangularSolver:
            with pytest.raises(ValueError, match=r"shape \(2, 6, 6\)"):
                build(A)


def test_a_sparse_tensor_on_a_gpu_makes_that_the_default_device(emulated, monkeypatch):
    A = torch.tensor(patterns.counting(3).toarray()).to_sparse_csr()
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: 1)
    assert trisolve.TriangularSolver(A).info["device"] == "cuda:1"
    assert_array_equal(trisolve.spsolve_triangular(A, np.ones(3)), [1, 2, 3])
    assert "direct_float64_float64" in dict(emulated.emulator.log)
