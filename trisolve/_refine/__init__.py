"""Refinement to float64 accuracy, and the backward error."""

from .result import Refinement

__all__ = ["Refinement"]  # Pickles look for it here.
