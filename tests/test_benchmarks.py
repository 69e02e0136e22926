"""The benchmarks' own logic, at toy size. No test here looks at a time."""

import json
import os
import signal
import time
from functools import partial

import cases
import gpu
import numpy as np
import patterns
import plans
import pytest
import scaling
import scipy.io
from isolation import isolated


@pytest.mark.cuda_tools
def test_the_gpu_benchmark_measures_everything_and_outlives_a_failing_peer(tmp_path):
    scipy.io.mmwrite(tmp_path / "U of a hollow matrix.mtx", patterns.counting(5) * 0)
    gpu.main(["--emulate", "--only=U of", f"--matrices={tmp_path}", f"--out={tmp_path}"])
    results = json.loads((tmp_path / "toy.json").read_text())
    (case,) = results["cases"]
    assert results["device"] == "emulated device"
    assert {"copy_gb_s", "shared_hop_ns", "global_hop_ns"} <= set(results)
    assert [key for key in case if key.endswith(("error", "stopped"))] == ["cupyx_error"]
    assert [name for name, ratio in gpu.ratios(case).items() if not ratio] == ["one-shot / cupyx"]
    assert (tmp_path / "toy.png").exists()
    assert not list(tmp_path.glob("gpu.*"))


def test_the_gpu_benchmark_does_not_time_a_wrong_or_unsteady_result(cuda):
    from gpu_case import Case

    figures, A = {}, cases.grid(5, 2)
    case = Case(A, figures.update, toy=True)
    x = cuda.planned(A, case.b)
    answers = {"wrong": iter([x * 1.001]), "race": iter([x, np.nextafter(x, 9)])}
    for key, sequence in answers.items():
        with case.attempt(key):
            case.measure(key, partial(next, map(cuda.array, sequence)), case.b, races=1)
    assert list(figures) == ["running", "wrong_error", "race_error"]
    assert gpu.own_faults(figures) == ["wrong_error", "race_error"]
    assert gpu.own_faults({"running": "direct", "cupyx_error": ""}) == ["direct"]
    assert all(key in figures[f"{key}_error"] for key in answers)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    ("mishap", "why"),
    [(lambda: time.sleep(600), "limit"), (lambda: os.kill(os.getpid(), signal.SIGKILL), "code -9")],
)
def test_a_hang_or_a_crash_keeps_what_was_measured_before_it(mishap, why):
    first, last = isolated("fork", 3, lambda emit: (emit({"ms": 1}), mishap()))
    assert first == {"ms": 1}
    assert why in last["stopped"]


@pytest.mark.parametrize(("script", "rows"), [(plans, 9), (scaling, 4)])
def test_a_benchmark_without_a_peer_writes_its_table(script, rows, tmp_path):
    script.main(["--toy", f"--out={tmp_path}"])
    (table,) = tmp_path.iterdir()
    assert table.read_text().count("\n| ") == rows + 2
