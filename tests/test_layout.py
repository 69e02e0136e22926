"""The package is a stack: each layer imports only from itself and from those below it."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import trisolve

PACKAGE = Path(trisolve.__file__).parent
HEIGHTS = {
    "kernels": 0,
    "_data": 1,
    "_backends": 2,
    "_solve": 3,
    "_preconditioner": 4,
    "_refine": 4,
}


@pytest.mark.parametrize("layer", HEIGHTS)
def test_a_layer_imports_only_from_lower_ones(layer):
    imported = set()
    for path in (PACKAGE / layer).rglob("*.py"):
        package = ".".join(path.relative_to(PACKAGE.parent).parent.parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                name = resolve_name("." * node.level + (node.module or ""), package)
                imported.add(name.split(".")[1])
    assert layer in imported
    assert all(HEIGHTS[other] < HEIGHTS[layer] for other in imported - {layer})
