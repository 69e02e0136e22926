"""Every docstring example, snippet and example program runs."""

import doctest
import re
import runpy
import sys
from operator import attrgetter
from pathlib import Path

import numpy as np
import patterns
import pytest
import scipy
import scipy.io

import trisolve

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(page):
    """Its blocks of Python, but for the recipes that ``test_libraries.py`` runs."""
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)
    return [code for code in blocks if not re.search("sksparse|scikits|qdldl|csrilu02", code)]


def run_doctest(text, name, names):
    test = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted
    assert not failed


@pytest.mark.parametrize(
    "name",
    [
        *trisolve.__all__,
        "TriangularSolver.solve_sparse",
        "TriangularSolver.to",
        "Preconditioner.split",
    ],
)
def test_a_docstrings_examples_hold(name):
    names = {"np": np, "scipy": scipy, "trisolve": trisolve}
    run_doctest(attrgetter(name)(trisolve).__doc__, name, names)


@pytest.mark.parametrize("name", ["linsolve", "solve", "matmul", "diagonal", "apply"])
@pytest.mark.parametrize(("library", "alias"), [("torch", "torch"), ("jax.numpy", "jnp")])
def test_a_bindings_examples_hold(library, alias, name):
    names = {alias: pytest.importorskip(library), "scipy": scipy, "trisolve": trisolve}
    binding = getattr(trisolve, framework := library.partition(".")[0])
    names[framework] = sys.modules[framework]
    run_doctest(getattr(binding, name).__doc__, name, names)


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if any("cupy" not in code for code in snippets(p))],
    ids=lambda page: page.name,
)
def test_a_pages_snippets_hold(page):
    for library in re.findall(r">>> import (torch|jax)", page.read_text()):
        pytest.importorskip(library)
    run_doctest("\n".join(code for code in snippets(page) if "cupy" not in code), page.name, {})


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "cupy" in "".join(snippets(p))], ids=lambda page: page.name
)
def test_a_pages_snippets_with_cupy_hold(cuda, page):
    run_doctest("\n".join(snippets(page)), page.name, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_name_headings_that_exist(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#([^)]+)", page.read_text()):
        titles = re.findall(r"^#+ (.*)", (page.parent / path if path else page).read_text(), re.M)
        assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_readme_quotes_the_real_wait_and_publish():
    def lines(text):
        return "\n".join(map(str.strip, text.splitlines()))

    wait, publish = re.findall(r"^```cpp\n(.*?)^```", PAGES[0].read_text(), re.S | re.M)
    source = lines((ROOT / "trisolve/kernels/cuda/sentinel.cuh").read_text())
    assert lines(wait) in source
    assert lines(publish) in source


def test_the_api_page_is_up_to_date_and_has_every_name():
    """If this fails, run ``python docs/make_api.py``."""
    pytest.importorskip("torch")
    pytest.importorskip("jax")
    page = runpy.run_path(str(ROOT / "docs/make_api.py"))["page"]()
    assert page == (ROOT / "docs/api.md").read_text("utf-8")
    bound = [f"{own}.{name}" for own in ("torch", "jax") for name in getattr(trisolve, own).__all__]
    assert sorted(re.findall(r"^### (.*)", page, re.M)) == sorted(trisolve.__all__ + bound)


@pytest.fixture
def example(monkeypatch, tmp_path, capsys):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_quickstart_solves_a_million_rows(example, monkeypatch):
    # The emulated GPU would take minutes.
    monkeypatch.setattr("trisolve._backends.cuda.backend.find_gpu", no_gpu)
    output = example("quickstart.py")
    assert "1,000,000 rows" in output
    errors = [float(error) for error in re.findall(r"backward error (\d\S+)", output)]
    assert len(errors) == 3
    assert max(errors) <= 7 * np.finfo(float).eps


def no_gpu(ordinal):
    raise trisolve._backends.cuda.runtime.NoGpuError


def test_the_cg_example_draws_its_convergence(example, tmp_path):
    pytest.importorskip("matplotlib")
    plain, *others = map(
        int, re.findall(r"(\d+) iter", example("preconditioned_cg.py", "--side=40"))
    )
    assert len(others) == 3
    assert max(others) < plain / 2
    assert (tmp_path / "preconditioned_cg.png").stat().st_size


def test_the_cg_example_runs_on_cupys_cg(cuda, example):
    output = example("preconditioned_cg.py", "--side=8", "--device=cuda")
    plain, *others = map(int, re.findall(r"(\d+) iter", output))
    assert len(others) == 3
    assert max(others) < plain
    assert max(map(float, re.findall(r"residual (\S+)", output))) <= 1e-8


def test_the_routing_example_recovers_the_celerity_and_draws_it(example, tmp_path):
    pytest.importorskip("matplotlib")
    pytest.importorskip("torch")
    output = example("river_routing.py")
    found, truth = map(float, re.search(r"recovered (\S+) .* is (\S+)", output).groups())
    assert output.count("misfit") > 5
    assert abs(found / truth - 1) < 0.02  # The gauge's own noise.
    assert (tmp_path / "river_routing.png").stat().st_size


def test_the_field_example_recovers_the_diffusivity_and_draws_it(example, tmp_path):
    pytest.importorskip("matplotlib")
    pytest.importorskip("torch")
    output = example("recover_field.py", "--side=20", "--steps=60")
    errors = [float(error) for error in re.findall(r"field off by (\S+)%", output)]
    assert errors[0] == 100
    assert errors[-1] < 20
    assert (tmp_path / "recover_field.png").stat().st_size


@pytest.mark.slow
@pytest.mark.parametrize("with_file", [False, True])
def test_the_mixed_precision_example_converges_in_every_pair(example, tmp_path, with_file):
    pytest.importorskip("matplotlib")
    scipy.io.mmwrite(tmp_path / "A.mtx", patterns.system(hermitian=False))
    output = example("mixed_precision.py", "--device=cpu", *["A.mtx"] * with_file)
    assert len(re.findall(r"^b?float\d+ +b?float\d+ +[\d,]+ .*\d$", output, re.M)) == 16
    errors = re.findall(r"^(b?float\d+) +[02] +0 +(\S+) +\d+$", output, re.M)
    assert [(dtype, float(error) > 0) for dtype, error in errors] == 2 * [
        (dtype, dtype != "float64") for dtype in ("float64", "float32", "float16", "bfloat16")
    ]
    assert (tmp_path / "mixed_precision.png").stat().st_size


@pytest.mark.slow
def test_the_mixed_precision_example_falls_back_to_splu_and_says_so(example, tmp_path):
    scipy.io.mmwrite(tmp_path / "A.mtx", patterns.system(hermitian=False)[::-1])
    output = example("mixed_precision.py", "--device=cpu", "A.mtx")
    assert "splu" in output.splitlines()[0]
    assert len(re.findall(r"^b?float\d+ +b?float\d+ +[\d,]+ .*\d$", output, re.M)) == 16


@pytest.mark.parametrize(
    "matrix", [np.ones((2, 2)), np.ones((2, 3)), None], ids=["singular", "wide", "missing"]
)
def test_the_mixed_precision_example_ends_in_one_line_on_a_useless_file(example, tmp_path, matrix):
    if matrix is not None:
        scipy.io.mmwrite(tmp_path / "A.mtx", np.tril(matrix, -1))
    with pytest.raises(SystemExit, match=r"^A\.mtx: .*(singular|square|exist)"):
        example("mixed_precision.py", "A.mtx")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mixed_precision.py", "preconditioned_cg.py"])
def test_an_example_runs_without_matplotlib_and_names_the_extra(example, monkeypatch, name):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    *results, last = example(name, "--device=cpu").splitlines()
    assert len(results) >= 4
    assert "[plot]" in last
