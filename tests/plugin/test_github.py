"""What a run on GitHub Actions leaves behind."""

import json
import shutil

import pytest

from pytest_gpubudget.report import github, loading


@pytest.fixture
def runner(suite, monkeypatch, tmp_path):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(suite.path.parent))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary"))
    monkeypatch.setenv("GITHUB_OUTPUT", str(tmp_path / "output"))
    monkeypatch.setenv("RUNNER_TEMP", str(tmp_path))
    return tmp_path


def commands(result):
    return [line for line in result.outlines if line.startswith("::")]


def test_a_failure_is_annotated_and_its_candidates_accept_it(suite, runner):
    suite.use_virtual_clock()
    (suite.path / "model, v2.py").write_text(
        "import torch\ndef forward(size):\n    return torch.ones(size * 2**18)\n"
    )
    suite.write("""
        import importlib
        model = importlib.import_module("model, v2")

        @pytest.mark.gpu_budget(mb=99, rerun=False)
        def test_steady(): mib(1)

        @pytest.mark.gpu_budget(mb=99, work=None)
        def test_grows(profiler, spend):
            size = int(knob("SIZE", 4))
            profiler(lambda: (model.forward(size), spend(size)), steps=30)
    """)
    suite.update("--gpu-budget-no-github")
    assert not list(runner.iterdir())
    before = suite.baselines()
    (runner / "summary").write_text("earlier")
    result = suite.check(SIZE=8)
    assert suite.baselines() == before
    (command,) = commands(result)
    where = f"file={suite.path.name}/model%2C v2.py,line=3,title=test_it.py%3A%3Atest_grows"
    assert command.startswith(f"::error {where}::Memory grew") and "%0A" in command
    summary = (runner / "summary").read_text()
    assert summary.startswith("earlier\n") and "candidate baselines" in summary
    assert summary.index("test_grows") < summary.index("test_steady")
    assert "v2.py:3" in summary

    candidates = runner / "gpubudget-candidates"
    assert (runner / "output").read_text().splitlines()[1] == str(candidates)
    shutil.copytree(candidates, suite.path / "baselines", dirs_exist_ok=True)
    accepted = suite.check("--gpu-budget-strict", SIZE=8)
    assert accepted.ret == 0 and not commands(accepted)
    assert {"memory": "pass", "time": "pass"}.items() <= accepted.tests[
        "test_grows"
    ].verdicts.items()


def test_only_ten_annotations_and_no_candidate_for_a_test_that_raises(suite, runner):
    suite.write("""
        @pytest.mark.gpu_budget(mb=9)
        @pytest.mark.parametrize("n", range(12))
        def test_it(n): mib(1); raise ValueError("100%")
    """)
    found = commands(suite.check())
    assert len(found) == 10 and found[-1].endswith("::3 more: see the job summary")
    assert "/test_it.py,line=12," in found[0] and found[0].endswith("::ValueError: 100%25")
    assert not (runner / "gpubudget-candidates").exists()


def test_a_summary_that_is_too_large_keeps_the_failures(tmp_path):
    tests = [{"nodeid": f"test_{n}[{'🔥' * 300}]", "outcome": "passed"} for n in range(2000)]
    tests[-1] |= {"outcome": "failed", "reason": "the cause"}
    (tmp_path / "r.json").write_text(json.dumps({"schema": 1, "tests": tests}))
    document = loading.load(tmp_path / "r.json")
    data = github.summary(document, github.SUMMARY_BYTES)
    assert github.SUMMARY_BYTES / 2 < len(data) <= github.SUMMARY_BYTES
    assert all(words in data.decode() for words in ("the cause", "did not fit", "1999 passed"))
    assert github.summary(document, -5) == b""


def test_candidates_cannot_overwrite_the_baselines(suite):
    assert "outside the baselines" in suite.check("--gpu-budget-candidates=baselines").text
