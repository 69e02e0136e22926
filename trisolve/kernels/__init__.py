"""The kernels: CUDA C++ for the GPU and Numba for the host. They take raw arrays and trust them.

The direct kernels are the exception: they check the user's arrays as they follow them.
"""
