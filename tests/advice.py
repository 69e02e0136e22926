"""Following an error's advice. A case is a call that fails, its advice, and a call that obeys."""

import ast
import pickle
import re
import traceback
from pathlib import Path

import pytest

import trisolve

ERRORS = ValueError, TypeError, OverflowError, MemoryError, pickle.UnpicklingError
# They reach users through `explained`, and a test of their own sees that each cause has a case.
FACTS = "FactorError", "out_of_range", "bad_pivot", "too_much_fill"
OF_FRAMEWORKS = {"torch.py", "jax.py", "_frameworks", "foreign.py", "keys.py"}


def follow(fails, advice, works):
    with pytest.raises(ERRORS, match=advice):
        fails()
    assert works()


def messages_without(cases, of_frameworks):
    """The places of the errors that no case reaches. A function that builds errors counts once."""
    messages = {}
    for path in Path(trisolve.__file__).parent.rglob("*.py"):
        if "cuda" in path.parts[-3:] or path.name in ("jit.py", "__init__.py"):
            continue
        if bool(OF_FRAMEWORKS.intersection(path.parts[-2:])) != of_frameworks:
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call):
                name, place = ast.unparse(node.exc.func), (str(path), node.lineno)
                of_a_gpu = re.search("CuPy|CUDA", ast.unparse(node))
                if name not in (*FACTS, "AttributeError") and not of_a_gpu:
                    messages[place] = place if name.endswith("Error") else name
    assert messages
    reached = set()
    for fails, _, _ in cases.values():
        with pytest.raises(ERRORS) as caught:
            fails()
        error = caught.value
        while error:  # JAX keeps the frames that it hides in the cause.
            frames = traceback.extract_tb(error.__traceback__)
            reached |= {messages.get((frame.filename, frame.lineno)) for frame in frames}
            error = error.__cause__ if of_frameworks else None
    return set(messages.values()) - reached
