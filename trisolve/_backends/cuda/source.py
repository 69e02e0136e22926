"""Putting the CUDA source together. CuPy's cache ignores included files, so it is one string."""

import re
from importlib.resources import files
from typing import NamedTuple

from ..._data.formats import FLOAT32, FLOAT64, PEAK_EXPONENT, complex_if, component
from ..._types import DType
from ...kernels.cpu.convert import WEIGHTLESS
from ...kernels.cpu.gather import FIRST_SUM, ONE, ZERO
from ...kernels.cpu.ordering import SEARCH_PAYS
from ..program import CONSTANTS
from .planner import layout

_HEADERS = "ptx.cuh", "formats.cuh", "arithmetic.cuh", "warp.cuh", "sentinel.cuh"
_ARRAY_HEADERS = "arrays.cuh", "scaling.cuh"
_OWN_HEADERS = {
    "direct": ["rows.cuh"],
    "planned": ["vectors.cuh", "plan.cuh"],
    "incomplete": ["unfused.cuh", "integers.cuh", "terms.cuh", "modification.cuh"],
    "residual": ["unfused.cuh"],
    **dict.fromkeys(("probe", "krylov", "measures"), ("unfused.cuh", "row_sums.cuh")),
    **dict.fromkeys(("positions", "paths"), ("integers.cuh",)),
    **dict.fromkeys(("tilings", "runs", "encode"), ("integers.cuh", "graph.cuh")),
}
_PLAN_HEADERS = {False: ["steps.cuh", "tiles.cuh"], True: ["rows.cuh", "shallow.cuh"]}
_CONSTANTS = (
    *("THREADS", "WARPS", "BATCH", "CACHE_LINE", "SOLVE", "SUM", "CHAIN"),
    *("TILE_VALUES", "TILE_STEPS", "TILE_LINKS", "TILE_FIELDS", "PLACE", "ENTRY", "VALUE"),
    *("SHALLOW_LEVELS", "LONGEST_RUN", "MOST_IN_TABLE", "IN_CHAIN", "ONE_BATCH", "ROW_BITS"),
)
COMPILE_OPTIONS = ("--std=c++17",)
_TYPES = {"float64": "double", "float32": "float", "float16": "Half", "bfloat16": "BFloat"}


def read(name: str) -> str:
    return files("trisolve.kernels").joinpath("cuda", name).read_text("ascii")


def prelude() -> str:
    """What every kernel starts from: constants that the host shares with it, and the protocol."""
    constants = {name: getattr(layout, name) for name in _CONSTANTS}
    constants |= {"PEAK_EXPONENT": PEAK_EXPONENT, "WEIGHTLESS": WEIGHTLESS}
    constants |= {"ZERO": ZERO, "ONE": ONE, "FIRST_SUM": FIRST_SUM, "SEARCH_PAYS": SEARCH_PAYS}
    lines = [
        f"[[maybe_unused]] constexpr int {name} = {value};" for name, value in constants.items()
    ]
    return "\n".join([*lines, *map(read, _HEADERS)])


def _c_type(dtype: DType) -> str:
    name = _TYPES[component(dtype).name]
    return f"Complex<{name}>" if dtype.kind == "c" else name


class KernelSpec(NamedTuple):
    """A file of ``kernels``, instantiated for the dtypes of the matrix's values and of x."""

    file: str
    stored: DType = FLOAT64
    solved: DType = FLOAT64
    # The next three are for the planned kernel.
    columns: int = 1  # That a block takes at a time.
    shallow: bool = False  # Whether the plan has no tiles.
    converts: bool = False  # Whether b or the result differs from x, in dtype or by any scaling.
    modified: bool = False  # This one is for the factorisation: whether it keeps A's row sums.

    @property
    def kernel(self) -> str:
        """The name of a solve kernel, as a profiler shows it."""
        variant = "_shallow" * self.shallow + "_converting" * self.converts
        width = f"_x{self.columns}" if self.columns > 1 else ""
        return f"{self.file}_{self.stored.name}_{self.solved.name}{variant}{width}"

    def parameters(self, name: str | None = None) -> list[str]:
        """The names of a kernel's parameters, in order; by default those of the solve kernel."""
        (declared,) = re.findall(
            rf"^    {name or 'KERNEL'}\((.*?)\) {{", read(f"{self.file}.cu"), re.M | re.S
        )
        return re.findall(r"(\w+)(?:,|$)", declared)

    def source(self) -> str:
        is_complex = self.stored.kind == "c"
        wide = FLOAT64 in (component(self.stored), component(self.solved))
        instance = f"""
            #define KERNEL {self.kernel}
            typedef {_c_type(self.stored)} Stored;
            typedef {_c_type(self.solved)} Solved;
            typedef {_c_type(complex_if(is_complex, FLOAT64 if wide else FLOAT32))} Number;
            #define COLUMNS {self.columns}
            #define LOG_COLUMNS {self.columns.bit_length() - 1}
            #define PARTS {1 + is_complex}
            #define MODIFIED {int(self.modified)}
            #define AS_IS {int(not self.converts)}
        """
        own = [*_ARRAY_HEADERS, *_OWN_HEADERS.get(self.file, ())]
        own += _PLAN_HEADERS[self.shallow] if self.file == "planned" else ()
        if self.file == "krylov":
            names = ", ".join(f"{name} = {value}" for name, value in CONSTANTS.items())
            instance += f"namespace op {{ enum : i64 {{ {names} }}; }}"
        return "\n".join([prelude(), instance, *map(read, own), read(f"{self.file}.cu")])
