import json

import pytest
import torch

from pytest_gpubudget.cli.selfcheck import checks
from pytest_gpubudget.cli.selfcheck.runner import Runner
from pytest_gpubudget.devices.cpu import CpuBackend
from pytest_gpubudget.model.measurement import Peaks

QUICK = ("selfcheck", "--device", "cpu", "--only")


def test_selfcheck_saves_its_figures(gpubudget, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Not the check that sleeps, as no test depends on a clock.
    status, text = gpubudget(*QUICK, "checks:[!s]*", "peaks:optimizer-sgd", "kernels:add-*-1024")
    saved = json.loads((tmp_path / "gpubudget-selfcheck.json").read_text())
    readings = {reading["name"]: reading for reading in saved["readings"]}
    assert status == 0 and {reading["verdict"] for reading in readings.values()} == {"pass"}
    assert readings["one tensor: allocated"]["predicted"] == 64 * 2**20
    assert readings["one tensor: allocated"]["measured"] == 64 * 2**20
    # Weights, gradients and momenta of 96 MiB each, and two cuBLAS workspaces.
    peak = saved["peaks"]["optimizer-sgd"]
    assert peak["predicted"]["allocated_bytes"] / 2**20 == pytest.approx(3 * 96 + 16.25, abs=2)
    assert (peak["truth"]["allocated_bytes"], peak["verdict"]) == (None, "not run")
    kernel = saved["kernels"]["add-fp32-1024"]
    assert kernel["bytes"] == 3 * 4096 and kernel["plain"]["wall_ms"] > 0
    assert list(saved["durations_s"]) == ["start", "checks", "peaks", "kernels"]
    assert text.splitlines()[-1] == "Nothing disagreed (5 pass, 1 not run, 1 shown)."


def test_selfcheck_fails_on_a_wrong_reading(gpubudget, tmp_path, monkeypatch):
    def in_this_process(self, batch):
        for job in batch:
            job.record.update(job.work(), took_s=0)

    monkeypatch.setattr(Runner, "in_turn", in_this_process)
    monkeypatch.setattr(CpuBackend, "peaks", lambda self: Peaks(1))
    status, text = gpubudget(*QUICK, "checks:one-tensor", "-o", tmp_path / "figures.json")
    assert status == 1
    assert text.splitlines()[-1] == "The plugin disagreed in one tensor: allocated (1 fail)."


def test_selfcheck_records_what_the_deadline_cut_off(gpubudget, tmp_path):
    output = tmp_path / "figures.json"
    parts = ("checks:adam", "peaks:mlp", "kernels:launch-fp32-1", "steps:mlp", "gate:slowed")
    status, text = gpubudget(*QUICK, *parts, "--deadline", "0.001", "-o", output)
    assert (status, text.splitlines()[-1]) == (0, "Nothing was compared (6 not run).")
    assert "ran out" in json.loads(output.read_text())["steps"]["mlp"]["plain"]["not_run"]


def test_selfcheck_keeps_the_parts_before_a_crash(gpubudget, tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "Job", None)
    with pytest.raises(TypeError):
        gpubudget(*QUICK, "checks", "-o", tmp_path / "figures.json")
    assert json.loads((tmp_path / "figures.json").read_text())["unfinished"] == ["checks"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["peak"], "'peak' is not one of checks, peaks, kernels, steps, gate"),
        (["peaks:vgg*"], "'vgg*' matches none of mlp, "),
        (["checks", "--deadline", "0"], "expected seconds above zero"),
    ],
)
def test_selfcheck_refuses(gpubudget, arguments, message):
    status, text = gpubudget(*QUICK, *arguments)
    assert status == 2 and message in text


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_selfcheck_without_a_gpu_is_no_success(gpubudget):
    status, text = gpubudget("selfcheck")
    assert status == 2 and "cuda is not available" in text
