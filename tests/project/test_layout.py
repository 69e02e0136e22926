"""The package is a stack: each layer imports only from itself and from those below it."""

import ast
import sys
from functools import cache
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path
from traceback import walk_stack

import cases
import pytest

import trisolve

PACKAGE = Path(trisolve.__file__).parent
HEIGHTS = {
    "kernels": 0,
    "_data": 1,
    "_backends": 2,
    "_solve": 3,
    "_factor": 4,
    "_preconditioner": 5,
    "_krylov": 6,
    "_refine": 7,
    "_ladder": 8,
    "_calls": 9,
    "_frameworks": 10,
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


def name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)


NEEDS = {
    name(path): {m for module, item in imports(path) for m in (module, f"{module}.{item}")}
    for path in PACKAGE.rglob("*.py")
}


def test_no_modules_import_each_other_in_a_cycle():
    assert NEEDS.keys() <= set(TopologicalSorter(NEEDS).static_order())


@pytest.mark.parametrize("layer", HEIGHTS)
def test_no_chain_of_imports_in_a_layer_has_more_than_eight_files(layer):
    own = {module for module in NEEDS if module.split(".")[1] == layer}

    @cache
    def longest(module):
        return [module, *max(map(longest, NEEDS[module] & own), key=len, default=[])]

    assert 1 < len(chain := max(map(longest, own), key=len)) <= 8, chain


def test_ic0_reaches_its_gpu_kernel_through_eight_files_and_enters_each_once(cuda):
    """In the layers above the solves. Validation, and a record's accessors, do not count."""
    given, entered = cuda.matrix(cases.poisson(9, 2)), []
    aside = {"recipe.py", "validation.py", "as_ordering", "moved", "triangles"}

    def look(frame, event, _):
        code, path = frame.f_code, Path(frame.f_code.co_filename)
        is_step = path.parent.name in ("_calls", "_preconditioner", "_factor")
        is_step |= (path.name, code.co_name) == ("incomplete.py", "factorise")
        if event == "call" and is_step and "incomplete.py" not in entered:
            inside = {caller.f_code.co_filename for caller, _ in walk_stack(frame.f_back)}
            if code.co_filename not in inside and not aside & {path.name, code.co_name}:
                entered.append(path.name)

    trisolve.ic0(given)  # To watch Numba compile would take a minute.
    sys.setprofile(look)
    try:
        trisolve.ic0(given)
    finally:
        sys.setprofile(None)
    assert entered == [
        *("builders.py", "build.py", "symbolic.py", "plans.py"),
        *("factor_map.py", "update.py", "numeric.py", "incomplete.py"),
    ]


def test_the_back_ends_keep_to_their_own_kernels():
    """The GPU's planner is compiled for the host, but needs none of the CPU's vector code."""
    cuda, cpu = ({m for m, _ in imports(PACKAGE / "_backends" / side)} for side in ("cuda", "cpu"))
    borrowed = {module.rpartition(".")[2] for module in cuda if ".cpu" in module}
    assert borrowed == {"convert", "gather", "intrinsics", "jit", "ordering"}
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
