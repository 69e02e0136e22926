"""No state of the kernels' disk cache changes an answer or fails a solve."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from processes import install, python

pytestmark = pytest.mark.slow  # Each test starts processes that compile.

PRELUDE = """
import numpy as np, trisolve
from numba.core import event
def solve(precision=None):
    return trisolve.spsolve_triangular([[2, 0], [1, 4]], [2, 5], precision=precision).tolist()
"""
# The two 16-bit formats travel as integers of one size, so each one's kernels accept the other.
HALVES = "[solve('float16'), solve('bfloat16')]"
RIGHT = [[1.0, 1.0]] * 2


def run(folder, expression, before="", **environment):
    """The expression's value in a new process, and whether that process compiled anything."""
    program = f"""{before}{PRELUDE}
with event.install_recorder("numba:compile") as compiled:
    value = {expression}
print((value, bool(compiled.buffer)))"""
    environment = {"NUMBA_CACHE_DIR": str(folder / "cache")} | environment
    output = python("-B", "-c", program, cwd=folder, **environment)
    assert output.startswith("("), output
    return eval(output)


def entries(folder):
    return sorted((folder / "cache" / "trisolve").iterdir())


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """An installation whose cache was filled by processes that started together."""
    folder = tmp_path_factory.mktemp("filled")
    install(folder)
    orders = [HALVES, "[solve('bfloat16'), solve('float16')]"] * 2
    with ThreadPoolExecutor(len(orders)) as pool:
        found = [value for value, _ in pool.map(lambda order: run(folder, order), orders)]
    assert found == [RIGHT] * len(orders)
    return folder


@pytest.fixture
def warm(filled, tmp_path):
    return shutil.copytree(filled, tmp_path / "warm")


@pytest.fixture
def toy(tmp_path):
    """An installation with one more kernel, whose answer shows which sources it was built from."""
    package = install(tmp_path)
    with (package / "kernels/cpu/lanes.py").open("a") as file:
        file.write("TENS = 10\n")
    (tmp_path / "own").mkdir()
    (tmp_path / "own/units.py").write_text("UNITS = 1\n")
    (tmp_path / "own/toy.py").write_text(
        "from trisolve.kernels.cpu import jit, lanes\n"
        "from .units import UNITS\n"
        "@jit.kernel\n"
        "def answer(): return lanes.TENS + UNITS\n"
    )
    return tmp_path


def answer(folder, before="", **environment):
    return run(folder, "__import__('own.toy').toy.answer()", before, **environment)


def test_a_later_process_compiles_nothing_and_the_installation_gains_no_file(warm, tmp_path):
    assert run(warm, HALVES) == (RIGHT, False)
    used, fresh = warm / "trisolve", install(tmp_path)
    assert {p.relative_to(used) for p in used.rglob("*")} == {
        p.relative_to(fresh) for p in fresh.rglob("*")
    }


def test_damaged_entries_are_compiled_again_and_replaced(warm):
    damages = [
        lambda stored: b"",
        lambda stored: stored[:-1],
        lambda stored: stored[:32] + bytes(len(stored) - 32),
        lambda stored: stored[:999] + bytes([stored[999] ^ 1]) + stored[1000:],
    ]
    assert len(entries(warm)) >= len(damages)
    damaged = {p: damages[at % len(damages)](p.read_bytes()) for at, p in enumerate(entries(warm))}
    for path, contents in damaged.items():
        path.write_bytes(contents)
    assert run(warm, HALVES) == (RIGHT, True)
    assert [path for path, contents in damaged.items() if path.read_bytes() == contents] == []
    assert run(warm, HALVES) == (RIGHT, False)


def test_swapped_entries_are_not_believed(warm):
    first, second = (path for path in entries(warm) if path.name.startswith("solve_by_rows"))
    contents = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(contents)
    assert run(warm, HALVES) == (RIGHT, True)


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: os.symlink(path, path)])
def test_an_entry_that_is_no_file_is_passed_over(toy, make):
    assert answer(toy) == (11, True)
    [entry] = entries(toy)
    entry.unlink()
    make(entry)
    assert answer(toy) == (11, True)
    assert entries(toy) == [entry]


@pytest.mark.parametrize(
    ("path", "line", "expected"),
    [("trisolve/kernels/cpu/lanes.py", "TENS = 20", 21), ("own/units.py", "UNITS = 2", 12)],
)
def test_an_upgrade_of_a_helper_alone_is_noticed_though_the_disk_is_full(toy, path, line, expected):
    assert answer(toy) == (11, True)
    before = entries(toy)
    with (toy / path).open("a") as file:
        file.write(line)
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))"
    assert answer(toy, full) == (expected, True)
    assert entries(toy) == before
    assert [answer(toy), answer(toy)] == [(expected, True), (expected, False)]


def test_an_upgrade_under_a_running_process_leaves_no_entry_of_mixed_sources(toy):
    lanes = toy / "trisolve/kernels/cpu/lanes.py"
    old = lanes.read_text()
    # The new file arrives once the cache has read the old one, and before it is imported.
    upgrade = f"""
import sys
class Upgrade:
    def find_spec(name, *_):
        if name.endswith(".lanes"):
            open({str(lanes)!r}, "a").write("TENS = 20")
sys.meta_path.insert(0, Upgrade)"""
    assert answer(toy, upgrade) == (21, True)
    lanes.write_text(old)
    assert answer(toy) == (11, True)


def test_another_numba_processor_or_setting_has_entries_of_its_own(toy):
    assert answer(toy) == (11, True)
    assert answer(toy, "import numba; numba.__version__ += '.post1'") == (11, True)
    assert answer(toy, NUMBA_CPU_NAME="generic") == (11, True)
    assert answer(toy, NUMBA_BOUNDSCHECK="1") == (11, True)
    assert answer(toy) == (11, False)


def test_sources_that_cannot_be_read_are_not_cached(toy):
    shutil.make_archive(toy / "own", "zip", toy, "own")
    shutil.rmtree(toy / "own")
    zipped = "import sys; sys.path.append('own.zip')"
    assert [answer(toy, zipped), answer(toy, zipped)] == [(11, True)] * 2


@pytest.mark.parametrize(("variable", "place"), [("XDG_CACHE_HOME", ""), ("HOME", ".cache")])
def test_the_cache_is_in_the_users_cache_folder(toy, variable, place):
    answer(toy, **{"NUMBA_CACHE_DIR": "", "XDG_CACHE_HOME": "", variable: str(toy / "user")})
    assert [path.parent for path in toy.rglob("answer-*")] == [toy / "user" / place / "trisolve"]


def test_a_solve_needs_no_cache(toy):
    # Unlike a permission, this stops root too.
    assert run(toy, "solve()", NUMBA_CACHE_DIR=os.devnull) == ([1, 1], True)


HOLDERS = {
    "compiles": """
class Pause(event.Listener):
    on_start = on_end = pause
event.register("numba:compile", Pause())
work = solve""",
    "is in LLVM": """
from llvmlite.binding import ffi
def work():
    with ffi.lib._lock:
        pause()""",
    "imports ml_dtypes": """
class Pause:
    def find_spec(name, *_):
        if name.startswith("ml_dtypes."):
            pause()
sys.meta_path.insert(0, Pause)
work = lambda: solve("bfloat16")""",
}


@pytest.mark.parametrize("other_thread", HOLDERS)
def test_a_child_solves_though_another_thread_was_busy_at_the_fork(warm, other_thread):
    program = f"""{PRELUDE}
import os, signal, sys, threading, time
inside, forking = threading.Event(), threading.Event()
os.register_at_fork(before=forking.set)
def pause(*_):
    if not inside.is_set():
        inside.set(), forking.wait(), time.sleep(0.5)
{HOLDERS[other_thread]}
threading.Thread(target=work).start()
inside.wait()
if not os.fork():
    signal.alarm(60)
    print(solve("bfloat16"), flush=True)
    os._exit(0)
print(os.wait()[1], solve("float16"))"""
    cache = str(warm / "cache")
    output = python("-Wignore", "-c", program, cwd=warm, NUMBA_CACHE_DIR=cache)
    assert output == "[1.0, 1.0]\n0 [1.0, 1.0]\n"


def test_widths_that_different_processes_compiled_can_be_used_together(tmp_path):
    """Such processes number their types alike, so a symbol must not be named by that number."""
    before = """
import numpy as np, scipy.sparse as sp, trisolve
T = trisolve.TriangularSolver(2 * sp.eye_array(50_000, format="csr"), threads=2)
def solves(*widths):
    assert T.info["threads"] == 2
    return all((T @ np.full((50_000, k), 2.0) == 1).all() for k in widths)
"""
    install(tmp_path)
    run(tmp_path, "solves()", before)
    with ThreadPoolExecutor() as pool:
        assert [*pool.map(lambda k: run(tmp_path, f"solves({k})", before), (2, 3))] == [
            (True,) * 2
        ] * 2
    assert run(tmp_path, "solves(2, 3)", before) == (True, False)
