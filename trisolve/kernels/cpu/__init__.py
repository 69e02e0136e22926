"""Numba kernels: solves, factorisations and conversions."""
