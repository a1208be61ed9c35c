"""The examples through the CUDA back end, on the card that their stored peaks are predicted for."""

import ast
import json
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PREDICTED = ROOT / "baselines" / "memory" / "predicted-a100-40gb" / "examples"


def test_they_are_recorded_and_then_checked(suite, virtual_gpu, quiet_host):
    virtual_gpu(
        name="NVIDIA A100-SXM4-40GB",
        capability=(8, 0),
        multiprocessors=108,
        total_bytes=40326 * 2**20,
    )
    copy = suite.path / "examples"
    shutil.copytree(ROOT / "examples", copy, ignore=shutil.ignore_patterns("huggingface", "__py*"))
    for path in set(copy.glob("test_*.py")) - {copy / "test_optimizers.py"}:
        # They assert that the model learns, and the virtual GPU computes nothing.
        tree = ast.parse(path.read_text())
        for function in (node for node in tree.body if isinstance(node, ast.FunctionDef)):
            function.body = [node for node in function.body if not isinstance(node, ast.Assert)]
        path.write_text(ast.unparse(tree))
    # These steps are bound by a host that other tests share.
    options = ("examples", "-o", "gpubudget_slowdown=200%")

    suite.update(*options, device="cuda", fresh=True).assert_outcomes(passed=8)
    checked = suite.check(*options, "--gpu-budget-strict", device="cuda", fresh=True)
    checked.assert_outcomes(passed=8)
    for name in ("test_dqn", "test_ppo", "test_mamba2", "test_tft", "test_tft_int8"):
        test = checked.tests[name]
        assert {"budget", "memory", "work", "time"} <= test.verdicts.keys()
        assert set(test.verdicts.values()) == {"pass"}
        predicted = json.loads((PREDICTED / f"{name}.json").read_text())["tests"][name]["default"]
        assert test.peak * 2**20 == pytest.approx(predicted["peak_allocated_bytes"], rel=0.01)
