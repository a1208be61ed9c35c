"""Kills of a real update, and how long a file past its limits takes to be refused.

python benchmarks/mishaps.py    # about seven minutes
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import run_pytest

from pytest_gpubudget.baselines import format as baseline
from pytest_gpubudget.baselines.store import Key, Store
from pytest_gpubudget.model.errors import GpuBudgetError
from pytest_gpubudget.report import loading

MODULES, TESTS, KILLS = 40, 5, 20
MODULE = f"""
import os, pytest, torch

@pytest.mark.gpu_budget(mb=99)
@pytest.mark.parametrize("n", range({TESTS}))
def test_it(n):
    torch.empty(int(os.environ["SIZE"]) * 2**18)
"""
CONFTEST = """
import os, time, pytest

@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_sessionfinish():
    os.write(2, b"writing\\n")
    began = time.monotonic()
    yield
    with open("writing_s", "w") as file:
        file.write(str(time.monotonic() - began))
"""
UPDATE = ("--update-baselines", "--gpu-budget-gpu=none")


def sizes(suite):
    """In MiB, by file. It raises if a file cannot be read, or has lost a test."""
    found = []
    for path in suite.glob("baselines/memory/*/*.json"):
        tests = baseline.decode(path.read_bytes(), "memory").tests.values()
        (size,) = {entry["default"].peak_allocated_bytes // 2**20 for entry in tests}
        assert len(tests) == TESTS
        found.append(size)
    assert len(found) == MODULES
    return found


def kills(suite):
    for number in range(MODULES):
        (suite / f"test_{number}.py").write_text(MODULE)
    (suite / "conftest.py").write_text(CONFTEST)
    _, whole_s = run_pytest(suite, *UPDATE, SIZE=1)
    writing_s, chance, size = float((suite / "writing_s").read_text()), random.Random(0), 1
    for when, span_s in (("at any moment", whole_s), ("while it writes", writing_s)):
        midway = 0
        for _ in range(KILLS):
            with subprocess.Popen(
                [sys.executable, "-m", "pytest", "-q", *UPDATE],
                cwd=suite,
                env=os.environ | {"SIZE": str(size := size + 1)},
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
            ) as update:
                while span_s == writing_s and b"writing" not in (line := update.stderr.readline()):
                    assert line
                time.sleep(chance.uniform(0, span_s))
                update.kill()
            midway += 0 < sizes(suite).count(size) < MODULES
        print(f"{KILLS} kills {when}: all files whole; {midway} fell between two files")
    assert run_pytest(suite, *UPDATE, SIZE=1)[0] == 0 and set(sizes(suite)) == {1}
    assert not list(suite.rglob("*.tmp"))


def refusals(folder):
    key = Key("memory", "cpu", "test_it.py::test_it")
    (path := Store(folder).path(key)).parent.mkdir(parents=True)
    readers = {
        "baseline": (baseline.LIMITS, lambda: Store(folder).get(key)),
        "report": (loading.LIMITS, lambda: loading.load(path)),
    }
    for kind, (limits, read) in readers.items():
        half = limits.mib * 2**19
        spoils = {
            "of 64 GiB": lambda: (path.touch(), os.truncate(path, 2**36)),
            "a million levels deep": lambda: path.write_text("[" * 10**6 + "]" * 10**6),
            "of its full size, and deep": lambda n=half: path.write_text("[" * n + "]" * n),
            "of its full size, and deep only at its end": lambda n=half - 99: path.write_text(
                "[]" * n + "[" * 99 + "]" * 99
            ),
        }
        for how, spoil in spoils.items():
            spoil()
            began = time.perf_counter()
            try:
                read()
            except GpuBudgetError as error:
                assert "limit" in str(error)
                print(f"a {kind} {how}: refused in {1e3 * (time.perf_counter() - began):.1f} ms")
            else:
                raise AssertionError(f"a {kind} {how} was read")
            path.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        refusals(Path(name, "refusals"))
        kills(Path(name))
