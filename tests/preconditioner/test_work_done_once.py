"""A set-up transposes and tiles once, and what it derives from L's plan solves as well."""

import pickle
from collections import Counter
from functools import partial

import cases
import patterns
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from oracle import assert_stable

import trisolve
from trisolve._backends.cpu.backend import CpuBackend
from trisolve._backends.cpu.ops import HostOps
from trisolve._backends.cuda.backend import CudaBackend
from trisolve._backends.cuda.ops import DeviceOps

A, b = cases.poisson(14, 3), patterns.numbers(14**3)
# It has as many entries below the diagonal as above, in other places.
SKEWED = cases.tidy(A + sp.coo_array(([0.1, 0.1], ([5, 900], [700, 9])), A.shape))


@pytest.fixture
def steps(monkeypatch):
    """How often a triangle has been tiled, planned and transposed."""
    counts = Counter()

    def watch(owner, name, kind=lambda method: method):
        own = getattr(owner, name)
        monkeypatch.setattr(owner, name, kind(lambda *a: (counts.update([name]), own(*a))[1]))

    for backend in CpuBackend, CudaBackend:
        watch(backend, "tile")
        watch(backend, "plan")
    for ops in HostOps, DeviceOps:
        watch(ops, "transposed", staticmethod)
    return counts


@pytest.mark.parametrize(
    ("build", "matrix"),
    [
        (trisolve.ic0, A),
        (partial(trisolve.ic0, storage="float16"), A),
        (partial(trisolve.ic, fill=1, ordering="rcm"), A),
        (trisolve.from_factors, cases.tidy(sp.tril(A))),
    ],
    ids=["ic0", "rounded", "fill", "given"],
)
def test_l_is_tiled_once_and_transposed_once(device, build, matrix, steps):
    M = build(device.matrix(matrix))
    device.apply(M, b, "T")
    assert steps == {"tile": 1, "plan": 2, "transposed": 1}


@pytest.mark.parametrize("build", [trisolve.ilu0, trisolve.ssor])
def test_a_u_that_mirrors_l_takes_its_tiling_and_each_serves_the_others_transpose(
    device, build, steps
):
    M = build(device.matrix(A + sp.triu(A, 1) / 3))
    x = device.apply(M, b, "T")
    assert (steps["tile"], steps["plan"]) == (1, 2)
    first, second = M.split()
    assert_stable(M.U.T.tocsr(), device.apply(second, b, "T"), b)
    assert_stable(M.L.T.tocsr(), device.apply(first, b, "T"), b)
    assert_array_equal(device.apply(pickle.loads(pickle.dumps(M)), b, "T"), x)


def test_a_u_with_as_many_entries_in_other_places_gets_its_own_tiling(device, steps):
    M = trisolve.ilu0(device.matrix(SKEWED))
    assert (M.L.nnz, steps["tile"]) == (M.U.nnz, 2)
    first, second = M.split()
    assert_stable(M.U, device.apply(second, b), b)
    assert_stable(M.L.T.tocsr(), device.apply(first, b, "T"), b)


def test_a_dense_row_of_the_transpose_gets_a_plan_of_its_own_on_a_gpu(cuda, steps):
    L = cases.tidy(sp.tril(patterns.arrow(3000, 0)))
    M = trisolve.from_factors(cuda.matrix(L))
    assert (M.info["L"]["tiling"], steps["tile"]) == ("shallow", 2)
    assert_stable(L.T.tocsr(), cuda.apply(M.split()[1], rhs := patterns.numbers(3000)), rhs)
