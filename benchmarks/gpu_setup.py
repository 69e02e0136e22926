"""What a set-up on a GPU costs the host, counted on the emulated device. It measures no GPU.

The host's time is taken while the device does nothing, and answers from a recording. It includes
CuPy's own time, and the emulated runtime's Python. A launch is a kernel, a sort, a memset or a copy
within the device. cudaMalloc counts the allocations outside CuPy's pool. The peak is all that the
call takes from the driver: its result, and what an empty pool grows to. The traffic is the 32-byte
sectors that each kernel reads, and those that it writes. For CuPy's operations, the levels, the
colours, the factorisation and the solves it is the bytes of their arrays, once.
"""

import gc
import os
import subprocess
import sys
from collections import Counter
from functools import partial
from tempfile import TemporaryDirectory
from unittest.mock import patch

import cases
import numpy as np
import report
from isolation import emulate

import trisolve
from trisolve._backends.boxes import find_space
from trisolve._backends.cuda.runtime import Gpu
from trisolve._backends.cuda.source import KernelSpec
from trisolve._data.sparsity import Sparsity
from trisolve.kernels.cpu.symbolic import colour

TRANSFERS = "upload", "download"


def _trace(indptr, indices, n, lower, second, third, coordinates, ticket):
    space = find_space(Sparsity(indptr, indices, bool(lower)), [second, third])
    coordinates[:] = np.concatenate(space.coordinates)


def _colour(indptr, indices, n, colours, ticket):
    colour(indptr, indices, colours, np.full(n + 1, -1, np.int32))


def _factorise(*arguments):
    named = dict(zip(KernelSpec("incomplete").parameters("factorise"), arguments, strict=True))
    named["l_result"][:] = named["u_result"][:] = 1
    if named["flip"] is None:  # A's diagonal stands for the pivots, which set a probe's units.
        diagonal = named["u_indptr"][:-1]
        named["u_result"][named["u_slots"][diagonal]] = named["values"][
            named["u_sources"][diagonal]
        ]


def _square_errors(x, dtype, n, z, squares):
    squares[:] = 0


# The sync-free kernels would take minutes to emulate. No count depends on the rest of their
# results, as long as the factors are stable.
SHORTCUTS = {"trace": _trace, "colour": _colour, "factorise": _factorise}
SHORTCUTS |= {"square_errors": _square_errors} | dict.fromkeys(
    ("planned_float64_float64", "planned_float64_float64_shallow"), lambda *_: None
)
KEYWORDS = {"modified": 0.99}, {"ordering": "multicolor"}


def counted(machine, call, matrix):
    """The call's result, and its figures. Bytes are shares of those of the SciPy matrix."""
    import cupy

    gc.collect()
    pool = cupy.cuda.MemoryPool()  # An empty one, so that the peak has all that it takes.
    machine.reset()
    machine.peak, machine.traffic, held, before = 0, 0, machine.allocated, machine.transferred
    lasting = patch.object(Gpu, "_memory", autospec=True, side_effect=Gpu._memory)
    with machine.recording() as tape, cupy.cuda.using_allocator(pool.malloc), lasting as allocate:
        result = call()
    pool.free_all_blocks()
    moved, peak = machine.transferred - before, max(machine.peak - held, 0)
    traffic = machine.traffic
    done = Counter(what for what, _ in machine.log)
    size = cases.csr_bytes(matrix, matrix.data.itemsize)
    waits = done.pop("synchronize", 0)

    def replayed():
        with machine.replaying(tape):
            return report.timed(call)[0]

    return result, {
        "bytes moved": moved,
        "over A's, %": 100 * moved / size,
        "launches": sum(count for what, count in done.items() if what not in TRANSFERS),
        "waits": waits,
        "traffic / A's": traffic / size,
        "cudaMalloc": sum(call.args[1] > 0 for call in allocate.call_args_list),
        "host ms": 1000 * float(np.median([replayed() for _ in range(7)])),
        "peak memory / A's": peak / size,
        "held / A's": result.info["device_bytes"] / size,
    }


def first_update(built, given):
    built._updater.known = built._updater.probe = None
    return built.with_values(given)


def calls(machine, whole, keywords=()):
    """(name, figures) for each call on a matrix."""
    import cupyx.scipy.sparse
    import scipy.sparse as sp

    def of(call, matrix, *before):
        given = cupyx.scipy.sparse.csr_matrix(matrix)
        call(*before, given)  # It compiles.
        return counted(machine, partial(call, *before, given), matrix)

    yield "TriangularSolver", of(trisolve.TriangularSolver, cases.tidy(sp.tril(whole)))[1]
    name = "ic" if abs(whole - whole.T).max() == 0 else "ilu"
    built, figures = of(build := getattr(trisolve, name), whole)
    yield f"{name}0", figures
    yield "with_values", of(built.with_values, whole)[1]
    yield "first with_values", of(first_update, whole, built)[1]
    del built
    for own in keywords:
        yield f"{name}, {next(iter(own))}", of(partial(build, **own), whole)[1]


FIRST_IC0 = """
import cases, isolation, report, trisolve
isolation.emulate()
import cupyx.scipy.sparse
A = cupyx.scipy.sparse.csr_matrix(cases.poisson(14, 3))
print(report.timed(lambda: trisolve.ic0(A))[0] - report.timed(lambda: trisolve.ic0(A))[0])
"""


def seconds_to_compile():
    """What a first ``ic0`` takes longer than a second, with the caches of CuPy and Numba empty."""
    with TemporaryDirectory() as folder:
        caches = dict.fromkeys(("CUPY_CACHE_DIR", "NUMBA_CACHE_DIR"), folder)
        settings = os.environ | caches | {"PYTHONPATH": os.pathsep.join(sys.path)}
        return float(subprocess.check_output([sys.executable, "-c", FIRST_IC0], env=settings))


def main(arguments=None):
    parser = report.parser(__doc__)
    parser.add_argument("--only", default="", help="take the cases whose name contains this")
    args = parser.parse_args(arguments)
    machine, rows = emulate(), []
    for name in (*cases.jobs(), *cases.matrix_files(args.matrices)):
        if args.only in name and (whole := cases.whole(name, args.matrices, args.toy)) is not None:
            with machine.with_shortcuts(**SHORTCUTS):
                found = [*calls(machine, whole, KEYWORDS if name in cases.jobs() else ())]
            rows += (
                {"case": name.removeprefix(cases.JOB), "call": call, **own} for call, own in found
            )
    command = f"python benchmarks/gpu_setup.py{report.option(args)}"
    text = f"`{command}` on {report.machine()}.\n\n{__doc__}\n{report.table(rows)}"
    seconds = np.median([seconds_to_compile() for _ in range(1 if args.toy else 5)])
    text += f"\nThe first `ic0` on a machine compiles for {seconds:.1f} seconds.\n"
    report.save(args.out, "gpu_setup.md", text)
    print(text)


if __name__ == "__main__":
    main()
