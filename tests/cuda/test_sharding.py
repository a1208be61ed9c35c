"""One rank under fake=True, against torch's own peaks on ranks that run over NCCL."""

import json
import shutil
from pathlib import Path

import pytest

CASES = Path(__file__).parents[2] / "benchmarks" / "sharding_suite.py"


@pytest.mark.parametrize("case", ["DDP", "tensor parallel and fully_shard"])
def test_the_predicted_peak_is_within_a_hundredth_of_the_ranks(predicting, virtual_gpu, case):
    size = 2 if case == "DDP" else 4
    shutil.copy(CASES, predicting.path / "test_it.py")
    (test,) = predicting.check(f"test_it.py::test_predicted[{case}]", RANKS=size).tests.values()
    virtual_gpu(cards=size)
    real = predicting.run(f"test_it.py::test_real[{case}]", device="cuda", fresh=True, RANKS=size)
    real.assert_outcomes(passed=1)
    _, peaks = json.loads((predicting.path / "real.jsonl").read_text())
    assert test.peak * 2**20 == pytest.approx(max(peak for peak, _ in peaks), rel=0.01)
