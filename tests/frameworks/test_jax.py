"""``trisolve.jax`` against JAX's dense solve and its own checker."""

import ctypes
import gc
import threading
import weakref
from functools import partial
from itertools import product
from types import SimpleNamespace

import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from oracle import HALVES, assert_stable, flipped, roundoff, widened

import trisolve

jax = pytest.importorskip("jax")
jnp, check_grads = jax.numpy, pytest.importorskip("jax.test_util").check_grads
solve, apply = trisolve.jax.solve, trisolve.jax.apply
listed = partial(trisolve.Pattern, as_listed=True)

N = 6
REAL, COMPLEX = (
    patterns.LISTINGS["duplicated"](patterns.triangle("random", N, is_complex=is_complex))
    for is_complex in (False, True)
)
SMALL = sp.csr_array([[2.0, 0], [1, 4]])
STREAM = 77  # That of the emulated device's buffers.
_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Posing:
    """One of XLA's buffers on the CPU, which tells DLPack that it is on GPU 1."""

    def __init__(self, buffer):
        self._buffer = buffer

    def __dlpack_device__(self):
        return 2, 1

    def __dlpack__(self, **_):
        capsule = self._buffer.__dlpack__()
        device = (ctypes.c_int32 * 2).from_address(_contents(capsule, b"dltensor") + 8)
        device[:] = self.__dlpack_device__()
        return capsule


@pytest.mark.versions
def test_numpy_values_may_change_before_the_backward_pass():
    """They must be copied: ``jax.device_put`` would share an array aligned to 64 bytes."""
    room = np.empty(16)
    values = room[-room.ctypes.data % 64 // 8 :][:3]
    values[:] = SMALL.data
    _, backward = jax.vjp(partial(solve, trisolve.Pattern(SMALL), values), jnp.array([2.0, 5]))
    values *= 2
    assert backward(jnp.ones(2))[0].tolist() == [0.375, 0.25]


@pytest.fixture
def posing(monkeypatch):
    """For what is compiled from here on. The emulated device reads buffers where they lie."""
    primitive = trisolve._frameworks.jax_primitive
    run, context = primitive._run, SimpleNamespace(stream=STREAM)

    def on_gpu(operation, _, *buffers):
        run(operation, context, *map(Posing, buffers))

    monkeypatch.setattr(primitive, "_run", on_gpu)


@pytest.fixture
def where(device, request):
    """Makes the device JAX's default, and gives the name that solvers know it by."""
    if device.kind == "gpu" and jax.default_backend() != "gpu":
        pytest.skip("needs JAX with CUDA")
    if device.kind == "emulated":
        request.getfixturevalue("posing")
    with jax.default_device(jax.devices("gpu" if device.kind == "gpu" else "cpu")[0]):
        yield "cuda:1" if device.kind == "emulated" else device.name


@pytest.fixture
def binding():
    return trisolve._frameworks.jax_primitive


def dense_solve(A, values, b, trans="N", unit=False):
    matrix = jnp.zeros((*values.shape[:-1], *A.shape), values.dtype)
    matrix, eye = matrix.at[..., A.row, A.col].add(values), np.eye(A.shape[0])
    matrix = matrix * (1 - eye) + eye if unit else matrix
    return jnp.linalg.inv({"N": matrix, "T": matrix.mT, "H": matrix.mT.conj()}[trans]) @ b


def assert_close(found, expected):
    """A solve has condition below 8 and a few terms a row; a derivative chains up to four."""
    for own, other in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        bound = 4 * 8 * N * np.finfo(own.dtype).eps * abs(np.asarray(other)).max()
        assert_allclose(own, other, rtol=0, atol=bound, strict=True)


def with_gradients(function, *inputs):
    @jax.jit
    def both(*inputs):
        x, pull = jax.vjp(function, *inputs)
        return x, *pull(patterns.numbers(x.shape, is_complex=x.dtype.kind == "c"))

    return jax.block_until_ready(both(*inputs))


@pytest.mark.versions
def test_the_gradients_of_a_sum_are_these(where):
    P, inputs = trisolve.Pattern(SMALL), (jnp.array([2.0, 1, 4]), jnp.array([2.0, 5]))
    x, gradients = solve(P, *inputs), jax.grad(lambda *a: solve(P, *a).sum(), (0, 1))(*inputs)
    assert isinstance(x, jax.Array)
    assert (x.device, x.tolist()) == (inputs[0].device, [1, 1])
    assert [found.tolist() for found in gradients] == [[-0.375, -0.25, -0.25], [0.375, 0.25]]


@pytest.mark.parametrize(("trans", "unit"), [("N", False), ("T", True), ("H", False)])
@pytest.mark.parametrize("listing", ["csc", "unsorted", "reordered"])
def test_x_and_its_gradients_are_those_of_the_dense_solve(where, listing, unit, trans):
    A = patterns.triangle("random", N, lower=unit, is_complex=True)
    A = patterns.scrambled(A)[0] if listing == "reordered" else patterns.LISTINGS[listing](A)
    P = listed(A, unit_diagonal=unit, reorder=listing == "reordered")
    inputs = A.data, patterns.numbers((N, 2), is_complex=True)
    found, A = with_gradients(partial(solve, P, trans=trans), *inputs), A.tocoo(copy=False)
    assert_close(found, with_gradients(partial(dense_solve, A, trans=trans, unit=unit), *inputs))
    assert_array_equal(found[1] == 0, unit & (A.row == A.col))


@pytest.mark.parametrize(
    ("batch", "shape"),
    [((3,), (N,)), ((), (3, N, 2)), ((9,), (9, N, 1)), ((1, 3, 1), (2, 1, 4, N, 1))],
)
def test_batches_broadcast(where, batch, shape):
    values = REAL.data * np.random.default_rng(0).uniform(0.9, 1.1, (*batch, REAL.nnz))
    functions = partial(solve, listed(REAL)), partial(dense_solve, REAL)
    assert_close(*(with_gradients(f, values, patterns.numbers(shape)) for f in functions))


@pytest.mark.parametrize(("batch", "shape"), [((), (N, 0)), ((0,), (N,))])
def test_an_empty_b_or_batch_has_zero_gradients(where, batch, shape):
    inputs = np.ones((*batch, REAL.nnz)), np.ones(shape)
    x, *gradients = with_gradients(partial(solve, listed(REAL)), *inputs)
    assert x.shape == (*batch, *shape)
    for found, given in zip(gradients, inputs, strict=True):
        assert_array_equal(found, 0 * given, strict=True)


@pytest.mark.parametrize(("A", "trans"), [(REAL, "N"), (COMPLEX, "H")])
def test_check_grads_passes_in_both_modes_and_to_second_order(where, A, trans):
    b = patterns.numbers((N, 2), is_complex=True)
    check_grads(partial(solve, listed(A), trans=trans), (A.data, b), order=2)


def in_scan(function):
    return lambda t: jax.lax.scan(lambda t, _: (t + function(t)[:2] / 9, t), t, length=3)[0]


TRANSFORMS = {
    **{
        " of ".join(step.__name__ for step in steps): steps
        for steps in product([jax.jacfwd, jax.jacrev], repeat=2)
    },
    "three times back": [jax.jacrev] * 3,
    "gradient of scan": [in_scan, jax.jacrev],
    "gradient of checkpoint": [jax.checkpoint, jax.jacrev],
    "linearize": [lambda f: lambda t: jax.linearize(f, t)[1](t)],
    "vmap twice": [
        jax.vmap,
        partial(jax.vmap, in_axes=2),
        lambda f: lambda t: f(t * t[:, None, None]),
    ],
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_gives_what_it_does_for_the_dense_solve(name):
    def transformed(solver):
        def function(t):
            return solver(REAL.data + t[0] * t[1] * REAL.data**2 / 9, b * t[0] + t[1] ** 2)

        for step in TRANSFORMS[name]:
            function = step(function)
        return jax.jit(function)(jnp.array([0.3, 0.7]))

    b, own = patterns.numbers(N), partial(solve, listed(REAL))
    assert_close(transformed(own), transformed(partial(dense_solve, REAL)))


@pytest.mark.parametrize(
    ("axes", "shapes"),
    [
        ((None, 1), [(REAL.nnz,), (N, 5)]),
        ((1, None), [(5, REAL.nnz), (5, N, 1)]),
        ((1, 1), [(5, REAL.nnz), (5, N, 1)]),
    ],
)
@pytest.mark.versions
def test_a_mapped_axis_becomes_columns_or_a_batch(where, calls, axes, shapes):
    arrays = REAL.data[:, None] * np.arange(1, 6), patterns.numbers((N, 5))
    inputs = [array if axis else array[:, 0] for array, axis in zip(arrays, axes, strict=True)]
    functions = partial(solve, listed(REAL)), partial(dense_solve, REAL)
    assert_close(*(with_gradients(jax.vmap(function, axes), *inputs) for function in functions))
    assert sorted(calls) == [("sample", *[shapes[1]] * 2), *[("solve", *shapes)] * 2]
    losses = (lambda values, b, f=f: (f(values, b) ** 2).sum() for f in functions)
    assert_close(*(jax.jit(jax.vmap(jax.grad(loss, (0, 1)), axes))(*inputs) for loss in losses))
    assert len(calls) == 6


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.versions
def test_shards_of_b_add_up_the_gradient_of_the_values(kind):
    def loss(values, B):
        return (solve(P, values, B) ** 2).sum()

    P, B, spec = listed(REAL), patterns.numbers((N, 4)), jax.sharding.PartitionSpec
    expected = jax.grad(loss, (0, 1))(REAL.data, B)
    kinds, devices = (getattr(jax.sharding.AxisType, kind),), jax.devices("cpu")[:2]
    with jax.set_mesh(jax.make_mesh((2,), ("i",), kinds, devices=devices)):
        specs = {"in_specs": (spec(), spec(None, "i")), "out_specs": spec()}
        by_hand = jax.shard_map(lambda *arrays: jax.lax.psum(loss(*arrays), "i"), **specs)
        sharded = jax.device_put(B, spec(None, "i"))
        found = [jax.jit(jax.grad(f, (0, 1)))(REAL.data, sharded) for f in (loss, by_hand)]
    assert_close(found, [expected] * 2)


def test_the_memory_of_every_derivative_is_linear():
    """Anything of size n x n would need 8 TB."""
    A = patterns.counting(n := 10**6)
    P, b = trisolve.Pattern(A), np.eye(1, n)[0]
    first, second = jax.jvp(
        jax.grad(lambda values: solve(P, values, b).sum()), (A.data,), (A.data,)
    )
    assert (first[0], first[-1]) == (-n, -1)
    assert_array_equal(second, -2 * first)  # The sum is homogeneous of degree -1.


@pytest.mark.parametrize("dtype", HALVES)
def test_16_bit_arrays_come_out_as_they_go_in(where, dtype):
    A, b = patterns.triangle("grid", 40, formats=[dtype]), patterns.numbers(40, formats=[dtype])
    x, pull = jax.vjp(partial(solve, trisolve.Pattern(A)), A.data.astype(dtype), b.astype(dtype))
    found = x, *pull(b.astype(dtype))
    assert {array.dtype.name for array in found} == {dtype}
    x, of_values, of_b = (widened(np.asarray(array)) for array in found)
    assert_stable(A, x, b, dtype)
    assert_stable(A.T, of_b, b, dtype)
    assert_array_equal(of_values, (-of_b[A.tocoo().row] * x[A.indices]).astype(dtype))


@pytest.mark.parametrize(
    ("values", "b", "wide", "result"),
    [
        ("bfloat16", "float32", True, "float32"),
        ("float16", "bfloat16", True, "float32"),
        ("float64", "complex64", True, "complex128"),
        ("float16", "int64", True, "float16"),
        ("int32", "int64", True, "float64"),
        ("float64", "float64", False, "float32"),
    ],
)
def test_dtypes_promote_as_in_jax(values, b, wide, result):
    with jax.enable_x64(wide):
        x = solve(trisolve.Pattern(SMALL), np.array([2, 1, 4], values), np.array([2, 5], b))
    assert (x.dtype.name, x.tolist()) == (result, [1, 1])


@pytest.mark.versions
def test_subnormals_are_kept_although_xla_flushes_its_own():
    tiny = np.array([1e-310])
    assert solve(trisolve.Pattern(sp.csr_array([[1.0]])), tiny, tiny).tolist() == [1]
    M = trisolve.TriangularSolver(np.diag([2.0**-140]), storage="float32", scale=False)
    assert apply(M.T, np.ones(1)).tolist() == [2.0**140]
    assert (M.T @ np.ones(1)).tolist() == [2.0**140]  # With what the first call rounded.


def test_a_gradient_may_outlive_the_name_of_its_pattern():
    _, pull = jax.vjp(lambda b: solve(trisolve.Pattern(SMALL), SMALL.data, b), np.ones(2))
    assert pull(np.ones(2))[0].tolist() == [0.375, 0.25]


def _gradient(P, values, b):
    return jax.grad(lambda values: solve(P, values, b).sum())(values)


def _without_jit(*inputs):
    with jax.disable_jit():
        return _gradient(*inputs)


USES = {
    "solve": solve,
    "matmul": trisolve.jax.matmul,
    "diagonal": lambda P, values, b: trisolve.jax.diagonal(P, values),
    "grad": _gradient,
    "hessian": lambda P, values, b: jax.hessian(lambda v: solve(P, v, b).sum())(values),
    "vmap": lambda P, values, b: jax.vmap(partial(solve, P), (0, None))(values[None], b),
    "without jit": _without_jit,
    "closed over": lambda P, *arrays: jax.jit(partial(_gradient, P))(*arrays),
    "scan": lambda P, values, b: jax.jit(partial(jax.lax.map, partial(solve, P, values)))(b[None]),
}


def are_freed(references):
    """XLA's thread lets go of a call a moment after its result is ready."""
    for _ in range(200):
        gc.collect()
        if not any(reference() is not None for reference in references):
            return True
        threading.Event().wait(0.01)
    return False


@pytest.mark.parametrize("use", USES)
@pytest.mark.versions
def test_patterns_are_freed_with_all_that_they_hold(use):
    values, b, references = jnp.array([2.0, 1, 4]), jnp.array([2.0, 5]), []
    for _ in range(60 if use == "solve" else 3):
        P = trisolve.Pattern(SMALL)
        jax.block_until_ready(USES[use](P, values, b))
        references += map(weakref.ref, (P, P._entries.rows))
        del P
    assert are_freed(references)


@pytest.mark.versions
def test_a_compiled_function_keeps_the_pattern_that_it_was_traced_with():
    inputs = jnp.array([2.0, 1, 4]), jnp.array([2.0, 5])
    function = jax.jit(lambda *arrays: solve(trisolve.Pattern(SMALL), *arrays))
    function = function.lower(*inputs).compile()
    jax.clear_caches()
    gc.collect()
    assert function(*inputs).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("precision", "end"), [(None, 5000), ("float16", 2048), (jnp.float32, 5000)]
)
def test_x_and_its_derivatives_are_carried_in_the_precision(where, precision, end):
    A, ones = patterns.counting(5000), jnp.ones(5000, "float16")
    function = partial(solve, trisolve.Pattern(A), A.data.astype("float16"), precision=precision)
    found = [
        function(ones)[-1],
        jax.jit(jax.vmap(function))(ones[None])[0, -1],
        jax.jvp(function, (ones,), (ones,))[1][-1],
        jax.vjp(function, ones)[1](ones)[0][0],
    ]
    assert_array_equal(found, np.full(4, end, "float16"), strict=True)


def test_a_pattern_may_be_a_static_argument_and_jit_may_be_off():
    inputs = trisolve.Pattern(SMALL), jnp.array([2.0, 1, 4]), jnp.array([2.0, 5])
    assert jax.jit(solve, static_argnums=0)(*inputs).tolist() == [1, 1]
    with jax.disable_jit():
        assert solve(*inputs).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("name", "is_complex"), [("solver", False), ("ic0", True), ("superlu", True)]
)
def test_apply_is_the_operator_and_its_gradient_the_transpose(where, name, is_complex):
    M = patterns.operator(name, N, is_complex, device=where)
    for trans, shape in ("N", (N,)), ("T", (N, 2)), ("H", (3, N, 2)):
        operator, matrix = {"N": M, "T": M.T, "H": M.H}[trans], flipped(M @ np.eye(N), trans)
        b = patterns.numbers(shape, is_complex=trans == "H")
        functions = partial(apply, operator), partial(jnp.matmul, matrix)
        assert_close(*(with_gradients(function, b) for function in functions))


def test_apply_passes_check_grads_and_maps_to_columns(calls):
    M, b = patterns.operator("ilu0", N, True), patterns.numbers((4, N), is_complex=True)
    assert_close(jax.vmap(partial(apply, M))(b), (M @ b.T).T)
    assert calls == [("apply", (N, 4))]
    check_grads(lambda b: apply(M.H, b * b), (b[0],), order=2)


@pytest.mark.parametrize("dtype", ["float32", *HALVES])
def test_apply_keeps_the_format_of_b_wherever_the_solver_is(where, dtype):
    M, b = patterns.operator("ic0", N), patterns.numbers(N, formats=[dtype])
    x = np.asarray(apply(M, b.astype(dtype)))
    assert x.dtype.name == dtype
    assert (abs(widened(x) - M @ b) <= roundoff(dtype) * abs(M @ b)).all()


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("method", ["cg", "gmres"])
def test_apply_preconditions_the_solvers_of_jax_and_their_gradients(method, dtype):
    """IC(0) and ILU(0) of a tridiagonal matrix are exact, so that one step is enough."""
    A = sp.diags_array(
        [-1.0, 3, -1 if method == "cg" else -0.5], offsets=[-1, 0, 1], shape=(50, 50)
    )
    M = trisolve.ic0(A) if method == "cg" else trisolve.ilu0(A)
    dense, b = A.toarray().astype(dtype), patterns.numbers(50).astype(dtype)
    steps = {"maxiter": 1} | ({} if method == "cg" else {"restart": 1})
    iterate = partial(getattr(jax.scipy.sparse.linalg, method), dense, **steps)
    expected = np.linalg.solve(dense, b)
    assert_close(iterate(b, M=partial(apply, M))[0], expected)
    assert abs(iterate(b)[0] - expected).max() > 0.01
    if method == "cg":
        gradient = jax.grad(lambda rhs: iterate(rhs, M=partial(apply, M))[0] @ b)(b)
        assert_close(gradient, expected)


def test_cuda_buffers_are_used_in_place_on_their_gpu_and_stream(emulated, posing):
    function = partial(solve, listed(REAL))
    inputs = REAL.data, patterns.numbers((N, 2))
    with_gradients(function, *inputs)
    before = emulated.emulator.transferred
    emulated.emulator.reset()
    found = with_gradients(function, *inputs)
    assert_close(found, with_gradients(partial(dense_solve, REAL), *inputs))
    queued = sorted((what.partition("_")[0], on) for what, on in emulated.emulator.log)
    assert queued == sorted((w, STREAM) for w in ["gather", "memset", "planned"] * 2 + ["sample"])
    assert emulated.emulator.transferred == before
