"""Several workers and several commands: the same results, and one measurement on a card."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from pytest_gpubudget.model.errors import GpuBudgetError
from pytest_gpubudget.plugin import spreading
from pytest_gpubudget.system import locks

MANY = """
    @pytest.mark.gpu_budget(mb=3)
    @pytest.mark.parametrize("n", range(200))
    def test_it(n):
        mib(1 + n / 100 + knob("MORE", 0) * (n % 50 == 7))
"""


def essence(result):
    return [(name, test.outcome, test.peaks, test.checks) for name, test in result.tests.items()]


def test_two_workers_give_the_files_figures_and_verdicts_of_one(suite):
    suite.write(MANY)
    suite.update("-n", "2").assert_outcomes(passed=200)
    spread = suite.baselines()
    assert len(json.loads(spread["memory/cpu/test_it.json"])["tests"]) == 200
    shutil.rmtree(suite.path / "baselines")
    suite.update()
    assert suite.baselines() == spread
    serial = suite.check(MORE=1.5)
    serial.assert_outcomes(passed=196, failed=4)
    assert essence(suite.check("-n", "2", MORE=1.5)) == essence(serial)


def test_two_updates_at_once_lose_nothing(suite):
    suite.write(MANY)
    command = [sys.executable, "-m", "pytest", "--update-baselines", "--gpu-budget-gpu=none", "-k"]
    updates = [subprocess.Popen([*command, k], cwd=suite.path) for k in ("[1", "not [1")]
    assert [update.wait() for update in updates] == [0, 0]
    assert len(json.loads(suite.baselines()["memory/cpu/test_it.json"])["tests"]) == 200


def test_a_worker_elsewhere_is_sent_the_baselines_and_writes_none(suite, tmp_path):
    suite.write("@pytest.mark.gpu_budget(mb=99)\ndef test_it(): mib(knob('SIZE', 4))")
    shutil.copytree(suite.path, remote := tmp_path / "remote")
    elsewhere = ("--dist=load", "--tx", f"popen//chdir={remote}")
    suite.update(*elsewhere).assert_outcomes(passed=1)
    result = suite.check(*elsewhere, "--gpu-budget-candidates=next", SIZE=8)
    assert result.tests["test_it"].by_kind["memory"]["reference"] == 4 * 2**20
    assert (suite.path / "next/memory/cpu/test_it.json").exists()
    assert not list(remote.rglob("*.json"))
    (suite.path / "baselines/memory/cpu/test_it.json").write_text("{")
    assert "not valid JSON" in suite.check(*elsewhere).text


NOTING = """
import time, pytest

@pytest.fixture(autouse=True)
def note():
    began = time.monotonic()
    yield
    with open("spans", "a") as file:
        print(began, time.monotonic(), file=file)
"""


@pytest.fixture
def lock_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GPU_LOCK_DIR", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return tmp_path


def test_the_test_that_a_worker_crashes_in_fails(suite):
    suite.write("""
        pytestmark = pytest.mark.gpu_budget(mb=9)

        @pytest.fixture
        def crash():
            os._exit(1)

        def test_in_its_body(): os._exit(1)
        def test_in_its_setup(crash): pass
        def test_after(): mib(1)
    """)
    result = suite.update("-n", "1", fresh=True)
    assert [test.outcome for test in result.tests.values()] == ["failed", "failed", "passed"]
    assert "crashed" in result.tests["test_in_its_body"].reason
    assert list(json.loads(suite.baselines()["memory/cpu/test_it.json"])["tests"]) == ["test_after"]


def test_workers_whose_threads_would_fill_the_cores_take_turns(suite, lock_folder):
    suite.pytester.makeconftest(f"{NOTING}\nimport torch; torch.get_num_threads = lambda: 9999")
    suite.write("""
        @pytest.mark.gpu_budget(mb=9)
        @pytest.mark.parametrize("n", range(4))
        def test_it(n): time.sleep(0.5)
    """)
    suite.check("-n", "2", fresh=True).assert_outcomes(passed=4)
    lines = (line.split() for line in (suite.path / "spans").read_text().splitlines())
    spans = sorted((float(a), float(b)) for a, b in lines)
    assert all(first[1] <= second[0] for first, second in itertools.pairwise(spans))


HOLDER = """
import os, time
from pytest_gpubudget.system import locks
held = locks.Locks(locks.machine_folder())
held.hold(["card"])
child = os.fork()
if child:
    print(child, flush=True)
time.sleep(60)
"""


def test_a_lock_goes_with_its_holder_though_a_fork_lives_on(lock_folder, monkeypatch):
    monkeypatch.setattr(locks, "LONGEST_WAIT_S", 0.1)
    mine = locks.Locks(lock_folder)
    with subprocess.Popen([sys.executable, "-c", HOLDER], stdout=subprocess.PIPE) as holder:
        child = int(holder.stdout.readline())
        try:
            assert [process.pid for process in locks.takers("card")] == [holder.pid]
            with pytest.raises(GpuBudgetError, match="has held card"):
                mine.hold(["another", "card"])
            holder.kill()
            holder.wait()
            monkeypatch.setattr(locks, "LONGEST_WAIT_S", 10)
            mine.hold(["card"])
            locks.Locks(lock_folder).hold(["card"])  # As a pytest that the holder's test starts.
        finally:
            holder.kill()
            os.kill(child, signal.SIGKILL)
            mine.close()
    assert locks.takers("card") == [] and locks.HELD_VARIABLE not in os.environ


ALIKE = [("GPU-a", "A"), ("GPU-b", "A"), ("GPU-c", "A")]
MIXED = [("GPU-a", "A"), ("GPU-b", "B"), ("GPU-c", "A")]


@pytest.mark.parametrize(
    ("worker", "cards", "environ", "order"),
    [
        (1, ALIKE, {}, "1,2,0"),
        (3, ALIKE, {}, "0,1,2"),
        (1, ALIKE, {"CUDA_VISIBLE_DEVICES": "2, 0"}, "0,2"),
        (1, ALIKE, {"CUDA_VISIBLE_DEVICES": ""}, None),
        (1, ALIKE, {"CUDA_VISIBLE_DEVICES": "-1"}, None),
        (1, MIXED, {}, None),
        (1, MIXED, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "2,0,1"),
        (1, MIXED, {"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b,GPU-c"}, "GPU-c,GPU-a,GPU-b"),
    ],
)
def test_which_card_a_worker_gets(worker, cards, environ, order):
    assert spreading.order_for(worker, cards, environ) == (order and order.split(","))
