"""The exact counters."""

import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pytest_gpubudget.devices.cpu import CpuBackend
from pytest_gpubudget.measure.meter import Meter
from pytest_gpubudget.tracking.compiled import COMPILES_UNDER_MODE

TRAINING = """
    import random
    @pytest.mark.gpu_budget(rerun=False, growth=None)
    def test_it(profiler):
        model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
        optimizer = torch.optim.Adam(model.parameters())
        chance = random.Random(knob("SEED", 0))
        def step():
            rows = int(knob("ROWS", 64)) * (chance.randint(1, 9) if knob("RAGGED", 0) else 1)
            model(torch.ones(rows, 8)).sum().backward()
            for parameter in model.parameters() if knob("SYNCS", 0) else ():
                parameter.grad.norm().item()
            optimizer.step()
            return torch.ones(())
        profiler(step, steps=17)
"""


def counted(work):
    meter = Meter(CpuBackend())
    with meter.whole_test():
        work()
    return {name: count.median for name, count in meter.measurements[0].work.counts.items()}


def test_counts_of_a_known_step():
    a, b = torch.ones(10, 20), torch.ones(20, 30)
    assert counted(lambda: (a @ b).view(-1).sum().item()) == {
        "operators": 4,
        "flops": 2 * 10 * 20 * 30,
        "bytes": 4 * ((200 + 600 + 300) + (300 + 1) + 1),
        "syncs": 1,
    }


def backward(layer, *shape):
    return lambda: layer(torch.ones(shape, requires_grad=True)).sum().backward()


@pytest.mark.parametrize(
    ("work", "flops"),
    [
        (lambda: torch.ones(3, 5) @ torch.ones(5), 2 * 15),
        (lambda: torch.ones(5) @ torch.ones(5), 2 * 5),
        (backward(nn.Conv2d(8, 8, 3, groups=4), 1, 8, 6, 6), 3 * 2 * (8 * 16) * (2 * 9)),
        (backward(lambda q: F.scaled_dot_product_attention(q, q, q), 1, 2, 16, 8), 14 * 256 * 16),
        (lambda: nn.LSTM(4, 8)(torch.ones(5, 3, 4)), 2 * 15 * (32 * 4 + 32 * 8)),
    ],
)
def test_flops_that_torchs_registry_misses_or_overcounts(work, flops):
    assert counted(work)["flops"] == flops


def test_a_sync_fails_without_a_timing_baseline_and_its_line_is_named(suite):
    suite.write(TRAINING)
    suite.update()
    assert suite.check().tests["test_it"].verdicts == {"work": "pass", "leak": "pass"}
    result = suite.check(SYNCS=1)
    assert result.tests["test_it"].verdicts == {"work": "fail", "leak": "pass"}
    lines = (suite.path / "test_it.py").read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if ".item()" in text)
    assert "host syncs 0 → 6" in result.text
    assert f"aten::_local_scalar_dense 0 → 6 a step, test_it.py:{line}" in result.text
    assert suite.check("-o", "gpubudget_work=none", SYNCS=1).ret == 0


@pytest.mark.parametrize(("rows", "verdict"), [(68, "pass"), (72, "fail"), (32, "improved")])
def test_more_compute_fails_from_ten_percent(suite, rows, verdict):
    suite.write(TRAINING)
    suite.update()
    result = suite.check(ROWS=rows)
    assert result.tests["test_it"].verdicts["work"] == verdict
    assert ("most FLOPs: aten::" in result.text) == (verdict == "fail")


def test_counts_that_vary_with_the_data_raise_no_alarm(suite):
    suite.write(TRAINING)
    suite.update(RAGGED=1)
    assert [suite.check(RAGGED=1, SEED=seed).ret for seed in range(1, 9)] == [0] * 8
    assert suite.check(RAGGED=1, ROWS=256).ret == 1


def test_with_another_torch_version_growth_is_only_reported(suite):
    suite.write(TRAINING)
    suite.update()
    path = suite.path / "baselines/memory/cpu/test_it.json"
    path.write_text(path.read_text().replace(json.dumps(torch.__version__), '"2.4.0"'))
    result = suite.check(SYNCS=1)
    assert (result.ret, result.tests["test_it"].verdicts["work"]) == (0, "inconclusive")
    assert "host syncs 0 → 6" in result.text
    suite.update()
    assert suite.check(SYNCS=1).ret == 1


@pytest.mark.skipif(not COMPILES_UNDER_MODE, reason="this torch cannot compile under a mode")
def test_recompiles_are_counted(suite):
    suite.write("""
        @pytest.mark.gpu_budget(rerun=False)
        def test_it(profiler):
            torch.compiler.reset()
            compiled = torch.compile(lambda x, tag: x + len(tag), backend="eager")
            tags = iter("abcdef" if knob("VARIES", 0) else "aaaaaa")
            profiler(lambda: compiled(torch.ones(2), {next(tags): 1}.__repr__()), steps=5, warmup=1)
    """)
    suite.update()
    assert "recompiles 0 → 5 in 5 steps" in suite.check(VARIES=1).text
