"""Llama 3's 70 B model under FSDP on 64 H100s, for sharding.py. It needs transformers."""

import os
import resource

import psutil
import pytest
import torch
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

LENGTH = 8192
LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": LENGTH,
    "use_cache": False,
}
STEPS = int(os.environ.get("STEPS", 0)) or None
IMPORTS_BYTES = psutil.Process().memory_info().rss


def fully_shard(model, rank, world_size):
    mesh = init_device_mesh("cuda", (world_size,))
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for part in (*model.model.layers, model):
        fsdp.fully_shard(part, mesh=mesh, mp_policy=policy)
    return model.to_empty(device="cuda")


def fully_sharded_data_parallel(model, rank, world_size):
    return fsdp.FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy({LlamaDecoderLayer}),
        mixed_precision=fsdp.MixedPrecision(torch.bfloat16, torch.float32),
        param_init_fn=lambda module: module.to_empty(device="cuda", recurse=False),
        device_id=rank,
    )


def train(rank, world_size, shard):
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**LLAMA_70B))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = shard(model, rank, world_size)
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(LLAMA_70B["vocab_size"], (1, LENGTH)).to(rank)

    def step():
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@pytest.mark.parametrize("shard", [fully_shard, fully_sharded_data_parallel])
@pytest.mark.gpu_budget(gpu="H100", fake=True)
def test_it(profiler, shard):
    profiler.spawn(train, shard, world_size=64, steps=STEPS, warmup=0)
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    profiler.extra_info["host_bytes"] = peak_bytes - IMPORTS_BYTES
