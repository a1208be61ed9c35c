"""Against what `gpubudget selfcheck` recorded on an H100, with torch 2.11."""

import json
import math
from pathlib import Path

import msgspec
import pytest

from pytest_gpubudget.baselines.format import decode
from pytest_gpubudget.cli.selfcheck import peaks
from pytest_gpubudget.cli.selfcheck.runner import Runner
from pytest_gpubudget.gate.rules import timing
from pytest_gpubudget.model.checks import Against
from pytest_gpubudget.model.measurement import Run
from pytest_gpubudget.tracking.internals import RELEASE

SAVED = json.loads((Path(__file__).parents[1] / "data/selfcheck-h100-torch-2.11.json").read_text())


def test_predictions_are_the_cards_peaks(tmp_path):
    names = ["mlp-dropout", "mlp-large", "gpt-large", "gru-cell", "embedding", "checkpoint"]
    predicted = peaks.predict(Runner(tmp_path, math.inf), SAVED["environment"]["card"], names)
    # Other releases hold no workspace for cuBLASLt, of 1 MiB for each of two threads.
    allowed = 0 if RELEASE == (2, 11) else 2 * 2**20
    for name in names:
        real = SAVED["peaks"][name]["torch"]["allocated_bytes"]
        assert 0 <= real - predicted[name]["allocated_bytes"] <= allowed, name


@pytest.mark.parametrize("loop", ["card-bound", "launch-bound", "overlapped"])
@pytest.mark.parametrize(("run", "verdict"), [("unchanged-full-runs", "pass"), ("slowed", "fail")])
def test_the_time_gate_on_the_cards_runs(loop, run, verdict):
    (stored,) = SAVED["gate"]["time_baselines"]
    baseline = decode(json.dumps(stored).encode(), "time").tests["test_time"][loop]
    found = SAVED["gate"]["runs"][run]["measurements"][loop]
    samples = timing.TimedRuns(loop, msgspec.convert(found["run"], Run))
    against = Against(baseline.torch)
    for fresh in msgspec.convert(found["fresh_runs"], list[Run]):
        if timing.needs_run(samples, 0.1, baseline, against):
            samples.fresh.append(fresh)
    assert timing.check(samples, 0.1, baseline, against).verdict == verdict
