"""``test_advice`` for the errors that concern PyTorch, JAX and pydata's sparse."""

import gc
import pickle
import re
import weakref
from functools import partial

import advice
import numpy as np
import pytest
import scipy.sparse as sp

import trisolve
from trisolve import Pattern, TriangularSolver, spsolve_triangular

torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
jsparse = pytest.importorskip("jax.experimental.sparse")
sparse = pytest.importorskip("sparse")
pytestmark = pytest.mark.filterwarnings("ignore:Sparse .*:UserWarning")
solve, apply, linsolve = trisolve.torch.solve, trisolve.torch.apply, trisolve.torch.linsolve

L, b = np.array([[2.0, 0], [1, 4]]), torch.tensor([2.0, 5])
P, T, values = Pattern(sp.csr_array(L)), TriangularSolver(L), torch.tensor([2.0, 1, 4])
leaf, PLACES = b.clone().requires_grad_(), torch.tensor([[0, 1, 1], [0, 0, 1]])
listed, S = (values, PLACES), trisolve.LinearSolver(L)


def ones(*results):
    return all(x.tolist() == [1, 1] for x in results)


def unlisted(A, remedy):
    def works():
        listed = eval(remedy, {"A": A})
        data = listed._values() if torch.is_tensor(listed) else listed.data
        return ones(Pattern(listed).solve(data, [2, 4]))

    return lambda: Pattern(A), re.escape(f"A = {remedy},"), works


def traced(keep):
    own = P if keep else Pattern(sp.csr_array(L))
    reference = weakref.ref(own)
    graph = torch.fx.experimental.proxy_tensor.make_fx(lambda v, b: solve(reference(), v, b))(
        values, b
    )
    stored = pickle.dumps(graph)
    del own, graph
    gc.collect()
    return pickle.loads(stored)


def operator(*operands):
    return torch.ops.trisolve.solve(torch.ops.trisolve.pin(P._numbers[0]), 3, "", False, *operands)


def gradient_by_linsolve():
    A, rhs = torch.tensor(L @ L.T, requires_grad=True), torch.tensor(L @ L.T).sum(1)
    linsolve(A, rhs, M=trisolve.ic0(A.detach())).sum().backward()
    return np.allclose(A.grad, -np.linalg.solve(L @ L.T, np.ones((2, 2))), 16 * 2.0**-52, 0)


def second_order(matrix):
    """The sum of x is 2 / v0 + (5 - 2 v1 / v0) / v2."""
    own = values.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(linsolve(matrix(own), b).sum(), own, create_graph=True)
    return torch.autograd.grad(gradient[1], own)[0]


def near_ones(*results):
    return all(np.allclose(x.tolist(), 1, 1e-5, 0) for x in results)


def stacked():
    return jax.tree.map(lambda *keys: np.stack(keys), T, T)


jax_apply, jax_linsolve = trisolve.jax.apply, trisolve.jax.linsolve
DIAGONAL = np.diag([2.0, 4])
CASES = {
    "gradient": (
        lambda: T @ leaf,
        r"linsolve, solve or apply of trisolve.torch, or pass b.detach\(\)",
        lambda: ones(solve(P, values, leaf), apply(T, leaf), T @ leaf.detach()),
    ),
    "tracer": (
        lambda: jax.jit(T.solve)(b.numpy()),
        "linsolve, solve or apply of trisolve.jax",
        lambda: ones(
            jax.jit(partial(trisolve.jax.apply, T))(b.numpy()),
            jax.jit(partial(trisolve.jax.solve, P))(values.numpy(), b.numpy()),
        ),
    ),
    "gradient of a matrix": (
        lambda: trisolve.ic0(torch.tensor(L @ L.T).to_sparse_csr().requires_grad_()),
        r"pass A.detach\(\), .* trisolve.torch.linsolve\(A, b\)",
        gradient_by_linsolve,
    ),
    "traced matrix": (
        lambda: jax.jit(lambda A: jax_apply(trisolve.ilu0(A), b))(L),
        r"trisolve.jax.linsolve\(A, b\).* outside the traced function, and pass it in as an",
        lambda: near_ones(
            jax.jit(jax_apply)(trisolve.ilu0(L), b.numpy()), jax.jit(jax_linsolve)(L, b.numpy())
        ),
    ),
    "method of a traced operator": (
        lambda: jax.jit(lambda M: M.with_values(L) @ b)(T),
        r"trisolve.jax.apply\(M, b\) on it, .* and call its methods outside",
        lambda: ones(jax.jit(lambda M: jax_apply(M, b))(T.with_values(L))),
    ),
    "operator as an array": (
        lambda: jax.jit(jax_apply)(T @ T, L @ b.numpy()),
        "import trisolve.jax before the call, and pass each term",
        lambda: ones(jax.jit(lambda M, N: jax_apply(M, jax_apply(N, L @ b.numpy())))(T, T)),
    ),
    "stack": (
        lambda: jax_apply(stacked(), b),
        "go over it with jax.vmap",
        lambda: ones(*jax.vmap(lambda M: jax_apply(M, b))(stacked())),
    ),
    "fill value": (
        lambda: spsolve_triangular(sparse.COO.from_numpy(L, fill_value=1), b),
        r"A.todense\(\)",
        lambda: ones(spsolve_triangular(sparse.COO.from_numpy(L, fill_value=1).todense(), b)),
    ),
    "broken tensor": (
        lambda: T @ torch.sparse_coo_tensor([[0, 9]], b, (2,), check_invariants=False),
        "rebuild it from its entries",
        lambda: ones(T @ torch.sparse_coo_tensor([[0, 1]], b, (2,), check_invariants=True)),
    ),
    "blocks": unlisted(torch.tensor(DIAGONAL).to_sparse_bsr((1, 1)), "A.to_sparse_coo()"),
    "hybrid": unlisted(torch.tensor(DIAGONAL).to_sparse(1), "A.to_dense().to_sparse_coo()"),
    "dictionary": unlisted(sparse.DOK(DIAGONAL), "A.asformat('coo')"),
    "batch of rows": unlisted(
        jsparse.BCOO.fromdense(DIAGONAL, n_batch=1), "A.update_layout(n_batch=0, n_dense=0)"
    ),
    "solver for a pattern": (
        lambda: solve(T, values, b),
        r"trisolve.Pattern\(A\), or give a solver to apply",
        lambda: ones(solve(Pattern(sp.csr_array(L)), values, b), apply(T, b)),
    ),
    "pattern for a solver": (
        lambda: trisolve.jax.apply(P, b.numpy()),
        r"solvers or preconditioners, or its .T or .H, and give a Pattern to solve",
        lambda: ones(apply(T.T.H, b), trisolve.jax.solve(P, values, b)),
    ),
    "sparse values": (
        lambda: solve(P, torch.tensor(L).to_sparse_csr(), b),
        r".values\(\) in PyTorch",
        lambda: ones(solve(P, torch.tensor(L).to_sparse_csr().values(), b)),
    ),
    "batch of vectors": (
        lambda: apply(T, b.expand(3, 2)),
        r"b\[..., None\]",
        lambda: ones(*apply(T, b.expand(3, 2)[..., None])[..., 0]),
    ),
    "dtype": (
        lambda: apply(T, b.to(torch.float8_e4m3fn)),
        r".float\(\)",
        lambda: ones(apply(T, b.to(torch.float8_e4m3fn).float())),
    ),
    "precision": (
        lambda: trisolve.jax.solve(P, values, b, precision="int8"),
        "use one of float64, float32, float16, bfloat16",
        lambda: ones(trisolve.jax.solve(P, values, b, precision="bfloat16")),
    ),
    "complex in 16 bits": (
        lambda: solve(P, values, b + 0j, precision=torch.half),
        "use 'float32' or 'float64'",
        lambda: ones(solve(P, values, b + 0j, precision="float32")),
    ),
    "two devices": (
        lambda: solve(P, values, b.to("meta")),
        "cpu and meta; move them to the CPU",
        lambda: ones(solve(P, values, b.cpu())),
    ),
    "dropped pattern": (
        lambda: traced(keep=False)(values, b),
        "keep that object",
        lambda: ones(traced(keep=True)(values, b)),
    ),
    "operands": (
        lambda: operator(values[:2], b),
        "arrays of its rows and entries",
        lambda: ones(operator(values, b)),
    ),
    "preconditioner for a solver": (
        lambda: linsolve(listed, b, T),
        "pass a trisolve.LinearSolver, and give a preconditioner to that, or .* as M=",
        lambda: near_ones(linsolve(listed, b, trisolve.LinearSolver(L, T)), linsolve(L, b, M=T)),
    ),
    "solver of another size": (
        lambda: linsolve(listed, b, trisolve.LinearSolver(np.eye(3))),
        "make a new LinearSolver",
        lambda: near_ones(linsolve(listed, b, trisolve.LinearSolver(np.eye(2)))),
    ),
    "keyword": (
        lambda: linsolve(listed, b, callback=print),
        "no keyword 'callback'; use M, x0, trans, rtol, .* a solver's report",
        lambda: near_ones(linsolve(listed, b, S)) and S.report.history,
    ),
    "keyword beside a solver": (
        lambda: linsolve(listed, b, S, rtol=1e-6),
        "its own rtol; pass that to trisolve.LinearSolver",
        lambda: near_ones(linsolve(listed, b, trisolve.LinearSolver(L, rtol=1e-6))),
    ),
    "batch of sparse matrices": (
        lambda: linsolve(torch.tensor(np.array([L, L])).to_sparse(), b),
        r"pass a batch as \(values, \(rows, columns\)\)",
        lambda: near_ones(linsolve((values.expand(2, 3), PLACES), b)),
    ),
    "tuple": (
        lambda: linsolve((PLACES, values), b),
        r"not \(values, \(rows, columns\)\) .*; pass that",
        lambda: near_ones(linsolve((values, (PLACES[0], PLACES[1])), b)),
    ),
    "guess": (
        lambda: linsolve(listed, b, x0=b[:, None]),
        r"pass one of x's, \(2,\)",
        lambda: near_ones(linsolve(listed, b, x0=b)),
    ),
    "second order": (
        lambda: second_order(lambda own: torch.sparse_coo_tensor(PLACES, own)),
        r"pass A as \(values, \(rows, columns\)\)",
        lambda: near_ones(16 * second_order(lambda own: (own, PLACES))[2]),
    ),
    "M under a transform": (
        lambda: torch.vmap(partial(linsolve, listed, M=np.eye(2)))(b[None]),
        r"solver=trisolve.LinearSolver\(A, M\)",
        lambda: near_ones(
            torch.vmap(partial(linsolve, listed, solver=trisolve.LinearSolver(L, np.eye(2))))(
                b[None]
            )
        ),
    ),
    "mapped positions": (
        lambda: torch.vmap(lambda places: linsolve((values, places), b))(PLACES[None]),
        "map the values alone",
        lambda: near_ones(torch.vmap(lambda own: linsolve((own, PLACES), b))(values[None])),
    ),
    "traced M": (
        lambda: jax.jit(lambda M: jax_linsolve(L, b.numpy(), M=M))(T),
        r"close over it, or pass trisolve.LinearSolver\(A, M\)",
        lambda: near_ones(
            jax.jit(lambda: jax_linsolve(L, b.numpy(), M=T))(),
            jax.jit(jax_linsolve)(L, b.numpy(), trisolve.LinearSolver(L, T)),
        ),
    ),
    "transpose": (
        lambda: jax.linear_transpose(lambda v: trisolve.jax.solve(P, v, b), L.ravel()[1:])(L[0]),
        "use jax.vjp",
        lambda: (
            jax.vjp(lambda v: trisolve.jax.solve(P, v, b), L[L != 0])[1](np.ones(2))[0].tolist()
            == [-0.375, -0.25, -0.25]
        ),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_advice_works(name):
    advice.follow(*CASES[name])


def test_every_message_has_a_case():
    assert advice.messages_without(CASES, of_frameworks=True) == set()
