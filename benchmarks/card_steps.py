"""Steps to record on a real card, by name: other people's models, and sweeps of cuDNN's operators.

A record refers to them by name, so a case that changes needs a new one.
"""

import random
from functools import partial

import card_changes
import card_operators
import torch
from torch import nn
from torch.nn import functional as F

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def stepping(model, loss, is_training, autocast):
    model.train(is_training)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def step():
        casting = torch.autocast("cuda", autocast, enabled=autocast is not torch.float32)
        with torch.set_grad_enabled(is_training), casting:
            found = loss()
        if is_training:
            found.backward()
            optimizer.step()
            optimizer.zero_grad()

    return step


def image_model(name, mode, precision, layout):
    import timm

    layout = torch.channels_last if layout == "nhwc" else torch.contiguous_format
    model = timm.create_model(name).to("cuda", memory_format=layout)
    batch = 256 if mode == "infer" else 32 if precision == "fp32" else 64
    images = torch.randn(batch, *model.default_cfg["input_size"], device="cuda")
    images, targets = images.contiguous(memory_format=layout), torch.arange(batch, device="cuda")
    return stepping(
        model, lambda: F.cross_entropy(model(images), targets), mode == "train", DTYPES[precision]
    )


SMALL = {"num_hidden_layers": 4, "vocab_size": 32_000}
DECODER = SMALL | {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16}
LANGUAGE_MODELS = {
    "bert": ("MaskedLM", {}, (16, 512)),
    "gpt2": ("CausalLM", {}, (4, 1024)),
    "llama": ("CausalLM", DECODER | {"num_key_value_heads": 4}, (2, 2048)),
    "t5": ("Seq2SeqLM", {"decoder_start_token_id": 0}, (16, 256)),
    "albert": ("MaskedLM", {"num_hidden_layers": 4}, (8, 512)),
    "gpt_neox": ("CausalLM", DECODER, (4, 1024)),
    "gemma": ("CausalLM", DECODER, (2, 2048)),
    "bart": ("Seq2SeqLM", {"encoder_layers": 4, "decoder_layers": 4}, (8, 512)),
}


def language_model(kind, mode, precision, attention):
    import transformers

    head, sizes, shape = LANGUAGE_MODELS[kind]
    config = transformers.AutoConfig.for_model(kind, **sizes, use_cache=False)
    with torch.device("cuda"):
        model = getattr(transformers, f"AutoModelFor{head}").from_config(
            config, attn_implementation=attention
        )
    tokens = torch.randint(3, 1000, shape, device="cuda")
    return stepping(
        model, lambda: model(tokens, labels=tokens).loss, mode == "train", DTYPES[precision]
    )


def _passing(layer, inputs, is_training):
    with torch.set_grad_enabled(is_training):
        result = layer.train(is_training)(inputs)
    result = result[0] if isinstance(result, tuple) else result
    if is_training:
        result.backward(torch.ones_like(result))
        layer.zero_grad()


def recurrent(seed):
    pick = random.Random(f"recurrent {seed}").choice
    kind, layers = pick([nn.LSTM, nn.LSTM, nn.GRU, nn.GRU, nn.RNN]), pick([1, 1, 2, 3, 4])
    inputs, hidden = pick([8, 50, 128, 300, 1024]), pick([20, 64, 128, 200, 256, 512, 1024])
    options = {"bidirectional": pick([False, False, True]), "batch_first": pick([False, True])}
    options["dropout"] = pick([0, 0.1]) * (layers > 1)
    if kind is nn.LSTM and pick(range(6)) == 0:
        options["proj_size"] = hidden // 2
    dtype = DTYPES[pick(["fp32", "fp32", "fp32", "fp16", "bf16"])]
    layer = kind(inputs, hidden, layers, **options).to("cuda", dtype)
    sizes = pick([5, 24, 50, 128, 300]), pick([1, 8, 32, 100, 256])
    source = torch.randn(*sizes[:: -1 if layer.batch_first else 1], inputs, device="cuda").to(dtype)
    return partial(_passing, layer, source, pick([True, True, False]))


def convolution(seed):
    pick = random.Random(f"convolution {seed}").choice
    rank, is_transposed = pick([1, 2, 2, 2, 2, 2, 3]), pick(range(7)) == 0
    inputs, outputs = pick([3, 16, 32, 64, 100, 128, 256, 512]), pick([16, 32, 64, 128, 256, 512])
    groups = pick([1, 1, 1, 2, 8, max(1, inputs // 8), inputs])
    groups = 1 if inputs % groups else groups
    side = pick([1, 3, 3, 3, 5, 7] if rank < 3 else [1, 3])
    kind = getattr(nn, f"Conv{'Transpose' * is_transposed}{rank}d")
    sizes = inputs, outputs if groups == 1 else inputs, side
    layer = kind(*sizes, pick([1, 1, 2]), side // 2, groups=groups, bias=False)
    extent = pick({1: [512, 4096], 2: [14, 28, 56, 112], 3: [16, 32]}[rank])
    batch = max(1, min(256, pick([2**23, 2**25]) // (max(sizes[:2]) * extent**rank)))
    dtype = DTYPES[pick(["fp32", "fp32", "fp16", "bf16"])]
    layout = pick([torch.contiguous_format, torch.channels_last if rank == 2 else None])
    layout = layout or torch.contiguous_format
    source = torch.randn(batch, inputs, *[extent] * rank, device="cuda", dtype=dtype)
    source = source.contiguous(memory_format=layout).requires_grad_()
    layer.to("cuda", dtype, memory_format=layout)

    def step():
        _passing(layer, source, True)
        source.grad = None

    return step


def sweep(build, first, count):
    steps = [build(seed) for seed in range(int(first), int(first) + int(count))]
    return lambda: [step() for step in steps]


BUILDERS = {
    "image": image_model,
    "language": language_model,
    "recurrent": partial(sweep, recurrent),
    "convolution": partial(sweep, convolution),
    "operator": card_operators.build,
    "change": card_changes.build,
}


def build(name):
    torch.manual_seed(0)
    builder, *arguments = name.split("/")
    return BUILDERS[builder](*arguments)


def _cases(images, languages, seeds):
    ways = ("train/fp32/nchw", "train/bf16/nchw", "train/fp16/nhwc", "infer/fp16/nhwc")
    modes = ("train/fp32/eager", "train/bf16/sdpa", "infer/bf16/sdpa")
    return [
        *(f"recurrent/{seed}/10" for seed in seeds[::10]),
        *(f"language/{kind}/{mode}" for kind in languages.split() for mode in modes),
        *(f"convolution/{seed}/20" for seed in seeds[::20]),
        *(f"image/{name}/{way}" for name in images.split() for way in ways),
    ]


#: Rules are written from the first set. The second shares no family and no seed with it.
SETS = {
    "studied": _cases(
        "resnet50 resnext50_32x4d regnety_016 convnext_tiny efficientnet_b0 mobilenetv3_large_100 "
        "vit_small_patch16_224 swin_tiny_patch4_window7_224 resmlp_12_224 nfnet_l0 davit_tiny "
        "mobilevit_xs xception41 vgg11 resnetv2_50d_gn xcit_tiny_12_p16_224",
        "bert gpt2 llama t5",
        range(240),
    ),
    "unseen": _cases(
        "densenet121 inception_v3 ghostnet_100 rexnet_100 poolformer_s12 edgenext_small "
        "cait_xxs24_224 levit_256 dpn68 focalnet_tiny_srf",
        "albert gpt_neox gemma bart",
        range(1000, 1120),
    ),
}
