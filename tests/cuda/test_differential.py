"""The same seeded random programs on the virtual GPU, and predicted for its card."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_gpubudget.model import cards

COUNT = 2


def peaks(card, first_seed, **variables):
    return printed("programs", card, str(first_seed), str(COUNT), **variables)


def printed(module, *args, **variables):
    done = subprocess.run(
        [sys.executable, "-m", f"data.operators.{module}", *args],
        cwd=Path(__file__).parent.parent,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("card", "first_seed", "settings"),
    [("A100", 12, ""), ("H100", 100, "roundup_power2_divisions:[1:2,8:4,>:8]"), ("T4", 200, "")],
)
def test_random_programs_have_the_predicted_peaks(
    card, first_seed, settings, virtual_gpu, monkeypatch
):
    model = cards.find(card)
    virtual_gpu(capability=model.capability, multiprocessors=model.multiprocessors, kernel_us=0)
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", settings)
    measured, predicted = peaks(card, first_seed), peaks(card, first_seed, CUDA_VISIBLE_DEVICES="")
    for program, (allocated, reserved, _) in measured.items():
        ours, ours_reserved, named = predicted[program]
        assert named == [], program
        assert ours == pytest.approx(allocated, rel=0.001), program
        # A kernel's scratch is modelled at its peak, which may take another segment.
        share = 0.05 if program.startswith("training") else 0
        assert ours_reserved == pytest.approx(reserved, rel=share), program


def test_graphs_that_use_tensors_several_times_request_what_is_predicted(virtual_gpu):
    virtual_gpu(capability=(8, 0), multiprocessors=108, kernel_us=0)
    real, ours = (printed("graphs", "0", "200", **on) for on in ({}, {"CUDA_VISIBLE_DEVICES": ""}))
    compared = 0
    for (source, figures, _), (_, predicted, named) in zip(real, ours, strict=True):
        is_inexact = "create_graph" in source and ("glu(" in source or "rms_norm(" in source)
        if not (isinstance(figures, str) or is_inexact):  # Not each is a valid program.
            assert (predicted, named) == (pytest.approx(figures, abs=0.01 * figures[0]), []), source
            compared += 1
    assert compared > 180


@pytest.mark.parametrize("card", ["H100", "B200", "L4", "T4"])
def test_attention_takes_the_back_end_that_torch_chooses(card, virtual_gpu):
    virtual_gpu(capability=cards.find(card).capability)
    found = printed("choices", card)
    assert found["wrong"] == []
    assert "efficient" in found["chosen"] and ("flash" in found["chosen"]) == (card != "T4")


def test_results_lie_on_the_card_or_the_host_as_they_do_on_a_gpu(virtual_gpu):
    virtual_gpu(capability=(8, 0), multiprocessors=108, kernel_us=0)
    real = printed("places")
    assert printed("places", CUDA_VISIBLE_DEVICES="") == real
    assert {place for places in real.values() for place in places} == {"cpu", "cuda"}


def test_results_and_gradients_are_laid_out_as_on_a_gpu(virtual_gpu):
    virtual_gpu(capability=(8, 0), multiprocessors=108, kernel_us=0)
    real = printed("layouts")
    assert printed("layouts", CUDA_VISIBLE_DEVICES="") == real
    assert {each[0][-1] for each in real.values()} >= {1, 3}  # Some lose channels last.


def test_inputs_and_gradients_of_any_layout_request_what_is_predicted(virtual_gpu):
    virtual_gpu(capability=(8, 0), multiprocessors=108, kernel_us=0)
    real = printed("strided")
    assert printed("strided", CUDA_VISIBLE_DEVICES="") == real
    refused = [call for call, passes in real.items() if isinstance(passes[-1], str)]
    assert len(refused) < len(real) / 100


def test_idioms_wait_for_the_card_as_often_as_torch_warns_that_they_do(virtual_gpu):
    virtual_gpu(capability=(8, 0), multiprocessors=108, kernel_us=0)
    real = printed("idioms")
    assert printed("idioms", CUDA_VISIBLE_DEVICES="") == real
    assert len(real) / 4 < sum(map(bool, real.values())) < len(real) * 3 / 4


TRAINING = """
    from torch.utils.checkpoint import checkpoint
    DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

    def train():
        model = nn.Sequential(nn.Linear(256, 2048), nn.Dropout(), nn.Linear(2048, 8)).to(DEVICE)
        optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()
        for batch in torch.utils.data.DataLoader(torch.ones(2048, 256), 1024, pin_memory=True):
            with torch.autocast(DEVICE, enabled=DEVICE == "cuda"):
                output = checkpoint(nn.DataParallel(model), batch.to(DEVICE), use_reentrant=False)
            scaler.scale(output.float().mean()).backward()
            scaler.step(optimizer)
            scaler.update()

    pytestmark = pytest.mark.gpu_budget
    def test_before(): train()
    @pytest.mark.gpu_budget(fake=True)
    def test_fake(): train()
    def test_after(): train()
"""


def test_a_file_has_the_same_peaks_with_a_gpu_and_without(virtual_gpu, predicting):
    virtual_gpu(capability=(8, 0), multiprocessors=108, kernel_us=0)
    predicting.write(TRAINING)
    with_one = predicting.check(fresh=True, device="auto")
    without = predicting.check(fresh=True, device="auto", CUDA_VISIBLE_DEVICES="")
    kept_off = predicting.check(fresh=True, device="cpu")
    sources = [test.measurements[0]["memory"]["source"] for test in with_one.tests.values()]
    assert sources == ["measured", "predicted", "measured"]
    for result in (with_one, without, kept_off):
        assert result.ret == 0, result.text
        peaks = [test.peak for test in result.tests.values()]
        assert peaks == pytest.approx([with_one.tests["test_before"].peak] * 3, rel=0.001)


MODES = """
    from torch.nn import functional as fn
    pytestmark = pytest.mark.gpu_budget

    @pytest.fixture
    def deterministic():
        torch.use_deterministic_algorithms(True)
        yield
        torch.use_deterministic_algorithms(False)

    @pytest.mark.parametrize("mode", ["bilinear", "trilinear", "replicate"])
    def test_deterministic(deterministic, mode):
        shape = (4, 8, 16, 16, 16) if mode == "trilinear" else (4, 8, 64, 64)
        x = torch.ones(shape, device="cuda", requires_grad=True)
        y = fn.pad(x, [3] * 4, mode) if mode == "replicate" else fn.interpolate(x, None, 2, mode)
        y.square().sum().backward()

    @torch.inference_mode()
    def test_evaluation():
        head, x = nn.Linear(64, 8192).cuda(), torch.ones(2048, 64).cuda()
        with torch.autocast("cuda", torch.bfloat16):
            fn.cross_entropy(head(x), torch.zeros(2048).long().cuda())

    def test_gradients_by_sample():
        model, x = nn.Linear(256, 256).cuda(), torch.ones(64, 256).cuda()
        def loss(weights, row):
            output = torch.func.functional_call(model, weights, row.to("cuda"))
            return (output * torch.ones(256, 256, device=output.device)).sum()
        torch.vmap(torch.func.grad(loss), (None, 0))(model.state_dict(), x)
"""


PACKED = """
    from torch.nn.attention.varlen import varlen_attn
    pytestmark = pytest.mark.gpu_budget
    ENDS = [0, 300, 1000, 1400]

    def train(attend, dtype):
        layer = nn.Linear(256, 768).to("cuda", dtype)
        for _ in range(2):
            attend(layer).mean().backward()

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_nested(dtype):
        rows = [torch.ones(end - start, 256) for start, end in zip(ENDS, ENDS[1:])]
        x = torch.nested.nested_tensor(rows, layout=torch.jagged, device="cuda", dtype=dtype)
        def attend(layer):
            parts = (each.unflatten(-1, (4, 64)).transpose(1, 2) for each in layer(x).chunk(3, -1))
            return nn.functional.scaled_dot_product_attention(*parts).transpose(1, 2).values()
        train(attend, dtype)

    def test_varlen():
        x, ends = torch.ones(1400, 256).cuda().half(), torch.tensor(ENDS).int().cuda()
        def attend(layer):
            parts = layer(x).view(1400, 12, 64).split([8, 2, 2], 1)
            return varlen_attn(*parts, ends, ends, 700, 700, enable_gqa=True)
        train(attend, torch.half)
"""


@pytest.mark.parametrize("source", [MODES, PACKED], ids=["modes", "packed sequences"])
def test_special_paths_have_the_peaks_of_a_gpu(source, virtual_gpu, predicting):
    virtual_gpu(capability=(8, 0), multiprocessors=108, kernel_us=0)
    predicting.write(source)
    with_one = predicting.check(fresh=True, device="auto")
    without = predicting.check(fresh=True, device="auto", CUDA_VISIBLE_DEVICES="")
    assert with_one.ret == without.ret == 0, with_one.text + without.text
    real, predicted = ([test.peak for test in each.tests.values()] for each in (with_one, without))
    assert predicted == pytest.approx(real, rel=0.001)
