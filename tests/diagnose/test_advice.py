"""Each kind of advice on memory is followed, and has to save what it promised."""

import contextlib
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from pytest_gpubudget import Profiler
from pytest_gpubudget.diagnose import advice
from pytest_gpubudget.model.measurement import GpuStatus
from pytest_gpubudget.predict.fake import NoData

#: Rows and width: the peak is activations, or weights and their state, or both.
TALL, WIDE, EVEN = (8192, 256), (16, 1024), (2048, 512)


def train(device, rows, width, followed=(), habits=()):
    def block():
        layers = (nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width), nn.ReLU())
        return nn.Sequential(*layers)

    model = nn.Sequential(*(block() for _ in range(8))).to(device)
    optimizer = torch.optim.Adam(model.parameters(), fused="fused" in followed or None)
    if "optimizer" in followed:
        optimizer = torch.optim.SGD(model.parameters())
    batch = torch.randn(rows, width, device=device)

    def loss_of(x):
        if "checkpoint" not in followed:
            return model(x).mean()
        for each in model:
            x = checkpoint(each, x, use_reentrant=False)
        return x.mean()

    for _ in range(3):
        for part in batch.chunk(2 if "accumulate" in followed else 1):
            with contextlib.ExitStack() as stack:
                stack.enter_context(
                    torch.autocast(device.type, torch.bfloat16, "mixed_precision" in followed)
                )
                if "offload" in followed:
                    stack.enter_context(torch.autograd.graph.save_on_cpu())
                loss = loss_of(part)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none="zeroes" not in habits or "set_to_none" in followed)
        if "validates" in habits:
            with torch.set_grad_enabled("no_grad" not in followed):
                model(torch.randn(4 * rows, width, device=device))
        if "joins" in habits:
            pieces = (torch.ones(rows, 8 * width, device=device) for _ in range(32))
            if "preallocate" in followed:
                for piece in torch.empty(32, rows, 8 * width, device=device):
                    piece.fill_(1)
                del piece
            else:
                torch.stack(list(pieces))


def measured(*args, **options):
    profiler = Profiler("cpu", gpu="A100")
    with NoData().active(), profiler.measure() as result:
        train(profiler.device, *args, **options)
    return result


def promised(result):
    return {item.kind: item.saving_bytes for item in result.advice.items if item.saving_bytes}


@pytest.mark.parametrize(
    ("kind", "shape", "habits"),
    [
        *((kind, TALL, ()) for kind in ("accumulate", "checkpoint", "offload", "mixed_precision")),
        *((kind, EVEN, ()) for kind in ("accumulate", "checkpoint", "optimizer")),
        ("fused", WIDE, ()),
        ("optimizer", WIDE, ()),
        ("set_to_none", EVEN, ("zeroes",)),
        ("no_grad", TALL, ("validates",)),
        ("preallocate", TALL, ("joins",)),
    ],
)
def test_the_saving_is_within_a_fifth_of_the_promise(kind, shape, habits):
    before, after = measured(*shape, habits=habits), measured(*shape, [kind], habits)
    saved = (before.peak_mb - after.peak_mb) * 2**20
    assert saved == pytest.approx(promised(before)[kind], rel=0.2)
    if kind not in ("accumulate", "offload"):  # Those can be done once more.
        assert kind not in promised(after)


def test_advice_that_does_not_apply_is_not_given():
    assert set(promised(measured(*WIDE))) == {"fused", "optimizer"}
    assert not set(promised(measured(*TALL))) & {"fused", "no_grad", "set_to_none", "preallocate"}


def test_a_smaller_batch_is_not_said_to_shrink_a_weights_gradient():
    profiler = Profiler("cpu", gpu="A100")
    with NoData().active(), profiler.measure() as result:
        layer = torch.nn.Linear(4096, 4096).to(profiler.device)
        for _ in range(2):
            layer(torch.ones(8, 4096, device=profiler.device)).sum().backward()
    assert result.composition.categories["temporaries"] >= layer.weight.nbytes
    assert "accumulate" not in promised(result)


def test_a_graph_whose_backward_has_no_operators_is_not_taken_for_unused():
    profiler = Profiler("cpu")
    with profiler.measure() as result:
        x = torch.ones(2**18, requires_grad=True).sin()
        kept = [x := x + 1 for _ in range(8)]
        loss = x.sum() * 2
        del kept, x
        loss.backward()
    assert (result.composition.phase, result.composition.unused_bytes) == ("forward", 0)


def test_the_total_is_that_of_all_the_advice_together():
    before = measured(*WIDE)
    after = measured(*WIDE, list(promised(before)))
    saved = (before.peak_mb - after.peak_mb) * 2**20
    assert saved == pytest.approx(before.advice.total_bytes, rel=0.2)
    assert before.advice.total_bytes < sum(promised(before).values())


def test_advice_on_time():
    weight = torch.ones(50, requires_grad=True)
    result = Profiler("cpu")(lambda: [x.item() for x in weight * 2], steps=5)
    phases = dict.fromkeys(result.profile.phases_s, 0.0) | {"forward": 3, "synchronisation": 1}
    measurement = replace(result._measurement, profile=replace(result.profile, phases_s=phases))
    (item,) = [item for item in advice.of(measurement).items if item.saving_s]
    assert "not 50 times a step" in item.text and "test_advice.py" in item.text
    assert item.saving_s == pytest.approx(measurement.run.step_s / 4)
    for percent, kinds in ((20, ["larger_batch"]), (90, [])):
        on_gpu = replace(
            measurement, gpu=GpuStatus(utilization_percent=percent), total_s=5, work=None
        )
        assert [item.kind for item in advice.of(on_gpu).items if item.saving_s] == kinds
