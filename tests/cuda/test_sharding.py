"""One rank under fake=True, against torch's own peaks on ranks that run over NCCL."""

import json
import shutil
from pathlib import Path

import pytest

CASES = Path(__file__).parents[2] / "benchmarks" / "sharding_suite.py"
CASE = "tensor parallel and fully_shard"


def test_the_predicted_peak_is_within_a_hundredth_of_four_ranks(predicting, virtual_gpu):
    shutil.copy(CASES, predicting.path / "test_it.py")
    (test,) = predicting.check(f"test_it.py::test_predicted[{CASE}]", RANKS=4).tests.values()
    virtual_gpu(cards=4)
    real = predicting.run(f"test_it.py::test_real[{CASE}]", device="cuda", fresh=True, RANKS=4)
    real.assert_outcomes(passed=1)
    _, peaks = json.loads((predicting.path / "real.jsonl").read_text())
    assert test.peak * 2**20 == pytest.approx(max(peak for peak, _ in peaks), rel=0.01)
