"""Against what `gpubudget selfcheck` recorded on an H100 and an H200, with torch 2.11."""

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

SAVED, H200 = (
    json.loads((Path(__file__).parents[1] / f"data/selfcheck-{card}-torch-2.11.json").read_text())
    for card in ("h100", "h200")
)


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


@pytest.mark.parametrize(
    ("saved", "name", "gb_per_s"), [(SAVED, "H100", 3350), (H200, "H200", 4800)]
)
def test_calibration_finds_about_the_data_sheet(saved, name, gb_per_s):
    card = calibration.card_from(saved["environment"]["card"], saved["context"])
    known = cards.find(name)
    assert (card.context_bytes, card.cache_bytes) == (known.context_bytes, known.cache_bytes)
    card = calibration.calibrated(card, saved["kernels"])
    found = card.speeds.fp32, card.speeds.tf32, card.speeds.fp16, card.gb_per_s, card.speeds.bus
    assert found == pytest.approx((67, 495, 989, gb_per_s, 64), rel=0.15)


def test_the_range_reaches_the_steps_of_a_slow_host(predicting):
    names = ["checkpoint", "attention-flash", "loss-mse"]
    predicting.write(f"""
        from pytest_gpubudget.cli.selfcheck.times import STEPS

        @pytest.mark.gpu_budget(gpu="H200", fake=True)
        @pytest.mark.parametrize("name", {names})
        def test_it(profiler, name):
            profiler(STEPS[name](profiler.device), warmup=1, steps=1)
    """)
    for name, test in zip(names, predicting.check().tests.values(), strict=True):
        time, real_ms = test.measurements[0]["gpu_time"], H200["steps"][name]["plain"]["wall_ms"]
        assert time["least_s"] < real_ms / 1e3 < time["most_s"]


@pytest.mark.parametrize("saved", [SAVED, H200], ids=["H100", "H200"])
@pytest.mark.parametrize("loop", ["card-bound", "launch-bound", "overlapped"])
@pytest.mark.parametrize(("run", "verdict"), [("unchanged-full-runs", "pass"), ("slowed", "fail")])
def test_the_time_gate_on_the_cards_runs(saved, loop, run, verdict):
    if saved is H200 and (loop, verdict) == ("launch-bound", "pass"):
        verdict = "inconclusive"  # On that host, the baseline's runs took 3.0 to 4.3 ms.
    (stored,) = saved["gate"]["time_baselines"]
    baseline = decode(json.dumps(stored).encode(), "time").tests["test_time"][loop]
    found = saved["gate"]["runs"][run]["measurements"][loop]
    samples = timing.TimedRuns(loop, msgspec.convert(found["run"], Run))
    against = Against(baseline.torch)
    for fresh in msgspec.convert(found["fresh_runs"], list[Run]):
        if timing.needs_run(samples, 0.1, baseline, against):
            samples.fresh.append(fresh)
    assert timing.check(samples, 0.1, baseline, against).verdict == verdict
