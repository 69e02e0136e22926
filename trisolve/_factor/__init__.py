"""Incomplete factorisations: arrays in, factors out."""
