"""A Krylov method on a GPU: the launches of ``krylov.cu`` and ``measures.cu``.

Each pass is one launch. The scalars stay on the device, and so does the flag that ends the work.
"""

from collections.abc import Sequence

import numpy as np

from ..._data.formats import FLOAT64, promote
from ..._types import DeviceArray, HostArray
from ..machine import Application, Figures, Norms, Survey, folded
from ..program import CONSTANTS, Code
from .answers import Reply
from .planner.layout import CACHE_LINE, THREADS, WARP
from .runtime import Gpu, Kernel
from .source import KernelSpec

LANE_ENTRIES = 8  # An average row gets lanes until each has fewer of its entries.
LOOK_AFTER = 32  # Steps. A wait leaves the GPU idle for about as long as a launch or two.


class CudaMatrix:
    """The ``WholeMatrix`` of a GPU, whose index arrays are int64 and int32."""

    def __init__(
        self, gpu: Gpu, indptr: DeviceArray, indices: DeviceArray, values: DeviceArray
    ) -> None:
        self.gpu, self.n, self.dtype = gpu, len(indptr) - 1, values.dtype
        log_lanes = min(len(values) // self.n // LANE_ENTRIES, WARP - 1).bit_length()
        self.arguments = {"indptr": indptr, "indices": indices, "values": values}
        self.arguments |= {"n": self.n, "log_lanes": log_lanes}

    def kernel(self, file: str, name: str) -> tuple[Kernel, int]:
        """That for this dtype, and its blocks."""
        kernel = self.gpu.kernel(KernelSpec(file, self.dtype, promote(self.dtype, FLOAT64)), name)
        return kernel, kernel.grid(-(-self.n // THREADS))

    def _figures(self, kind: type[Figures], name: str, *given: object) -> Figures:
        kernel, blocks = self.kernel("measures", name)
        table = self.gpu.cupy.ndarray(blocks * len(kind._fields), float)
        kernel.launch(blocks, *self.arguments.values(), *given, table)
        return folded(kind, Reply(table).read().reshape(blocks, -1))

    def survey(self) -> tuple[DeviceArray, Survey]:
        sizes = self.gpu.cupy.ndarray(self.n, float)
        return sizes, self._figures(Survey, "survey", sizes)

    def measure(
        self, sizes: DeviceArray, x: DeviceArray, b: DeviceArray, units: tuple[float, float]
    ) -> tuple[DeviceArray, Norms]:
        r = self.gpu.cupy.ndarray(b.shape, b.dtype)
        return r, self._figures(Norms, "measure", sizes, x, b, *units, r)

    def machine(self, code: Code, M: Application | None) -> "CudaMachine":
        return CudaMachine(self, code, M)


class CudaMachine:
    """The ``Machine`` of a GPU. Its vectors start as zeros, since M may see any of them."""

    most_steps = LOOK_AFTER

    def __init__(self, matrix: CudaMatrix, code: Code, M: Application | None) -> None:
        gpu, dtype, number = matrix.gpu, matrix.dtype, promote(matrix.dtype, FLOAT64)
        self._gpu, self._M, self._passes = gpu, M, code.passes.tolist()
        kernel, blocks = matrix.kernel("krylov", "run_pass")
        stride = -(-matrix.n // CACHE_LINE) * CACHE_LINE
        vectors, self._scalars, partials, ticket = gpu.each_zeroed(
            (code.vectors * stride, dtype),
            (code.scalars, number),
            (max(code.most_dots, 1) * blocks, number),
            (1, np.uint32),
        )
        self._vectors = [vectors[at : at + matrix.n] for at in range(0, len(vectors), stride)]
        self._launch = kernel.bind(
            blocks,
            code=gpu.table(code.instructions),
            **matrix.arguments,
            vectors=vectors,
            stride=stride,
            s=self._scalars,
            partials=partials,
            ticket=ticket,
        )

    def vector(self, number: int) -> DeviceArray:
        return self._vectors[number]

    def write(self, first: int, scalars: HostArray) -> None:
        copy = self._gpu.cupy.asarray(scalars, self._scalars.dtype)  # Through pinned memory.
        target = self._scalars.data + first * copy.itemsize
        target.copy_from_device_async(copy.data, copy.nbytes, self._gpu.current_stream())

    def read(self) -> HostArray:
        return Reply(self._scalars).read()

    def run(self, section: Sequence[int], repeats: int = 1, goal: float = 0.0) -> None:
        flags = CONSTANTS["HISTORY"] * self._scalars.itemsize
        self._scalars.data.memset_async(0, flags, self._gpu.current_stream())
        for source, target, *bounds in self._passes[section[0] : section[1]] * repeats:
            if self._M and source >= 0:
                self._M.apply(self._vectors[source], self._vectors[target])
            if bounds[0] < bounds[-1]:
                self._launch(*bounds, goal)
