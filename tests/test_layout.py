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


def imports(folder):
    """(module, name) for all that the files under a folder import from the package."""
    for path in folder.rglob("*.py"):
        package = ".".join(path.relative_to(PACKAGE.parent).parent.parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((module, alias.name) for alias in node.names)


@pytest.mark.parametrize("layer", HEIGHTS)
def test_a_layer_imports_only_from_lower_ones(layer):
    imported = {module.split(".")[1] for module, _ in imports(PACKAGE / layer)}
    assert layer in imported
    assert all(HEIGHTS[other] < HEIGHTS[layer] for other in imported - {layer})


def test_a_kernel_can_use_only_the_sources_that_its_cache_checks():
    """Those are its own folder and ``kernels/cpu``. ``Triangle`` cannot enter a kernel."""
    folders = {path.parent for path in PACKAGE.rglob("*.py") if "@kernel" in path.read_text()}
    assert folders
    for folder in folders:
        checked = {".".join(folder.relative_to(PACKAGE.parent).parts), "trisolve.kernels.cpu"}
        others = {
            name
            for module, name in imports(folder)
            if not checked & {module, module.rpartition(".")[0]}
        }
        assert others <= {"Triangle"}
