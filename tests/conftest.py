import gc
import json
import os
import sys
import sysconfig
import tempfile
import textwrap
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from _pytest.pytester import SysModulesSnapshot
from hypothesis import settings

from pytest_gpubudget import cli

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")

HEADER = """\
import os, time
import pytest, torch
from torch import nn

def mib(size, device="cpu"):
    return torch.zeros(int(size * 2**20), dtype=torch.uint8, device=device)

def knob(name, default):
    return float(os.environ.get(name, default))

"""


@pytest.fixture(autouse=True)
def keep_libraries_imported(monkeypatch):
    """pytester unloads what a run imported, and torch cannot be imported twice."""
    installed = (entry for entry in sys.path if entry.endswith("site-packages"))
    libraries = (sysconfig.get_path("stdlib"), sysconfig.get_path("platlib"), *installed)

    def is_library(name):
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__") or libraries[0]
        return name.startswith(("pytest_gpubudget", "torch")) or file.startswith(libraries)

    create = SysModulesSnapshot.__init__
    monkeypatch.setattr(
        SysModulesSnapshot, "__init__", lambda self, preserve=None: create(self, is_library)
    )


@pytest.fixture(scope="session", autouse=True)
def quick_children():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent / "startup"), prepend=os.pathsep)
        yield


@pytest.fixture(autouse=True)
def small_heap():
    """The plugin searches the heap, which here has all that the earlier tests imported."""
    gc.collect()
    gc.freeze()


# A clock that only the suite's own steps move, so that no test depends on the machine's speed.
VIRTUAL_CLOCK = """
import os, pytest
from pytest_gpubudget.system import clock
from pytest_gpubudget.devices import reference

@pytest.fixture(autouse=True)
def spend(monkeypatch):
    wall, cpu = [0.0], [0.0]
    pace = float(os.environ.get("PACE", 1))
    parts = ("python", "dispatch", "products", "memory")
    monkeypatch.setattr(clock, "now", lambda: wall[0])
    monkeypatch.setattr(clock, "cpu_time", lambda: cpu[0])
    monkeypatch.setattr(clock.Scheduler, "waits", lambda self: clock.Waits())
    monkeypatch.setattr(reference, "time_reference", lambda: dict.fromkeys(parts, 2e-4 * pace))
    monkeypatch.setattr(reference, "time_python", lambda: 2e-4 * pace)
    with open(os.environ["LOG"], "a") as log:
        print("ran", os.getpid(), file=log)

    def spend(compute_ms, sleep_ms=0):
        cpu[0] += compute_ms * pace / 1e3
        wall[0] += (compute_ms * pace + sleep_ms) / 1e3
    return spend

with open(os.environ["LOG"], "a") as log:
    print("started", os.getpid(), file=log)
"""


class Suite:
    """A user's project, run through pytest. Its report comes back parsed."""

    def __init__(self, pytester, monkeypatch):
        self.pytester = pytester
        self.path = pytester.path
        self._monkeypatch = monkeypatch
        #: Plain CPU bytes are round figures. None leaves the plugin's default, which predicts.
        self.gpu = "none"
        self.ini()

    def ini(self, *lines):
        # pytest-benchmark runs `git describe --dirty`, which rewrites a repository's index.
        # Each run of pytest-rerunfailures leaves a thread, which every later step would look at.
        without = ("benchmark", "hypothesispytest", "randomly", "rerunfailures")
        base = ["[pytest]", "addopts =" + "".join(f" -p no:{name}" for name in without)]
        base.append("asyncio_default_fixture_loop_scope = function")
        self.pytester.makeini("\n".join([*base, *lines]))

    def write(self, source, name="test_it.py"):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(HEADER + textwrap.dedent(source))

    def use_virtual_clock(self):
        self.log = self.path.parent / f"{self.path.name}.log"
        self.temporary = self.path.parent / f"{self.path.name}-tmp"
        self.temporary.mkdir()
        self._monkeypatch.setenv("LOG", str(self.log))
        self._monkeypatch.setenv("TMPDIR", str(self.temporary))
        self._monkeypatch.setattr(tempfile, "tempdir", None)
        self.pytester.makeconftest(VIRTUAL_CLOCK)

    def processes(self, event):
        """The processes that have logged this event since the last run began."""
        lines = self.log.read_text().splitlines() if self.log.exists() else []
        return [int(line.split()[1]) for line in lines if line.startswith(event)]

    def leftovers(self):
        """Processes and folders that a run has left behind."""
        alive = []
        for pid in {*self.processes("started"), *self.processes("ran")} - {os.getpid()}:
            with suppress(psutil.NoSuchProcess):
                alive += [pid] if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE else []
        return alive + list(self.temporary.glob("gpubudget-*"))

    def run(self, *args, fresh=False, device="cpu", **knobs):
        report = self.path / "report.json"
        for stale in (report, getattr(self, "log", report)):
            stale.unlink(missing_ok=True)
        args = (f"--gpu-budget-device={device}", f"--gpu-budget-report={report}", *args)
        if self.gpu:
            args = (f"--gpu-budget-gpu={self.gpu}", *args)
        with self._monkeypatch.context() as patch:
            for name, value in knobs.items():
                patch.setenv(name, str(value))
            run = self.pytester.runpytest_subprocess if fresh else self.pytester.runpytest_inprocess
            result = run(*args)
        result.text = result.stdout.str() + result.stderr.str()
        result.report = json.loads(report.read_text()) if report.exists() else {"tests": []}
        result.tests = {t["nodeid"].partition("::")[2]: view(t) for t in result.report["tests"]}
        return result

    def check(self, *args, **options):
        return self.run("--gpu-budget", *args, **options)

    def update(self, *args, **options):
        return self.run("--update-baselines", *args, **options)

    def baselines(self, pattern="**/*.json"):
        folder = self.path / "baselines"
        return {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.glob(pattern)}


def view(test):
    peaks = [m["memory"]["peak_allocated_bytes"] for m in test["measurements"]]
    peaks = [peak and peak / 2**20 for peak in peaks]
    return SimpleNamespace(
        **test,
        peaks=peaks,
        peak=peaks[0] if peaks else None,
        verdicts={check["kind"]: check["verdict"] for check in test["checks"]},
        by_kind={check["kind"]: check for check in test["checks"]},
    )


@pytest.fixture
def suite(pytester, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("COLUMNS", "200")
    for name in [name for name in os.environ if name.startswith(("GITHUB_", "PYTEST_XDIST"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setitem(os.environ, "PYTHONDONTWRITEBYTECODE", "1")
    return Suite(pytester, monkeypatch)


@pytest.fixture
def gpubudget(capsys):
    """The command. Returns its exit status and all that it printed."""

    def run(*args):
        capsys.readouterr()
        status = cli.main([str(arg) for arg in args])
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """Two threads on two busy cores can be tens of times slower than one."""
    import torch

    torch.set_num_threads(1)


@pytest.fixture
def predicting(suite, monkeypatch):
    """A suite that is run with the plugin's own default for a machine without a GPU."""
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "CUBLAS_WORKSPACE_CONFIG"):
        monkeypatch.delenv(name, raising=False)
    suite.gpu = None
    suite.ini("gpubudget_rerun = false")
    return suite
