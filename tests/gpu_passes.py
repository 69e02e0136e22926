"""Checks that the GPU's set-up kernels give what the host's steps give, bit for bit."""

from unittest.mock import patch

import numpy as np
import plans
from numpy.testing import assert_array_equal
from oracle import bits

import trisolve
from trisolve._backends.cuda.backend import CudaBackend
from trisolve._backends.cuda.passes import DevicePasses
from trisolve._backends.cuda.plan import CudaPlan
from trisolve._backends.cuda.planner import choose
from trisolve._backends.cuda.planner.encode import lay_out
from trisolve._backends.cuda.planner.graph import plain_graph
from trisolve._backends.cuda.planner.host import HOST_PASSES
from trisolve._data.triangle import triangle_of


def _every_plan(sparsity, transpose, columns, passes):
    """Each candidate, whether or not it would be chosen, and then the same in reverse."""
    plain = plain_graph(sparsity, columns, passes)
    shallow = [choose.shallow(plain, columns)] * (plain.stages <= choose.SHALLOW_LEVELS)
    for candidate in *shallow, *plans.candidates_of(plain, columns):
        yield sparsity, candidate
        yield transpose, choose.reversed_candidate(candidate, transpose)


def _runs(candidate):
    graph = candidate.graph
    return () if candidate.cut.is_shallow else graph.passes.runs(graph, candidate.cells.cell)[1]


@patch.object(choose, "REVERSAL_SLACK", np.inf)
def assert_same_plans(A, columns=1):
    """Returns the names of the tilings that were compared."""
    sparsity, names = triangle_of(A, None, unit=False, check=True).sparsity, set()
    on_host = _every_plan(sparsity, sparsity.transposed()[0], columns, HOST_PASSES)
    with (backend := CudaBackend(None)).active():
        own, passes = sparsity.moved(backend.fetched), DevicePasses(backend.gpu)
        on_gpu = _every_plan(own, backend.transposed(own)[0], columns, passes)
        for (_, expected), (triangle, found) in zip(on_host, on_gpu, strict=True):
            assert (found is None) == (expected is None)
            if found:
                assert (found.tiling, found.estimate) == (expected.tiling, expected.estimate)
                for table, wanted in zip(_runs(found), _runs(expected), strict=True):
                    assert_array_equal(table, wanted, strict=True)
                arrays, sources = lay_out(expected.graph, expected.cut)
                plan = CudaPlan(backend.gpu, triangle, found)
                laid_out = *plan._arrays, plan.sources(triangle)
                for array, wanted in zip(laid_out, (*arrays, sources), strict=True):
                    assert_array_equal(array.get(), wanted, strict=True)
                names.add(found.tiling)
    return names


def assert_same_factors(M, expected):
    assert M.shift == expected.shift
    assert_array_equal(M.perm_c, expected.perm_c)
    for own, other in (M.L, expected.L), (M.U, expected.U):
        assert_array_equal(own.indptr, other.indptr)
        assert_array_equal(own.indices, other.indices)
        assert_array_equal(bits(own.data), bits(other.data), strict=True)


def assert_first_colours(device, A):
    """The multicolour order is that of a greedy colouring, which is done here with sets."""
    graph, colours = (abs(A) + abs(A.T)).tolil().rows, []
    for row, neighbours in enumerate(graph):
        taken = {colours[other] for other in neighbours if other < row}
        colours.append(min({*range(len(taken) + 1)} - taken))
    order = np.argsort(device.build(trisolve.ssor, A, ordering="multicolor").perm_c)
    assert_array_equal(order, np.argsort(colours, kind="stable"))
