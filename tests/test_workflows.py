"""The safety properties of the workflows, and the action's script run on a real suite."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parent.parent
TEMPLATE = ROOT / "docs" / "gpu-budget.yml"
ACTION = ROOT / "action.yml"
OWN = sorted((ROOT / ".github" / "workflows").glob("*.yml"))

every_workflow = pytest.mark.parametrize("path", [TEMPLATE, *OWN], ids=lambda path: path.name)


def load(path):
    # The base loader keeps every scalar a string; the others read the key `on` as True.
    return yaml.load(path.read_text(encoding="utf-8"), yaml.BaseLoader)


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


def test_the_gpu_jobs_use_the_action_and_insist_on_a_gpu():
    jobs, inputs = load(TEMPLATE)["jobs"], load(ACTION)["inputs"]
    check, update = (jobs[name]["steps"][-1] for name in ("check", "update-baselines"))
    assert check["uses"] == update["uses"] == "./.github/actions/gpu-budget"
    assert {*check["with"], *update["with"]} <= inputs.keys()
    assert check["with"] == {"args": "--gpu-budget-device=cuda --gpu-budget-strict"}
    assert update["with"] == {"mode": "update", "args": "--gpu-budget-device=cuda"}


def test_the_action_keeps_its_artifacts_after_a_failure():
    script, *uploads = load(ACTION)["runs"]["steps"]
    assert "${{" not in script["run"]
    assert len(uploads) == 2 and all("!cancelled()" in step["if"] for step in uploads)


@every_workflow
def test_actionlint(path):
    if shutil.which("actionlint") is None:
        pytest.skip("actionlint is not installed")
    done = subprocess.run(["actionlint", path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def run_action(suite, size, **given):
    """The action's script, as a runner would start it. Returns its status and its outputs."""
    action, runner = load(ACTION), suite.path.parent / f"{suite.path.name}-runner"
    inputs = {name: each["default"] for name, each in action["inputs"].items()}
    inputs |= {"python": sys.executable, **given}
    step = action["runs"]["steps"][0]
    runner.mkdir(exist_ok=True)
    (runner / "output").write_text("")
    environ = {
        name: inputs[value.split()[1].partition(".")[2]] for name, value in step["env"].items()
    }
    environ |= {"GITHUB_ACTIONS": "true", "RUNNER_TEMP": str(runner), "SIZE": str(size)}
    environ |= {"GITHUB_OUTPUT": str(runner / "output"), "GITHUB_STEP_SUMMARY": str(runner / "md")}
    command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
    status = subprocess.run(command, cwd=suite.path, env=os.environ | environ).returncode
    lines = (runner / "output").read_text().splitlines()
    return status, {k: Path(v) for k, _, v in (line.partition("=") for line in lines) if v}


def test_the_action_records_checks_and_hands_over_what_accepts_a_change(suite):
    suite.write("def test_it(): mib(knob('SIZE', 0))")
    args = "--gpu-budget-gpu=none -k 'it or $(touch expanded)' --gpu-budget-device=cpu"
    assert run_action(suite, 4, mode="neither") == (2, {})
    assert run_action(suite, 4, all="yes") == (2, {})
    assert run_action(suite, 4, args=args)[0] == pytest.ExitCode.USAGE_ERROR
    assert not (suite.path / "expanded").exists()

    args = args.replace("$(touch expanded)", "other")
    status, outputs = run_action(suite, 4, mode="update", args=args, all="true")
    assert status == 0 and (outputs["baselines"] / "memory/cpu/test_it.json").exists()
    status, outputs = run_action(suite, 8, args=args, all="true")
    assert status == 1
    assert {path.name for path in outputs["reports"].iterdir()} == {
        "gpu-budget.json",
        "gpu-budget.html",
    }
    shutil.copytree(outputs["baselines"], suite.path / "baselines", dirs_exist_ok=True)
    assert suite.check("--gpu-budget-all", SIZE=8).tests["test_it"].verdicts["memory"] == "pass"
