"""The plugin's time and memory for each test, from 200 to 2,000 tests.

    python benchmarks/scale.py    # 8 to 14 minutes

The tests do next to nothing. A cost is that of a measuring run less that of a plain one, and
less the same difference for a single test, which is the start-up. The clock runs from when torch
has been imported, which takes seconds that vary, until the reports have been written.
"""

import os
import shutil
import statistics
import tempfile
from pathlib import Path

from harness import peak_mib, record_peak, run_pytest
from tabulate import tabulate

TESTS = """
import atexit, os, pathlib, time, pytest, torch, torch._dynamo

began = time.perf_counter()
atexit.register(lambda: pathlib.Path("seconds").write_text(str(time.perf_counter() - began)))

each = pytest.mark.parametrize("n", range(int(os.environ["TESTS"])))

@each
@pytest.mark.gpu_budget(mb=10)
def test_marker(gpubudget_device, n):
    torch.ones(1000, device=gpubudget_device).sum()

@each
@pytest.mark.gpu_budget(mb=10, rerun=False)
def test_fixture(profiler, n):
    profiler(lambda: torch.ones(1000, device=profiler.device).sum(), steps=2, warmup=0)
"""
REPORTS = [f"--gpu-budget-report=report.{ending}" for ending in ("json", "md", "html")]
MODES = {
    "update": ["--update-baselines"],
    "check, three reports": ["--gpu-budget", "--gpu-budget-strict", *REPORTS],
}
COUNTS, ROUNDS = (1, 200, 2000), 3


def run(suite, test, count, args):
    chosen = ("-p", "pytest_gpubudget.plugin", f"test_it.py::{test}")
    status, _ = run_pytest(suite, *chosen, *args, TESTS=count)
    assert status == 0
    return float((suite / "seconds").read_text()), peak_mib(suite)


def added(suite, test, count):
    """By mode: the seconds and MiB beyond a plain run, each the median of the rounds."""
    found = {mode: [] for mode in MODES}
    for _ in range(ROUNDS):
        shutil.rmtree(suite / "baselines", ignore_errors=True)
        plain = run(suite, test, count, [])
        for mode, args in MODES.items():
            measuring = run(suite, test, count, args)
            found[mode].append([a - b for a, b in zip(measuring, plain, strict=True)])
    return {m: list(map(statistics.median, zip(*f, strict=True))) for m, f in found.items()}


def main():
    os.environ.update(OMP_NUM_THREADS="1", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        (suite := Path(folder)).joinpath("test_it.py").write_text(TESTS)
        record_peak(suite)
        for test in ("test_marker", "test_fixture"):
            start, *larger = (added(suite, test, count) for count in COUNTS)
            for mode in MODES:
                for count, found in zip(COUNTS[1:], larger, strict=True):
                    seconds, mib = (a - b for a, b in zip(found[mode], start[mode], strict=True))
                    each = 1e3 * seconds / (count - 1), 1024 * mib / (count - 1)
                    rows.append((test, mode, count, *each))
    print(tabulate(rows, ("tests", "run", "count", "ms each", "KiB each"), floatfmt=".1f"))


if __name__ == "__main__":
    main()
