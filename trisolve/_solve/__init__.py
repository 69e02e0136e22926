"""Solves with one triangle, on any back end."""
