"""A training loop through a general sparse solve, on the CPU, against what PyTorch users have.

Each step has new values, and wants x and the gradients of the values and of b, in float64 and to a
residual of 1e-8. trisolve runs the whole loop and pays for its solver. The peers carry nothing from
step to step, so they are timed on three of the steps.

Run it with OPENBLAS_NUM_THREADS=1. OpenBLAS's idle threads would spin on the cores of PyTorch's,
and both peers would take up to twice as long.
"""

import warnings
from functools import partial
from itertools import product

import cases
import jax
import numpy as np
import report
import scipy.sparse as sp
import torch
from isolation import isolated
from systems import MOST_RESIDUAL, RTOL, SPLU, residual
from torchsparsegradutils import sparse_generic_solve
from torchsparsegradutils.utils import BICGSTABSettings, LinearCGSettings, bicgstab, linear_cg

import trisolve

MOST_STEPS, SPLU_SECONDS = 4000, 5


def grid(side, dimensions):
    """The points, in the unit box, and a matrix that has an entry for each pair of neighbours."""
    points = np.indices((side,) * dimensions).reshape(dimensions, -1).T
    return (points + 0.5) / side, cases.poisson(side, dimensions)


def problems(toy):
    """Name -> what gives the points and neighbours; the speed of the flow over the diffusivity."""
    plane, solid = ((8,), (4,)) if toy else ((150, 300, 500), (28, 45, 64))
    found = {f"{side}^2": (partial(grid, side, 2), 50) for side in plane}
    found |= {f"{side}^3": (partial(grid, side, 3), 50) for side in solid}
    for dimensions, sides in (2, plane), (3, solid):
        side, points = sides[len(sides) // 2], 60 if toy else 50_000
        found[f"{side}^{dimensions}, no flow"] = partial(grid, side, dimensions), 0
        found[f"{dimensions}-D mesh"] = partial(cases.delaunay, points, dimensions), 50
    return found


def matrices(points, neighbours, speed, count):
    """Upwind convection and diffusion, while log k moves to two bumps and jitters as in Adam."""
    (n, dimensions), edges = (
        points.shape,
        sp.coo_array(neighbours - sp.diags_array(neighbours.diagonal())),
    )
    rows, columns, rng = edges.row, edges.col, np.random.default_rng(0)
    flow = speed * np.maximum((points[rows] - points[columns]) @ [0.8, 0.5, 0.3][:dimensions], 0)
    bumps = np.exp(-40 * ((points - 0.35) ** 2).sum(1)) - np.exp(-40 * ((points - 0.7) ** 2).sum(1))
    walls = 2.0 * (abs(points - 0.5).max(1) > 0.5 - n ** (-1 / dimensions))
    for share in np.linspace(0, 1, count):
        log_k = 1.5 * share * bumps + 0.05 * rng.choice([-1, 1], n)
        weights = np.exp((log_k[rows] + log_k[columns]) / 2) + flow
        A = sp.coo_array((weights, (rows, columns)), (n, n))
        yield cases.tidy(sp.diags_array(A.sum(axis=1) + walls) - A)


def check(A, b, weights, found):
    """x and b's gradient solve their systems, and the values' gradient follows from those."""
    x, values, y = (np.asarray(own).ravel() for own in found)
    left = residual(A, x, b), residual(A.T, y, weights)
    expected = -y[A.tocoo().row] * x[A.indices]
    if not (
        max(left) <= MOST_RESIDUAL and np.allclose(values, expected, 4 * np.finfo(float).eps, 0)
    ):
        raise ArithmeticError(
            f"a result is wrong, with residuals of {left[0]:.1e} and {left[1]:.1e}"
        )


def with_gradients(solve, leaf, b, weights):
    b = torch.from_numpy(b).requires_grad_()
    x = solve(leaf.requires_grad_(), b)
    values, y = torch.autograd.grad(x, (leaf, b), torch.from_numpy(weights))
    return x.detach(), values.values() if values.is_sparse_csr else values, y


def as_tensor(A, values=None):
    values = torch.from_numpy(A.data) if values is None else values
    return torch.sparse_csr_tensor(*map(torch.from_numpy, (A.indptr, A.indices)), values, A.shape)


def in_torch(first, has_solver=True, is_sparse=False):
    """Each of these three gives the function for one step."""
    solver = trisolve.LinearSolver(first) if has_solver else None
    places = torch.tensor(np.array(first.tocoo().coords))

    def solve(values, b):
        A = as_tensor(first, values) if is_sparse else (values, places)
        return trisolve.torch.linsolve(A, b, solver)

    return lambda A, *vectors: with_gradients(solve, torch.from_numpy(A.data), *vectors)


@jax.jit
def _jax_step(solver, places, values, b, weights):
    x, pull = jax.vjp(
        lambda values, b: trisolve.jax.linsolve((values, places), b, solver), values, b
    )
    return x, *pull(weights)


def in_jax(first):
    step = partial(_jax_step, trisolve.LinearSolver(first), jax.numpy.array(first.tocoo().coords))
    return lambda A, *vectors: jax.block_until_ready(step(A.data, *vectors))


def by_iteration(first, method, is_scaled, cycle):
    """torchsparsegradutils. Its transposed solve gets CSR too, by a map that is made beforehand.

    Its bicgstab can stall or drift, so it starts again from the true residual after each cycle.
    """
    flipped = sp.csr_array((np.arange(first.nnz), first.indices, first.indptr)).T.tocsr()
    order, on_diagonal = torch.from_numpy(flipped.data), first.tocoo().row == first.indices
    diagonal = torch.from_numpy(np.flatnonzero(on_diagonal))

    def iterated(A, b, x0, scales):
        if method == "bicgstab":
            M = scales.mul if is_scaled else None
            return bicgstab(A, b, x0, BICGSTABSettings(cycle, 0, RTOL, M))
        keywords = {"eps": 1e-300, "stop_updating_after": 0, "initial_guess": x0}
        keywords["preconditioner"] = scales[:, None].mul if is_scaled else None
        return linear_cg(A, b, settings=LinearCGSettings(cycle, cg_tolerance=RTOL), **keywords)

    def solve(A, b, transpose=False):
        x, scales = None, 1 / A.values()[diagonal]
        A = as_tensor(flipped, A.values()[order]) if transpose else A
        for _ in range(MOST_STEPS // cycle):
            if not (b - A @ (x := iterated(A, b, x, scales))).norm() > 2 * RTOL * b.norm():
                break
        return x

    transposed = partial(solve, transpose=method != "cg")
    both = partial(sparse_generic_solve, solve=solve, transpose_solve=transposed)
    return lambda A, *vectors: with_gradients(both, as_tensor(A), *vectors)


def by_splu(first, factorise):
    """The adjoint as it is written by hand, without PyTorch's overhead."""
    rows = first.tocoo().row

    def step(A, b, weights):
        lu = factorise(A)
        x, y = lu.solve(b), lu.solve(weights, "T")
        return x, -y[rows] * x[A.indices], y

    return step


def loop(way, sequence, *vectors):
    """The mean seconds of a step, set-up included."""
    total, step = report.timed(partial(way, sequence[0]))
    for A in sequence:
        seconds, found = report.timed(partial(step, A, *vectors))
        check(A, *vectors, found)
        total += seconds
    return total / len(sequence)


def peer(way, sequence, *vectors):
    """The same without its set-up, or None if it fails."""
    step = way(sequence[0])
    try:
        return loop(lambda _: step, sequence, *vectors)
    except ArithmeticError:
        return None


def _splu_steps(emit, name, sequence, *vectors):
    for A in sequence:
        emit(peer(partial(by_splu, factorise=SPLU[name]), [A], *vectors))


def splu_seconds(*problem):
    """One that is stopped in its first step counts as the limit, so it is not understated."""
    runs = (isolated("fork", SPLU_SECONDS, _splu_steps, name, *problem) for name in SPLU)
    times = ([own for own in run if isinstance(own, float)] or [SPLU_SECONDS] for run in runs)
    return float(min(map(np.median, times)))


OWN = {
    "PyTorch": in_torch,
    "from CSR": partial(in_torch, is_sparse=True),
    "no solver": partial(in_torch, has_solver=False),
    "JAX": in_jax,
}


def contest(geometry, speed, count):
    points, neighbours = geometry()
    sequence, rng = [*matrices(points, neighbours, speed, count)], np.random.default_rng(1)
    vectors = np.exp(-20 * ((points - 0.3) ** 2).sum(1)), rng.standard_normal(len(points))
    few = sequence[:: max((count - 1) // 2, 1)]
    methods = [("bicgstab", 100), ("bicgstab", 500), *[("cg", MOST_STEPS)] * (not speed)]
    ways = [
        partial(by_iteration, method=method, is_scaled=is_scaled, cycle=cycle)
        for (method, cycle), is_scaled in product(methods, (False, True))
        if is_scaled or len(points) < 200_000  # Unscaled, the largest would take minutes.
    ]
    loop(in_torch, sequence, *vectors)  # It compiles.
    loop(in_jax, sequence[:2], *vectors)
    own, times = {}, {}
    for name, way in OWN.items():  # They take turns with the peer, so that all meet the same noise.
        own[name] = loop(way, sequence, *vectors)
        for rival in [min(times, key=times.get)] if times else ways:
            if seconds := peer(rival, few, *vectors):
                times[rival] = min(seconds, times.get(rival, seconds))
    iterated = min(times.values(), default=None)
    direct = splu_seconds(few, *vectors)
    best = min(direct, iterated or direct)
    peers = {"splu, ms": 1e3 * direct, "torchsparsegradutils, ms": iterated and 1e3 * iterated}
    return {"rows": len(points), **peers} | {name: best / own[name] for name in OWN}


def main(arguments=None):
    parser = report.parser(__doc__, matrices=False)
    parser.add_argument("--only", default="", help="a part of the cases' names")
    args = parser.parse_args(arguments)
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
    warnings.filterwarnings("ignore", r"os.fork\(\) was called")  # The child only calls SciPy.
    jax.config.update("jax_enable_x64", True)
    count, rows = 3 if args.toy else 21, []
    for name, problem in problems(args.toy).items():
        if args.only in name:
            rows.append({"case": name, **contest(*problem, count)})
            print(report.table(rows).splitlines()[-1], flush=True)
    text = (
        f"`OPENBLAS_NUM_THREADS=1 python benchmarks/training.py` on {report.machine()}, with "
        f"PyTorch {torch.__version__} and JAX {jax.__version__}.\n\n"
        f"Speed of a solve and both gradients, in {count} steps with new values, over the better "
        "peer. `PyTorch` and `JAX` pass a solver and `(values, (rows, columns))`. Each peer has "
        "its best variant, and torchsparsegradutils its best of four runs; a dash is a failure of "
        f"all. `splu` counts as {SPLU_SECONDS} s where it was stopped.\n\n"
        f"{report.table(report.with_means(rows, OWN))}"
    )
    report.save(args.out, "training.md", text)
    print(text)


if __name__ == "__main__":
    main()
