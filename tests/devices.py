"""Putting test data on a device with transfers alone, so that its strides and faults stay."""

import numpy as np
import scipy.sparse as sp

import trisolve

INDEX_ARRAYS = {"csr": ("indices", "indptr"), "csc": ("indices", "indptr"), "coo": ("row", "col")}


def host(array):
    return array if isinstance(array, np.ndarray) else array.get(order="A")


class Device:
    """``kind`` is "cpu", "emulated" or "gpu"."""

    def __init__(self, kind):
        self.kind, self.name = kind, "cpu" if kind == "cpu" else "cuda"
        if kind == "emulated":
            import emulator

            self.emulator = emulator.install()
            self.emulator.reset()

    def array(self, array):
        """The array with its own strides; what CuPy cannot hold stays on the host."""
        fits = type(array) is np.ndarray and array.dtype.isnative and array.dtype.char not in "OUgG"
        if self.kind == "cpu" or not fits:
            return array
        import cupy

        if not array.size:
            return cupy.empty(array.shape, array.dtype)
        low, high = np.lib.array_utils.byte_bounds(array)
        memory = cupy.empty(high - low, np.uint8)
        # A plain copy may return before its last bytes arrive, and only blocking streams wait.
        stream = cupy.cuda.get_current_stream()
        memory.data.copy_from_host_async(low, high - low, stream)
        stream.synchronize()
        start = memory.data + (array.ctypes.data - low)
        return cupy.ndarray(array.shape, array.dtype, start, array.strides)

    def matrix(self, A):
        """A as a CuPy matrix with the same arrays, broken or not, if CuPy has its kind."""
        if self.kind == "cpu" or not sp.issparse(A):
            return self.array(A)
        if A.format not in INDEX_ARRAYS or A.dtype.char not in "fdFD" or A.ndim != 2:
            return A
        import cupyx.scipy.sparse

        kind = getattr(cupyx.scipy.sparse, f"{A.format}_matrix")
        result = kind.__new__(kind)
        result._shape = A.shape
        for name in ("data", *INDEX_ARRAYS[A.format]):
            setattr(result, name, self.array(getattr(A, name)))
        return result

    def solver(self, A, *arguments, **options):
        return trisolve.TriangularSolver(self.matrix(A), *arguments, device=self.name, **options)

    def build(self, builder, A, *arguments, **options):
        return builder(self.matrix(A), *arguments, device=self.name, **options)

    def apply(self, operator, b, trans="N"):
        return self._returned(operator.solve(b := self.array(b), trans), b)

    def planned(self, A, b, lower=True, trans="N", **options):
        return self.apply(self.solver(A, lower, **options), b, trans)

    def shallow(self, A, b, **options):
        """By a GPU's plan with no tiles, however deep the triangle is."""
        import plans

        return self.apply(plans.solver_with(A, plans.shallow(A), **options), b)

    def direct(self, A, b, lower=True, trans="N", **options):
        if trans != "N":
            A, lower = A.conj().T if trans == "H" else A.T, not lower
        A, b = self.matrix(A), self.array(b)
        x = trisolve.spsolve_triangular(A, b, lower, device=self.name, **options)
        return self._returned(x, b)

    @staticmethod
    def _returned(x, b):
        assert type(x) is (type(b) if type(b).__module__ == "cupy" else np.ndarray)
        return host(x)
