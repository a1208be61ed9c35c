"""From the kernel times of a card to its ini line, and from that back to the same times."""

import pytest
from pytest import approx

from pytest_gpubudget.cli.selfcheck import calibration, tables
from pytest_gpubudget.cli.selfcheck.workloads.kernels import KERNELS
from pytest_gpubudget.model import cards


def timed(tflops, gb_per_s):
    """A made-up card, on which each kernel runs at one plain rate."""
    records = {name: kernel.describe() for name, kernel in KERNELS.items()}
    for record in records.values():
        rate = 20 if record["operator"].startswith("copy") else gb_per_s
        computing_ms = record["flops"] / tflops.get(record["dtype"], 1) / 1e9
        wall_ms = 2.4 if record["operator"] == "launch-training" else record["bytes"] / rate / 1e6
        record |= {"plain": {"wall_ms": max(wall_ms, computing_ms, 0.005)}, "profiled": {}}
    return records


@pytest.mark.parametrize(
    ("capability", "tflops"),
    [
        ((9, 0), {"fp32": 50, "tf32": 330, "bf16": 680, "fp16": 680}),
        ((8, 9), {"fp32": 52, "tf32": 78, "bf16": 155, "fp16": 155}),
        ((7, 5), {"fp32": 4, "tf32": 4, "bf16": 2, "fp16": 24}),
    ],
)
def test_the_printed_lines_predict_what_was_measured(predicting, capability, tflops):
    kernels = timed(tflops, 1500)
    card = calibration.calibrated(cards.Card("NVIDIA X1", 2**35, capability), kernels)
    saved = {"kernels": kernels, "durations_s": {"kernels": 1}}
    text = tables.of_part("kernels", saved | {"calibration": cards.definition_of(card)})
    predicting.ini(text.partition("[pytest]\n")[2])
    predicting.write("""
        @pytest.mark.gpu_budget(fake=True)
        def test_it(profiler):
            a, x = torch.empty(8192, 8192, device="cuda"), torch.empty(2**28, device="cuda")
            half, host, small = a.half(), torch.empty(2**28, pin_memory=True), x[:1]
            profiler(lambda: a @ a)
            profiler(lambda: half @ half)
            profiler(x.relu_)
            profiler(lambda: x.copy_(host, non_blocking=True))
            profiler(lambda: [small.relu_() for _ in range(100)])
    """)
    found = [m["gpu_step_ms"] for m in predicting.check().tests["test_it"].measurements]
    products_ms = [2 * 8192**3 / tflops[dtype] / 1e9 for dtype in ("fp32", "fp16")]
    assert found == approx([*products_ms, 2**31 / 1500e6, 2**30 / 20e6, 1.2], rel=0.1)


def test_a_campaign_that_was_cut_off_calibrates_nothing():
    kernels = timed({"fp32": 50, "tf32": 330, "bf16": 680}, 1500)
    for record in kernels.values():
        if record["dtype"] == "tf32":
            record["plain"] = {"not_run": "the deadline had passed"}
    assert calibration.calibrated(cards.Card("X1", 2**35, (9, 0)), kernels) is None
