"""Two training steps of each architecture, for benchmarks/fake_architectures.py.

FAKE says whether the tensors have data. The models are the libraries' own, made small.
"""

import os
from functools import partial

import diffusers
import pytest
import timm
import torch
import transformers

pytestmark = pytest.mark.gpu_budget(fake=os.environ["FAKE"] == "1", rerun=False, leaks=None)

SIZES = {
    **dict.fromkeys(("hidden_size", "d_model", "embedding_size", "dim", "n_embd"), 128),
    **dict.fromkeys(("intermediate_size", "d_ff", "ffn_dim", "hidden_dim", "d_inner"), 256),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "ffn_hidden_size"), 256),
    **dict.fromkeys(("num_hidden_layers", "num_layers", "encoder_layers", "decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "num_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 64),
    **dict.fromkeys(("layerdrop", "encoder_layerdrop", "decoder_layerdrop", "mask_time_prob"), 0.0),
    **dict.fromkeys(("head_dim", "d_kv", "d_head", "rotary_dim"), 32),
    **dict.fromkeys(("num_key_value_heads", "num_experts_per_tok", "num_decoder_layers"), 2),
    **dict.fromkeys(("pad_token_id", "decoder_start_token_id"), 0),
    "encoder_attention_heads": 4,
    "word_embed_proj_dim": 128,
    "vocab_size": 1024,
    "image_size": 64,
}
CAUSAL = """llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 gpt2 gpt_neox gptj opt bloom
    falcon mpt olmo2 stablelm starcoder2 cohere granite gpt_bigcode mamba mixtral qwen2_moe
    qwen3_moe olmoe gpt_oss"""
MASKED = "bert roberta distilbert albert electra deberta-v2 modernbert mpnet convbert"
SEQUENCES = "t5 mt5 bart pegasus m2m_100"
IMAGES = "vit deit beit dinov2"
AUDIO = "wav2vec2 hubert"
TIMM = """resnet18 resnext26ts densenet121 efficientnet_b0 mobilenetv3_small_050 convnext_atto
    convnextv2_atto regnety_002 ghostnet_050 repvgg_a0 nf_resnet26 dla34 tinynet_e poolformer_s12
    pvt_v2_b0 mobilevit_xxs edgenext_xx_small efficientvit_b0 xcit_nano_12_p16_224 focalnet_tiny_srf
    vit_tiny_patch16_224 swin_tiny_patch4_window7_224 maxvit_pico_rw_256 gmlp_ti16_224"""
RESIZED = ("vit_", "swin_", "maxvit_", "gmlp_")


def from_transformers(kind, name, device):
    usual = transformers.AutoConfig.for_model(name)
    has = {*vars(usual), *usual.attribute_map}
    config = transformers.AutoConfig.for_model(name, **{k: v for k, v in SIZES.items() if k in has})
    model = getattr(transformers, kind).from_config(config)
    if kind == "AutoModel":
        is_audio = name in AUDIO.split()
        batch = torch.randn((2, 4000) if is_audio else (2, 3, 64, 64), device=device)
        return model, lambda: model(batch).last_hidden_state
    tokens = torch.randint(5, 1000, (2, 48), device=device)
    mask = torch.ones_like(tokens)
    mask[0, -8:] = 0
    return model, lambda: model(input_ids=tokens, attention_mask=mask, labels=tokens).loss


def from_timm(name, layout, device):
    options = {"img_size": 64} if name.startswith(RESIZED) else {}
    model = timm.create_model(name, num_classes=10, **options).to(memory_format=layout)
    images = torch.randn(2, 3, 64, 64, device=device).contiguous(memory_format=layout)
    return model, lambda: model(images)


def from_diffusers(name, device):
    noise, step = partial(torch.randn, device=device), torch.tensor([1, 2], device=device)
    blocks = {"block_out_channels": (32, 64), "layers_per_block": 1}
    layers = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16}
    text = {"encoder_hidden_states": noise(2, 8, 32), "timestep": step}
    pooled = text | {"pooled_projections": noise(2, 32)}
    joint = {"joint_attention_dim": 32, "pooled_projection_dim": 32}
    options, shape, inputs = {
        "UNet2DModel": (
            blocks
            | {"down_block_types": ("DownBlock2D", "AttnDownBlock2D")}
            | {"up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
            (2, 3, 32, 32),
            {"timestep": step},
        ),
        "UNet2DConditionModel": (
            blocks
            | {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D")}
            | {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"), "cross_attention_dim": 32},
            (2, 4, 16, 16),
            text,
        ),
        "UNet3DConditionModel": (
            blocks
            | {"down_block_types": ("CrossAttnDownBlock3D", "DownBlock3D"), "attention_head_dim": 8}
            | {"up_block_types": ("UpBlock3D", "CrossAttnUpBlock3D"), "cross_attention_dim": 32},
            (2, 4, 4, 16, 16),
            text,
        ),
        "AutoencoderKL": (
            blocks
            | {"down_block_types": ("DownEncoderBlock2D",) * 2}
            | {"up_block_types": ("UpDecoderBlock2D",) * 2},
            (2, 3, 32, 32),
            {"sample_posterior": True},
        ),
        "VQModel": ({}, (2, 3, 32, 32), {}),
        "DiTTransformer2DModel": (layers, (2, 4, 32, 32), {"timestep": step, "class_labels": step}),
        "SD3Transformer2DModel": (
            layers | joint | {"caption_projection_dim": 32, "sample_size": 16},
            (2, 16, 16, 16),
            pooled,
        ),
        "FluxTransformer2DModel": (
            layers | joint | {"num_single_layers": 2, "axes_dims_rope": (4, 6, 6)},
            (2, 64, 64),
            pooled | {"img_ids": noise(64, 3), "txt_ids": noise(8, 3)},
        ),
    }[name]
    model, sample = getattr(diffusers, name)(**options), noise(shape)
    return model, lambda: model(sample, **inputs).sample


DIFFUSERS = """UNet2DModel UNet2DConditionModel UNet3DConditionModel AutoencoderKL VQModel
    DiTTransformer2DModel SD3Transformer2DModel FluxTransformer2DModel"""
BUILDERS = {
    **{
        f"transformers/{name}": partial(from_transformers, kind, name)
        for kind, names in (
            ("AutoModelForCausalLM", CAUSAL),
            ("AutoModelForMaskedLM", MASKED),
            ("AutoModelForSeq2SeqLM", SEQUENCES),
            ("AutoModel", f"{IMAGES} {AUDIO}"),
        )
        for name in names.split()
    },
    **{
        f"timm/{name}": partial(from_timm, name, layout)
        for index, name in enumerate(TIMM.split())
        for layout in [torch.contiguous_format if index % 3 == 2 else torch.channels_last]
    },
    **{f"diffusers/{name}": partial(from_diffusers, name) for name in DIFFUSERS.split()},
}


@pytest.mark.parametrize("precision", ["float32", "autocast"])
@pytest.mark.parametrize("name", BUILDERS)
def test_training(gpubudget_device, name, precision):
    model, forward = BUILDERS[name](gpubudget_device)
    optimizer = torch.optim.SGD(model.to(gpubudget_device).train().parameters(), 1e-6)
    for _ in range(2):
        with torch.autocast("cuda", torch.bfloat16, enabled=precision == "autocast"):
            loss = forward().float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
