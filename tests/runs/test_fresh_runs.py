"""The timing gate through pytest, with real fresh processes and a virtual clock."""

import os
import signal
import subprocess
import sys
import time

import pytest

FORMS = """
    import itertools
    def make_step(spend):
        count = itertools.count(1)
        def step():
            mib(1)
            spend(knob("MS", 10), knob("SLEEP", 0) + knob("PAUSE", 0) * (next(count) % 10 == 0))
        return step

    def test_call(profiler, spend):
        assert profiler(make_step(spend)).peak_mb == 1
    def test_fixed(profiler, spend):
        profiler(make_step(spend), steps=40, warmup=2)
    def test_loop(profiler, spend):
        step = make_step(spend)
        for _ in profiler.steps(range(20)):
            step()
"""


@pytest.fixture
def timed(suite):
    suite.use_virtual_clock()
    return suite


def verdicts(result, kind="time"):
    return [test.verdicts.get(kind) for test in result.tests.values()]


def test_from_recording_to_a_slowdown(timed):
    timed.write(FORMS)
    assert "step time none → 10.0 ms" in timed.update(fresh=True).text
    assert len(set(timed.processes("ran")) - {os.getpid()}) >= 8
    assert len(timed.processes("started")) == (1 if sys.platform == "linux" else 9)
    assert timed.leftovers() == []
    recorded = timed.baselines()

    for harmless in ({}, {"MS": 10.4}, {"PACE": 1.5}):
        assert verdicts(timed.check(**harmless)) == ["pass"] * 3
        assert timed.processes("ran") == [os.getpid()] * 3
    assert verdicts(timed.check(MS=5)) == ["improved"] * 3

    result = timed.check("--junitxml=junit.xml", MS=15)
    result.assert_outcomes(failed=3)
    result.stdout.fnmatch_lines(
        ["Slower *: step time +50.0% (95% CI +4*% to +5*%, p = *, 8 fresh runs against 8); raw *"]
    )
    assert len(timed.processes("ran")) == 3 * (1 + 8 + 1)  # The last is instrumented.
    assert (timed.path / "junit.xml").read_text().count("<failure ") == 3
    for stall in ({"SLEEP": 2}, {"PAUSE": 20}):
        assert verdicts(timed.check(**stall)) == ["fail"] * 3

    timed.update(MS=10.2)
    assert timed.baselines() == recorded
    assert "step time 10.0 ms → 15.0 ms" in timed.update("-k", "call", MS=15).text
    assert verdicts(timed.check("-k", "call", MS=15)) == ["pass"]


def test_fresh_runs_overrule_a_slow_first_look_and_failing_ones_are_inconclusive(timed):
    timed.write("""
        def test_it(profiler, spend):
            is_fresh = "GPUBUDGET_SESSION_PID" in os.environ
            if is_fresh and knob("BREAK", 0) == 1:
                raise OSError("port in use")
            if is_fresh and knob("BREAK", 0) == 2:
                os._exit(0)
            profiler(lambda: spend(10 if is_fresh else knob("FIRST", 10)))
    """)
    timed.update()
    assert verdicts(timed.check(FIRST=30)) == ["pass"]
    assert len(timed.processes("ran")) == 3
    for how, cause in ((1, "OSError: port in use"), (2, "a fresh process")):
        result = timed.check(FIRST=30, BREAK=how)
        assert (result.ret, verdicts(result)) == (0, ["inconclusive"])
        assert cause in result.text and "rerun=False" in result.text


def test_times_from_other_hardware_are_not_compared(timed):
    timed.write(FORMS)
    timed.update("-k", "call")
    (folder,) = (timed.path / "baselines/time").iterdir()
    folder.rename(folder.with_name("other-box"))
    result = timed.check("-k", "call", MS=99)
    assert (result.ret, verdicts(result), verdicts(result, "memory")) == (
        0,
        ["no-baseline"],
        ["pass"],
    )
    assert "times from other-box are not comparable" in result.text


def test_a_marker_alone_is_not_run_again_unless_it_says_so(timed):
    timed.write("""
        @pytest.mark.gpu_budget(mb=1)
        def test_once(spend): spend(10)
        @pytest.mark.gpu_budget(rerun=True)
        def test_again(spend): spend(10)
        @pytest.mark.gpu_budget(slowdown=None)
        def test_ungated(profiler, spend): profiler(lambda: spend(10))
    """)
    assert verdicts(timed.update()) == [None, "pass", None]
    assert len(timed.processes("ran")) == 3 + 8 + 1


def test_step_ms_applies_on_a_cpu_that_was_asked_for(timed, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    timed.write("""
        @pytest.mark.gpu_budget(step_ms=12, slowdown=None)
        @pytest.mark.parametrize("ms", [10, 15])
        def test_it(profiler, spend, ms): profiler(lambda: spend(ms))
    """)
    result = timed.check()
    assert verdicts(result, "budget") == ["pass", "fail"]
    assert "(step_ms) exceeded: 15.0 ms > 12.0 ms (+25.0%)" in result.text
    result = timed.check(device="auto")
    assert result.ret == 0 and "2 tests: step_ms applies on a CPU only with" in result.text


def test_workers_leave_the_sessions_files_alone_and_survive_threads_from_imports(timed):
    timed.write("""
        torch.set_num_threads(2)
        torch.ones(2**22).sum()
        @pytest.fixture(scope="session")
        def data(tmp_path_factory):
            path = tmp_path_factory.mktemp("data") / "file"
            path.touch()
            return path
        @pytest.mark.parametrize("turn", [1, 2])
        def test_it(profiler, spend, data, turn):
            assert data.exists()
            profiler(lambda: (torch.ones(2**17).sum(), spend(10)), steps=5)
    """)
    result = timed.update("-n", "1", "-W", "error", fresh=True)
    assert (result.ret, verdicts(result)) == (0, ["pass"] * 2)
    assert len(timed.processes("started")) == (2 if sys.platform == "linux" else 10)


def test_where_forking_is_unsafe_each_run_has_a_worker_for_the_whole_suite(timed):
    timed.write("""
        import threading
        server = threading.Thread(target=time.sleep, args=[600], daemon=True)
        server.start()
        @pytest.mark.gpu_budget(step_ms=5, slowdown=None)
        @pytest.mark.parametrize("turn", [1, 2])
        def test_it(profiler, spend, turn):
            assert server.is_alive()
            profiler(lambda: spend(10))
    """)
    assert verdicts(timed.check(fresh=True), "budget") == ["fail"] * 2
    assert len(timed.processes("started")) == len(set(timed.processes("ran"))) == 1 + 3
    assert timed.leftovers() == []


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_no_process_outlives_a_killed_pytest(timed):
    timed.write("""
        def test_it(profiler):
            while "GPUBUDGET_SESSION_PID" in os.environ:
                time.sleep(1)
    """)
    session = subprocess.Popen([sys.executable, "-m", "pytest", "--update-baselines"])
    wait_until(lambda: len(timed.processes("ran")) == 2)
    session.send_signal(signal.SIGKILL)
    session.wait()
    wait_until(lambda: not timed.leftovers())


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
