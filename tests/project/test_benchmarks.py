"""The benchmarks' own logic, at toy size. No test here looks at a time."""

import gc
import json
import os
import re
import shutil
import signal
import time
from contextlib import nullcontext
from functools import partial
from itertools import cycle
from types import SimpleNamespace

import cases
import cost_model
import cusparse_peer
import gpu
import gpu_compare
import gpu_setup
import gpu_tables
import launch
import patterns
import plans
import precision
import pytest
import report
import scaling
import scipy.io
import startup
import sweep
import threads
import updates
from isolation import isolated, watched

pytestmark = pytest.mark.slow


@pytest.mark.cuda_tools
def test_the_gpu_benchmark_measures_everything_and_outlives_a_failing_peer(tmp_path):
    scipy.io.mmwrite(tmp_path / "U of a hollow matrix.mtx", patterns.counting(5) * 0)
    gpu.main(["--emulate", "--only=U of", f"--matrices={tmp_path}", f"--out={tmp_path}"])
    results = json.loads((tmp_path / "toy.json").read_text())
    (case,) = results["cases"]
    assert results["device"] == "emulated device"
    for hop in "shared", "global":
        assert set(results[f"{hop}_hop_ns"]) == {"crowded", "quiet"}
    assert [key for key in case if key.endswith("error")] == ["cupyx_error"]
    assert [kind for kind, _ in gpu_tables.mishaps(case)] == [gpu_tables.PEER_FAULT]
    ratios = gpu_tables.ratios(case, results) | gpu_tables.format_ratios(case)
    assert [name for name, ratio in ratios.items() if not ratio] == ["one-shot / cupyx"]
    timed = {key for key, value in case.items() if key.startswith("candidate") and value["ms"]}
    matrix = cases.triangle(case["name"], None, toy=True)
    assert timed == {
        f"candidate {candidate.tiling} x{columns} for {k} on {candidate.estimate.blocks}"
        for columns, k in [(1, 1), (1, 8), (8, 8)]
        for candidate in plans.candidates(matrix, columns)
    }
    cost_model.main([f"--results={tmp_path / 'toy.json'}", f"--out={tmp_path}"])
    assert (tmp_path / "cost_model.md").read_text().count("\n| U of splu") == len(timed)
    assert (tmp_path / "toy.png").exists()
    assert not list(tmp_path.glob("gpu.*"))


@pytest.fixture
def peer(cuda, monkeypatch):
    if cuda.kind == "emulated":
        import emulator

        monkeypatch.setattr(cusparse_peer, "library", emulator.cusparse)


def job(name):
    import gpu_job

    gpu_job.run(
        cases.whole(name := cases.JOB + name, None, toy=True), (case := {"name": name}).update
    )
    return case


@pytest.mark.parametrize(
    ("name", "solver"), [("2-D 5-point 1000^2", "cg"), ("3-D convection 100^3", "gmres")]
)
def test_a_job_is_measured_for_each_side_and_order(peer, name, solver, tmp_path):
    case = job(name)
    assert (case["solver"], [*gpu_tables.mishaps(case)]) == (solver, [])
    parts = [*gpu_tables.job_parts(case)]
    assert len(parts) == 6
    ratios = [gpu_tables.part_ratios(case, ordering) for ordering in cases.GPU_ORDERINGS]
    ratios.append(gpu_tables.loop_ratios(case))
    assert all(all(row.values()) for row in [*parts, *ratios, gpu_tables.job_ratios(case)])
    for own, cusparse, diagonal in parts[:3], parts[3:]:
        assert 2 < own["steps"] == cusparse["steps"] <= diagonal["steps"]
    gpu_tables.summarise({"device": "a GPU", "commit": "abc", "cases": [case]}, tmp_path, "toy")
    assert (tmp_path / "toy.md").read_text().count("\n| job, ") == 4 + 6


def test_a_job_gives_no_time_for_stale_factors_or_without_convergence(peer, monkeypatch):
    import gpu_job

    monkeypatch.setattr(cusparse_peer.Solver, "update", lambda *_: None)
    monkeypatch.setattr(gpu_job.Diagonal, "with_values", lambda self, A: self)
    monkeypatch.setattr(gpu_job.Job.solve, "__defaults__", (15,))  # Too few steps for the diagonal.
    case = job("2-D 5-point 1000^2")
    assert [kind for kind, _ in gpu_tables.mishaps(case)] == [gpu_tables.PEER_FAULT] * 4
    assert gpu_tables.job_ratios(case)["cusparse"]
    assert gpu_tables.job_ratios(case)["diagonal"] is None
    for ordering in cases.GPU_ORDERINGS:
        assert gpu_tables.part_ratios(case, ordering)["refactorisation"] is None


def test_each_side_of_a_job_counts_in_its_best_order_and_pays_for_its_colouring():
    def side(set_up, solve):
        return {"set-up ms": set_up, "solve ms": solve}

    case = {"name": "job", "colouring ms": 10}
    case |= {"trisolve, natural": side(5, 15), "trisolve, multicolour": side(5, 10)}
    case |= {"cusparse, natural": side(5, 95), "cusparse, multicolour": side(5, 25)}
    case |= {"diagonal, natural": side(0, None), "diagonal, multicolour": side(1, 9)}
    row = gpu_tables.job_ratios(case)
    assert (row["job ms"], row["order"], row["cusparse's"]) == (20, "natural", "multicolour")
    assert (row["cusparse"], row["diagonal"]) == (2, 0.5)
    case["cusparse, natural"]["steps"] = 10
    for name, ms in [(" with cusparse, natural", 19), (" with trisolve, multicolour", 5), ("", 2)]:
        case[f"linsolve{name}"] = {"linsolve ms": ms, "linsolve steps": 12}
    found = {name: ratio for name, ratio in gpu_tables.loop_ratios(case).items() if ratio}
    assert [*found.values()] == ["job", 5, 6, 0.5, 5]


def test_ordinary_triangles_complete_factors_and_chains_have_means_of_their_own(tmp_path):
    speeds = {"a file": 2, "2-D mesh": 8, "a small file": 32, "red-black 1000^2": 8}
    speeds |= {"L of splu 300^2": 20, cases.CHAIN: 30, cases.CHAIN_BEHIND: 120}
    found = [
        {"name": name, "rows": 10 if "small" in name else 10**5, "trisolve_ms": 1 / speed}
        | {"cusparse_ms": 1}
        for name, speed in speeds.items()
    ]
    results = {"device": "a GPU", "commit": "abc", "copy_gb_s": 1, "cases": found}
    gpu_tables.summarise(results, tmp_path, "toy")
    text = (tmp_path / "toy.md").read_text()
    assert re.findall(r"\*\* \| - \| - \| (\d+) ", text) == ["8", "4", "20", "60"]
    assert "takes 0.25 times as long" in text


def test_the_recorded_tables_are_those_of_the_recorded_figures(tmp_path):
    gpu_tables.summarise(json.loads((report.RESULTS / "gpu.json").read_text()), tmp_path, "gpu")
    assert (tmp_path / "gpu.md").read_text() == (report.RESULTS / "gpu.md").read_text()


def test_a_median_is_of_five_calls_at_least_with_the_collector_off(cuda, monkeypatch):
    import gpu_machine

    monkeypatch.setattr(gpu_machine, "LONG_CALL_MS", 0)
    collecting = []
    gpu_machine.median_ms(lambda: collecting.append(gc.isenabled()), 50)
    assert (collecting, gc.isenabled()) == ([False] * 6, True)


@pytest.mark.cuda_tools
def test_the_comparison_runs_the_other_checkouts_kernels_and_outlives_their_fault(tmp_path):
    for folder in "trisolve", "tests/emulator":
        shutil.copytree(gpu_compare.HERE / folder, tmp_path / "other" / folder)
    kernel = tmp_path / "other/trisolve/kernels/cuda/rows.cuh"
    kernel.write_text(kernel.read_text().replace("finish(whole)", "finish(negated(whole))"))
    gpu_compare.main([str(tmp_path / "other"), "--emulate", "--only=7-point", f"--out={tmp_path}"])
    table, own, other = (tmp_path / "toy_compare.md").read_text().split("## ")
    assert re.search(r"7-point 100\^3( \| [\d.]+){6} \| - \|", table)
    assert "Faults of trisolve: 0" in own
    assert "direct: WrongResultError" in other


def test_a_batch_is_timed_as_one_by_a_pattern_and_as_one_matrix_by_the_peer(peer):
    from gpu_case import Case

    figures, matrix = {}, cases.triangle(cases.BATCH, None, toy=True)
    Case(matrix, figures.update, toy=True, items=cases.batch_items(toy=True)).new_values()
    assert {"pattern_ms", "cusparse_update_ms"} <= figures.keys()


def test_large_files_and_meshes_come_first_chains_last_and_the_largest_case_alone(tmp_path):
    def agenda(largest):
        return gpu.agenda(SimpleNamespace(matrices=tmp_path, only="", largest=largest))

    for name, n in ("a", 5), ("b", cases.FEWEST_ROWS):
        scipy.io.mmwrite(tmp_path / f"{name}.mtx", patterns.counting(n))
    names, details = zip(*agenda(False), strict=True)
    assert names[:4] == ("b", *cases.meshes())
    late = names.index("a")
    assert all(list(own) == sorted(own) for own in (details[:late], details[late:]))
    assert {*names[late:]} == {"a", f"{cases.JOB}a", *gpu.CHAINS}
    brought = {prefix + name for name in ("a", "b", *cases.meshes()) for prefix in ("", cases.JOB)}
    generated = {*cases.generated(), *cases.jobs(), cases.BATCH, cases.CHAIN_BEHIND}
    assert set(names) == brought | generated - {cases.LARGEST}
    assert agenda(True) == [(cases.LARGEST, False), (cases.LARGEST, True)]


def test_a_resumed_benchmark_runs_only_what_was_left(monkeypatch, tmp_path):
    def run(*reports, options=()):
        children = iter([iter([{"device": "a GPU", "copy_gb_s": 1}]), *reports])
        monkeypatch.setattr(gpu, "isolated", lambda *_: next(children))
        gpu.main(["--only=U of", f"--out={tmp_path}", "--commit=abc", *options])
        return json.loads((tmp_path / "gpu.json").read_text())["cases"][0]

    monkeypatch.setattr(gpu_tables, "find_spec", lambda name: None)
    resume, late = f"--resume={tmp_path / 'gpu.json'}", [{"timed_out": "so"}]
    assert len(run([{"trisolve_ms": 1}, *late], [], options=["--total-seconds=60"])["stops"]) == 1
    case = run([{"cusparse_ms": 2}, {"timed_out": "in full"}], options=[resume])
    assert (case["trisolve_ms"], case["cusparse_ms"]) == (1, 2)
    assert case["stops"] == [["set-up", "timed_out", "in full"]]
    assert run(options=[resume]) == case
    with pytest.raises(SystemExit, match="is of abc"):
        run(options=[resume, "--commit=def"])


@pytest.mark.parametrize(
    ("factors", "message"),
    [([1.001], "backward error"), ([1, 1 + 2**-52], "race"), ([1], "backward error")],
    ids=["wrong", "unsteady", "stale after timing"],
)
def test_the_gpu_benchmark_gives_no_time_for_a_bad_result(cuda, factors, message):
    from gpu_case import Case

    figures, A = {"name": "grid"}, cases.grid(5, 2)
    case = Case(A, figures.update, toy=True)
    answers = cycle([cuda.array(factor * cuda.planned(A, case.b)) for factor in factors])
    with case.attempt("own"):
        case.measure("own", partial(next, answers), case.b, cuda.array(case.b))
    assert list(figures) == ["name", "running", "own_error"]
    assert message in dict(gpu_tables.mishaps(figures))[gpu_tables.FAULT]


@pytest.mark.cuda_tools
def test_a_peer_that_needs_its_output_zeroed_gets_that(emulated, monkeypatch):
    import cupy
    import emulator
    from gpu_case import Case

    def accumulating(name, *arguments):
        if not name.endswith("_solve"):
            return call(name, *arguments)
        before = output.get()
        call(name, *arguments)
        return output.set(before + output.get())

    figures, call, output = {}, cusparse_peer._call, cupy.ones(25)
    monkeypatch.setattr(cusparse_peer, "library", emulator.cusparse)
    monkeypatch.setattr(cusparse_peer, "_call", accumulating)
    monkeypatch.setattr(cupy, "empty_like", lambda b: output)
    case = Case(cases.grid(5, 2), figures.update, toy=True)
    case.peer("cusparse", case.b)
    assert figures["cusparse_zeroing"]
    assert "cusparse_ms" in figures


@pytest.mark.parametrize(
    ("reports", "line", "fails"),
    [
        ([{"crashed": "so"}], "Faults of trisolve: 1", True),
        ([{"running": "direct"}, {"crashed": "so"}], "Faults of trisolve: 1", True),
        ([{"running": "cusparse"}, {"crashed": "so"}], "Faults of a peer: 1", False),
        ([{"running": "direct"}, {"timed_out": "so"}], "Time-outs: 1", False),
    ],
)
def test_a_crash_fails_the_gpu_benchmark_and_a_time_out_is_counted_apart(
    reports, line, fails, monkeypatch, tmp_path
):
    children = iter([iter([{"device": "a GPU", "copy_gb_s": 1}]), reports, []])
    monkeypatch.setattr(gpu, "isolated", lambda *_: next(children))
    monkeypatch.setattr(gpu_tables, "find_spec", lambda name: None)
    with pytest.raises(SystemExit, match="failed in: U of") if fails else nullcontext():
        gpu.main(["--only=U of", f"--out={tmp_path}"])
    assert line in (tmp_path / "gpu.md").read_text()


def slow_host(emit):
    emit({"ms": 1})
    time.sleep(600)


def killed(emit):
    emit({"ms": 1})
    os.kill(os.getpid(), signal.SIGKILL)


def hanging(emit):
    with watched(0.5):
        slow_host(emit)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    ("arguments", "verdict", "why"),
    [
        (("fork", 3, slow_host), "timed_out", "limit"),
        (("fork", 60, killed), "crashed", "code -9"),
        (("spawn", 60, hanging), "crashed", "code 1"),
    ],
)
def test_a_hang_or_a_crash_keeps_what_was_measured_before_it(arguments, verdict, why):
    first, last = isolated(*arguments)
    assert (first, list(last)) == ({"ms": 1}, [verdict])
    assert why in last[verdict]


@pytest.mark.parametrize(
    ("script", "rows"),
    [
        pytest.param(plans, 12 + 14 + 5 + 7 + 6 + 3, marks=pytest.mark.cuda_tools),
        (scaling, 4),
        (updates, 13),
        (precision, 10),
        (threads, 4),
        (startup, 1),
        pytest.param(gpu_setup, 24, marks=pytest.mark.cuda_tools),
        pytest.param(launch, 4, marks=pytest.mark.cuda_tools),
    ],
)
def test_a_benchmark_on_the_host_writes_its_table(script, rows, tmp_path):
    script.main(["--toy", f"--out={tmp_path}"])
    (table,) = tmp_path.glob("*.md")
    assert table.read_text().count("\n| ") == rows + 2


def test_the_benchmark_of_gradients_checks_them_and_writes_its_tables(tmp_path, monkeypatch):
    pytest.importorskip("jax")
    pytest.importorskip("torchsparsegradutils")
    import gradients

    gradients.main(["--toy", f"--out={tmp_path}"])
    assert (tmp_path / "gradients.md").read_text().count("\n| ") == 6 + 7 + 4
    solve = gradients.trisolve.torch.solve
    monkeypatch.setattr("trisolve.torch.solve", lambda *arguments: 1.001 * solve(*arguments))
    with pytest.raises(ArithmeticError, match="differs"):
        gradients.main(["--toy", f"--out={tmp_path}"])


def test_the_benchmark_of_training_checks_every_step_and_writes_its_table(tmp_path, monkeypatch):
    pytest.importorskip("jax")
    pytest.importorskip("torchsparsegradutils")
    import training

    training.main(["--toy", "--only=^2", f"--out={tmp_path}"])
    table = (tmp_path / "training.md").read_text()
    assert len(re.findall(r"^\| 8\^2.* \| 64( \| [\d.]+){6} \|$", table, re.M)) == 2
    solve = training.trisolve.torch.linsolve
    monkeypatch.setattr("trisolve.torch.linsolve", lambda *arguments: 1.001 * solve(*arguments))
    with pytest.raises(ArithmeticError, match="wrong"):
        training.main(["--toy", f"--out={tmp_path}"])


def test_the_sweep_checks_its_solves_and_has_a_row_for_each_call(tmp_path, monkeypatch):
    pytest.importorskip("jax")
    pytest.importorskip("torch")
    sweep.main(["--toy", f"--out={tmp_path}"])
    names = [name for group in sweep.GROUPS for name, *_ in group()]
    assert re.findall(r"^\| (.*?) \|", (tmp_path / "sweep.md").read_text(), re.M)[2:] == names
    monkeypatch.setattr(sweep, "one_shot", lambda L, b: b)
    with pytest.raises(ArithmeticError, match="backward error"):
        sweep.main(["--toy", "--only=^one-shot$", f"--out={tmp_path}"])


@pytest.mark.cuda_tools
def test_the_counts_of_a_plan_are_written_as_json(tmp_path):
    plans.main(["--toy", "--only=bidiagonal", f"--out={tmp_path}"])
    (record,) = json.loads((tmp_path / "plans.json").read_text())
    assert record.pop("model_us") > 0
    # 600 rows are 19 chains of two steps each, and 16 chains fill a tile.
    counts = {"levels": 600, "global_hops": 1, "waits": 37, "serial_loads": 1, "serial_loads_8": 1}
    assert record == {"name": "bidiagonal 10^6", **counts}
