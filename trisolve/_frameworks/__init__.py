"""The bindings for PyTorch and JAX. Only a file that is named for one of them imports it."""
