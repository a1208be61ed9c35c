import json

import pytest
import torch

from pytest_gpubudget import selfcheck
from pytest_gpubudget.cli import main
from pytest_gpubudget.measure.cpu import CpuBackend
from pytest_gpubudget.model import Peaks


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(selfcheck, "_sleep", lambda device: iter(()))  # No test depends on a clock.
    monkeypatch.chdir(tmp_path)

    def run_selfcheck():
        status = main(["selfcheck", "--device", "cpu"])
        saved = json.loads((tmp_path / "gpubudget-selfcheck.json").read_text())
        return status, {reading["name"]: reading for reading in saved["readings"]}

    return run_selfcheck


def test_selfcheck_saves_its_figures(run):
    status, readings = run()
    assert status == 0 and {reading["verdict"] for reading in readings.values()} == {
        "pass",
        "shown",
    }
    assert readings["one tensor: allocated"]["predicted"] == 64 * 2**20
    # Two cuBLAS workspaces, which the CPU has not.
    assert readings["MLP with Adam: allocated"]["predicted"] > 16 * 2**20
    assert readings["one tensor: allocated"]["measured"] == 64 * 2**20


def test_selfcheck_fails_on_a_wrong_reading(run, monkeypatch):
    monkeypatch.setattr(CpuBackend, "peaks", lambda self: Peaks(1))
    status, readings = run()
    assert (status, readings["one tensor: allocated"]["verdict"]) == (1, "fail")


def test_selfcheck_without_a_gpu_is_no_success(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["selfcheck"]) == 2
    assert "cuda is not available" in capsys.readouterr().err
