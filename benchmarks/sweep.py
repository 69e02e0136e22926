"""Every public call on one CPU thread, over its nearest tuned relative or peer.

It is a search for cliffs. Each figure is a ratio of times, so lower is better. A is definite, L is
its lower triangle, T a solver and P a pattern of L, and M is ``ic0(A)``.

A *maker* takes a ``Problem`` and returns the call to time. Each group yields a name and a maker
for the call, and the same for what it is measured against.
"""

import pickle
import re
from functools import cache, cached_property, partial

import cases
import numpy as np
import report
import scipy.sparse as sp
import updates
from cases import NARROW
from scipy.sparse.linalg import cg, splu

import trisolve

RTOL = 1e-6
solver = partial(trisolve.TriangularSolver, threads=1)
one_shot = partial(trisolve.spsolve_triangular, threads=1)


def matrices(toy):
    """Name -> builder of A."""
    return {
        "2-D mesh, 200": partial(cases.mesh, 30 if toy else 200, 2),
        "2-D mesh, 30,000": partial(cases.mesh, 40 if toy else 30_000, 2),
        "3 a node, 18,000": partial(cases.coupled_mesh, 12 if toy else 6000),
        "3-D mesh, 200,000": partial(cases.mesh, 40 if toy else 200_000, 3),
        "7-point, 10^6": partial(cases.poisson, 3 if toy else 100, 3),
    }


def twisted(A):
    """A complex Hermitian matrix with the same spectrum."""
    phases = sp.diags_array(np.exp(1j * np.arange(A.shape[0])))
    upper = sp.triu(phases @ A @ phases.conj(), 1)
    return cases.tidy(upper + upper.T.conj() + sp.diags_array(A.diagonal()))


def backwards(L):
    """CSR whose rows are each in falling order."""
    order = np.repeat(L.indptr[:-1] + L.indptr[1:] - 1, np.diff(L.indptr)) - np.arange(L.nnz)
    return sp.csr_array((L.data[order], L.indices[order], L.indptr), L.shape)


FORMS = {
    "CSC": sp.csc_array,
    "COO": sp.coo_array,
    "COO by columns": lambda L: L.tocsc().tocoo(),
    "shuffled COO": updates.shuffled,
    "unsorted CSR": backwards,
    "int64 CSR": lambda L: sp.csr_array((L.data, L.indices.astype(int), L.indptr.astype(int))),
    "BSR": sp.bsr_array,
}


class Problem:
    """The inputs, and the operators that several comparisons share."""

    def __init__(self, A):
        self.A, self.L = A, cases.tidy(sp.tril(A))
        self.b = cases.right_hand_side(self.L)
        self.block = cache(partial(cases.right_hand_side, self.L))

    T = cached_property(lambda self: solver(self.L))
    P = cached_property(lambda self: trisolve.Pattern(self.L))
    M = cached_property(lambda self: trisolve.ic0(self.A, threads=1))
    complex = cached_property(lambda self: Problem(twisted(self.A)))

    def checked(self, solve, b=None, dtype="float64", L=None):
        """The call for b, once its result is found to be as exact as this format allows."""
        L, b = self.L if L is None else L, self.b if b is None else b
        error = trisolve.backward_error(L, solve(b), b)
        if not error <= 2 * cases.error_bound(self.L, dtype):  # Twice, for complex products.
            raise ArithmeticError(f"a result has the backward error {error:g}")
        return partial(solve, b)


def product(p):
    return partial(p.L.dot, p.b)


def in_complex(make):
    return lambda p: make(p.complex)


def planned(p, k=None, order="C"):
    return p.checked(p.T.solve, p.b if k is None else np.asarray(p.block(k), order=order))


def narrow(p, dtype, option="precision", rounds_b=False):
    T = solver(p.L, **{option: dtype})
    return p.checked(T.solve, p.b.astype(dtype) if rounds_b else p.b, dtype)


def planned_solves():
    yield "T.solve", planned, "L @ b", product
    others = {
        "complex": in_complex(planned),
        "complex, adjoint": in_complex(lambda p: p.checked(p.T.H.dot, L=p.L.T.conj())),
        "complex64": in_complex(
            lambda p: p.checked(solver(p.L.astype("F")).solve, p.b.astype("F"), "float32")
        ),
        "complex b": lambda p: p.checked(p.T.solve, p.complex.b),
        "transposed": lambda p: p.checked(p.T.T.dot, L=p.L.T),
        "strided b": lambda p: p.checked(p.T.solve, np.repeat(p.b, 2)[::2]),
        "integer b": lambda p: p.checked(p.T.solve, p.b.astype(int)),
        "out": lambda p: p.checked(partial(p.T.solve, out=np.empty_like(p.b))),
    }
    for dtype in NARROW:
        others[f"storage {dtype}"] = partial(narrow, dtype=dtype, option="storage")
        others[f"precision {dtype}"] = partial(narrow, dtype=dtype)
        others[f"precision and b {dtype}"] = partial(narrow, dtype=dtype, rounds_b=True)
    for name, make in others.items():
        yield f"T.solve, {name}", make, "float64", planned
    for k, fewer in (2, 1), (3, 1), (4, 1), (5, 4), (8, 4), (9, 8), (16, 8), (17, 16):
        name, make = f"T.solve, {k} columns", partial(planned, k=k)
        yield name, make, f"{fewer}", partial(planned, k=None if fewer == 1 else fewer)
        if k in (3, 16):
            yield f"{name} in F order", partial(planned, k=k, order="F"), "C order", make

    def first_column(p):
        return partial(p.T.solve_sparse, sp.eye_array(len(p.b), 1, format="csc"))

    yield "T.solve_sparse, first column", first_column, "T.solve", planned


def once(p, form=None, k=None, size=1.0, **options):
    L, b = size * p.L, p.b if k is None else p.block(k)
    call = partial(one_shot, FORMS[form](L) if form else L, **options)
    return p.checked(call, size * b, next(iter(options.values()), "float64"), L)


def one_shot_solves():
    yield "one-shot", once, "L @ b", product
    others = {"complex": in_complex(once), "4 columns": partial(once, k=4)}
    others |= {form: partial(once, form=form) for form in FORMS}
    others |= {f"precision {dtype}": partial(once, precision=dtype) for dtype in NARROW}
    others["precision float16, rows scaled"] = partial(once, size=1e9, precision="float16")
    others["storage float16"] = partial(once, storage="float16")
    for name, make in others.items():
        yield f"one-shot, {name}", make, "float64 CSR", once
    yield "P.solve", with_pattern, "one-shot", once
    yield "P.values", lambda p: partial(p.P.values, p.L), "one-shot", once
    yield "T.with_values", lambda p: partial(p.T.with_values, p.L), "one-shot", once


def with_pattern(p):
    return p.checked(partial(p.P.solve, p.L.data))


def analysis(p, form=None, kind=solver, **options):
    return partial(kind, FORMS[form](p.L) if form else p.L, **options)


def set_ups():
    yield "building T", analysis, "L @ b", product
    others = {f"T, {form}": partial(analysis, form=form) for form in FORMS}
    others |= {f"T, precision {dtype}": partial(analysis, precision=dtype) for dtype in NARROW}
    others["T, complex"] = in_complex(analysis)
    others["T, reorder"] = partial(analysis, reorder=True)
    others["T, from a pickle"] = lambda p: partial(pickle.loads, pickle.dumps(p.T))
    others["P"] = pattern = partial(analysis, kind=trisolve.Pattern)
    others |= {f"P, {form}": partial(pattern, form=form) for form in ("CSC", "COO")}
    others["from_factors"] = partial(analysis, kind=trisolve.from_factors, threads=1)
    for name, make in others.items():
        yield f"building {name}", make, "building T", analysis


def built(p, kind=trisolve.ic0, **options):
    return partial(kind, p.A, threads=1, **options)


def updated(p, **settings):
    return partial(built(p, **settings)().with_values, p.A)


def applied(p, **settings):
    return partial(built(p, **settings)().dot, p.b)


def preconditioners():
    variants = {
        "storage float16": {"storage": "float16"},
        "rcm": {"ordering": "rcm"},
        "multicolor": {"ordering": "multicolor"},
        "modified": {"modified": 0.9},
        "fill 1": {"fill": 1},
        "drop 0.01": {"drop": 0.01},
    }
    for step, make in ("", built), (", with_values", updated), (", M @ b", applied):
        for kind in trisolve.ic0, trisolve.ilu0, trisolve.ssor:
            yield kind.__name__ + step, partial(make, kind=kind), "L @ b", product
        yield f"ic0, complex{step}", in_complex(make), "ic0", make
        for name, settings in variants.items():
            yield f"ic, {name}{step}", partial(make, kind=trisolve.ic, **settings), "ic0", make

    def halves(p):
        first, second = p.M.split()
        return lambda: second @ (first @ p.b)

    def from_superlu(p):
        return partial(trisolve.from_superlu, splu(p.L.tocsc(), "NATURAL"), threads=1)

    yield "M.split(), both halves", halves, "M @ b", applied
    yield "from_superlu of L", from_superlu, "building T", analysis


def iterated(p, form=None):
    A = FORMS[form](p.A) if form else p.A
    return partial(trisolve.linsolve, A, p.b, p.M, rtol=RTOL, threads=1)


def kept(p):
    return partial(trisolve.LinearSolver(p.A, p.M, rtol=RTOL, threads=1).solve, p.b)


def whole_systems():
    def error(p):
        return partial(trisolve.backward_error, p.L, p.T @ p.b, p.b)

    def refined(p):
        return partial(trisolve.refine, p.L, p.b, solver(p.L, precision="float16"))

    def chosen(p):
        return partial(trisolve.linsolve, p.A, p.b, rtol=RTOL, threads=1)

    def built_and_iterated(p):
        return lambda: trisolve.linsolve(p.A, p.b, built(p)(), rtol=RTOL, threads=1)

    yield "backward_error", error, "L @ b", product
    yield "refine, from float16", refined, "L @ b", product
    yield (
        "linsolve with M",
        iterated,
        "SciPy's cg",
        lambda p: partial(cg, p.A, p.b, M=p.M, rtol=RTOL),
    )
    yield "linsolve with M, COO", partial(iterated, form="COO"), "CSR", iterated
    yield "linsolve with M, complex", in_complex(iterated), "real", iterated
    yield "LinearSolver.solve with M", kept, "linsolve", iterated
    yield "linsolve with no M", chosen, "ic0 and linsolve", built_and_iterated


def differentiable(binding, p, is_general, array):
    """A function of the values and b, for the triangle or for the whole of A; and those."""
    if not is_general:
        return partial(binding.solve, p.P), [array(p.L.data), array(p.b)]
    S, places = trisolve.LinearSolver(p.A, p.M, rtol=RTOL, threads=1), array(p.A.tocoo().coords)
    return lambda values, b: binding.linsolve((values, places), b, S), [array(p.A.data), array(p.b)]


def in_torch(p, gradients, is_general=False):
    import torch

    def tensor(array):
        return torch.tensor(np.array(array))

    solve, arrays = differentiable(trisolve.torch, p, is_general, tensor)
    solve, weights = partial(solve, *(own.requires_grad_(gradients) for own in arrays)), tensor(p.b)
    return (lambda: torch.autograd.grad(solve(), arrays, weights)) if gradients else solve


def in_jax(p, gradients, is_general=False):
    import jax

    jax.config.update("jax_enable_x64", True)
    solve, arrays = differentiable(trisolve.jax, p, is_general, jax.numpy.asarray)
    both = jax.jit((lambda values, b: jax.vjp(solve, values, b)[1](b)) if gradients else solve)
    return lambda: jax.block_until_ready(both(*arrays))


def bindings():
    for name, make in ("PyTorch", in_torch), ("JAX", in_jax):
        yield f"{name}, solve", partial(make, gradients=False), "P.solve", with_pattern
        yield f"{name}, with gradients", partial(make, gradients=True), "P.solve", with_pattern
        for call, gradients in ("linsolve", False), ("linsolve with gradients", True):
            general = partial(make, gradients=gradients, is_general=True)
            yield f"{name}, {call}", general, "LinearSolver.solve", kept


GROUPS = planned_solves, one_shot_solves, set_ups, preconditioners, whole_systems, bindings


def main(arguments=None):
    parser = report.parser(__doc__, matrices=False)
    parser.add_argument("--only", default="", help="a regular expression for the calls to time")
    args = parser.parse_args(arguments)
    chosen = [each for group in GROUPS for each in group() if re.search(args.only, each[0])]
    rows = [{"call": name, "over": peer} for name, _, peer, _ in chosen]
    for case, build in matrices(args.toy).items():
        problem = Problem(build())
        for row, (_, call, _, peer) in zip(rows, chosen, strict=True):
            calls = {"call": call(problem), "peer": peer(problem)}
            times = report.interleaved(calls, 0 if args.toy else 0.2, 1 if args.toy else 7)
            row[case] = times["call"] / times["peer"]
    for row in rows:
        row["geometric mean"] = report.geometric_mean([*row.values()][2:])
    text = (
        f"`python benchmarks/sweep.py` on {report.machine()}. Each figure is the time of a call "
        "over that of another, on one thread. A case's name ends with its rows.\n\n"
        f"{report.table(rows)}"
    )
    report.save(args.out, "sweep.md", text)
    print(text)


if __name__ == "__main__":
    main()
