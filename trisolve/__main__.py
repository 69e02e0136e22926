"""Print the versions and devices, compile the common kernels, and check solves on each device.

Each solve has a solution in small whole numbers, which each format must find exactly.
"""

import argparse
import logging
import platform
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial, reduce
from importlib import import_module
from time import perf_counter

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import cg

import trisolve

from ._backends.cpu.cores import usable_cores
from ._data.arrays import to_host
from ._krylov.methods import METHODS
from ._types import HostArray, Matrix
from .kernels.cpu.cache import folder

FORMATS = "float64", "float32", "float16", "bfloat16"
SMALL, LARGE = (30, 2), (70, 3)  # A grid's side and dimensions. The first is large enough to plan.
SHALLOW = 2, 2, 512  # So many copies of a grid.


def _system(side: int, dimensions: int, copies: int = 1) -> tuple[sp.csr_array, HostArray]:
    """The lower triangle of a grid, with fours on its diagonal; and a solution."""
    line = sp.diags_array([-1.0], offsets=[-1], shape=(side, side))
    grid = sp.block_diag([reduce(sp.kronsum, [line] * dimensions)] * copies)
    x = np.arange(grid.shape[0]) % 7 + 1.0
    return sp.csr_array(grid + 4 * sp.eye_array(len(x))), x


def _placed(A: sp.csr_array, device: str) -> Matrix:
    """On a GPU as a CuPy matrix, so that its set-up runs there too."""
    if device == "cpu":
        return A
    with import_module("cupy").cuda.Device(int(device.partition(":")[2])):
        return import_module("cupyx.scipy.sparse").csr_matrix(sp.csr_matrix(A))


def _solves(device: str, dtype: str, grid: tuple[int, ...]) -> bool:
    L, x = _system(*grid)
    precision = None if dtype == "float64" else dtype
    solver = trisolve.TriangularSolver(own := _placed(L, device), precision=precision)
    once = trisolve.spsolve_triangular(own, L @ x, precision=precision)
    found = once, solver @ (L @ x), solver.T @ (L.T @ x)
    return all(np.array_equal(to_host(each), x) for each in found)


def _factorises(device: str, builder: Callable[[Matrix], trisolve.Preconditioner]) -> bool:
    """The factors of L L^T have no fill, so even incomplete ones are exact."""
    L, x = _system(*SMALL)
    return np.array_equal(builder(_placed(A := L @ L.T, device)) @ (A @ x), x)


def _preconditions(device: str) -> bool:
    L, x = _system(*SMALL)
    A = sp.csr_array(L + L.T - 4 * sp.eye_array(len(x)))  # cg alone needs over 50 steps.
    return cg(A, A @ x, M=trisolve.preconditioner(_placed(A, device)), maxiter=20)[1] == 0


def _iterates(device: str) -> bool:
    L, x = _system(*SMALL)
    M = trisolve.ilu0(own := _placed(A := sp.csr_array(L + L.T), device))
    found = (trisolve.linsolve(own, A @ x, M, method=method) for method in METHODS)
    return all(np.array_equal(each.round(), x) for each in found)


def _checks(device: str) -> Iterator[tuple[str, Callable[[], bool]]]:
    for dtype in FORMATS:
        yield f"solves in {dtype}", partial(_solves, device, dtype, SMALL)
    for builder in trisolve.ic0, trisolve.ilu0:
        yield builder.__name__, partial(_factorises, device, builder)
    yield "preconditioner, in cg", partial(_preconditions, device)
    yield "linsolve", partial(_iterates, device)
    if device == "cpu":
        yield "solves for threads", partial(_solves, device, "float64", LARGE)
    else:
        yield "shallow solves", partial(_solves, device, "float64", SHALLOW)


def _devices() -> Iterator[tuple[str, str]]:
    yield "cpu", f"{platform.machine()}, usable cores: {usable_cores()}; kernels in {folder()}"
    try:
        cupy = import_module("cupy")
        runtime = cupy.cuda.runtime
        versions = f"CuPy {cupy.__version__}, driver {runtime.driverGetVersion()}"
        names = [runtime.getDeviceProperties(n)["name"] for n in range(runtime.getDeviceCount())]
    except (ImportError, RuntimeError) as error:
        print(f"no GPU ({error}); one needs a driver, and the extra [cuda12] or [cuda13]")
        return
    for ordinal, name in enumerate(names):  # One that cannot be used fails its checks.
        yield f"cuda:{ordinal}", f"{name.decode()}, {versions}"


class _Dots(logging.Handler):
    """Prints a dot for each kernel that is compiled."""

    def emit(self, record: logging.LogRecord) -> None:
        print(".", end="", flush=True)


def _passes(check: Callable[[], bool]) -> bool:
    """Run a check, and end its line. Whatever goes wrong, the other checks are still of use."""
    start = perf_counter()
    try:
        is_right = check()
    except Exception:
        print(" FAILED", traceback.format_exc(), sep="\n", flush=True)
        return False
    print(" ok" if is_right else " WRONG", f"({perf_counter() - start:.1f} s)", flush=True)
    return is_right


def main(arguments: list[str] | None = None) -> int:
    """Returns the exit status, which is 1 if any check failed."""
    argparse.ArgumentParser("python -m trisolve", description=__doc__).parse_args(arguments)
    print(f"trisolve {trisolve.__version__}, Python {platform.python_version()}, {sys.platform}")
    libraries = map(import_module, ("numpy", "scipy", "numba", "ml_dtypes"))
    print(", ".join(f"{library.__name__} {library.__version__}" for library in libraries))
    checks = []
    for device, description in _devices():
        print(f"{device}: {description}")
        checks += [(f"{device}: {name}", check) for name, check in _checks(device)]
    log, dots, failed = logging.getLogger("trisolve.compile"), _Dots(), 0
    log.setLevel(logging.INFO)
    log.addHandler(dots)
    print("\nA dot is a kernel that is compiled, and then kept on disk.")
    for number, (name, check) in enumerate(checks, 1):
        print(f"[{number}/{len(checks)}] {name} ", end="", flush=True)
        failed += not _passes(check)
    log.removeHandler(dots)
    print(f"{failed} of {len(checks)} checks FAILED." if failed else "All checks passed.")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
