"""Options, the terminal summary and the reports."""

import os
import select
import subprocess
import sys
from datetime import datetime

import pytest
import torch

MIXED = """
    import pathlib
    pytestmark = pytest.mark.gpu_budget(mb=10, rerun=False)
    def test_train(profiler):
        profiler.extra_info.update(
            bars=10_000, loss=torch.tensor(0.5), nan=float("nan"), file=pathlib.PurePosixPath("a/b")
        )
        profiler(lambda: mib(knob("SIZE", 8)).sum(dtype=torch.uint8)[None][:0], steps=3)
    def test_raises(): mib(2); raise KeyError("typo")
    @pytest.mark.skip(reason="no data")
    def test_skipped(): pass
"""


def test_the_summary(suite):
    suite.write(MIXED)
    suite.update(SIZE=4)
    suite.check("-o", "gpubudget_growth=200%", "-o", "gpubudget_work=none").stdout.fnmatch_lines(
        [
            "*= GPU budgets =*",
            "Device: cpu, *. Peaks are CPU tensor bytes, not GPU memory.",
            "test  * peak * budget * baseline * change * step time  verdict",
            "test_it.py::test_train * 8.0 MiB * 10.0 MiB * 4.0 MiB * +100.0% * ms[*]  *",
            "test_it.py::test_raises * 2.0 MiB * FAILED",
            "test_it.py::test_skipped * skipped",
            "  - failed: KeyError: 'typo'",
            "  - skipped: no data",
            "Largest peak: 8.0 MiB of the host's * MiB, headroom * MiB (*%)",
            "Suite total: 10.0 MiB, a sum of peaks that are never held together",
            "3 tests: 1 failed, 1 passed, 1 skipped. Memory was not measured in 1. Checks: *",
            "1 test: time fails only if repeated steps take 3 times as long, as rerun is off.",
        ]
    )


def test_the_reports(suite):
    suite.write(MIXED)
    result = suite.check("--gpu-budget-report=out/a.md", "--gpu-budget-report=md:out/b.txt")
    report, test = result.report, result.tests["test_train"]
    assert (report["schema"], report["environment"]["torch"]) == (1, torch.__version__)
    assert datetime.fromisoformat(report["date"]).tzinfo is not None
    assert test.extra_info == {"bars": 10_000, "loss": 0.5, "nan": "nan", "file": "a/b"}
    assert test.training_time_s > sum(test.measurements[0]["times_s"])
    memory = test.measurements[0]["memory"]
    assert (memory["source"], memory["peak_reserved_bytes"]) == ("cpu", None)

    page = (suite.path / "out/a.md").read_text()
    assert page == (suite.path / "out/b.txt").read_text()
    for expected in (report["date"], "total training time", "`bars: 10000`", "8.0 MiB", "FAILED"):
        assert expected in page


def test_users_text_stays_text(suite):
    suite.write(r"""
        @pytest.mark.gpu_budget(mb=1, rerun=False)
        @pytest.mark.parametrize("text", ["a|b <i>`c`</i> ../../x"])
        def test_it(profiler, text):
            profiler.extra_info["note"] = "x|y\n# <script>\ud800"
            with profiler.measure("\n::error::boo\x1b[2J"):
                mib(0.5)
    """)
    result = suite.update("--gpu-budget-report=a.md")
    assert result.ret == 0
    assert "\n::error::" not in result.text and "\x1b" not in result.text
    page = (suite.path / "a.md").read_text()
    assert r"`` test_it.py::test_it[a\|b <i>`c`</i> ../../x] [\n::error::boo\x1b[2J] ``" in page
    assert r"`note: x\|y\n# <script>\ud800`" in page
    assert list(suite.baselines()) == ["memory/cpu/test_it.json"]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--gpu-budget-device=cuda:99", "cuda:99 is not available"),
        ("--gpu-budget-device=tpu", "expected auto, cpu, cuda or cuda:N"),
        ("--gpu-budget-prune", "needs --update-baselines"),
        ("--gpu-budget-report=out.xls", "unknown format 'xls'"),
        ("--gpu-budget-report=json:.", "not a directory"),
        ("--gpu-budget-baselines=tox.ini", "is not a directory"),
        ("--gpu-budget-gpu=A1000", "known: T4, V100-16GB"),
    ],
)
def test_usage_errors(suite, option, message):
    result = suite.check(option)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert message in result.text


def test_a_report_that_cannot_be_written_fails_the_run(suite):
    suite.write(MIXED)
    result = suite.check("-k", "train", "--gpu-budget-report=tox.ini/a.json")
    assert result.ret == 1 and "Cannot write the report" in result.text


def test_unused_it_is_silent_and_imports_nothing_heavy(suite):
    suite.pytester.makeconftest('pytest_plugins = ["pytest_gpubudget.plugin"]')
    suite.pytester.makepyfile("""
        import sys
        def test_it():
            assert not {"torch", "scipy", "tabulate", "pynvml"} & set(sys.modules)
    """)
    result = suite.pytester.runpytest_subprocess("-q")
    result.assert_outcomes(passed=1)
    assert "budget" not in result.stdout.str().lower()


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_progress_shows_on_a_terminal_only(suite):
    import pty

    suite.write("""
        def test_it(profiler):
            for _ in profiler.steps(range(2), name="epoch"):
                while _ and not os.path.exists("seen"):
                    time.sleep(0.01)
    """)
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "pytest", "--gpu-budget", "-q"]
    session = subprocess.Popen(command, stdout=terminal, env=os.environ | {"TERM": "xterm"})
    os.close(terminal)
    shown = b""
    try:
        while b"measuring epoch: step 1, " not in shown:
            assert select.select([screen], [], [], 120)[0]
            shown += os.read(screen, 4096)
    finally:
        (suite.path / "seen").touch()
    assert session.wait() == 0
    os.close(screen)
    assert "measuring epoch" not in suite.check().text
