"""Runs the shipped CUDA source, through the shipped launch code and real CuPy, without a GPU.

It shows logic, bounds and forward progress under hostile scheduling. It cannot show reconvergence,
weak memory ordering or speed.
"""

from .compiler import cusparse
from .device import HostDevice, install
from .kernels import KernelError

__all__ = ["HostDevice", "KernelError", "cusparse", "install"]
