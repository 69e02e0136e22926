"""An ordering gives the factors of the permuted matrix, and an operator in the caller's order."""

import pickle
from functools import partial

import cases
import growing
import numpy as np
import patterns
import pytest
import scipy.sparse as sp
from krylov import steps
from numpy.linalg import LinAlgError
from numpy.testing import assert_array_equal
from oracle import FORMATS, flipped, normwise_error, roundoff
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import splu

import trisolve
from trisolve._factor import orderings

N = 90
SHUFFLE = np.random.default_rng(5).permutation(N)
ORDERINGS = {"rcm": "rcm", "amd": "amd", "multicolor": "multicolor", "blocks": "blocks"}
ORDERINGS["given"] = SHUFFLE
BUILDERS = {
    "ic": partial(trisolve.ic, fill=1),
    "ilu": partial(trisolve.ilu, fill=2, modified=0.5),
    "ssor": partial(trisolve.ssor, omega=1.2),
}


def system(name, is_complex=False):
    return patterns.system(N, name == "ic", is_complex)


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("ordering", ORDERINGS)
@pytest.mark.parametrize("name", BUILDERS)
def test_an_ordering_wraps_the_method(device, name, ordering, is_complex):
    A = system(name, is_complex)
    M = device.build(BUILDERS[name], A, ordering=ORDERINGS[ordering])
    assert_array_equal(M.perm_r, M.perm_c)
    order = np.argsort(M.perm_c)
    inner = device.build(BUILDERS[name], A[order][:, order])
    assert (M.L != inner.L).nnz == (M.U != inner.U).nnz == 0
    for trans, b in zip("NTH", map(patterns.numbers, (N, (N, 2), (N, 5))), strict=True):
        assert_array_equal(device.apply(M, b, trans)[order], device.apply(inner, b[order], trans))


@pytest.mark.parametrize("precision", FORMATS[1:])
@pytest.mark.parametrize("name", ["ic", "ilu"])
def test_scales_follow_their_rows(device, name, precision):
    units = sp.diags_array(2.0 ** np.linspace(40, 46, N))
    A, b = sp.csr_array(units @ system(name) @ units), patterns.numbers(N)
    build = partial(device.build, BUILDERS[name], precision=precision)
    M, inner = build(A, ordering=SHUFFLE), build(A[SHUFFLE][:, SHUFFLE])
    for trans in "NT":
        expected = device.apply(inner, b[SHUFFLE], trans)
        assert np.isfinite(expected).all()
        assert_array_equal(device.apply(M, b, trans)[SHUFFLE], expected)


@pytest.mark.parametrize("trans", "NTH")
@pytest.mark.parametrize("hermitian", [True, False])
def test_given_factors_of_a_permuted_matrix_invert_the_matrix(device, hermitian, trans):
    A, b = patterns.system(N, hermitian, is_complex=True), patterns.numbers(N)
    exact = (trisolve.ic if hermitian else trisolve.ilu)(A[SHUFFLE][:, SHUFFLE], N)
    factors = [exact.L] if hermitian else [exact.L, exact.U]
    M = device.build(trisolve.from_factors, *factors, perm=device.array(SHUFFLE))
    assert_array_equal(M.perm_r[SHUFFLE], np.arange(N))
    for each in M, trisolve.from_superlu(M, device=device.name), pickle.loads(pickle.dumps(M)):
        x = device.apply(each, b, trans)
        assert normwise_error(flipped(A, trans), x, b) <= N * roundoff(float)


@pytest.mark.parametrize("hub", [False, True])
def test_rcm_is_scipys_on_the_symmetrised_pattern(hub):
    A = patterns.system(600, hermitian=False) + hub * patterns.arrow(600, 11)
    A.eliminate_zeros()
    graph = sp.csr_array(abs(A) + abs(A.T)).sorted_indices()
    expected = reverse_cuthill_mckee(graph, symmetric_mode=True)
    assert_array_equal(np.argsort(trisolve.ilu(A, ordering="rcm").perm_c), expected)


def test_rcm_copes_with_a_hub_whose_neighbours_differ():
    """SciPy's own would take a quarter of an hour."""
    n = 1_500_000
    pairs = sp.eye_array(n // 2, k=1) * 0.1
    A = patterns.arrow(n, 0) + sp.block_diag([pairs + pairs.T, sp.csr_array((n // 2, n // 2))])
    assert trisolve.ic(A, ordering="rcm").perm_c[0] == n - 2


def fill_in(A, order):
    """The entries of the exact Cholesky factor of its pattern, by SuperLU's count."""
    graph = sp.csr_array(abs(A) + abs(A.T))[order][:, order]
    dominant = sp.csc_array(sp.diags_array(2 * graph.sum(axis=1)) - graph)
    return splu(dominant, "NATURAL", diag_pivot_thresh=0, relax=1).L.nnz


@pytest.mark.parametrize("pattern", patterns.PATTERNS)
def test_amd_leaves_about_as_little_fill_as_superlus_minimum_degree(pattern):
    """Both are greedy, and their ways to break ties differ by up to a quarter."""
    lower = patterns.scrambled(abs(patterns.triangle(pattern, 1500)))[0]
    A = sp.csc_array(lower + lower.T)
    theirs = splu(A, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}).perm_c
    own = np.argsort(trisolve.ssor(lower, ordering="amd").perm_c)
    assert fill_in(A, own) <= 1.25 * fill_in(A, np.argsort(theirs))


@pytest.mark.parametrize("name", growing.GRAPHS)
def test_long_lists_that_rest_cost_little_fill(name, monkeypatch):
    """Another way to break ties changes the fill as much."""
    A = growing.GRAPHS[name](3000)
    resting = fill_in(A, np.argsort(trisolve.ssor(A, ordering="amd").perm_c))
    monkeypatch.setattr(orderings, "_LONG_LIST", A.shape[0])
    assert resting <= 1.05 * fill_in(A, np.argsort(trisolve.ssor(A, ordering="amd").perm_c))


@pytest.mark.parametrize(
    "settings",
    [{"_LONG_LIST": 0, "_LONG_RATIO": 0}, {"AMD_WORK_RATIO": 10, "AMD_WORK_FLOOR": 0}],
    ids=["all lists rest", "the work ends early"],
)
def test_amd_gives_a_permutation_however_it_saves_work(seed, settings, monkeypatch):
    for name, value in settings.items():
        monkeypatch.setattr(orderings, name, value)
    rng = np.random.default_rng(seed)
    twins = np.ones((rng.integers(1, 4),) * 2)
    A = sp.kron(growing.with_hubs(400, rng.integers(17, 150), rng.integers(1, 60), seed), twins)
    M = trisolve.ssor(A, ordering="amd")
    assert_array_equal(np.sort(M.perm_c), np.arange(A.shape[0]))


def test_amd_gives_a_tree_with_hubs_no_fill():
    A = patterns.scrambled(growing.scale_free(20_000, 1))[0]
    assert trisolve.ic(A, drop=0, ordering="amd").L.nnz == sp.tril(A).nnz


def test_amd_orders_any_graph_and_gives_a_forest_no_fill(seed):
    rng = np.random.default_rng(seed)
    n = rng.integers(1, 300)
    twins = np.ones((rng.integers(1, 4),) * 2)
    A = sp.kron(sp.random_array((n, n), density=rng.random() ** 4, rng=rng), twins, "csr")
    M = trisolve.ssor(A + A.shape[0] * sp.eye_array(A.shape[0]), ordering="amd")
    assert_array_equal(np.sort(M.perm_c), np.arange(A.shape[0]))
    rows = np.flatnonzero(rng.random(n) < 0.9)
    parents = (rng.random(len(rows)) * rows).astype(int)
    forest = sp.coo_array((0 * rows + 0.1, (rows, parents)), (n, n))
    A = patterns.scrambled(forest + forest.T + n * sp.eye_array(n))[0]
    assert trisolve.ic(A, drop=0, ordering="amd").L.nnz == sp.tril(A).nnz


def test_amd_puts_a_hub_last_without_reading_it_at_each_step():
    n = 1_000_000
    assert trisolve.ssor(patterns.arrow(n, 7), ordering="amd").perm_c[7] == n - 1


def test_a_colouring_leaves_a_level_for_each_colour(cuda):
    grid = cuda.build(trisolve.ic, cases.poisson(12, 2), ordering="multicolor")
    assert grid.info["L"]["levels"] == 2
    A = patterns.system(200, hermitian=False)
    info = cuda.build(trisolve.ilu, A, ordering="multicolor").info
    most = np.diff(sp.csr_array(abs(A) + abs(A.T)).indptr).max()  # No greedy colouring takes more.
    assert max(info[factor]["levels"] for factor in "LU") <= most


@pytest.mark.parametrize(
    "form",
    [list, tuple, np.uint8, np.float64, lambda p: np.repeat(p, 2)[::2], lambda p: p.astype(">i8")],
)
def test_a_permutation_comes_in_any_form_and_is_copied(form):
    given = form(SHUFFLE.copy())
    M = trisolve.ilu(system("ilu"), ordering=given)
    if isinstance(given, np.ndarray):
        given[:] = 0
    M.perm_r[:] = 0
    assert_array_equal(M.perm_r[SHUFFLE], np.arange(N))


@pytest.mark.parametrize(
    ("order", "fault"),
    [
        ([0, 1], r"its shape is \(2,\)"),
        ([[0, 1, 2]], r"its shape is \(1, 3\)"),
        (True, r"its shape is \(\)"),
        ([1, 2, 3], "it holds 3"),
        ([0, 1, -1], "it holds -1"),
        ([0, 1, 2**32 + 2], "it holds 4294967298"),
        ([0, 1, 1.5], "it holds 1.5"),
        ([0, 1, np.nan], "it holds nan"),
        ([0, 2, 2], "it lacks 1"),
        ([True, False, True], "its dtype is bool"),
        (["0", "1", "2"], "its dtype is <U1"),
    ],
)
def test_a_bad_permutation_is_explained(order, fault):
    for build in BUILDERS.values():
        with pytest.raises(ValueError, match=f"^ordering is not a permutation of 0 to 2: {fault}"):
            build(np.eye(3), ordering=order)
    with pytest.raises(ValueError, match=f"^perm is not a permutation of 0 to 2: {fault}"):
        trisolve.from_factors(np.eye(3), perm=order)


@pytest.mark.parametrize("name", BUILDERS)
def test_a_breakdown_names_the_callers_row(name):
    A = np.array([[1.0, 0, 0], [0, 1, 1], [0, 1, name != "ssor"]])
    with pytest.raises(LinAlgError, match="row 2"):
        BUILDERS[name](A, ordering=[1, 2, 0], **({"shift": 0} if name == "ic" else {}))


@pytest.mark.parametrize("ordering", ["rcm", "amd", "multicolor", "blocks", []])
@pytest.mark.parametrize("name", BUILDERS)
def test_an_empty_matrix_can_be_ordered(device, name, ordering):
    M = device.build(BUILDERS[name], empty := sp.csr_array((0, 0)), ordering=ordering)
    assert device.apply(M.with_values(empty), np.ones(0)).shape == M.perm_r.shape == (0,)


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("lower", [True, False])
def test_one_triangle_is_that_of_the_callers_order(lower, is_complex):
    A = system("ic", is_complex)
    half = (sp.tril(A) if lower else sp.triu(A)) + np.nan * sp.eye_array(N, k=5 if lower else -5)
    for ordering in ORDERINGS.values():
        M, whole = (
            trisolve.ic(*a, 2, ordering=ordering, lower=s) for *a, s in [(half, lower), (A, None)]
        )
        assert (M.L != whole.L).nnz == (M.with_values(half).L != whole.L).nnz == 0


@pytest.mark.parametrize(("side", "dimensions"), [(40, 2), (18, 3)])
def test_the_blocks_of_a_grid_are_red_and_black(device, side, dimensions):
    A = cases.poisson(side, dimensions)
    colours = (np.indices([side] * dimensions) // 16).sum(axis=0).ravel() % 2
    M = device.build(trisolve.ssor, A, ordering="blocks")
    assert_array_equal(np.argsort(M.perm_c), np.argsort(colours, kind="stable"))
    assert_array_equal(pickle.loads(pickle.dumps(M)).perm_c, M.perm_c)
    assert "ordering='blocks'" in M.info["recipe"]


def test_without_a_grid_each_row_is_a_block(device):
    A = patterns.counting(50) @ patterns.counting(50).T
    blocks, rows = (device.build(trisolve.ic, A, ordering=o) for o in ("blocks", "multicolor"))
    assert_array_equal(blocks.perm_c, rows.perm_c)


def test_blocks_keep_most_of_what_a_modification_gains():
    """These are design limits."""
    A = cases.poisson(200, 2)
    blocks, natural = (trisolve.ic(A, ordering=o, modified=0.99) for o in ("blocks", None))
    assert steps(A, blocks) < 2 * steps(A, natural)
    assert steps(A, blocks) < steps(A, trisolve.ic(A, ordering="multicolor")) / 2
