"""CUDA's kernels as the prediction has them: what they keep, and that their values are valid."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

from pytest_gpubudget import Profiler
from pytest_gpubudget.predict.composites import autocast
from pytest_gpubudget.tracking.compiled import COMPILES_UNDER_MODE
from pytest_gpubudget.tracking.internals import RELEASE
from pytest_gpubudget.tracking.operators import find

MIB = 2**20
WORKSPACE = 8_519_680 / MIB
recent = pytest.mark.skipif(not COMPILES_UNDER_MODE, reason="this torch is too old for that")


def predicted(work, gpu="A100"):
    """What `work(device)` returns, and its result."""
    profiler = Profiler("cpu", gpu=gpu)
    with profiler.measure() as result:
        returned = work(profiler.device)
    return returned, result


def peak(work, gpu="A100"):
    return predicted(work, gpu)[1].peak_mb


def floats(mib, device):
    return torch.ones(mib * MIB // 4096, 1024, device=device, requires_grad=True)


def test_dropout_keeps_a_mask_of_bytes():
    assert peak(lambda device: functional.dropout(floats(40, device))) == 40 + 40 + 10


@recent
def test_rms_norm_keeps_one_number_a_row():
    assert peak(lambda device: functional.rms_norm(floats(40, device), [1024])) == 80 + 40 / 1024


@pytest.mark.parametrize(("gpu", "size"), [("A100", WORKSPACE), ("H100", 32)])
def test_forward_and_backward_each_have_a_cublas_workspace(gpu, size):
    def product(device):
        return (weight := torch.ones(4, 4, device=device, requires_grad=True)) @ weight

    assert peak(product, gpu) == pytest.approx(size, abs=0.01)
    assert peak(lambda d: product(d).sum().backward(), gpu) == pytest.approx(2 * size, abs=0.01)


@pytest.mark.parametrize(
    ("options", "temporaries"), [({}, 40), ({"foreach": False}, 30), ({"fused": True}, 0)]
)
def test_adam_is_foreach_unless_told_otherwise(options, temporaries):
    def step(device):
        weights = [floats(10, device) for _ in range(4)]
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        torch.optim.Adam(weights, **options).step()

    assert peak(step) == pytest.approx(4 * 40 + temporaries, abs=0.01)


def test_a_reduction_over_many_rows_has_scratch():
    assert peak(lambda device: floats(40, device).sum(1)) == 40 + 40 / 1024
    assert peak(lambda device: floats(40, device).sum(0)) > 50


@pytest.mark.parametrize(
    ("gpu", "dtype", "width", "masked", "backend"),
    [
        ("A100", torch.bfloat16, 64, False, "Flash"),
        ("A100", torch.bfloat16, 64, True, "Efficient"),
        ("A100", torch.float32, 64, False, "Efficient"),
        ("A100", torch.float32, 6, False, None),
        ("A100", torch.float64, 64, False, None),
        ("T4", torch.float16, 64, False, "Efficient"),
        ("H100", torch.bfloat16, 64, True, "Cudnn" if RELEASE >= (2, 11) else "Efficient"),
    ],
)
def test_the_attention_back_end(gpu, dtype, width, masked, backend):
    def attend(device):
        x = torch.ones(1, 2, 16, width, dtype=dtype, device=device, requires_grad=True)
        mask = torch.ones(16, 16, dtype=torch.bool, device=device) if masked else None
        return type(functional.scaled_dot_product_attention(x, x, x, mask, 0.25).grad_fn).__name__

    found = re.match(r"ScaledDotProduct(\w+)Attention", predicted(attend, gpu)[0])
    assert (found and found[1]) == backend


def test_attention_with_dropout_keeps_no_square_matrix():
    def train(device):
        x = torch.ones(1, 4, 1024, 16, device=device, requires_grad=True)
        functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1).sum().backward()

    assert peak(train) < 4  # One matrix of scores has 16 MiB.


def attention(dtype=torch.float32, key_heads=4, width=16, mask=None, **options):
    def work(device):
        shapes = [(2, heads, 13, width) for heads in (4, key_heads, key_heads)]
        inputs = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]
        given = mask and mask(torch.randn(2, 1, 13, 13).to(device))
        inputs += [given] if given is not None and given.requires_grad else []
        return functional.scaled_dot_product_attention(*inputs[:3], given, **options), inputs

    return work


def module(build, *shape, call=lambda model, x: model(x)):
    def work(device):
        model, x = build().to(device), torch.randn(shape).to(device).requires_grad_()
        return call(model, x), [x, *model.parameters()]

    return work


def encoder(dropout=0.0):
    return nn.TransformerEncoderLayer(32, 4, 64, dropout, batch_first=True)


def first(model, x):
    return model(x)[0]


def penalty(model, x):
    return torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)[0] * model(x)


WORKS = {
    "attention": attention(),
    "causal": attention(is_causal=True, scale=0.3),
    "boolean mask": attention(mask=lambda noise: noise > -1),
    "a row that is all masked": attention(mask=lambda noise: noise > 1.5),
    "learned bias": attention(mask=torch.Tensor.requires_grad_),
    "attention dropout": attention(dropout_p=0.3),
    "grouped": attention(torch.bfloat16, key_heads=2, enable_gqa=True),
    "odd width": attention(torch.float16, width=12),
    "encoder": module(encoder, 3, 9, 32),
    "checkpoint": module(encoder, 3, 9, 32, call=lambda *a: checkpoint(*a, use_reentrant=False)),
    "rms norm": module(lambda: nn.RMSNorm(32), 3, 9, 32),
    "second derivative": module(lambda: nn.RMSNorm(32), 3, 32, call=penalty),
    "strided linear": module(lambda: nn.Linear(9, 4), 3, 9, 32, call=lambda m, x: m(x.mT)),
    "lstm cell": module(lambda: nn.LSTMCell(9, 4), 3, 9, call=lambda m, x: sum(m(x, m(x)))),
    "lstm cell's state": module(lambda: nn.LSTMCell(9, 4, False), 3, 9, call=lambda m, x: m(x)[1]),
    "gru cell": module(lambda: nn.GRUCell(9, 4), 3, 9, call=lambda m, x: m(x, m(x))),
    "gru cell, twice derived": module(lambda: nn.GRUCell(9, 9), 3, 9, call=penalty),
    "lstm": module(lambda: nn.LSTM(9, 4, 2, bidirectional=True), 5, 3, 9, call=first),
    "lstm's cell": module(lambda: nn.LSTM(9, 4, bias=False), 5, 9, call=lambda m, x: m(x)[1][1]),
    "gru": module(lambda: nn.GRU(9, 4, batch_first=True), 5, 3, 9, call=first),
    "gru, twice derived": module(
        lambda: nn.GRU(9, 9), 5, 3, 9, call=lambda m, x: penalty(lambda x: m(x)[0], x)
    ),
    "packed rnn": module(
        lambda: nn.RNN(9, 4), 5, 2, 9, call=lambda m, x: m(pack_padded_sequence(x, [5, 2]))[0].data
    ),
    "listed indices": module(lambda: nn.Linear(9, 4), 5, 9, call=lambda m, x: m(x)[[0, 2], [1]]),
    "group norm": module(
        lambda: nn.GroupNorm(2, 4), 3, 5, 5, 4, call=lambda m, x: m(x.movedim(3, 1))
    ),
    "batch norm": module(lambda: nn.BatchNorm1d(4), 3, 5, 4, call=lambda m, x: m(x.mT)),
    "vmap": module(lambda: nn.Linear(9, 4), 3, 9, call=lambda m, x: torch.vmap(m)(x)),
}


@pytest.mark.parametrize("gpu", ["A100", "H100"])
@pytest.mark.parametrize("name", WORKS)
def test_values_and_gradients_are_those_of_the_cpu(name, gpu):
    def run(device):
        torch.manual_seed(0)
        output, inputs = WORKS[name](device)
        return [output, *torch.autograd.grad(output, inputs, torch.randn(output.shape))]

    plain = run("cpu")
    tolerance = 1e-4 if plain[0].dtype is torch.float32 else 0.05
    torch.testing.assert_close(predicted(run, gpu)[0], plain, atol=tolerance, rtol=tolerance)


def test_an_rnns_gradient_follows_the_dropout_of_its_forward_pass():
    def work(device):
        model = nn.RNN(4, 4, 3, "relu", bias=False, dropout=0.5).to(device)
        x = torch.rand(1, 64, 4, device=device, requires_grad=True)
        total = model(x)[0].sum()
        # Without biases it is homogeneous in its input, for a given mask.
        return total, (torch.autograd.grad(total, x)[0] * x).sum(), model(x)[0].sum()

    total, by_euler, again = predicted(work)[0]
    assert total.item() == pytest.approx(by_euler.item(), rel=1e-4) and total != again


def deep(device, call):
    x = floats(10, device)
    for _ in range(3):
        x = call(lambda x: x.sin().sin().sin().sin(), x)
    x.sum().backward()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_saves_memory(use_reentrant):
    plain = peak(lambda device: deep(device, lambda f, x: f(x)))
    saving = peak(
        lambda device: deep(device, lambda *a: checkpoint(*a, use_reentrant=use_reentrant))
    )
    assert plain >= 140 and 80 <= saving <= 101


def test_activations_that_are_saved_on_the_host_do_not_count():
    def offloaded(device):
        with torch.autograd.graph.save_on_cpu():
            deep(device, lambda f, x: f(x))

    assert 30 <= peak(offloaded) <= 61


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_keeps_no_square_matrix_either(mode):
    def infer(device):
        model = encoder().to(device).eval()
        with mode():
            model(torch.ones(1, 1024, 32, device=device))

    assert WORKSPACE < peak(infer) < WORKSPACE + 2


def test_autocast_follows_cudas_lists_and_caches_weights():
    def run(device):
        model, x = nn.Linear(2048, 4096, bias=False).to(device), torch.ones(1, 2048, device=device)
        with torch.autocast(device.type, torch.bfloat16):
            outputs = [model(x) for _ in range(5)]
            low = outputs[0]
            normed = functional.layer_norm(low, [4096])
            return [t.dtype for t in (low, low.softmax(1), low.sum(), low.exp(), normed)]

    dtypes, result = predicted(run)
    assert dtypes == [torch.bfloat16, *[torch.float32] * 4]
    assert result.peak_mb == pytest.approx(32 + 16 + WORKSPACE, abs=0.2)


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="the lists are from 2.13")
@pytest.mark.parametrize(
    ("macro", "names"),
    [
        ("LOWER_PRECISION_FP", autocast.LOWER_PRECISION),
        ("FP32", autocast.FLOAT32),
        ("FP32_SET_OPT_DTYPE", autocast.FLOAT32_RESULT),
        ("PROMOTE", autocast.WIDEST),
    ],
    ids=lambda value: value[:20].strip(),
)
def test_the_autocast_lists_are_those_in_torchs_header(macro, names):
    header = Path(torch.__file__).with_name("include") / "ATen/autocast_mode.h"
    body = re.search(rf"#define AT_FORALL_{macro}\(_\)(.*?)\n\n", header.read_text(), re.S)[1]
    listed = {entry.replace(", ", ".") for entry in re.findall(r"_\(([\w, ]+)\)", body)}
    assert {name for name in listed if find(name)} == set(names.split())


def test_grad_scaler_steps_with_finite_losses():
    def train(device):
        model, scaler = nn.Linear(8, 8).to(device), torch.amp.GradScaler("cpu", init_scale=4)
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
        for _ in range(3):
            with torch.autocast(device.type, torch.float16):
                loss = model(torch.ones(2, 8, device=device)).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    first, second, third = predicted(train)[0]
    assert first > second > third > 0


@recent
@pytest.mark.skipif(shutil.which("g++") is None, reason="Inductor needs a C++ compiler")
@pytest.mark.filterwarnings("error:.*an autograd kernel was not registered")
def test_compiled_code_is_right_during_and_after_a_prediction_and_is_named_as_not_derived():
    torch.compiler.reset()
    torch.manual_seed(0)
    model, x = encoder(), torch.randn(2, 8, 32)
    compiled = torch.compile(model)

    def train(device, network=compiled):
        output = network.to(device)(x.to(device))
        return output.detach(), torch.autograd.grad(output.sin().sum(), list(model.parameters()))

    during, result = predicted(train)
    torch.testing.assert_close(
        [during, train("cpu")], [train("cpu", model)] * 2, atol=1e-4, rtol=1e-3
    )
    assert result.peak_mb > 2 * WORKSPACE
    assert "torch.compile graphs" in result.prediction.not_derived


@pytest.mark.skipif(RELEASE < (2, 13), reason="its profiler does not tell dtypes")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_heavy_16_bit_operators_are_computed_in_float32_and_unseen(dtype):
    def work(device):
        x = torch.ones(64, 4, 16, 16, dtype=dtype, device=device, requires_grad=True)
        with torch.profiler.profile(record_shapes=True) as seen:
            result = torch.conv2d(x, x[:4, :, :1, :1]).flatten(1) @ x.flatten(1).t()
            result.sum().backward()
        innermost = [
            event.input_dtypes[0]
            for event in seen.events()
            if event.name in ("aten::mm", "aten::convolution", "aten::convolution_backward")
            and not any(child.name.startswith("Python") for child in event.cpu_children)
        ]
        return result.dtype, x.grad.dtype, innermost.count("float")

    found, result = predicted(work)
    assert found == (dtype, dtype, 5)
    assert result.peak_mb < 2 * WORKSPACE + 0.7


@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}])
@pytest.mark.parametrize("masked", [None, "src_key_padding_mask", "src_mask"])
def test_the_fused_path_for_inference_has_the_values_of_the_cpu(options, masked):
    @torch.no_grad()
    def infer(device):
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, **options)
        layer, x = layer.to(device).eval(), torch.randn(9, 9, 32).to(device)
        masks = {masked: torch.ones(9, 9, device=device).triu(1).bool()} if masked else {}
        return layer(x, **masks), *layer.self_attn(x, x, x)

    torch.testing.assert_close(predicted(infer)[0], infer("cpu"), check_device=False)


def test_padding_loses_channels_last_but_not_in_a_graph_that_was_traced_with_them(predicting):
    predicting.write("""
        @pytest.mark.gpu_budget
        def test_it():
            host = torch.randn(2, 6, 6, 8).movedim(-1, 1)
            pad = lambda x: nn.functional.pad(x, [1] * 4, "reflect")
            assert pad(host.cuda()).is_contiguous() and not pad(host).is_contiguous()
            flat = lambda x: pad(x).movedim(1, -1).reshape(-1)
            assert torch.compile(flat, backend="aot_eager")(host.cuda()).cpu().equal(flat(host))
    """)
    predicting.check().assert_outcomes(passed=1)
