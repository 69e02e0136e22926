"""``trisolve.jax.linsolve`` against JAX's dense solve and its own checker."""

import weakref
from functools import partial

import general
import numpy as np
import patterns
import pytest
import test_jax
from test_jax import TRANSFORMS, N, are_freed, assert_close, dense_solve, with_gradients

import trisolve

jax, sparse = pytest.importorskip("jax"), pytest.importorskip("jax.experimental.sparse")
jnp, posing, where = jax.numpy, test_jax.posing, test_jax.where
linsolve = trisolve.jax.linsolve
exactly = partial(linsolve, rtol=1e-15)
REAL, COMPLEX = general.tame(N), general.tame(N, is_complex=True)
FLOW = general.convection(20, 5).tocoo()


def listed(A, values, b, *solver, solve=exactly, **keywords):
    return solve((values, (A.row, A.col)), b, *solver, **keywords)


def by(solver, A, values, b, **keywords):
    return listed(A, values, b, solver, solve=linsolve, **keywords)


def gradients(function, *inputs):
    """x and the gradients of its sum."""
    x, pull = jax.vjp(function, *inputs)
    return x, *pull(jnp.ones_like(x))


def bcoo(A, values):
    return sparse.BCOO((values, np.c_[A.row, A.col]), shape=A.shape)


@pytest.mark.parametrize("compile", [jax.jit, partial])
@pytest.mark.versions
def test_the_gradient_for_strong_convection_is_that_of_the_dense_solve(where, compile):
    b, function = patterns.numbers(400), lambda values, b: linsolve(bcoo(FLOW, values), b)
    found = compile(partial(gradients, function))(FLOW.data, b)
    general.assert_within(found, general.adjoint(FLOW, b, np.ones(400)), FLOW)


@pytest.mark.parametrize("trans", "NTH")
@pytest.mark.parametrize("A", [REAL, COMPLEX], ids=["real", "complex"])
@pytest.mark.parametrize(("batch", "shape"), [((), (N,)), ((3, 1), (2, N, 2))])
def test_x_and_its_gradients_are_those_of_the_dense_solve(where, A, trans, batch, shape):
    values = A.data * np.random.default_rng(0).uniform(0.9, 1.1, (*batch, A.nnz))
    inputs = values, patterns.numbers(shape, is_complex=A is COMPLEX)
    functions = partial(listed, A, trans=trans), partial(dense_solve, A, trans=trans)
    assert_close(*(with_gradients(function, *inputs) for function in functions))


FORMS = {
    "BCOO": sparse.BCOO.fromdense,
    "BCSR": sparse.BCSR.fromdense,
    "COO": sparse.COO.fromdense,
    "CSR": sparse.CSR.fromdense,
    "CSC": sparse.CSC.fromdense,
    "rows as a batch": lambda dense, nse: sparse.BCOO.fromdense(dense, nse=N, n_batch=1),
    "dense": lambda dense, nse: dense,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.versions
def test_a_matrix_in_any_form_may_have_traced_positions_and_padding(where, form, padding):
    """COO pads with duplicates, which its ``fromdense`` differentiates as if they were not."""

    def solve(dense, b):
        return exactly(FORMS[form](dense, nse=REAL.tocsr().nnz + padding * (form != "COO")), b)

    inputs = REAL.toarray(), patterns.numbers(N)
    found, expected = (with_gradients(f, *inputs) for f in (solve, jnp.linalg.solve))
    on_pattern = (((x, A * (inputs[0] != 0), b)) for x, A, b in (found, expected))
    assert_close(*on_pattern)


def test_padding_between_the_entries_gets_no_gradient(where):
    values, indices = np.insert(REAL.data, 2, 7), np.insert(np.c_[REAL.row, REAL.col], 2, N, 0)
    A, b = sparse.BCOO((values, indices), shape=REAL.shape), patterns.numbers(N)
    found = jax.jit(sparse.grad(lambda A: exactly(A, b).sum()))(A)
    assert_close(found.data, np.insert(general.adjoint(REAL, b, np.ones(N))[1], 2, 0))


def test_scipys_matrix_is_a_constant():
    b = patterns.numbers(N)
    assert_close(gradients(partial(exactly, REAL), b), general.adjoint(REAL, b, np.ones(N))[::2])


@pytest.mark.parametrize(("A", "trans"), [(REAL, "N"), (COMPLEX, "H")])
def test_check_grads_passes_in_both_modes_and_to_second_order(A, trans):
    b = patterns.numbers((N, 2), is_complex=A is COMPLEX)
    test_jax.check_grads(jax.jit(partial(listed, A, trans=trans)), (A.data, b), order=2)


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("has_solver", [False, True])
@pytest.mark.versions
def test_a_transform_gives_what_it_does_for_the_dense_solve(name, has_solver):
    def transformed(solve):
        def function(t):
            return solve(
                REAL.data + t[0] * t[1] * REAL.data**2 / 99, b * t[0] + t[1] ** 2, b * t[0]
            )

        for step in TRANSFORMS[name]:
            function = step(function)
        return jax.jit(function)(np.array([0.3, 0.7]))

    b, solver = patterns.numbers(N), trisolve.LinearSolver(REAL, rtol=1e-15)
    own = partial(by, solver, REAL) if has_solver else partial(listed, REAL)
    solves = lambda v, b, x0: own(v, b, x0=x0), lambda v, b, x0: dense_solve(REAL, v, b)
    assert_close(*map(transformed, solves))


def test_it_can_be_transposed_in_b():
    b = patterns.numbers(N)
    (found,) = jax.linear_transpose(partial(listed, REAL, REAL.data), b)(np.ones(N))
    assert_close(found, general.adjoint(REAL, b, np.ones(N))[2])


@pytest.mark.versions
def test_matrices_on_different_patterns_can_be_mapped():
    def solve(dense, b):
        return jax.vmap(exactly)(sparse.BCOO.fromdense(dense, nse=N * N, n_batch=1), b)

    inputs = np.array([REAL.toarray(), REAL.toarray().T]), patterns.numbers((2, N))
    both = (with_gradients(f, *inputs) for f in (solve, jax.vmap(jnp.linalg.solve)))
    assert_close(*((x, A * (inputs[0] != 0), b) for x, A, b in both))


WAYS = {
    "eager": gradients,
    "jit of vjp": lambda function, *inputs: jax.jit(partial(gradients, function))(*inputs),
    "vjp of jit": lambda function, *inputs: gradients(jax.jit(function), *inputs),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("has_solver", [False, True])
@pytest.mark.versions
def test_the_backward_pass_builds_no_m_of_its_own(monkeypatch, way, has_solver):
    builds = general.Builds(monkeypatch)
    solver = trisolve.LinearSolver(FLOW) if has_solver else None
    jax.block_until_ready(WAYS[way](partial(by, solver, FLOW), FLOW.data, np.ones(400)))
    assert len(builds.solvers) == 1
    assert [bool(recipes) for recipes in builds.recipes] == [True, False]


def test_without_a_solver_a_compiled_call_does_not_depend_on_earlier_ones():
    function, b = jax.jit(partial(gradients, partial(by, None, FLOW))), np.ones(400)
    first, *_, last = (function(FLOW.data + shift, b) for shift in (0, 0.01, 0.02, 0, 0))
    assert all((own == other).all() for own, other in zip(first, last, strict=True))


def test_without_a_solver_or_a_derivative_a_compiled_function_keeps_no_m(monkeypatch):
    builds, function = general.Builds(monkeypatch), jax.jit(partial(by, None, FLOW))
    function(FLOW.data, np.ones(400)).block_until_ready()
    assert len(builds.solvers) == 1
    assert are_freed(builds.solvers)


@pytest.mark.parametrize("has_solver", [False, True])
def test_a_backward_pass_is_right_after_the_solver_has_moved_on(where, has_solver):
    solver, b = trisolve.LinearSolver(FLOW) if has_solver else None, patterns.numbers(400)
    function = jax.jit(partial(linsolve, solver=solver))
    matrices = FLOW, (3 * FLOW).T.tocoo(), general.tame(400)
    passes = [jax.vjp(lambda v, b, A=A: function(bcoo(A, v), b), A.data, b) for A in matrices]
    del solver
    for A, (x, pull) in zip(matrices, passes, strict=True):
        general.assert_within((x, *pull(np.ones(400))), general.adjoint(A, b, np.ones(400)), A)


@pytest.mark.versions
def test_solvers_that_are_arguments_share_a_compilation_which_keeps_none():
    @jax.jit
    def step(solver, values, b):
        traces.append(None)
        return gradients(partial(by, solver, REAL), values, b)

    traces, references, b = [], [], patterns.numbers(N)
    for _ in range(3):
        solver = trisolve.LinearSolver(REAL)
        found = step(solver, REAL.data, b)
        general.assert_within(found, general.adjoint(REAL, b, np.ones(N)), REAL)
        assert solver.report.steps
        references.append(weakref.ref(solver))
    del solver
    assert len(traces) == 1
    assert are_freed(references)


@pytest.mark.versions
def test_a_failure_raises_in_either_pass_and_under_jit(where):
    A, b = general.floating(5).tocoo(), np.arange(-12.0, 13)
    solve = partial(by, None, A, A.data)
    for function, rhs, words in (
        (solve, b + 1, "no solution was found"),
        (jax.grad(lambda b: solve(b).sum()), b, "in the solve for a derivative"),
    ):
        with pytest.raises(trisolve.ConvergenceError, match=words) as caught:
            function(rhs)
        assert caught.value.report.reason == "singular"
        compiled = jax.jit(function)
        for _ in range(2):  # JAX dispatches the first call otherwise.
            with pytest.raises(jax.errors.JaxRuntimeError, match=f"ConvergenceError: {words}"):
                compiled(rhs).block_until_ready()


def test_a_failure_in_one_step_of_a_scan_raises():
    A, b = general.floating(5).tocoo(), np.arange(-12.0, 13) + np.c_[[0, 1, 0]]
    with pytest.raises(jax.errors.JaxRuntimeError, match="no solution was found"):
        jax.lax.map(partial(by, None, A, A.data), b).block_until_ready()


@pytest.mark.parametrize("index", [-1, 2])
def test_an_index_out_of_range_is_refused(index):
    with pytest.raises(ValueError, match=r"not a valid sparse matrix: col\[2\]"):
        linsolve((np.ones(3), ([0, 1, 1], [0, 1, index])), np.ones(2))


@pytest.mark.parametrize(
    ("values", "b", "result"),
    [
        ("float16", "float16", "float16"),
        ("bfloat16", "bfloat16", "bfloat16"),
        ("float32", "float64", "float64"),
        ("int32", "int32", "float64"),
        ("float64", "complex64", "complex128"),
    ],
)
def test_dtypes_promote_as_in_jax(where, values, b, result):
    A = jnp.array([4, 1, 2, 3], values), ([0, 0, 1, 1], [0, 1, 0, 1])
    x = linsolve(A, jnp.array([6, 8], b))
    assert x.dtype == result
    rtol = max(float(jnp.finfo(result).eps), 3e-8)
    np.testing.assert_allclose(np.asarray(x, complex), [1, 2], rtol)


def test_it_works_in_jaxs_default_of_32_bits():
    with jax.enable_x64(False):
        b, A = patterns.numbers(N), REAL.astype(np.float32)
        found = WAYS["jit of vjp"](partial(by, trisolve.LinearSolver(REAL), A), A.data, b)
    assert {own.dtype.name for own in found} == {"float32"}
    general.assert_within(found, general.adjoint(A, b, np.ones(N)), A, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["solver", "alone", "eager"])
def test_a_thousand_steps_leak_nothing(monkeypatch, way):
    def step(at):
        jax.block_until_ready(function(REAL.data * (1 + at / 1000), b))

    solver, b = trisolve.LinearSolver(REAL) if way == "solver" else None, np.ones(N)
    function = (partial if way == "eager" else jax.jit)(
        partial(gradients, partial(by, solver, REAL))
    )
    step(0)
    assert general.growth(step) < 16  # The size of the least object.
    builds = general.Builds(monkeypatch)
    step(0)
    function = None
    assert len(builds.solvers) == (way != "solver")
    assert are_freed(builds.solvers)
