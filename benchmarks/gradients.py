"""A solve and its gradients in PyTorch and JAX, on the CPU, against torchsparsegradutils.

The peer gets a sparse leaf tensor, so that it builds no matrix, and counts with the fastest of the
forms in ``peers``. Each call gives the gradients of the values and of b, in float64.
"""

import warnings
from functools import partial

import cases
import jax
import numpy as np
import report
import scipy.sparse as sp
import torch
from jax.experimental.sparse import BCSR
from torchsparsegradutils import sparse_triangular_solve

import trisolve


def problems(toy):
    """The triangle, the batch's shape and the columns."""
    small, large, factor, count = (50, 300, 100, 4) if toy else (5000, 300_000, 20_000, 256)
    return {
        "tree, 5,000 rows": (cases.river(small), (), 1),
        "tree, 300,000 rows": (cases.river(large), (), 1),
        "15 a row, 20,000 rows": (cases.neighbours(factor), (), 1),
        "15 a row, 20,000 rows, 32 columns": (cases.neighbours(factor), (), 32),
        "256 trees of 256 rows": (cases.river(count), (count,), 1),
    }


def in_torch(solve, matrix, b, weights):
    matrix, b, weights = matrix.requires_grad_(), torch.tensor(b), torch.tensor(weights)
    b.requires_grad_()
    return lambda: torch.autograd.grad(solve(matrix, b), (matrix, b), weights)


def in_jax(solve, *arrays):
    both = jax.jit(lambda values, b, weights: jax.vjp(solve, values, b)[1](weights))
    arrays = [*map(jax.numpy.asarray, arrays)]
    return lambda: jax.block_until_ready(both(*arrays))


def peers(A, values, b, weights):
    """CSR with either width of index. A batch is stacked, or joined into one matrix beforehand."""
    solve, batch = partial(sparse_triangular_solve, upper=False), values.shape[:-1]
    blocks = [sp.csr_array((own, A.indices, A.indptr)) for own in values.reshape(-1, A.nnz)]
    whole = sp.block_diag(blocks, format="csr")
    vectors = b.reshape(whole.shape[0], -1), weights.reshape(whole.shape[0], -1)
    forms = {"one matrix": (whole.indptr, whole.indices, whole.data, vectors)}
    if batch:
        indices = (np.tile(array, (*batch, 1)) for array in (A.indptr, A.indices))
        forms["stacked"] = *indices, values, (b, weights)
    for form, (*indices, data, vectors) in forms.items():
        for width in torch.int32, torch.int64:
            arrays = *(torch.tensor(array, dtype=width) for array in indices), torch.tensor(data)
            leaf = torch.sparse_csr_tensor(*arrays, check_invariants=True)
            yield f"{form}, {width}", in_torch(solve, leaf, *vectors)


def check(found, expected):
    """The triangles are well conditioned, so right gradients share at least half their digits."""
    for own, other in zip(found, expected, strict=True):
        other = other.values() if other.is_sparse_csr else other
        own, other = np.ravel(own), np.ravel(other)
        if not abs(own - other).max() <= np.finfo(float).eps ** 0.5 * abs(other).max():
            raise ArithmeticError("a gradient differs from the peer's")


def contest(A, batch, k, seconds):
    rng, P = np.random.default_rng(0), trisolve.Pattern(A)
    values = A.data * rng.uniform(0.999, 1.001, (*batch, A.nnz)) if batch else A.data
    vectors = rng.standard_normal((2, *batch, A.shape[0], k))
    rivals = dict(peers(A, values, *vectors))
    own = {
        "PyTorch": in_torch(partial(trisolve.torch.solve, P), torch.tensor(values), *vectors),
        "JAX": in_jax(partial(trisolve.jax.solve, P), values, *vectors),
    }
    for rival in rivals.values():
        for call in own.values():
            check(call(), rival())
    times = report.interleaved(own | rivals, seconds, rounds=15)
    peer = min(times[name] for name in rivals)
    return {"peer, us": 1e6 * peer} | {name: peer / times[name] for name in own}


def tiny(seconds):
    A, b = cases.river(10), np.ones(10)
    P, tensors = trisolve.Pattern(A), [torch.tensor(A.data), torch.tensor(b)]
    arrays = jax.numpy.asarray(A.data), jax.numpy.asarray(b)
    by_torch, by_jax = partial(trisolve.torch.solve, P), partial(trisolve.jax.solve, P)
    compiled = jax.jit(by_jax)
    steps = jax.jit(lambda v, b: jax.lax.scan(lambda x, _: (by_jax(v, x), None), b, length=100)[0])
    calls = {
        "NumPy, `P.solve`": partial(P.solve, A.data, b),
        "PyTorch, solve": partial(by_torch, *tensors),
        "PyTorch, solve and gradients": in_torch(by_torch, torch.tensor(A.data), b, b),
        "JAX, solve": lambda: by_jax(*arrays).block_until_ready(),
        "JAX, solve under `jit`": lambda: compiled(*arrays).block_until_ready(),
        "JAX, solve and gradients under `jit`": in_jax(by_jax, A.data, b, b),
        (scan := "JAX, a solve inside `scan`"): lambda: steps(*arrays).block_until_ready(),
    }
    times = report.interleaved(calls, seconds, rounds=15)
    times[scan] /= 100
    return [{"call": name, "us": 1e6 * time} for name, time in times.items()]


def newton_step(toy, seconds):
    """New values for IC(0), and JAX's cg with them, for each way to hand M to a jitted function."""

    def solved(M, matrix, b):
        return cg(matrix.__matmul__, b, M=partial(trisolve.jax.apply, M), maxiter=20)[0]

    A, cg = cases.poisson(10 if toy else 300, 2).tocsr(), jax.scipy.sparse.linalg.cg
    M, operands = trisolve.ic(A), (BCSR.from_scipy_sparse(A), jax.numpy.ones(A.shape[0]))
    functions = {"argument": jax.jit(solved), "static": jax.jit(solved, static_argnums=0)}
    calls = {
        name: lambda step=step: step(M.with_values(A), *operands).block_until_ready()
        for name, step in functions.items()
    }
    times = report.interleaved(calls, seconds, rounds=1 if toy else 15)
    return (
        f"A Newton step in JAX (`with_values` and `cg`, {A.shape[0]:,} rows) takes "
        f"{report.cell(1e3 * times['argument'])} ms with M as an argument of the jitted function, "
        f"and {report.cell(1e3 * times['static'])} ms with M static, which compiles each time.\n"
    )


def main(arguments=None):
    args = report.parser(__doc__, matrices=False).parse_args(arguments)
    seconds = 0.001 if args.toy else 6
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
    jax.config.update("jax_enable_x64", True)
    rows = [{"case": name, **contest(*case, seconds)} for name, case in problems(args.toy).items()]
    text = (
        f"`python benchmarks/gradients.py` on {report.machine()}, with PyTorch "
        f"{torch.__version__} and JAX {jax.__version__}.\n\n"
        "Speed of a solve and both gradients, over torchsparsegradutils.\n\n"
        f"{report.table(report.with_means(rows, ['PyTorch', 'JAX']))}\n"
        f"Time of a call with 10 rows.\n\n{report.table(tiny(seconds))}\n"
        f"{newton_step(args.toy, seconds)}"
    )
    report.save(args.out, "gradients.md", text)
    print(text)


if __name__ == "__main__":
    main()
