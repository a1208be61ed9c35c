"""The campaign's runner, its rules and its workloads."""

import json
import math
import os
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from pytest_gpubudget.cli.selfcheck import campaign, gate, peaks, times
from pytest_gpubudget.cli.selfcheck.runner import OUT_OF_TIME, Job, Runner, anonymous
from pytest_gpubudget.cli.selfcheck.workloads.kernels import KERNELS

FINE = partial(dict, figure=1)


@pytest.mark.parametrize(
    ("work", "error"),
    [
        (partial(math.sqrt, "x"), "TypeError: must be real number"),
        (partial(os._exit, 7), "its process ended with status 7"),
        (partial(time.sleep, 600), "it hung, and was stopped after 3 s"),
    ],
    ids=["raises", "dies", "hangs"],
)
def test_a_job_that_fails_costs_only_itself(tmp_path, work, error):
    jobs = [Job({}, FINE), Job({}, work, 3 if "hung" in error else 60), Job({}, FINE)]
    Runner(tmp_path, math.inf).in_turn(jobs)
    before, failed, after = (job.record for job in jobs)
    assert error in failed["error"] and before["figure"] == after["figure"] == 1


def test_the_deadline_ends_a_job_and_its_children(tmp_path):
    runner = Runner(tmp_path, math.inf)
    runner.in_turn([Job({}, FINE)])
    command = [sys.executable, "-c", "import time; time.sleep(600)", str(tmp_path)]
    jobs = [Job({}, partial(subprocess.run, command)), Job({}, FINE)]
    runner.deadline = time.monotonic() + 3
    runner.in_turn(jobs)
    assert [job.record["not_run"] for job in jobs] == [OUT_OF_TIME] * 2
    left = [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == command]
    assert not psutil.wait_procs(left, timeout=5)[1]


def test_a_killed_jobs_semaphore_leaves_no_warning(tmp_path):
    (tmp_path / "job.py").write_text(
        "import multiprocessing, pathlib, pytest_gpubudget.cli.selfcheck.runner as r\n"
        "def work(): work.kept = multiprocessing.get_context('spawn').Lock(); return {'ran': 1}\n"
        "if __name__ == '__main__':\n"
        "    r.Runner(pathlib.Path(), 1e99).in_turn([job := r.Job({}, work)])\n"
        "    print(job.record['ran'])"
    )
    done = subprocess.run([sys.executable, "job.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "1\n" and "leaked" not in done.stderr


def test_a_message_does_not_identify_the_machine():
    message = "At /home/ada/lib/x.py:3\n  on GPU-0123abcd-0123-4567-89ab-0123456789ab, 1/2/3"
    assert anonymous(message) == "At x.py:3 on , 1/2/3"


def test_the_file_is_strict_json_with_a_line_for_each_case():
    text = campaign.render({"peaks": {"a": {"ms": 1 / 3, "bytes": 2**40}, "b": {"p": math.nan}}})
    assert json.loads(text)["peaks"] == {"a": {"ms": 0.33333, "bytes": 2**40}, "b": {"p": "nan"}}
    assert len(text.splitlines()) == 6


def peak(allocated, reserved=2000, **more):
    return {"allocated_bytes": allocated, "reserved_bytes": reserved, **more}


@pytest.mark.parametrize(
    ("name", "own", "plugin", "verdict"),
    [
        ("mlp", peak(1000), peak(1000), "pass"),
        ("mlp", peak(1000), peak(1010), "fail"),
        ("mlp", peak(1000), peak(1000, 2100), "fail"),
        ("mlp", peak(1000), peak(None), "fail"),
        ("mlp", peak(1000), {"error": "..."}, "fail"),
        ("mlp", {"error": "..."}, {"error": "..."}, "error"),
        ("mlp", peak(1000), {"not_run": "..."}, "not run"),
        ("conv-benchmark", peak(9000), peak(1000, repeat=peak(1000)), "pass"),
        ("conv-benchmark", peak(9000), peak(9000, repeat=peak(1000)), "fail"),
    ],
)
def test_a_peak_is_held_against_torchs(name, own, plugin, verdict):
    found = peaks.judge(name, {"torch": own, "plugin": plugin, "predicted": peak(500)})
    assert found["verdict"] == verdict
    assert found["prediction_error"] == (None if verdict == "error" else -0.5)


@pytest.mark.parametrize(
    ("name", "host_ms", "blocks_ms", "step_ms", "verdict"),
    [
        ("mlp", 1, [10, 10], 11, "pass"),
        ("mlp", 1, [10, 10], 13, "fail"),
        ("mlp", 1, [10, 14], 13, "shown"),
        ("mlp", 9, [10, 10], 13, "shown"),
        ("overlapped", 9, [10, 10], 19, "fail"),
    ],
)
def test_a_step_time_is_judged_where_the_card_sets_it(name, host_ms, blocks_ms, step_ms, verdict):
    plain = {"wall_ms": 10, "host_ms": host_ms, "blocks_ms": blocks_ms, "waiting": 0.5}
    assert times.judge(name, {"plain": plain, "plugin": {"step_ms": step_ms}})["verdict"] == verdict


def test_a_step_whose_host_was_kept_from_its_core_is_not_judged():
    plain = {"wall_ms": 10, "host_ms": 4, "blocks_ms": [10, 10], "waiting": 0.001}
    assert times.judge("mlp", {"plain": plain, "plugin": {"step_ms": 4}})["verdict"] == "shown"


def test_busy_time_counts_kernels_that_overlap_once():
    assert times.covered([(10, 12), (0, 4), (1, 2), (3, 6)]) == 8


@pytest.mark.parametrize(
    ("run", "said", "slowdown", "fresh_runs", "verdict"),
    [
        ("unchanged-1", {"time": "pass"}, 0.3, 0, "pass"),
        ("unchanged-1", {"time": "fail"}, 0.3, 8, "fail"),
        ("unchanged-1", {"time": "pass", "work": "fail"}, 0.3, 0, "fail"),
        ("unchanged-1", {"time": "no-baseline"}, 0.3, 0, "fail"),
        ("slowed", {"time": "fail"}, 0.3, 8, "pass"),
        ("slowed", {"time": "pass", "work": "fail"}, 0.3, 2, "fail"),
        ("slowed", {"time": "pass"}, 0.02, 0, "shown"),
        ("slowed", {"time": "inconclusive"}, 0.3, 16, "inconclusive"),
        ("record", {"time": "inconclusive"}, 0.3, 0, "fail"),
        ("noisy", {"time": "inconclusive"}, 0.3, 0, "inconclusive"),
    ],
)
def test_the_gate_is_held_against_a_plain_loop(run, said, slowdown, fresh_runs, verdict):
    checks = {kind: {"verdict": each, "is_noise": run == "noisy"} for kind, each in said.items()}
    measurements = {"loop": {"checks": checks, "fresh_runs": [{}] * fresh_runs}}
    (found,) = gate.judge(run, {"measurements": measurements}, {"loop": {"slowdown": slowdown}})
    assert found["verdict"] == verdict


@pytest.mark.parametrize("operator", ["mm", "conv", "attention-math"])
def test_flops_are_those_that_torch_counts(operator):
    for kernel in (kernel for kernel in KERNELS.values() if kernel.operator == operator):
        step = kernel.prepare(*(torch.empty(shape, device="meta") for shape in kernel.shapes))
        with FlopCounterMode(display=False) as counter:
            step()
        assert counter.get_total_flops() == kernel.flops, kernel.name
