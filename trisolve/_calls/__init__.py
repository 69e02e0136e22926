"""The public calls that start from a whole matrix: the builders of M, and ``linsolve``."""

from .report import Report

__all__ = ["Report"]  # Pickles look for it here.
