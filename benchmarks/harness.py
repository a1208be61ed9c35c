"""What the benchmarks share: running pytest as a user does, a bursty load, and intervals."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from scipy.stats import binomtest

ROOT = Path(__file__).resolve().parents[1]

# Computes and streams through memory for 50 to 600 ms, then rests for as long.
_BURSTS = """
import os, random, time, numpy
data, parent = numpy.ones(4_000_000), os.getppid()
while os.getppid() == parent:
    end = time.monotonic() + random.uniform(0.05, 0.6)
    while time.monotonic() < end:
        data *= 1.0
        sum(range(20_000))
    time.sleep(random.uniform(0.05, 0.6))
"""
_PEAK = """
import pathlib, resource

def pytest_unconfigure():
    pathlib.Path("peak").write_text(str(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
"""


def run_pytest(directory, *args, **environ):
    """Runs the real command in a fresh process. Returns its exit status and its seconds."""
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *args],
        cwd=directory,
        env=os.environ | {name: str(value) for name, value in environ.items()},
        capture_output=True,
        text=True,
    )
    if done.returncode not in (0, 1):
        raise RuntimeError(done.stdout + done.stderr)
    return done.returncode, time.perf_counter() - began


def run_gate(directory, scratch, *args, **environ):
    """The JSON report of a run, with its `status` and `seconds` added."""
    path = Path(scratch, "report.json")
    path.unlink(missing_ok=True)
    status, seconds = run_pytest(directory, f"--gpu-budget-report={path}", *args, **environ)
    return json.loads(path.read_text()) | {"status": status, "seconds": seconds}


def record_peak(suite):
    """Has each run in this folder leave its peak of resident memory for `peak_mib`."""
    (suite / "conftest.py").write_text(_PEAK)


def peak_mib(suite):
    return int((suite / "peak").read_text()) / 1024


def checks_of(report, kind):
    return [
        check | {"nodeid": test["nodeid"]}
        for test in report["tests"]
        for check in test["checks"]
        if check["kind"] == kind
    ]


@contextmanager
def load(is_on):
    """One bursty process for each core."""
    count = os.cpu_count() if is_on else 0
    processes = [subprocess.Popen([sys.executable, "-c", _BURSTS]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def share(hits):
    """`3/50 = 6.0% (1.3-16.5%)`, with the exact 95% interval."""
    hits = list(hits)
    if not hits:
        return "not run"
    low, high = binomtest(sum(hits), len(hits)).proportion_ci()
    return f"{sum(hits)}/{len(hits)} = {sum(hits) / len(hits):.1%} ({low:.1%}–{high:.1%})"


def plugin_at(ref, folder):
    """A folder for PYTHONPATH, with the package as it was at that revision."""
    archive, other = Path(folder, "other.zip"), Path(folder, "other")
    subprocess.run(["git", "archive", "-o", archive, ref, "pytest_gpubudget"], cwd=ROOT, check=True)
    shutil.unpack_archive(archive, other)
    return other
