"""Putting the CUDA source together. CuPy's cache ignores included files, so it is one string."""

from importlib.resources import files
from typing import NamedTuple

from ..._data.formats import FLOAT32, FLOAT64, DType, complex_if, component
from .layout import BATCH, THREADS

HEADERS = "ptx.cuh", "formats.cuh", "arithmetic.cuh", "sentinel.cuh"
COMPILE_OPTIONS = ("--std=c++17",)
_TYPES = {"float64": "double", "float32": "float", "float16": "Half", "bfloat16": "BFloat"}


def read(name: str) -> str:
    return files("trisolve.kernels").joinpath("cuda", name).read_text("ascii")


def _c_type(dtype: DType) -> str:
    name = _TYPES[component(dtype).name]
    return f"Complex<{name}>" if dtype.kind == "c" else name


class Unit(NamedTuple):
    """A file of ``kernels``, instantiated for the dtypes of the matrix's values and of x."""

    file: str
    stored: DType = FLOAT64
    solved: DType = FLOAT64

    @property
    def kernel(self) -> str:
        """The name of a solve kernel, as a profiler shows it."""
        return f"{self.file}_{self.stored.name}_{self.solved.name}"

    def source(self) -> str:
        is_complex = self.stored.kind == "c"
        wide = FLOAT64 in (component(self.stored), component(self.solved))
        instance = f"""
            #define KERNEL {self.kernel}
            typedef {_c_type(self.stored)} Stored;
            typedef {_c_type(self.solved)} Solved;
            typedef {_c_type(complex_if(is_complex, FLOAT64 if wide else FLOAT32))} Number;
            #define THREADS {THREADS}
            #define BATCH {BATCH}
            #define MIN_BLOCKS {1 if is_complex else 2}
        """
        return "\n".join([*map(read, HEADERS), instance, read(f"{self.file}.cu")])
