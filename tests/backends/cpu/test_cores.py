"""The default number of threads keeps within a container's quota and the process's affinity."""

import ctypes
import os
import sys

import cases
import pytest

import trisolve
from trisolve._backends.cpu import cores

V1 = "4:memory:/a\n2:cpu,cpuacct:{}\n0::/\n"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "300000 100000\n"}, 3),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "5000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "max 100000\n"}, None),
        ("0::/a/b:c\n", {"a/cpu.max": "400 100\n", "a/b:c/cpu.max": "max 100\n"}, 4),
        ("0::/a/b:c\n", {"a/cpu.max": "400 100\n", "a/b:c/cpu.max": "200 100\n"}, 2),
        ("0::/a\n", {"other/cpu.max": "200 100\n"}, None),
        (V1.format("/a"), v1("cpu/a", 200_000), 2),
        (V1.format("/docker/1f"), v1("cpu", 600_000), 6),  # The host's name for its topmost group.
        (V1.format("/a"), v1("cpu/a", -1), None),
        ("0::/\n", {"cpu.max": ""}, None),
        ("0::/\n", {"cpu.max": "100 0"}, None),
        ("nonsense", {}, None),
        (None, {}, None),
    ],
)
def test_the_quota_is_the_least_of_the_own_group_and_its_ancestors(
    groups, files, expected, tmp_path
):
    if os.name == "nt":
        groups = groups and groups.replace("b:c", "b")
        files = {name.replace("b:c", "b"): text for name, text in files.items()}
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.quota(tmp_path) == (expected or sys.maxsize)


def test_the_quota_limits_the_default_alone(monkeypatch):
    monkeypatch.setattr(cores, "_in_affinity", lambda: 64)
    monkeypatch.setattr(cores, "quota", lambda: 2)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    A = cases.red_black(800)
    assert [trisolve.TriangularSolver(A, threads=t).info["threads"] for t in (None, 5)] == [2, 5]


def test_the_default_follows_the_affinity_as_this_system_sets_it(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    before = cores.usable_cores()
    if sys.platform == "win32":
        kernel, own, process = ctypes.windll.kernel32, ctypes.c_size_t(), ctypes.c_void_p(-1)
        kernel.GetProcessAffinityMask(process, ctypes.byref(own), ctypes.byref(ctypes.c_size_t()))
        masks = ctypes.c_size_t(own.value & -own.value), own
        restrict = kernel.SetProcessAffinityMask
    else:
        own, process, restrict = os.sched_getaffinity(0), 0, os.sched_setaffinity
        masks = {min(own)}, own
    found = []
    for mask in masks:
        restrict(process, mask)
        found.append(cores.usable_cores())
    assert found == [1, before]
