"""The four formats, how they promote, and the sentinel."""

from contextlib import suppress
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from .._types import Array, ArrayLike, DType, HostArray
from ..kernels.cpu.jit import import_late
from .arrays import on_device, to_device_of, to_host
from .foreign import readable

FLOAT64: DType = np.dtype(np.float64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)
_UINT16, _INT16 = np.dtype(np.uint16), np.dtype(np.int16)
FORMATS = "float64", "float32", "float16", "bfloat16"
_COMPONENTS = {np.dtype(np.complex128): FLOAT64, np.dtype(np.complex64): FLOAT32}

# Each column of b is scaled so that its largest |b[i] / a[i, i]| is near 2^PEAK_EXPONENT. In
# float16 that lets x grow by 2^11 along the solve, and keeps entries down to 2^-18 of it normal.
PEAK_EXPONENT = 4


def as_dtype(value: DTypeLike) -> DType:
    """ml_dtypes can take a second to import, so only bfloat16 brings it in."""
    if type(value).__module__ == "torch":
        value = str(value).removeprefix("torch.")
    if isinstance(value, str) and value == "bfloat16":
        import_late("ml_dtypes")
    return np.dtype(value)


@cache
def name_of(dtype: DType) -> str:
    """NumPy takes microseconds to spell it."""
    return dtype.name


def limits(dtype: DType) -> np.finfo:
    return (import_late("ml_dtypes") if dtype.name == "bfloat16" else np).finfo(dtype)


def as_format(value: DTypeLike, name: str) -> DType:
    """The format that a user's option ``name`` stands for."""
    with suppress(TypeError):
        if (found := name_of(component(np.dtype(name_of(as_dtype(value)))))) in FORMATS:
            return np.dtype(found)
    raise ValueError(f"{name}={value!r} is not a format; use one of {', '.join(FORMATS)}")


@cache
def numeric(dtype: DType, name: str) -> DType:
    """The dtype of the user's array ``name`` in native byte order, if it can be solved with."""
    native = dtype if dtype.isnative else dtype.newbyteorder("=")
    if native.kind in "biu" or component(native).name in FORMATS:
        return native
    raise TypeError(
        f"{name} has dtype {dtype}, which is not supported; convert it to float64 or complex128, "
        "with astype, or with numpy.array if it is a list"
    )


def component(dtype: DType) -> DType:
    return _COMPONENTS.get(dtype, dtype)


def complex_if(condition: bool, dtype: DType) -> DType:
    return promote(dtype, np.dtype(np.complex64)) if condition else dtype


def promote(first: DType, second: DType) -> DType:
    """NumPy's promotion, with bfloat16 counted as float32 where NumPy has no rule for it."""
    try:
        return np.promote_types(first, second)
    except TypeError:
        return np.promote_types(*(FLOAT32 if d.name == "bfloat16" else d for d in (first, second)))


def own_format(dtype: DType) -> DType:
    """The format that holds data of this dtype as it is."""
    return FLOAT64 if dtype.kind in "biu" else component(dtype)


def holds(wide: DType, narrow: DType) -> bool:
    """Whether every number of one format is a number of the other."""
    return wide == narrow or wide.itemsize > narrow.itemsize


def carrier(array: HostArray) -> HostArray:
    """A view of the bits that Numba accepts: float16 as uint16 and bfloat16 as int16."""
    if array.itemsize != 2:
        return array
    return array.view(_UINT16 if array.dtype.kind == "f" else _INT16)


class Route(NamedTuple):
    """The dtypes that one right-hand side passes through."""

    arithmetic: DType  # Of b as the kernel reads it.
    x: DType  # Of x as the kernel writes it.
    result: DType
    normalise: bool  # Whether each column is scaled into the range of x.
    split: bool  # Whether a real matrix takes the parts of a complex b as columns.
    plain: bool  # Whether the kernel reads b and writes x in the result's own dtype.

    @property
    def rounds_x(self) -> bool:
        """Whether x is narrower than the arithmetic."""
        return component(self.x) != component(self.arithmetic)


@cache
def route(
    matrix: DType,
    storage: DType,
    precision: DType | None,
    b: DType,
    scale: bool,
    result: DType | None = None,
) -> Route:
    """By default the result has the promotion of b's dtype and the precision."""
    if precision is None:
        precision = component(promote(promote(matrix, FLOAT32), b))
    is_complex = matrix.kind == "c"
    if result is None:
        result = complex_if(is_complex, promote(b, precision))
    arithmetic = FLOAT64 if FLOAT64 in (storage, precision) else FLOAT32
    # A result in `precision` itself has no more range than x: scaling would only round it twice.
    normalise = scale and component(result) != precision
    split = result.kind == "c" and not is_complex
    return Route(
        complex_if(result.kind == "c", arithmetic),
        complex_if(is_complex, precision),
        result,
        normalise,
        split,
        component(result) == arithmetic == precision and not split,
    )


def sentinel(dtype: DTypeLike) -> np.generic:
    """Return the quiet NaN that marks an unsolved entry of x: every bit set.

    Parameters
    ----------
    dtype : dtype or str
        One of the four formats, complex64 or complex128.

    Returns
    -------
    scalar
        A NumPy scalar of that dtype. Casting it to another dtype changes its bits.

    Examples
    --------
    >>> hex(trisolve.sentinel("float16").view(np.uint16))
    '0xffff'
    """
    as_format(dtype, "dtype")
    native = np.dtype(as_dtype(dtype).name)
    return np.frombuffer(b"\xff" * native.itemsize, native)[0]


def is_nan_exact(array: ArrayLike) -> Array:
    """Test, bit for bit, which entries hold the sentinel. Other NaNs do not count.

    Parameters
    ----------
    array : array_like
        NumPy or CuPy data in one of the four formats, or complex. A complex entry counts if either
        half holds the sentinel. This is a diagnostic: CuPy data is tested on the host.

    Returns
    -------
    array of bool
        Of the same kind and shape.

    Examples
    --------
    >>> trisolve.is_nan_exact(np.array([1.0, np.nan, trisolve.sentinel("float64")]))
    array([False, False,  True])
    """
    if on_device(array):
        return to_device_of(array, np.asarray(is_nan_exact(to_host(array))))
    array = np.asarray(readable(array, "array"))
    if array.dtype.kind == "c":
        return is_nan_exact(array.real) | is_nan_exact(array.imag)
    if array.dtype.name not in FORMATS:
        raise TypeError(
            f"dtype {array.dtype} has no sentinel; pass an array of {', '.join(FORMATS)}"
        )
    return array.view(f"i{array.itemsize}") == -1
