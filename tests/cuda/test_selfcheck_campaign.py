"""A short campaign through the CUDA back end."""

import getpass
import json
import math
import subprocess
import sys

import pytest

from pytest_gpubudget.cli.selfcheck import peaks
from pytest_gpubudget.cli.selfcheck.runner import Runner


@pytest.fixture
def selfcheck(tmp_path):
    def run(*only):
        output = tmp_path / "figures.json"
        main = "import sys; from pytest_gpubudget.cli import main; sys.exit(main())"
        command = [sys.executable, "-c", main, "selfcheck", "-o", output, "--only", *only]
        ended = subprocess.run(command, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stdout + ended.stderr
        text = output.read_text()
        assert not any(word in text for word in (str(tmp_path), sys.prefix, "GPU-"))
        assert f'"{getpass.getuser()}"' not in text
        return json.loads(text)

    return run


def test_peaks_agree_and_can_be_predicted_again(gpu, selfcheck, tmp_path):
    saved = selfcheck("checks:[!e]*", "peaks:mlp-dropout", "peaks:conv-benchmark")
    assert {reading["verdict"] for reading in saved["readings"]} <= {"pass", "unavailable"}
    assert saved["context"]["cuBLAS"]["card_bytes"] > 0
    assert [record["verdict"] for record in saved["peaks"].values()] == ["pass", "pass"]
    mlp, searched = saved["peaks"].values()
    assert abs(mlp["prediction_error"]) < 0.02
    assert searched["predicted"]["not_derived"]
    assert searched["torch"]["allocated_bytes"] >= searched["truth"]["allocated_bytes"]

    card = saved["environment"]["card"]
    again = peaks.predict(Runner(tmp_path, math.inf), card, ["mlp-dropout"])["mlp-dropout"]
    assert again["allocated_bytes"] == mlp["predicted"]["allocated_bytes"]


def test_times_are_the_cards(virtual_gpu, selfcheck):
    virtual_gpu(kernel_us=2000)
    saved = selfcheck("kernels:mm-bf16-256x256", "steps:card-bound")
    kernel, step = saved["kernels"]["mm-bf16-256x256"], saved["steps"]["card-bound"]
    assert kernel["plain"]["host_ms"] < 2 <= kernel["plain"]["wall_ms"]
    assert step["plain"]["wall_ms"] == pytest.approx(20, rel=0.25)
    assert step["plugin"]["step_ms"] == pytest.approx(20, rel=0.25)
    assert step["profiled"]["busy_ms"] is None and step["profiled"]["unavailable"]
