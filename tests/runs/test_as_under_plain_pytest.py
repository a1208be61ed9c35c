"""Fresh runs leave a suite's files, locks, ports and outcomes as plain pytest would."""

import os
import signal
import subprocess
import sys

import pytest

from tests.runs.test_fresh_runs import verdicts, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's locks and signals")

SESSION_HOOK = """
import shutil
def pytest_sessionstart(session):
    if not hasattr(session.config, "workerinput"):
        shutil.rmtree("artifacts")
        os.mkdir("artifacts")
"""
FILES = """
    import shutil, sqlite3, subprocess, threading
    from pathlib import Path
    if knob("THREAD", 0):
        threading.Thread(target=time.sleep, args=[600], daemon=True).start()

    @pytest.fixture(scope="module")
    def settings():
        shutil.copy("settings.yaml", "settings.bak")
        Path("settings.yaml").write_text("test values")
        os.makedirs("data", exist_ok=True)
        yield
        shutil.copy("settings.bak", "settings.yaml")
        subprocess.run(["rm", "-r", "data"], check=True)

    def test_earlier(): Path("artifacts/result").write_text("1")
    def test_train(profiler, spend, settings):
        profiler(lambda: spend(10), steps=5)
        with open("runs.txt", "a") as log:
            log.write("once")
        torch.save({}, f"artifacts/checkpoint-{len(os.listdir('artifacts'))}")
        with sqlite3.connect("runs.db") as database:
            database.execute("create table if not exists runs (n)")
            database.execute("insert into runs values (1)")
    def test_later(settings): assert os.path.isdir("data")
"""


@pytest.fixture
def timed(suite):
    suite.use_virtual_clock()
    return suite


def files(suite):
    own = ("baselines", "report.json", ".pytest_cache", "stdout", "stderr", "runpytest")
    return {
        name: path.read_bytes() if path.is_file() else None
        for path in suite.path.rglob("*")
        if not (name := str(path.relative_to(suite.path))).startswith(own)
    }


@pytest.mark.parametrize(
    ("has_thread", "args"),
    [(0, ()), (1, ()), (0, ("-n", "2", "--dist=loadfile"))],
    ids=["forked", "in-process", "xdist"],
)
def test_a_suite_leaves_the_same_files(timed, has_thread, args):
    timed.write(FILES)
    with (timed.path / "conftest.py").open("a") as conftest:
        conftest.write(SESSION_HOOK)
    (timed.path / "artifacts").mkdir()
    (timed.path / "settings.yaml").write_text("my real settings")
    timed.run().assert_outcomes(passed=3)
    plain = files(timed)
    for name in ("runs.txt", "runs.db"):
        (timed.path / name).unlink()

    result = timed.update(*args, fresh=True, THREAD=has_thread)
    result.assert_outcomes(passed=3)
    assert verdicts(result) == ["pass"] and len(timed.processes("ran")) == 3 + 9
    assert files(timed) == plain and plain["settings.yaml"] == b"my real settings"
    assert timed.leftovers() == []


def test_a_new_process_leaves_no_file_either(timed):
    timed.write("""
        import threading
        threading.Thread(target=time.sleep, args=[600], daemon=True).start()
        with open("imports.txt", "a") as log:
            log.write("once")
        @pytest.mark.gpu_budget(step_ms=5, slowdown=None)
        def test_it(profiler, spend): profiler(lambda: spend(10), steps=5)
    """)
    assert verdicts(timed.check(fresh=True), "budget") == ["fail"]
    assert len(timed.processes("started")) == 4
    assert (timed.path / "imports.txt").read_text() == "once"


def test_no_lock_or_port_is_asked_for_twice(timed):
    timed.write("""
        import fcntl, socket
        @pytest.fixture(scope="session")
        def held():
            with open("data.lock", "w") as lock, socket.socket(socket.AF_UNIX) as port:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                port.bind("\\0" + os.getcwd()[-90:])
                yield
        @pytest.mark.parametrize("turn", [1, 2])
        def test_it(profiler, spend, held, turn): profiler(lambda: spend(10), steps=5)
    """)
    assert verdicts(timed.update()) == ["pass"] * 2


def test_a_verdict_that_waited_counts_as_any_other(timed):
    timed.write("""
        @pytest.fixture(scope="session", autouse=True)
        def shared(): yield
        def run(profiler, spend): profiler(lambda: spend(knob("MS", 10)), steps=5)
        def test_slower(profiler, spend): run(profiler, spend)
        @pytest.mark.xfail(knob("MS", 0), reason="known", strict=True)
        def test_expected(profiler, spend): run(profiler, spend)
        def test_plain(): pass
    """)
    timed.update()
    result = timed.check("--junitxml=junit.xml", MS=20)
    result.assert_outcomes(passed=1, failed=1, xfailed=1)
    junit = (timed.path / "junit.xml").read_text()
    assert (result.ret, junit.count("<testcase "), junit.count("<failure ")) == (1, 3, 1)
    timed.check("--last-failed", MS=20).assert_outcomes(failed=1)
    assert timed.check("-x", MS=20).ret == 1


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_files_are_put_back_when_pytest_is_stopped_during_a_run(timed, how):
    timed.write("""
        def test_it(profiler, spend):
            profiler(lambda: spend(10), steps=5)
            if "GPUBUDGET_SESSION_PID" in os.environ:
                os.replace("settings.yaml", "moved")
                time.sleep(600)
    """)
    (timed.path / "settings.yaml").write_text("mine")
    session = subprocess.Popen(
        [sys.executable, "-m", "pytest", "--update-baselines"],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_until((timed.path / "moved").exists)
    os.kill(session.pid, how)
    session.wait()
    wait_until(lambda: not timed.leftovers())
    assert (timed.path / "settings.yaml").read_text() == "mine"
    assert not (timed.path / "moved").exists()
