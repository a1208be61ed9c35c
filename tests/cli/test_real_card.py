"""Against what `gpubudget selfcheck` recorded on an H100, with torch 2.11."""

import json
import math
from pathlib import Path

import msgspec
import pytest

from pytest_gpubudget.baselines.format import decode
from pytest_gpubudget.cli.selfcheck import calibration, peaks
from pytest_gpubudget.cli.selfcheck.runner import Runner
from pytest_gpubudget.gate.rules import timing
from pytest_gpubudget.model import cards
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


def test_predicted_work_is_near_the_cards(predicting):
    """One case for each kind of limit: arithmetic, bandwidth, few threads, loads and layout."""
    names = [
        *("gpt-large", "mlp-large-tf32", "mm-bf16-4096x4096", "mm-bf16-4095x4095", "conv"),
        *("add-fp32-67108864", "transpose-bf16-16384x4096", "conv-bf16-64x96x56x56-96x1x7x7"),
        *(f"attention-{name}-bf16-16x12x1024x64" for name in ("flash", "efficient", "cudnn")),
    ]
    predicting.write(f"""
        from pytest_gpubudget.cli.selfcheck.times import KERNELS, STEPS

        @pytest.mark.gpu_budget(gpu="H100", fake=True)
        @pytest.mark.parametrize("name", {names})
        def test_it(profiler, name):
            try:
                profiler((KERNELS | STEPS)[name](profiler.device), warmup=1, steps=1)
            finally:
                torch.set_float32_matmul_precision("highest")
                torch.backends.cudnn.allow_tf32 = True
    """)
    tests, real = predicting.check().tests, SAVED["kernels"] | SAVED["steps"]
    found = {n: tests[f"test_it[{n}]"].measurements[0]["gpu_time"]["busy_s"][1] for n in names}
    assert found == pytest.approx(
        {name: real[name]["profiled"]["busy_ms"] / 1e3 for name in names}, rel=0.3
    )


def test_calibration_finds_about_the_data_sheet():
    card = calibration.card_from(SAVED["environment"]["card"], SAVED["context"])
    assert card.context_bytes == cards.find("H100").context_bytes
    card = calibration.calibrated(card, SAVED["kernels"])
    found = card.speeds.fp32, card.speeds.tf32, card.speeds.fp16, card.gb_per_s, card.speeds.bus
    assert found == pytest.approx((67, 495, 989, 3350, 64), rel=0.15)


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
