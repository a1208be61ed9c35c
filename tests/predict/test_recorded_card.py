"""Against the operators that benchmarks/card_record.py recorded on an H100, in plain torch."""

import gzip
import json
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

from pytest_gpubudget.model import cards
from pytest_gpubudget.predict import kernels
from pytest_gpubudget.predict.time.kernel import Call
from pytest_gpubudget.predict.time.launches import Launches
from pytest_gpubudget.tracking.operators import Operator, by_name

ROOT, H100 = Path(__file__).parents[2], cards.find("H100")


def steps(record, *kinds):
    saved = json.loads(gzip.decompress((ROOT / f"tests/data/cards/{record}.json.gz").read_bytes()))
    return {name: step for name, step in saved["steps"].items() if name.startswith(kinds)}


def made(value):
    if isinstance(value, dict):
        dtype = getattr(torch, value["dtype"])
        return torch.empty_strided(value["shape"], value["stride"], dtype=dtype, device="meta")
    return [made(each) for each in value] if isinstance(value, list) else value


def replayed(recorded):
    """The operator and its call, as they are on the predicted GPU."""
    _, name, overload = recorded["name"].split(".")
    args, results = made(recorded["args"]), made(recorded.get("results"))
    if name == "cudnn_batch_norm_backward":
        args = [args[1], args[0], *args[2:7], True, args[7], [True] * 3]
    func = getattr(getattr(torch.ops.aten, name.replace("cudnn_batch", "native_batch")), overload)
    given = by_name(func, args, {key: made(each) for key, each in recorded["kwargs"].items()})
    inputs, outputs = (
        [leaf for leaf in tree_leaves(part) if isinstance(leaf, torch.Tensor)]
        for part in (list(given.values()), results)
    )
    return Operator(func), Call(given, inputs, outputs, H100, "convolution" in name)


def test_each_operator_with_a_share_of_the_time_is_priced_near_its_kernels():
    real, predicted, launches = Counter(), Counter(), Launches(H100)
    for step in steps("h100-studied", "image", "language").values():
        for recorded in filter(lambda each: each["kernels"], step["operators"]):
            operator, call = replayed(recorded)
            real[operator.name] += recorded["calls"] * sum(us for *_, us in recorded["kernels"])
            predicted[operator.name] += recorded["calls"] * launches.of_call(operator, call).busy_s
    ratios = {n: predicted[n] * 1e6 / us for n, us in real.items() if us > real.total() / 500}
    assert len(ratios) > 30 and ratios == pytest.approx(dict.fromkeys(ratios, 1), abs=0.3)


@pytest.mark.parametrize(
    ("kernel", "least_us"),
    [
        pytest.param("_align", 1000, id="unaligned products"),
        pytest.param("fmha_cutlass", 20, id="attention in float32"),
        pytest.param("indexing_backward", 0, id="sorted indices"),
        pytest.param("nll_loss_forward", 10, id="a loss in one block"),
        pytest.param("avg_pool2d_out_cuda_frame_nhwc", 0, id="pooling with channels last"),
        pytest.param("max_pool_backward", 100, id="overlapping windows"),
    ],
)
def test_each_call_of_a_rare_kernel_is_priced_near_it(kernel, least_us):
    ratios, launches = [], Launches(H100)
    for step in steps("h100-studied", "image", "language").values():
        for recorded in step["operators"]:
            names = [name for name, *_ in recorded["kernels"] if "simt" not in name]
            real_us = sum(us for *_, us in recorded["kernels"])
            is_rare = any(kernel in name for name in names) and "conv" not in recorded["name"]
            if is_rare and real_us > least_us:
                ratios.append(launches.of_call(*replayed(recorded)).busy_s * 1e6 / real_us)
    assert ratios == pytest.approx([1] * max(4, len(ratios)), abs=0.25)


def test_the_scratch_of_cudnns_attention_is_the_cards():
    found = []
    for step in steps("h100-unseen", "image", "language").values():
        for recorded in step["operators"]:
            if "cudnn_attention_backward" in recorded["name"]:
                operator, call = replayed(recorded)
                plan = kernels.rule_for(operator.func)(call.given, call.outputs, H100)
                found.append(sum([*plan.before, *plan.after]) / recorded["scratch_bytes"])
    assert found == pytest.approx([1] * max(4, len(found)), abs=0.01)


def test_rnns_that_no_rule_was_written_from_have_the_cards_peaks(predicting, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    real = {n: step["allocated_bytes"] / 2**20 for n, step in steps("h100-unseen", "rec").items()}
    predicting.write(f"""
        import card_steps

        @pytest.mark.gpu_budget(gpu="H100", fake=True, leaks=None)
        @pytest.mark.parametrize("name", {list(real)})
        def test_it(profiler, name):
            profiler(card_steps.build(name), warmup=1, steps=1)
    """)
    tests = predicting.check().tests
    assert {name: tests[f"test_it[{name}]"].peak for name in real} == pytest.approx(real, rel=0.05)
    assert tests["test_it[recurrent/1000/10]"].measurements[0]["memory"]["prediction"][
        "not_derived"
    ] == ["cuDNN RNNs"]
