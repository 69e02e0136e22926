"""The package is a stack: each layer imports only from itself and from those below it."""

import ast
from graphlib import TopologicalSorter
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
    "_frameworks": 4,
    "_factor": 4,
    "_preconditioner": 5,
    "_refine": 5,
    "_calls": 6,
}


def imports(folder):
    """(module, name) for all that the files under a folder import from the package."""
    for path in folder.rglob("*.py") if folder.is_dir() else [folder]:
        package = ".".join(path.relative_to(PACKAGE.parent).parent.parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((module, alias.name) for alias in node.names)


@pytest.mark.parametrize("layer", HEIGHTS)
def test_a_layer_imports_only_from_lower_ones(layer):
    imported = {module.split(".")[1] for module, _ in imports(PACKAGE / layer)} - {"_types"}
    assert imported
    assert all(HEIGHTS[other] < HEIGHTS[layer] for other in imported - {layer})


def test_no_modules_import_each_other_in_a_cycle():
    def name(path):
        return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)

    needs = {
        name(path): {m for module, item in imports(path) for m in (module, f"{module}.{item}")}
        for path in PACKAGE.rglob("*.py")
    }
    assert needs.keys() <= set(TopologicalSorter(needs).static_order())


def test_the_back_ends_keep_to_their_own_kernels():
    """The GPU's planner is compiled for the host, but needs none of the CPU's vector code."""
    cuda, cpu = ({m for m, _ in imports(PACKAGE / "_backends" / side)} for side in ("cuda", "cpu"))
    borrowed = {module.rpartition(".")[2] for module in cuda if ".cpu" in module}
    assert borrowed == {"gather", "intrinsics", "jit", "ordering"}
    assert not any(".cuda" in module for module in cpu)


def test_a_kernel_can_use_only_the_sources_that_its_cache_checks():
    """Those are its own folder and ``kernels/cpu``."""
    paths = [path for path in PACKAGE.rglob("*.py") if "@kernel" in path.read_text()]
    assert paths
    for path in paths:
        checked = {".".join(path.parent.relative_to(PACKAGE.parent).parts), "trisolve.kernels.cpu"}
        others = {
            name
            for module, name in imports(path)
            if not checked & {module, module.rpartition(".")[0]}
        }
        compiled = (
            statement
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.FunctionDef) and node.decorator_list
            for statement in node.body
        )
        used = {n.id for own in compiled for n in ast.walk(own) if isinstance(n, ast.Name)}
        assert not others & used
