"""``trisolve.torch`` against PyTorch's dense solve and its own checkers."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import product
from types import SimpleNamespace

import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from oracle import HALVES, assert_stable, flipped, roundoff
from processes import python

import trisolve
from trisolve._data.capture import is_pytorch_capturing

torch = pytest.importorskip("torch")
func, dual = torch.func, torch.autograd.forward_ad
StorageWeakRef = torch.multiprocessing.reductions.StorageWeakRef
solve, apply = trisolve.torch.solve, trisolve.torch.apply
listed = partial(trisolve.Pattern, as_listed=True)

N = 6
REAL, COMPLEX = (
    patterns.LISTINGS["duplicated"](patterns.triangle("random", N, is_complex=is_complex))
    for is_complex in (False, True)
)
SMALL = sp.csr_array([[2.0, 0], [1, 4]])


@pytest.fixture
def posing(monkeypatch):
    """CPU tensors pose as those of GPU 1, which the emulated device can read where they lie."""
    state = SimpleNamespace(recorded=[], stream=SimpleNamespace(cuda_stream=77))

    def record_stream(tensor, stream):
        assert stream is state.stream
        state.recorded.append(tensor.data_ptr())

    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: 1)
    monkeypatch.setattr(torch.Tensor, "record_stream", record_stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: state.stream)
    return state


@pytest.fixture
def tensor(device, request):
    """Makes tensors on the device."""
    if device.kind == "gpu" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    if device.kind == "emulated":
        request.getfixturevalue("posing")
    return partial(torch.tensor, device="cuda" if device.kind == "gpu" else "cpu")


@pytest.fixture
def binding():
    return trisolve._frameworks.torch_operators


def dense_solve(A, values, b, trans="N", unit=False):
    places = torch.tensor(A.row * A.shape[0] + A.col, device=values.device, dtype=torch.int64)
    matrix = values.new_zeros((*values.shape[:-1], A.shape[0] ** 2)).index_add(-1, places, values)
    matrix, eye = matrix.unflatten(-1, A.shape), torch.eye(A.shape[0], device=values.device)
    matrix = matrix * (1 - eye) + eye if unit else matrix
    inverse = torch.linalg.inv({"N": matrix, "T": matrix.mT, "H": matrix.mH}[trans])
    return inverse @ b


def assert_close(found, expected):
    """A solve has condition below 8 and a few terms a row; a derivative chains up to four."""
    pairs = zip(*(x if isinstance(x, tuple) else (x,) for x in (found, expected)), strict=True)
    for own, other in pairs:
        if isinstance(own, tuple):
            assert_close(own, other)
            continue
        eps, size = torch.finfo(own.dtype).eps, float(other.detach().abs().max())
        torch.testing.assert_close(own, other, rtol=0, atol=4 * 8 * N * eps * size)


def with_gradients(function, *inputs):
    inputs = [given.detach().requires_grad_() for given in inputs]
    x = function(*inputs)
    weights = torch.tensor(patterns.numbers(x.shape, is_complex=x.is_complex())).to(x)
    return x, *torch.autograd.grad(x, inputs, weights)


@pytest.mark.versions
def test_the_gradients_of_a_sum_are_these(tensor):
    values, b = (tensor(given, requires_grad=True) for given in ([2.0, 1, 4], [2.0, 5]))
    x = solve(trisolve.Pattern(SMALL), values, b)
    x.sum().backward()
    assert (type(x), x.device, x.tolist()) == (torch.Tensor, b.device, [1, 1])
    assert (values.grad.tolist(), b.grad.tolist()) == ([-0.375, -0.25, -0.25], [0.375, 0.25])


@pytest.mark.parametrize("trans", "NTH")
@pytest.mark.parametrize("unit", [False, True])
@pytest.mark.parametrize("listing", [*patterns.LISTINGS, "reordered"])
def test_x_and_its_gradients_are_those_of_the_dense_solve(tensor, listing, unit, trans):
    A = patterns.triangle("random", N, lower=unit, is_complex=True)
    A = patterns.scrambled(A)[0] if listing == "reordered" else patterns.LISTINGS[listing](A)
    P = listed(A, unit_diagonal=unit, reorder=listing == "reordered")
    inputs = tensor(A.data), tensor(patterns.numbers((N, 2), is_complex=True))
    found = with_gradients(partial(solve, P, trans=trans), *inputs)
    A = A.tocoo(copy=False)
    assert_close(found, with_gradients(partial(dense_solve, A, trans=trans, unit=unit), *inputs))
    assert (found[1] == 0).tolist() == (unit & (A.row == A.col)).tolist()


@pytest.mark.parametrize(
    ("batch", "shape"),
    [
        ((), (N,)),
        ((3,), (N,)),
        ((), (3, N, 2)),
        ((9,), (9, N, 1)),
        ((3,), (N, 2)),
        ((3, 1), (2, N, 2)),
        ((1, 3, 1), (2, 1, 4, N, 1)),
        ((1,), (N, 1)),
    ],
)
def test_batches_broadcast(tensor, batch, shape):
    values = REAL.data * np.random.default_rng(0).uniform(0.9, 1.1, (*batch, REAL.nnz))
    inputs = tensor(values), tensor(patterns.numbers(shape))
    found = with_gradients(partial(solve, listed(REAL)), *inputs)
    assert_close(found, with_gradients(partial(dense_solve, REAL), *inputs))


@pytest.mark.parametrize(("batch", "shape"), [((), (N, 0)), ((0,), (N,)), ((), (0, N, 2))])
def test_an_empty_b_or_batch_has_zero_gradients(tensor, batch, shape):
    inputs = tensor(np.ones((*batch, REAL.nnz))), tensor(np.ones(shape))
    x, *gradients = with_gradients(partial(solve, listed(REAL)), *inputs)
    assert x.shape == (*batch, *shape)
    assert_array_equal(gradients[0].cpu(), np.zeros((*batch, REAL.nnz)))
    assert_array_equal(gradients[1].cpu(), np.zeros(shape))


@pytest.mark.parametrize(("A", "trans"), [(REAL, "N"), (COMPLEX, "T"), (COMPLEX, "H")])
@pytest.mark.parametrize("shape", [(N,), (2, N, 2)])
def test_gradcheck_passes_in_both_modes_and_to_second_order(device, tensor, A, trans, shape):
    b = patterns.numbers(shape, is_complex=A is COMPLEX)
    inputs = tensor(A.data, requires_grad=True), tensor(b, requires_grad=True)
    check = partial(solve, listed(A), trans=trans), inputs
    options = {"fast_mode": True, "check_batched_grad": device.kind != "emulated"}
    assert torch.autograd.gradcheck(*check, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(*check, check_fwd_over_rev=True, **options)


def nonlinear(solver):
    """Both operands depend on the argument, and so do both tangents."""
    values, b = torch.tensor(REAL.data), torch.tensor(patterns.numbers(N))
    return lambda t: solver(values + t[0] * t[1] * values**2 / 9, b * t[0] + t[1] ** 2)


def through_duals(function, t):
    with dual.dual_level():
        return dual.unpack_dual(function(dual.make_dual(t, t.flip(0)))).tangent


def vectorised_jacobian(function, t):
    return torch.autograd.functional.jacobian(function, t, create_graph=True, vectorize=True)


TRANSFORMS = {
    **{
        " of ".join(step.__name__ for step in steps): steps
        for order in (1, 2)
        for steps in product([func.jacfwd, func.jacrev], repeat=order)
    },
    "three times forward": [func.jacfwd] * 3,
    "three times back": [func.jacrev] * 3,
    "jvp": [lambda f: lambda t: func.jvp(f, (t,), (t,))],
    "vjp": [lambda f: lambda t: func.vjp(f, t)[1](torch.ones(N).double())],
    "linearize": [lambda f: lambda t: func.linearize(f, t)[1](t)],
    "backward of duals": [lambda f: partial(with_gradients, partial(through_duals, f))],
    "backward of is_grads_batched": [
        lambda f: partial(with_gradients, partial(vectorised_jacobian, f))
    ],
    "checkpoint": [
        lambda f: partial(
            with_gradients, partial(torch.utils.checkpoint.checkpoint, f, use_reentrant=False)
        )
    ],
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.versions
def test_a_transform_gives_what_it_does_for_the_dense_solve(name):
    functions = partial(solve, listed(REAL)), partial(dense_solve, REAL)
    functions = map(nonlinear, functions)
    for step in TRANSFORMS[name]:
        functions = [*map(step, functions)]
    assert_close(*(function(torch.tensor([0.3, 0.7]).double()) for function in functions))


@pytest.mark.parametrize(
    ("axes", "shapes"),
    [
        ((None, 1), [(REAL.nnz,), (N, 5)]),
        ((1, None), [(5, REAL.nnz), (5, N, 1)]),
        ((1, 1), [(5, REAL.nnz), (5, N, 1)]),
    ],
)
@pytest.mark.versions
def test_a_mapped_axis_becomes_columns_or_a_batch(tensor, calls, axes, shapes):
    values, b = REAL.data[:, None] * np.arange(1, 6), patterns.numbers((N, 5))
    inputs = [tensor(a if axis else a[:, 0]) for a, axis in zip((values, b), axes, strict=True)]
    functions = partial(solve, listed(REAL)), partial(dense_solve, REAL)
    assert_close(*(with_gradients(func.vmap(function, axes), *inputs) for function in functions))
    assert calls == [("solve", *shapes), ("solve", *shapes), ("sample", shapes[1], shapes[1])]
    losses = (lambda values, b, f=f: f(values, b).square().sum() for f in functions)
    assert_close(*(func.vmap(func.grad(loss, (0, 1)), axes)(*inputs) for loss in losses))
    assert len(calls) == 6


def test_pytorch_needs_no_loop_to_map_the_conjugates(request):
    P, values = listed(COMPLEX), torch.tensor(COMPLEX.data * np.c_[1:4])
    b = torch.tensor(patterns.numbers(N, is_complex=True))
    expected = func.grad(lambda v: dense_solve(COMPLEX, v, b, "H").real.sum())(values)
    request.addfinalizer(partial(torch._C._functorch._set_vmap_fallback_enabled, True))
    torch._C._functorch._set_vmap_fallback_enabled(False)
    assert_close(func.vmap(func.grad(lambda v: solve(P, v, b, "H").real.sum()))(values), expected)


@pytest.mark.parametrize("inner", [(None, 0), (0, None), (0, 0)])
@pytest.mark.parametrize("outer", [(None, -1), (-1, None), (-1, -1)])
def test_maps_nest_around_a_batch_that_broadcasts(inner, outer):
    inputs = []
    for shape, first, last in zip([(2, 1, REAL.nnz), (4, N, 2)], inner, outer, strict=True):
        shape = (3,) * (first is not None) + shape + (5,) * (last is not None)
        inputs.append(torch.tensor(np.random.default_rng(0).uniform(0.9, 1.1, shape)))

    def derivatives(solver):
        gradient = func.grad(lambda v, b: solver(v * torch.tensor(REAL.data), b).sum(), (0, 1))
        return func.vmap(func.vmap(lambda *at: func.jvp(gradient, at, at), inner), outer)(*inputs)

    functions = partial(solve, listed(REAL)), partial(dense_solve, REAL)
    assert_close(*map(derivatives, functions))


def test_the_memory_of_every_derivative_is_linear():
    """Anything of size n x n would need 8 TB."""
    A = patterns.counting(n := 10**6)
    values, b = torch.tensor(A.data), torch.zeros(n).double().index_fill(0, torch.tensor(0), 1)
    gradient = func.grad(lambda values: solve(P, values, b).sum())
    P = trisolve.Pattern(A)
    first, second = func.jvp(gradient, (values,), (values,))
    assert (first[0], first[-1]) == (-n, -1)
    assert_array_equal(second, -2 * first)  # The sum is homogeneous of degree -1.


@pytest.mark.parametrize("dtype", HALVES)
def test_16_bit_tensors_come_out_as_they_go_in(tensor, dtype):
    A, b = patterns.triangle("grid", 40, formats=[dtype]), patterns.numbers(40, formats=[dtype])
    kind = getattr(torch, dtype)
    inputs = tensor(A.data, dtype=kind, requires_grad=True), tensor(b, dtype=kind).requires_grad_()
    x = solve(trisolve.Pattern(A), *inputs)
    found = x, *torch.autograd.grad(x, inputs, inputs[1])
    assert {array.dtype for array in found} == {kind}
    x, of_values, of_b = (array.detach().double().cpu().numpy() for array in found)
    assert_stable(A, x, b, dtype)
    assert_stable(A.T, of_b, b, dtype)
    assert_array_equal(of_values, (-of_b[A.tocoo().row] * x[A.indices]).astype(dtype))


@pytest.mark.parametrize(
    ("values", "b", "result"),
    [
        ("bfloat16", "float32", "float32"),
        ("float16", "bfloat16", "float32"),
        ("float64", "complex64", "complex128"),
        ("complex64", "float16", "complex64"),
        ("float16", "int64", "float16"),
        ("int32", "int64", "float32"),
    ],
)
def test_dtypes_promote_as_in_pytorch(values, b, result):
    inputs = torch.tensor([2, 1, 4]).to(getattr(torch, values)), torch.tensor([2, 5])
    x = solve(trisolve.Pattern(SMALL), inputs[0], inputs[1].to(getattr(torch, b)))
    assert (x.dtype, x.tolist()) == (getattr(torch, result), [1, 1])


def test_real_values_with_a_complex_b_get_a_real_gradient():
    inputs = torch.tensor(REAL.data), torch.tensor(patterns.numbers(N, is_complex=True))
    expected = with_gradients(lambda values, b: dense_solve(REAL, values + 0j, b), *inputs)
    assert_close(with_gradients(partial(solve, listed(REAL)), *inputs), expected)


VIEWS = {
    "strided": lambda t: t.repeat_interleave(3, -1)[..., 1::3],
    "transposed": lambda t: t.mT.contiguous().mT,
    "expanded": lambda t: t[:1].expand(t.shape),
    "conjugate": torch.conj,
    "negative": lambda t: t.conj().imag,
}


@pytest.mark.parametrize("view", VIEWS)
def test_views_are_read_as_their_copies_are(tensor, view):
    values, b = COMPLEX.data * np.c_[1:4], patterns.numbers((3, N, 2), is_complex=True)
    views = [VIEWS[view](tensor(array)) for array in (values, b)]
    copies = [torch.empty(view.shape).to(view).copy_(view) for view in views]
    function = partial(solve, listed(COMPLEX), trans="H")
    pairs = zip(with_gradients(function, *views), with_gradients(function, *copies), strict=True)
    assert all(torch.equal(*pair) for pair in pairs)


def test_numpy_arrays_lists_and_sparse_tensors_are_taken_beside_a_tensor(tensor):
    P, values, b = trisolve.Pattern(SMALL), tensor([2.0, 1, 4]), tensor([2.0, 5])
    backwards = np.array([4.0, 1, 2], ">f8")[::-1]
    for inputs in (backwards, b), (values, [2, 5]), (values, b.to_sparse()):
        assert solve(P, *inputs).tolist() == [1, 1]


def test_a_zero_on_the_diagonal_gives_inf(tensor):
    x = solve(trisolve.Pattern(SMALL), tensor([2.0, 1, 0]), tensor([2.0, 5]))
    assert x.tolist() == [1, np.inf]


def test_values_that_changed_before_the_backward_pass_are_refused():
    values = torch.tensor(SMALL.data, requires_grad=True) * 1
    x = solve(trisolve.Pattern(SMALL), values, torch.ones(2))
    values.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        x.sum().backward()


def test_meta_tensors_give_the_shape():
    values, b = torch.empty(4, 3, device="meta"), torch.empty(2, 5, device="meta")
    assert solve(trisolve.Pattern(SMALL), values, b).shape == (4, 2, 5)


@pytest.mark.parametrize("name", ["solver", "ic0", "ilu0", "ssor", "superlu"])
@pytest.mark.parametrize("is_complex", [False, True])
def test_apply_is_the_operator_and_its_gradient_the_adjoint(device, tensor, name, is_complex):
    where = "cuda:1" if device.kind == "emulated" else device.name
    M = patterns.operator(name, N, is_complex, device=where)
    for trans, shape in ("N", (N,)), ("T", (N, 2)), ("H", (3, N, 2)):
        operator, matrix = {"N": M, "T": M.T, "H": M.H}[trans], flipped(M @ np.eye(N), trans)
        b = tensor(patterns.numbers(shape, is_complex=trans == "H"))
        matrix = tensor(matrix + 0j if trans == "H" else matrix)
        expected = with_gradients(lambda b, matrix=matrix: matrix @ b.to(matrix), b)
        assert_close(with_gradients(partial(apply, operator), b), expected)


def test_apply_passes_gradcheck_and_maps_to_columns(calls):
    M, b = patterns.operator("ilu0", N, True), torch.tensor(patterns.numbers((4, N), None, True))
    assert_close(func.vmap(partial(apply, M))(b), torch.tensor((M @ b.numpy().T).T))
    assert calls == [("apply", (N, 4))]
    check = lambda b: apply(M.H, b * b), b[0].requires_grad_()
    assert torch.autograd.gradcheck(*check, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(*check, check_fwd_over_rev=True)


@pytest.mark.parametrize("dtype", ["float32", *HALVES])
def test_apply_keeps_the_format_of_b_wherever_the_solver_is(tensor, dtype):
    M, b = patterns.operator("ic0", N), patterns.numbers(N, formats=[dtype])
    x = apply(M, tensor(b, dtype=getattr(torch, dtype)))
    assert x.dtype == getattr(torch, dtype)
    assert (abs(x.double().cpu().numpy() - M @ b) <= roundoff(dtype) * abs(M @ b)).all()


@pytest.mark.parametrize(("handle", "stream"), [(77, 77), (0, 1)], ids=["own", "default"])
def test_cuda_tensors_are_used_in_place_on_their_gpu_and_stream(emulated, posing, handle, stream):
    import cupy

    function = partial(solve, listed(REAL))
    inputs = torch.tensor(REAL.data), torch.tensor(patterns.numbers((2, N))).T
    with_gradients(function, *inputs)
    posing.stream.cuda_stream, before = handle, emulated.emulator.transferred
    emulated.emulator.reset()
    posing.recorded.clear()
    found = with_gradients(function, *inputs)
    assert_close(found, with_gradients(partial(dense_solve, REAL), *inputs))
    queued = [(what.partition("_")[0], on) for what, on in emulated.emulator.log]
    assert queued == [(what, stream) for what in ["gather", "memset", "planned"] * 2 + ["sample"]]
    assert emulated.emulator.transferred == before
    assert {given.data_ptr() for given in inputs} <= {*posing.recorded}
    assert (cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream(1).ptr) == (0, 0)


@pytest.fixture
def captured(cuda, request, monkeypatch):
    """Runs a step once, captures it, and gives both results and the graph's replay.

    On the emulated device, CuPy captures the stream that poses as PyTorch's.
    """
    import cupy

    def on_gpu(step):
        (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            expected = step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
            found = step()
        return expected, found, graph.replay

    def emulated(step):
        with cupy.cuda.Device(1):
            stream = cupy.cuda.Stream(non_blocking=True)
        request.getfixturevalue("posing").stream.cuda_stream = stream.ptr
        expected = step()
        with monkeypatch.context() as patched:
            patched.setattr(torch.cuda, "is_initialized", lambda: True)
            patched.setattr(torch.cuda, "is_current_stream_capturing", stream.is_capturing)
            stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
            try:
                found = step()
            finally:
                graph = stream.end_capture()
        return expected, found, graph.launch

    return on_gpu if cuda.kind == "gpu" else emulated


@pytest.fixture
def on_cuda(cuda):
    if cuda.kind == "gpu" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    return partial(torch.tensor, device="cuda" if cuda.kind == "gpu" else "cpu")


def test_a_solve_and_its_gradients_replay_in_a_graph(on_cuda, captured):
    values, b = (on_cuda(given, requires_grad=True) for given in (REAL.data, patterns.numbers(N)))
    P, ones = listed(REAL), torch.ones_like(b)

    def step():
        x = solve(P, values, b)
        return x.detach(), *torch.autograd.grad(x, (values, b), ones)

    expected, found, replay = captured(step)
    P = None
    gc.collect()
    b.data *= 2
    replay()
    for own, first, factor in zip(found, expected, (2, 2, 1), strict=True):
        assert torch.equal(own, factor * first)


@pytest.mark.parametrize("dtype", ["float64", "float32"], ids=["as they are", "cast"])
@pytest.mark.parametrize("function", [solve, trisolve.torch.matmul])
def test_a_graph_keeps_the_tensors_that_it_reads(on_cuda, captured, function, dtype):
    P, given = trisolve.Pattern(SMALL), [on_cuda(SMALL.data.astype(dtype)), on_cuda(np.ones(2))]
    storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in given]
    expected, found, replay = captured(lambda: function(P, *given))
    given.clear()
    gc.collect()
    assert not any(storage.expired() for storage in storages)
    replay()
    assert torch.equal(found, expected)
    del replay
    function(P, on_cuda(SMALL.data), on_cuda(np.ones(2)))
    assert all(storage.expired() for storage in storages)


def test_a_numpy_operand_is_refused_during_a_capture_which_goes_on(on_cuda, captured):
    P, values, b = trisolve.Pattern(SMALL), on_cuda(SMALL.data), on_cuda(np.array([2.0, 5]))

    def step():
        refusal = pytest.raises(RuntimeError, match="graph capture")
        with refusal if is_pytorch_capturing() else nullcontext():
            solve(P, values, np.ones(2))
        return solve(P, values, b)

    _, found, replay = captured(step)
    replay()
    assert found.tolist() == [1, 1]


def test_a_batch_that_needs_a_table_of_offsets_replays_in_a_graph(on_cuda, captured):
    values, b = on_cuda(REAL.data * np.c_[1:4])[:, None], on_cuda(patterns.numbers((3, 4, N, 1)))
    function = partial(solve, listed(REAL), values.expand(3, 2, -1), b[:, :2])
    expected, found, replay = captured(function)
    replay()
    assert torch.equal(found, expected)


def test_the_asynchronous_allocator_is_told_of_the_stream_too(emulated, posing, monkeypatch):
    """It fails on another library's memory, in these words."""

    def record_stream(tensor, stream):
        if tensor is values:
            raise RuntimeError("INTERNAL ASSERT FAILED. ptr not found in ptr_info")
        posing.recorded.append(tensor.data_ptr())

    monkeypatch.setattr(torch.Tensor, "record_stream", record_stream)
    values, b = torch.tensor([2.0, 1, 4]), torch.tensor([2.0, 5])
    assert solve(trisolve.Pattern(SMALL), values, b).tolist() == [1, 1]
    assert posing.recorded == [b.data_ptr()]


@pytest.mark.versions
def test_no_stream_is_recorded_while_the_compiler_manages_graphs(posing, monkeypatch):
    from torch._inductor import cudagraph_trees

    record = partial(
        trisolve._frameworks.torch_operators._record_stream, 1, posing.stream, (torch.ones(2),)
    )
    with monkeypatch.context() as patched:
        patched.setattr(cudagraph_trees.get_container(1), "tree_manager", object())
        record()
    assert not posing.recorded
    record()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(record).result()
    assert len(posing.recorded) == 2


@pytest.mark.gpu
@pytest.mark.cuda
def test_a_solve_runs_between_the_graphs_that_the_compiler_records(compiled):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")

    def function(values, b):
        return solve(P, 2 * values, b.sin()).cos()

    P, fast = listed(REAL), compiled(function, backend="inductor", mode="reduce-overhead")
    inputs = [torch.tensor(given, device="cuda") for given in (REAL.data, patterns.numbers(N))]
    for _ in range(4):  # It warms up, records, and replays.
        assert_close(with_gradients(fast, *inputs), with_gradients(function, *inputs))


@pytest.mark.gpu
@pytest.mark.cuda
def test_the_asynchronous_allocator_takes_its_own_and_foreign_memory_without_a_warning():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    program = """if True:
        import cupy, scipy.sparse, torch, trisolve
        P = trisolve.Pattern(scipy.sparse.csr_array([[2.0, 0], [1, 4]]))
        values = torch.tensor([2.0, 1, 4], device="cuda").double()
        print(trisolve.torch.solve(P, values, torch.from_dlpack(cupy.array([2.0, 5]))).tolist())"""
    output = python("-c", program, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
    assert output.endswith("[1.0, 1.0]\n")
    assert "record_stream" not in output


@pytest.mark.gpu
@pytest.mark.cuda
@pytest.mark.holds_up
def test_on_a_stream_that_is_held_up_calls_return_and_inputs_outlive_their_tensors():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    function, stream = partial(solve, listed(REAL)), torch.cuda.Stream()
    values, b = (torch.tensor(given, device="cuda") for given in (REAL.data, patterns.numbers(N)))
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        expected = function(values, b), func.grad(lambda v: function(v, b).sum())(values)
        gc.collect()  # Freeing an earlier test's solver would wait for the stream.
        torch.cuda._sleep(2**32)  # About two seconds.
        found = function(values, b), func.grad(lambda v: function(v, b).sum())(values)
    size, values, b = values.shape, None, None
    reused = [torch.full(size, torch.nan, dtype=torch.float64, device="cuda") for _ in range(8)]
    assert not stream.query()
    stream.synchronize()
    assert all(map(torch.equal, found, expected))
    assert all(junk.isnan().all() for junk in reused)


@pytest.mark.parametrize("name", ["solve", "product", "multiply", "sample", "apply"])
def test_opcheck_passes(name):
    owner = patterns.operator("ilu0", N, True) if name == "apply" else listed(COMPLEX)
    b, values = patterns.numbers((2, N, 3), is_complex=True), COMPLEX.data * np.c_[1:3]
    operands = {"apply": [b[0]], "sample": [b, 2 * b]}.get(name, [values, b])
    tensors = (torch.tensor(operand, requires_grad=True) for operand in operands)
    arguments = (
        torch.ops.trisolve.pin(owner._numbers[0]),
        getattr(owner, "nnz", 0),
        "",
        True,
        *tensors,
    )
    results = torch.library.opcheck(getattr(torch.ops.trisolve, name).default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.fixture
def compiled():
    torch.compiler.reset()
    return partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.mark.versions
def test_inductor_compiles_a_whole_graph_that_keeps_its_pattern_for_the_backward_pass(compiled):
    function = compiled(lambda P, M, v, b: apply(M.T, solve(P, v, b, "T")), backend="inductor")
    P, M = listed(REAL), patterns.operator("ilu0", N)
    dense, alive = torch.tensor(M @ np.eye(N)), [weakref.ref(P), weakref.ref(M)]
    inputs = [torch.tensor(a, requires_grad=True) for a in (REAL.data, patterns.numbers((N, 2)))]
    x, expected = function(P, M, *inputs), dense.T @ dense_solve(REAL, *inputs, "T")
    del P, M
    gc.collect()
    assert_close(*((y, *torch.autograd.grad(y, inputs, inputs[1])) for y in (x, expected)))
    del x
    gc.collect()
    assert [reference() for reference in alive] == [None, None]


@pytest.mark.parametrize("name", ["jacfwd", "jacrev", "jacfwd of jacrev", "jvp"])
@pytest.mark.versions
def test_a_compiled_transform_gives_what_it_does_for_the_dense_solve(compiled, name):
    P = listed(REAL)
    functions = map(nonlinear, [lambda values, b: solve(P, values, b), partial(dense_solve, REAL)])
    for step in TRANSFORMS[name]:
        functions = [*map(step, functions)]
    t = torch.tensor([0.3, 0.7]).double()
    assert_close(compiled(functions[0])(t), functions[1](t))


@pytest.mark.parametrize(
    ("precision", "end"), [(None, 5000), ("float16", 2048), (torch.float, 5000)]
)
def test_x_and_its_derivatives_are_carried_in_the_precision(tensor, precision, end):
    A = patterns.counting(5000)
    values, ones = (tensor(given, dtype=torch.half) for given in (A.data, np.ones(5000)))
    function = partial(solve, trisolve.Pattern(A), values, precision=precision)
    found = [
        function(ones)[-1],
        func.vmap(function)(ones[None])[0, -1],
        func.jvp(function, (ones,), (ones,))[1][-1],
        torch.autograd.grad(function(ones.requires_grad_()).sum(), ones)[0][0],
    ]
    assert [(x.dtype, x.item()) for x in found] == [(torch.half, end)] * 4


@pytest.mark.versions
def test_a_compiled_solve_and_its_gradient_follow_the_precision(compiled):
    A, ones = patterns.counting(5000), torch.ones(5000).half().requires_grad_()
    P, values, function = trisolve.Pattern(A), torch.tensor(A.data).half(), compiled(solve)
    for precision in None, "float16", torch.half, "float32", np.float16, np.dtype("float16"):
        x = function(P, values, ones, precision=precision)
        end = 5000 if str(precision) in ("None", "float32") else 2048
        assert x[-1] == torch.autograd.grad(x.sum(), ones)[0][0] == end


@pytest.mark.versions
def test_each_solve_of_one_graph_has_its_own_precision(compiled):
    A, ones = patterns.counting(5000), torch.ones(5000).half()
    P, values = trisolve.Pattern(A), torch.tensor(A.data).half()

    def ends():
        return [solve(P, values, ones, precision=p)[-1] for p in ("float16", "float32", "bfloat16")]

    assert compiled(ends)() == [2048, 5000, 256]


def test_one_compiled_function_serves_more_patterns_than_it_may_recompile_for(compiled):
    function = compiled(solve)
    for n in range(3, 5 + torch._dynamo.config.recompile_limit):
        A = patterns.counting(n)
        with torch.inference_mode():
            x = function(trisolve.Pattern(A), torch.tensor(A.data), torch.ones(n))
        assert x.tolist() == [*range(1, n + 1)]


@pytest.mark.parametrize("backend", [None, "eager", "aot_eager", "inductor"])
def test_numpy_values_may_change_before_the_backward_pass(compiled, backend):
    P, values = trisolve.Pattern(SMALL), SMALL.data.copy()
    b = torch.tensor([2.0, 5], dtype=torch.float64, requires_grad=True)
    x = (compiled(solve, backend=backend) if backend else solve)(P, values, b)
    values *= 2
    x.sum().backward()
    assert b.grad.tolist() == [0.375, 0.25]


class Layer(torch.nn.Module):
    def forward(self, values, b):
        if isinstance(self.owner, trisolve.Pattern):
            return solve(self.owner, values, b)
        return apply(self.owner.T.T, b)


@pytest.mark.parametrize("growth", [0, 1])
@pytest.mark.parametrize("build", [trisolve.Pattern, trisolve.TriangularSolver, trisolve.ilu0])
@pytest.mark.versions
def test_a_compiled_module_takes_a_new_owner_on_each_call_with_few_graphs(compiled, build, growth):
    layer, graphs = Layer(), []
    function = compiled(layer, backend=lambda graph, _: graphs.append(graph) or graph)
    for call in range(12):
        A = patterns.counting(n := 3 + growth * call) / 2**call
        layer.owner = build(A)
        x = function(torch.tensor(A.data), torch.ones(n, dtype=torch.float64))
        assert x.tolist() == [2**call * row for row in range(1, n + 1)]
    assert len(graphs) <= 3


def test_a_compiled_call_refuses_operands_of_other_sizes(compiled):
    P, T = trisolve.Pattern(SMALL), trisolve.TriangularSolver(SMALL)
    for function, owner, *shapes in (solve, P, 3, 3), (solve, P, (), 2), (apply, T, 3):
        with pytest.raises(ValueError, match=r"has (2 rows|3 entries)"):
            compiled(function, fullgraph=False)(owner, *map(torch.ones, shapes))


class Branching(Layer):
    def forward(self, values, b):
        return torch.cond(b.sum() > 0, lambda b: apply(self.owner, b), torch.clone, (b,))


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("kind", "build"), [(Layer, trisolve.Pattern), (Branching, trisolve.TriangularSolver)]
)
@pytest.mark.versions
def test_an_exported_module_runs_in_this_process(kind, build, strict):
    layer, operands = kind(), (torch.tensor(SMALL.data), torch.tensor([2.0, 5]).double())
    layer.owner = build(SMALL)
    assert torch.export.export(layer, operands, strict=strict).module()(*operands).tolist() == [
        1,
        1,
    ]


def test_a_graph_holds_its_pattern_and_tensors_no_longer_than_it_lives():
    P, values = trisolve.Pattern(SMALL), torch.tensor(SMALL.data, requires_grad=True)
    x, pattern = solve(P, values, torch.ones(2)), weakref.ref(P)
    result = weakref.ref(x)
    del P
    x.sum().backward()
    del x
    assert (pattern(), result()) == (None, None)
