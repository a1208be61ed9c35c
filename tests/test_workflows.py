"""The safety properties of the workflows, and their scripts run against a stub of Python."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parent.parent
TEMPLATE = ROOT / "docs" / "gpu-budget.yml"
OWN = sorted((ROOT / ".github" / "workflows").glob("*.yml"))

every_workflow = pytest.mark.parametrize("path", [TEMPLATE, *OWN], ids=lambda path: path.name)
every_gpu_job = pytest.mark.parametrize("job", ["check", "update-baselines"])


def load(path):
    # The base loader keeps every scalar a string; the others read the key `on` as True.
    return yaml.load(path.read_text(encoding="utf-8"), yaml.BaseLoader)


def steps_from_measuring(job):
    steps = load(TEMPLATE)["jobs"][job]["steps"]
    return steps[[step.get("id") for step in steps].index("measure") :]


@every_workflow
def test_jobs_cannot_write_to_the_repository_or_run_for_ever(path):
    workflow = load(path)
    assert workflow["permissions"] == {"contents": "read"}
    assert set(workflow["on"]) <= {"push", "pull_request", "workflow_dispatch"}
    for job in workflow["jobs"].values():
        assert not job.get("permissions")
        assert "timeout-minutes" in job
        for step in job["steps"]:
            if step.get("uses", "").startswith("actions/checkout@"):
                assert step["with"]["persist-credentials"] == "false"


@every_workflow
def test_nothing_is_interpolated_into_a_script(path):
    for job in load(path)["jobs"].values():
        assert not any("${{" in step.get("run", "") for step in job["steps"])


@every_workflow
def test_only_a_push_to_the_same_pull_request_cancels_a_run(path):
    workflow = load(path)
    assert "pull_request.number || github.run_id" in workflow["concurrency"]["group"]
    assert not any("concurrency" in job for job in workflow["jobs"].values())


def test_no_self_hosted_job_runs_for_a_fork():
    conditions = {
        name: job["if"]
        for path in [TEMPLATE, *OWN]
        for name, job in load(path)["jobs"].items()
        if "self-hosted" in job["runs-on"]
    }
    assert conditions == {
        "check": "github.event_name == 'push' || (github.event_name == 'pull_request' && "
        "github.event.pull_request.head.repo.full_name == github.repository)",
        "update-baselines": "github.event_name == 'workflow_dispatch'",
    }


@every_gpu_job
def test_reports_are_kept_after_a_failure_or_a_timeout(job):
    _, *later = steps_from_measuring(job)
    assert all("!cancelled()" in step["if"] for step in later)
    assert "reports/" in later[-1]["with"]["path"]
    definition = load(TEMPLATE)["jobs"][job]
    in_steps = sum(int(step.get("timeout-minutes", 0)) for step in definition["steps"])
    assert in_steps < int(definition["timeout-minutes"])


@every_workflow
def test_actionlint(path):
    if shutil.which("actionlint") is None:
        pytest.skip("actionlint is not installed")
    done = subprocess.run(["actionlint", path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


class Runner:
    """Runs a job's scripts in a checkout, where a shell script plays the part of pytest."""

    def __init__(self, directory):
        self.checkout = directory / "checkout"
        self.summary = directory / "summary.md"
        self._python = directory / "python"
        self._env = {k: v for k, v in os.environ.items() if not k.startswith("GIT_")} | {
            "PATH": f"{directory}{os.pathsep}{os.environ['PATH']}",
            "GPU_LOCK_DIR": str(directory),
            "GITHUB_STEP_SUMMARY": str(self.summary),
        }
        self.checkout.mkdir()
        assert self.shell("git init -q") == 0

    def shell(self, script):
        command = ["bash", "-eo", "pipefail", "-c", script]
        return subprocess.run(command, cwd=self.checkout, env=self._env, timeout=60).returncode

    def run(self, job, as_pytest):
        """The exit status of each script, from the measuring step on."""
        self._python.write_text(f'#!/bin/sh\n[ "$1" = -c ] && exec echo 1234\n{as_pytest}\n')
        self._python.chmod(0o755)
        return [self.shell(step["run"]) for step in steps_from_measuring(job) if "run" in step]


@pytest.fixture
def runner(tmp_path):
    for program in ("bash", "flock", "git"):
        if shutil.which(program) is None:
            pytest.skip(f"{program} is not installed")
    return Runner(tmp_path)


def test_the_check_insists_on_a_gpu_and_on_baselines(runner):
    runner.run("check", 'echo "$@" > arguments')
    arguments = set((runner.checkout / "arguments").read_text().split())
    assert {"--gpu-budget", "--gpu-budget-device=cuda", "--gpu-budget-strict"} <= arguments
    assert "--update-baselines" not in arguments


@every_gpu_job
def test_the_gpu_is_locked_while_pytest_runs(runner, job):
    take_lock = 'flock --nonblock -E 42 "$GPU_LOCK_DIR/gpu-budget-1234.lock" true'
    assert runner.run(job, take_lock) == [42, 0]
    assert runner.shell(take_lock) == 0


@every_gpu_job
def test_a_failed_budget_fails_the_job_and_is_in_the_summary(runner, job):
    assert runner.run(job, "mkdir reports; echo over > reports/gpu-budget.md; exit 1") == [1, 0]
    assert "over" in runner.summary.read_text()


@every_gpu_job
def test_the_summary_says_when_there_is_no_report(runner, job):
    assert runner.run(job, "exit 4") == [4, 0]
    assert "No report" in runner.summary.read_text()


def test_the_patch_holds_new_baselines_and_nothing_else(runner):
    runner.run("update-baselines", "mkdir baselines; echo {} > baselines/new.json; echo x > stray")
    assert "Baselines changed" in runner.summary.read_text()
    assert runner.shell("rm -r baselines stray; git apply reports/baselines.patch") == 0
    assert (runner.checkout / "baselines" / "new.json").read_text() == "{}\n"
    assert not (runner.checkout / "stray").exists()
