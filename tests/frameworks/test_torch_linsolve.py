"""``trisolve.torch.linsolve`` against PyTorch's dense solve and its own checkers."""

import gc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import general
import numpy as np
import patterns
import pytest
import scipy.sparse as sp
import test_torch
from test_torch import TRANSFORMS, N, assert_close, dense_solve, with_gradients

import trisolve

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:Sparse .*:UserWarning")
posing, tensor, compiled = test_torch.posing, test_torch.tensor, test_torch.compiled
captured = test_torch.captured
linsolve, ConvergenceError = trisolve.torch.linsolve, trisolve.ConvergenceError
exactly = partial(linsolve, rtol=1e-15)
REAL, COMPLEX = general.tame(N), general.tame(N, is_complex=True)
FLOW = general.convection(20, 5).tocoo()


def places(A, tensor=torch.tensor):
    return tensor(np.array([A.row, A.col], np.int64))


def listed(A, values, b, *solver, solve=exactly, **keywords):
    return solve((values, places(A).to(values.device)), b, *solver, **keywords)


def by(solver, A, values, b, **keywords):
    return listed(A, values, b, solver, solve=linsolve, **keywords)


def gradients(function, *inputs):
    """x and the gradients of its sum, in NumPy."""
    inputs = [given.detach().requires_grad_() for given in inputs]
    x = function(*inputs)
    return [own.detach().cpu().numpy() for own in (x, *torch.autograd.grad(x.sum(), inputs))]


def test_the_gradient_for_strong_convection_is_that_of_the_dense_solve(tensor):
    b = patterns.numbers(400)
    found = gradients(partial(by, None, FLOW), tensor(FLOW.data), tensor(b))
    general.assert_within(found, general.adjoint(FLOW, b, np.ones(400)), FLOW)


@pytest.mark.parametrize("trans", "NTH")
@pytest.mark.parametrize("A", [REAL, COMPLEX], ids=["real", "complex"])
@pytest.mark.parametrize(
    ("batch", "shape"), [((), (N,)), ((3,), (N,)), ((), (3, N, 2)), ((3, 1), (2, N, 2))]
)
@pytest.mark.versions
def test_x_and_its_gradients_are_those_of_the_dense_solve(tensor, A, trans, batch, shape):
    values = A.data * np.random.default_rng(0).uniform(0.9, 1.1, (*batch, A.nnz))
    inputs = tensor(values), tensor(patterns.numbers(shape, is_complex=A is COMPLEX))
    functions = partial(listed, A, trans=trans), partial(dense_solve, A, trans=trans)
    assert_close(*(with_gradients(function, *inputs) for function in functions))


def compressed(kind, A, values):
    indices = (torch.tensor(array).to(values.device) for array in (A.indptr, A.indices))
    return kind(*indices, values, A.shape)


def coo(A, values):
    return torch.sparse_coo_tensor(places(A).to(values.device), values, A.shape)


FORMS = {
    "CSR": ("csr", partial(compressed, torch.sparse_csr_tensor)),
    "CSC": ("csc", partial(compressed, torch.sparse_csc_tensor)),
    "COO": ("duplicated", coo),
    "coalesced": ("duplicated", lambda A, values: coo(A, values).coalesce()),
    "converted": ("duplicated", lambda A, values: coo(A, values).coalesce().to_sparse_csr()),
    "a sum": ("duplicated", lambda A, values: coo(A, values / 4) + coo(A, 0.75 * values)),
    "dense": ("duplicated", lambda A, values: coo(A, values).to_dense()),
    "lists": ("duplicated", lambda A, values: (values, (A.row.tolist(), A.col.tolist()))),
}


@pytest.mark.parametrize(("form", "A"), [*((form, REAL) for form in FORMS), ("COO", COMPLEX)])
@pytest.mark.versions
def test_a_matrix_in_any_form_passes_the_gradient_to_its_values(tensor, A, form):
    A, build = patterns.LISTINGS[FORMS[form][0]](A.tocsr()), FORMS[form][1]
    inputs = tensor(A.data), tensor(patterns.numbers(N, is_complex=A.dtype.kind == "c"))
    found = with_gradients(lambda values, b: exactly(build(A, values), b), *inputs)
    assert_close(found, with_gradients(partial(dense_solve, A.tocoo(copy=False)), *inputs))


@pytest.mark.parametrize(
    ("form", "asks"),
    [
        *product(["CSR", "COO", "coalesced"], ["leaf", "grad", "hook"]),
        *(("CSC", "grad"), ("COO", "retain_grad")),
    ],
)
@pytest.mark.versions
def test_a_sparse_tensor_gets_its_own_gradient_on_its_pattern(form, asks):
    A, b, seen = patterns.LISTINGS[FORMS[form][0]](REAL.tocsr()), patterns.numbers(N), []
    matrix = FORMS[form][1](A, torch.tensor(A.data, requires_grad=asks != "leaf")).requires_grad_()
    if asks != "grad":
        matrix.register_hook(seen.append) if asks == "hook" else matrix.retain_grad()
    total = exactly(matrix, b).sum()
    if asks == "grad":
        seen += torch.autograd.grad(total, matrix)
    else:
        total.backward()
    x, _, y = general.adjoint(REAL, b, np.ones(N))
    expected = -np.outer(y, x) * (REAL.toarray() != 0)
    assert_close((seen[0] if seen else matrix.grad).to_dense(), torch.tensor(expected))


@pytest.mark.parametrize("form", ["CSR", "CSC", "COO"])
def test_no_gradient_passes_through_a_dense_matrix(form):
    """That would take 8 TB."""
    A = patterns.LISTINGS[form.lower()](2 * sp.eye_array(10**6))
    values = torch.tensor(A.data, requires_grad=True)
    matrix, x, uses = FORMS[form][1](A, values), torch.ones(10**6), 1 if form == "CSC" else 3
    for _ in range(uses):  # PyTorch cannot add gradients in CSC.
        x = 2 * linsolve(matrix, x)
    x.sum().backward(retain_graph=True)
    assert (values.grad == -uses / 2).all()
    (np.inf * x).sum().backward()
    assert values.grad.isnan().all()


@pytest.mark.parametrize("form", ["CSR", "COO"])
@pytest.mark.versions
def test_a_tensor_with_several_uses_and_its_values_each_get_the_whole_gradient(form):
    def loss(solve, values):
        return solve(solve(torch.ones(N).double())).sum() + 3 * values.sum()

    A = patterns.LISTINGS[form.lower()](REAL.tocsr())
    values = torch.tensor(A.data, requires_grad=True)
    expected = torch.autograd.grad(loss(partial(dense_solve, A.tocoo(), values), values), values)
    matrix = FORMS[form][1](A, values)
    total = loss(
        partial(exactly, matrix), (matrix.coalesce() if form == "COO" else matrix).values()
    )
    of_matrix, of_values = torch.autograd.grad(total, (matrix, values))
    assert_close((of_matrix.to_dense()[A.nonzero()], of_values), 2 * expected)


def test_no_sparse_tensor_outlives_its_graph():
    values = torch.tensor((A := REAL.tocsr()).data, requires_grad=True)
    matrix = FORMS["CSR"][1](A, 2 * values)
    reference = test_torch.StorageWeakRef(matrix.values().untyped_storage())
    exactly(matrix, torch.ones(N)).sum().backward(retain_graph=True)
    del matrix
    assert reference.expired()


@pytest.mark.parametrize("form", ["CSR", "CSC", "COO"])
def test_the_values_that_a_sparse_tensor_shares_may_change_before_the_backward_pass(form):
    A = patterns.LISTINGS[form.lower()](REAL.tocsr())
    values, b = torch.tensor(A.data), torch.ones(N).double().requires_grad_()
    x = exactly(FORMS[form][1](A, values), b)
    values *= 2
    x.sum().backward()
    assert_close(b.grad, torch.tensor(general.adjoint(REAL, np.ones(N), np.ones(N))[2]))


@pytest.mark.parametrize("form", ["CSR", "COO", "coalesced", "converted", "a sum", "leaf CSR"])
@pytest.mark.versions
def test_a_second_derivative_that_pytorch_would_cut_short_is_refused(form):
    A = REAL.tocsr() if "CSR" in form else REAL
    leaf = torch.tensor(A.data, requires_grad=True)
    matrix = FORMS[form.removeprefix("leaf ")][1](A, leaf)
    if "leaf" in form:
        matrix = leaf = matrix.detach().requires_grad_()
    with pytest.raises(TypeError, match="differentiate twice"):
        torch.autograd.grad(exactly(matrix, torch.ones(N)).sum(), leaf, create_graph=True)


@pytest.mark.versions
def test_torch_func_takes_one_derivative_through_coo_and_refuses_two():
    def loss(solve, values):
        return solve(values, torch.ones(N).double()).sum()

    own = partial(loss, lambda values, b: exactly(coo(REAL, values), b))
    values, grad = torch.tensor(REAL.data), torch.func.grad
    assert_close(grad(own)(values), grad(partial(loss, partial(dense_solve, REAL)))(values))
    with pytest.raises(TypeError, match="differentiate twice"):
        grad(lambda values: grad(own)(values).sum())(values)


CONSTANTS = {
    "CSR": lambda dense: dense.to_sparse_csr(),
    "COO": lambda dense: coo(REAL, torch.tensor(REAL.data)),
    "BSR": lambda dense: dense.to_sparse_bsr((2, 2)),
    "SciPy": lambda dense: REAL,
    "NumPy": lambda dense: dense.numpy(),
}


@pytest.mark.parametrize("form", CONSTANTS)
@pytest.mark.parametrize("transform", [torch.func.jacfwd, torch.func.jacrev, torch.func.hessian])
@pytest.mark.versions
def test_every_transform_in_b_takes_a_constant_matrix_of_any_kind(form, transform):
    dense, b = torch.tensor(REAL.toarray()), torch.tensor(patterns.numbers(N))
    solves = partial(exactly, CONSTANTS[form](dense)), torch.linalg.inv(dense).matmul
    assert_close(*(transform(lambda b, solve=solve: solve(b * b))(b) for solve in solves))


@pytest.mark.parametrize(("A", "trans"), [(REAL, "N"), (COMPLEX, "T"), (COMPLEX, "H")])
def test_gradcheck_passes_in_both_modes_and_to_second_order(device, tensor, A, trans):
    b = patterns.numbers((N, 2), is_complex=A is COMPLEX)
    inputs = tensor(A.data, requires_grad=True), tensor(b, requires_grad=True)
    check = partial(listed, A, trans=trans), inputs
    options = {"fast_mode": True, "check_batched_grad": device.kind != "emulated"}
    assert torch.autograd.gradcheck(*check, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(*check, check_fwd_over_rev=True, **options)


def nonlinear(solve):
    values, b = torch.tensor(REAL.data), torch.tensor(patterns.numbers(N))
    return lambda t: solve(values + t[0] * t[1] * values**2 / 99, b * t[0] + t[1] ** 2)


def solves(has_solver, **keywords):
    """Ours and the dense one."""
    indices, solver = places(REAL), trisolve.LinearSolver(REAL, rtol=1e-15) if has_solver else None
    keywords |= {} if has_solver else {"rtol": 1e-15}
    return lambda v, b: linsolve((v, indices), b, solver, **keywords), partial(dense_solve, REAL)


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("has_solver", [False, True])
@pytest.mark.versions
def test_a_transform_gives_what_it_does_for_the_dense_solve(name, has_solver):
    functions = map(nonlinear, solves(has_solver, x0=torch.ones(N)))
    for step in TRANSFORMS[name]:
        functions = [*map(step, functions)]
    assert_close(*(function(torch.tensor([0.3, 0.7]).double()) for function in functions))


@pytest.mark.parametrize("axes", [(None, 1, None), (1, None, None), (1, 1, 1), (None, None, 1)])
@pytest.mark.versions
def test_the_values_b_and_the_guess_can_each_be_mapped(axes):
    arrays = REAL.data[:, None] * np.arange(1, 6), patterns.numbers((N, 5)), np.ones((N, 5))
    inputs = [torch.tensor(a if axis else a[:, 0]) for a, axis in zip(arrays, axes, strict=True)]
    functions = (
        lambda values, b, x0: listed(REAL, values, b, x0=x0),
        lambda values, b, x0: dense_solve(REAL, values, b) + 0 * x0,
    )
    mapped = (partial(lambda f, *own: torch.vmap(f, axes)(*own, inputs[2]), f) for f in functions)
    assert_close(*(with_gradients(function, *inputs[:2]) for function in mapped))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("way", ["solver", "alone", "M"])
@pytest.mark.versions
def test_a_whole_compiled_graph_has_the_gradients_and_one_m(compiled, monkeypatch, backend, way):
    own, dense = solves(way == "solver", **({"M": trisolve.ilu0(REAL)} if way == "M" else {}))
    function, builds = compiled(own, backend=backend), general.Builds(monkeypatch)
    for scale in 1, 2:
        inputs = torch.tensor(scale * REAL.data), torch.tensor(patterns.numbers(N))
        assert_close(with_gradients(function, *inputs), with_gradients(dense, *inputs))
    assert len(builds.solvers) == 2 * (way != "solver")


def test_one_compiled_function_serves_any_solver_pattern_and_tolerance(compiled):
    def both(A, b, solver, rtol):
        return linsolve(A, b, solver), linsolve(A, b, rtol=rtol)

    function = compiled(both)
    for n in range(6, 8 + torch._dynamo.config.recompile_limit):
        A, b, solver = general.tame(n), torch.ones(n).double(), trisolve.LinearSolver(np.eye(n))
        for x in function((torch.tensor(A.data), places(A)), b, solver, [1e-8, 1e-9][n % 2]):
            general.assert_solves(A, x.numpy(), b.numpy())


@pytest.mark.parametrize("form", ["CSR", "COO"])
@pytest.mark.versions
def test_a_sparse_tensor_only_breaks_the_graph(compiled, form):
    A, build = patterns.LISTINGS[form.lower()](REAL.tocsr()), FORMS[form][1]
    function = compiled(lambda values, b: 2 * exactly(build(A, values), b / 2), fullgraph=False)
    inputs = torch.tensor(A.data), torch.tensor(patterns.numbers(N))
    expected = with_gradients(partial(dense_solve, A.tocoo()), *inputs)
    assert_close(with_gradients(function, *inputs), expected)


@pytest.mark.parametrize("has_solver", [False, True])
def test_the_backward_pass_builds_no_m_of_its_own(tensor, monkeypatch, has_solver):
    builds = general.Builds(monkeypatch)
    solver = trisolve.LinearSolver(FLOW) if has_solver else None
    gradients(partial(by, solver, FLOW), tensor(FLOW.data), tensor(np.ones(400)))
    assert len(builds.solvers) == 1
    assert [bool(recipes) for recipes in builds.recipes] == [True, False]


def test_a_backward_pass_is_right_after_the_solver_has_moved_on(tensor):
    """To other values, another pattern, and another dtype; and after its name is gone."""
    solver, b = trisolve.LinearSolver(FLOW), patterns.numbers(400)
    matrices = FLOW, (3 * FLOW).T.tocoo(), general.tame(400)
    inputs = [[tensor(a, requires_grad=True) for a in (A.data, b)] for A in matrices]
    results = [by(solver, A, *own) for A, own in zip(matrices, inputs, strict=True)]
    solver.update(1j * FLOW)
    del solver
    gc.collect()
    for A, own, x in zip(matrices, inputs, results, strict=True):
        found = (array.detach().cpu() for array in (x, *torch.autograd.grad(x.sum(), own)))
        general.assert_within(found, general.adjoint(A, b, np.ones(400)), A)


def test_positions_that_change_in_place_are_noticed_and_spoil_no_gradient(tensor):
    solver, indices, b = trisolve.LinearSolver(REAL), places(REAL, tensor), patterns.numbers(N)
    inputs, results = [tensor(a, requires_grad=True) for a in (REAL.data, b)], []
    for A in REAL, REAL.T:
        indices.copy_(places(A))
        results.append(linsolve((inputs[0], indices), inputs[1], solver))
    for A, x in zip((REAL, REAL.T), results, strict=True):
        found = (array.detach().cpu() for array in (x, *torch.autograd.grad(x.sum(), inputs)))
        general.assert_within(found, general.adjoint(A, b, np.ones(N)), A)


@pytest.mark.parametrize("transform", [partial, lambda f: lambda b: torch.vmap(f)(b[None])[0]])
def test_a_solver_that_is_given_as_m_is_only_a_preconditioner(transform):
    M, b = trisolve.LinearSolver(2 * FLOW, rtol=1e-2), patterns.numbers(400)
    x = transform(partial(listed, FLOW, torch.tensor(FLOW.data), M=M, rtol=1e-12))(torch.tensor(b))
    general.assert_solves(FLOW, x.numpy(), b, 1e-12)
    general.assert_solves(2 * FLOW, M @ b, b, 1e-2)


def test_conjugate_views_are_read_with_any_m():
    values, b = torch.tensor(COMPLEX.data).conj(), torch.ones(N, dtype=torch.cdouble).conj()
    assert_close(listed(COMPLEX, values, b, M=np.eye(N)), dense_solve(COMPLEX, values, b))


def test_threads_may_share_a_solver():
    def step(scale):
        found = gradients(partial(by, solver, FLOW), *map(torch.tensor, (scale * FLOW.data, b)))
        general.assert_within(found, general.adjoint(scale * FLOW, b, np.ones(400)), FLOW)

    solver, b = trisolve.LinearSolver(FLOW), patterns.numbers(400)
    with ThreadPoolExecutor(4) as pool:
        [*pool.map(step, range(1, 13))]


def test_a_guess_serves_the_forward_solve_alone_and_gets_no_gradient(tensor, monkeypatch):
    solver, values, b = trisolve.LinearSolver(FLOW), tensor(FLOW.data), tensor(np.ones(400))
    x0 = by(solver, FLOW, values, b.requires_grad_()).detach().requires_grad_()
    builds, x = general.Builds(monkeypatch), by(solver, FLOW, values, b, x0=x0)
    assert solver.report.steps == 0
    x.sum().backward()
    assert (builds.guesses, x0.grad) == ([True, False], None)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_failure_raises_in_either_pass(compiled, compiles):
    A = general.floating(5).tocoo()
    indices, b = places(A), torch.arange(-12.0, 13).double().requires_grad_()
    function = (compiled if compiles else partial)(lambda v, b: linsolve((v, indices), b))
    with pytest.raises(ConvergenceError, match=r"^no solution") as caught:
        function(torch.tensor(A.data), b + 1)
    assert caught.value.report.reason == "singular"
    with pytest.raises(ConvergenceError, match=r"^in the solve for a derivative.* no solution"):
        function(torch.tensor(A.data), b).sum().backward()
    x = function(torch.tensor(A.data), b)
    (x[0] - x[1]).backward()  # No constant that is added to x changes this.
    general.assert_solves(A, b.grad.numpy(), np.r_[1.0, -1, np.zeros(23)])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_gradient_that_vanishes_or_overflows_is_no_failure(tensor, dtype):
    """As after many steps of a decay, or when a scaler of the loss tries too large a factor."""
    A, b = REAL.astype(dtype), tensor(np.ones((N, 6), dtype), requires_grad=True)
    info, expected = np.finfo(dtype), np.linalg.solve(A.toarray().T.astype(float), np.ones(N))
    sizes = np.array([1, 0, 64 * info.smallest_subnormal, info.max / 8, np.inf, np.nan], dtype)
    by(None, A, tensor(A.data), b).backward(tensor(np.ones((N, 1), dtype) * sizes))
    found, rtol = b.grad.cpu().numpy(), 8 * N * (1e-5 if dtype is np.float32 else 1e-8)
    np.testing.assert_allclose(
        found[:, :4], np.outer(expected, sizes[:4]), rtol, info.smallest_subnormal
    )
    assert np.isnan(found[:, 4:]).all()


@pytest.mark.parametrize("form", ["tuple", "COO", "CSR"])
@pytest.mark.parametrize("index", [-1, 2])
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_an_index_out_of_range_is_refused(form, index, needs_gradient):
    values = torch.ones(3, requires_grad=needs_gradient)
    indices = torch.tensor([[0, 1, 1], [0, 1, index]])
    build = {
        "tuple": lambda: (values, indices),
        "COO": lambda: torch.sparse_coo_tensor(indices, values, (2, 2), check_invariants=False),
        "CSR": lambda: torch.sparse_csr_tensor(
            torch.tensor([0, 1, 3]), indices[1], values, (2, 2), check_invariants=False
        ),
    }
    with pytest.raises(ValueError, match="not a valid sparse matrix"):
        linsolve(build[form](), torch.ones(2))


@pytest.mark.parametrize(
    ("values", "b", "result"),
    [
        (torch.half, torch.half, torch.half),
        (torch.bfloat16, torch.bfloat16, torch.bfloat16),
        (torch.float32, torch.float64, torch.float64),
        (torch.int64, torch.int32, torch.float32),
        (torch.float64, torch.cfloat, torch.cdouble),
    ],
)
def test_dtypes_promote_as_in_pytorch(tensor, values, b, result):
    A = tensor([4, 1, 2, 3]).to(values), tensor([[0, 0, 1, 1], [0, 1, 0, 1]])
    x = linsolve(A, tensor([6, 8]).to(b))
    rtol = max(torch.finfo(result).eps, 3 * (1e-8 if torch.finfo(result).bits == 64 else 1e-5))
    torch.testing.assert_close(x, tensor([1, 2]).to(result), rtol=rtol, atol=0)


@pytest.mark.parametrize(("batch", "shape"), [((), (N, 0)), ((0,), (N,))])
def test_an_empty_b_or_batch_has_zero_gradients(tensor, batch, shape):
    inputs = tensor(np.ones((*batch, REAL.nnz))), tensor(np.ones(shape))
    x, values, b = gradients(partial(listed, REAL), *inputs)
    assert (x.shape, values.shape) == ((*batch, *shape), (*batch, REAL.nnz))
    assert not (values.any() or b.any())


@pytest.mark.slow
@pytest.mark.parametrize("way", ["solver", "alone", "compiled"])
def test_a_thousand_steps_leak_nothing_and_a_solver_goes_with_its_graph(compiled, monkeypatch, way):
    def step(at):
        values.grad = None
        function(values * (1 + at / 1000), b).sum().backward()

    function, b = solves(way == "solver")[0], torch.ones(N).double()
    function = compiled(function) if way == "compiled" else function
    values = torch.tensor(REAL.data, requires_grad=True)
    step(0)
    gc.disable()
    try:
        assert general.growth(step) < 16  # The size of the least object.
        builds = general.Builds(monkeypatch)
        step(0)
        assert [solver() for solver in builds.solvers] == [None] * (way != "solver")
    finally:
        gc.enable()


def test_a_training_step_moves_no_array_between_the_gpu_and_the_host(emulated, posing):
    A = general.tame(3000)
    solver, b = trisolve.LinearSolver(A, device="cuda:1"), patterns.numbers(3000)
    for scale in 1, 2:
        before = emulated.emulator.transferred
        emulated.emulator.reset()
        x, _, y = gradients(partial(by, solver, A), *map(torch.tensor, (scale * A.data, b)))
    assert emulated.emulator.transferred - before < 3000 * 4
    general.assert_solves(2 * A, x, b)
    general.assert_solves(2 * A.T, y, np.ones(3000))


def test_a_capture_refuses_it(captured, cuda):
    device = "cuda" if cuda.kind == "gpu" else "cpu"
    A = torch.tensor(REAL.data, device=device), places(REAL).to(device)
    b, solver = torch.ones(N, device=device).double(), trisolve.LinearSolver(REAL)
    with pytest.raises(RuntimeError, match="during CUDA graph capture"):
        captured(lambda: linsolve(A, b, solver))
