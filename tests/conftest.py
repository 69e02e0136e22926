"""The devices that the suite runs on: the CPU, and either the emulated GPU or a real one."""

import gc
import os
import shutil
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from zlib import crc32

import pytest

ROOT = Path(__file__).parents[1]

os.environ["CUPY_CACHE_DIR"] = str(ROOT / "build" / "cupy")

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin on other workers' cores.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX shares the GPU with CuPy.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
os.environ.setdefault("JAX_ENABLE_X64", "1")

HAS_CUDA_TOOLS = bool(find_spec("cupy") and shutil.which("g++"))
SAMPLED_CASES = 3
OPT_IN = {
    "gpu",
    "matrices",
    "huge",
    "libraries",
}  # Marks that run only with the option of that name.


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run every test, not a sample")
    parser.addoption("--sample", action="store_true", help="sample even tests that were named")
    parser.addoption("--gpu", action="store_true", help="use a real GPU in place of the emulator")
    parser.addoption("--matrices", type=Path, help="a folder of Matrix Market files to test on")
    parser.addoption("--campaign", type=int, default=40, help="the number of seeded random cases")
    parser.addoption("--huge", action="store_true", help="use 26 GB of address space, on Linux")
    parser.addoption("--libraries", action="store_true", help="take other libraries' factors")
    parser.addoption("--large", action="store_true", help="emulate the large matrices too")
    parser.addoption("--no-pool", action="store_true", help="let a sanitizer see each array's ends")
    parser.addoption("--failures-at-once", action="store_true", help="print each as it happens")
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")


class FailurePrinter:
    """A run that is ended by a time-out never gets to its summary."""

    def __init__(self, config):
        self.config = config

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report):
        if report.failed:
            terminal = self.config.pluginmanager.get_plugin("terminalreporter")
            terminal.write_sep("_", report.nodeid)
            terminal.write_line(report.longreprtext)
            terminal.flush()


def pytest_configure(config):
    if config.getoption("failures_at_once"):
        config.pluginmanager.register(FailurePrinter(config))
    if HAS_CUDA_TOOLS and not config.getoption("gpu"):
        import emulator

        emulator.install()
    if config.getoption("no_pool"):
        import cupy

        cupy.cuda.set_allocator(None)


def pytest_report_header(config):
    lines = [f"devices: cpu, {'a real GPU' if config.getoption('gpu') else 'an emulated GPU'}"]
    return lines + ["a sample of the tests; --all runs every one"] * is_sampled(config)


def pytest_generate_tests(metafunc):
    gpu = "gpu" if metafunc.config.getoption("gpu") else "emulated"
    marks = [pytest.mark.cuda] + [pytest.mark.cuda_tools] * (gpu == "emulated")
    cuda = pytest.param(gpu, marks=marks)
    cpus = ["cpu", "unpacked"][: 1 + bool(metafunc.definition.get_closest_marker("unpacked_too"))]
    for name, kinds in (("device", [*cpus, cuda]), ("cuda", [cuda])):
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, kinds, indirect=True)
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("campaign")))


def pytest_itemcollected(item):
    if "emulated" in item.fixturenames:
        item.add_marker("cuda_tools")


def is_sampled(config):
    """Whoever chooses tests, by a path or an option, gets all that they chose."""
    option, has_paths = config.option, config.args_source == config.ArgsSource.ARGS
    chosen = option.keyword or option.markexpr or any(getattr(option, name) for name in OPT_IN)
    return option.sample or not (option.all or has_paths or chosen)


def sample_of(items):
    """A few cases of each test on each device. A checksum spreads them over its parameters."""
    cases = defaultdict(list)
    for item in sorted(items, key=lambda item: (crc32(item.name[::-1].encode()), item.nodeid)):
        if not item.get_closest_marker("slow"):
            cases[item.nodeid.partition("[")[0], bool(item.get_closest_marker("cuda"))].append(item)
    return {item for own in cases.values() for item in own[:SAMPLED_CASES]}


def pytest_collection_modifyitems(config, items):
    def applies(item):
        marks = {mark.name for mark in item.iter_markers()}
        if config.getoption("gpu") and "cuda_tools" in marks:
            return False  # What stands in for a GPU.
        if config.getoption("no_pool") and "holds_up" in marks:
            return False  # cudaFree would wait for the stream.
        too_slow = {"large", "cuda_tools"} <= marks and not config.getoption("large")
        return not too_slow and all(config.getoption(mark) for mark in marks & OPT_IN)

    kept = set(filter(applies, items))
    kept = sample_of(kept) if is_sampled(config) else kept
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = (item for item in items if item in kept)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda_tools") and not HAS_CUDA_TOOLS:
        pytest.skip("needs CuPy and g++")


def _refusing_skips(report, config):
    if report.skipped and config.getoption("no_skips"):
        report.outcome, report.longrepr = "failed", f"skipped: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _refusing_skips((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _refusing_skips((yield), collector.config)


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """Else each collection walks all of Numba, PyTorch and JAX, which takes a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def small_triangles(request, monkeypatch):
    """Most tests' triangles are too small to be packed. They are, but on the device "unpacked"."""
    device = getattr(request.node, "callspec", None) and request.node.callspec.params.get("device")
    if not (request.node.get_closest_marker("as_shipped") or device == "unpacked"):
        monkeypatch.setattr("trisolve._backends.cpu.backend.FEWEST_PACKED", 0)


@pytest.fixture
def device(request):
    from devices import Device

    return Device("cpu" if request.param == "unpacked" else request.param)


@pytest.fixture
def cuda(request):
    from devices import Device

    return Device(request.param)


@pytest.fixture(params=["direct", "planned"])
def solve(request, device):
    """``spsolve_triangular`` or a ``TriangularSolver`` on each device, from NumPy to NumPy."""
    return getattr(device, request.param)


@pytest.fixture
def calls(binding, monkeypatch):
    """The name of each operation that a binding runs, and the shapes of its operands."""
    seen, run = [], binding.run

    def spy(name, owner, precision, transpose, *arrays):
        seen.append((name, *(array.shape for array in arrays[:-1])))
        run(name, owner, precision, transpose, *arrays)

    monkeypatch.setattr(binding, "run", spy)
    return seen


@pytest.fixture
def emulated():
    """The emulated device, for what only it can show."""
    from devices import Device

    return Device("emulated")
