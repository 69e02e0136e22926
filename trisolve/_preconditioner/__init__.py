"""Preconditioners."""

from .operator import Preconditioner

__all__ = ["Preconditioner"]  # Pickles look for it here.
