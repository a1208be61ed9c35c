"""Distributed training as people write it, for sharding.py. RANKS is the world's size."""

import json
import os
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Replicate, Shard, parallel
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

WIDTH, LAYERS, WORDS, BATCH, LENGTH = 1024, 4, 8192, 4, 512
HEAD = 64
BF16 = torch.bfloat16
RANKS = int(os.environ.get("RANKS", 4))


class Block(nn.Module):
    def __init__(self, norm, dropout):
        super().__init__()
        self.first, self.second = norm(WIDTH), norm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.drop = nn.Dropout(dropout)

    def attend(self, x):
        parts = (p(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for p in (self.q, self.k, self.v))
        heads = functional.scaled_dot_product_attention(*parts, is_causal=True)
        return self.out(heads.transpose(1, 2).flatten(2))

    def forward(self, x):
        x = x + self.drop(self.attend(self.first(x)))
        return x + self.drop(self.down(functional.gelu(self.up(self.second(x)))))


class Model(nn.Module):
    def __init__(self, norm=nn.LayerNorm, dropout=0.0, recomputes=False):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(Block(norm, dropout) for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.recomputes = recomputes

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        return self.head(x)


def ddp(rank, norm=nn.LayerNorm, **options):
    return nn.parallel.DistributedDataParallel(Model(norm).to(rank), device_ids=[rank], **options)


def ddp_in_16_bits(rank):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    model = ddp(rank)
    model.register_comm_hook(None, fp16_compress_hook)
    return model


def wrapped(rank, model=None, **options):
    policy = ModuleWrapPolicy({Block})
    return fsdp.FullyShardedDataParallel(
        model or Model(), auto_wrap_policy=policy, device_id=rank, **options
    )


def wrapped_from_meta(rank):
    with torch.device("meta"):
        model = Model(recomputes=True)
    return wrapped(
        rank,
        model,
        param_init_fn=lambda module: module.to_empty(device="cuda", recurse=False),
        mixed_precision=fsdp.MixedPrecision(BF16, BF16, BF16),
        use_orig_params=True,
        sync_module_states=True,
    )


def sharded(rank, model=None, **options):
    model = model or Model()
    for part in (*model.blocks, model):
        fsdp.fully_shard(part, **options)
    return model


def sharded_from_meta(rank):
    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    with torch.device("meta"):
        model = Model(nn.RMSNorm, recomputes=True)
    sharded(rank, model, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(BF16, torch.float32))
    return model.to_empty(device=mesh.device_type)


def two_by_the_rest(*names):
    return init_device_mesh("cuda", (2, dist.get_world_size() // 2), mesh_dim_names=names)


def split(rank, mesh=None, model=None, local=True):
    mesh, model = mesh or init_device_mesh("cuda", (dist.get_world_size(),)), model or Model()
    columns = parallel.ColwiseParallel(use_local_output=local)
    for block in model.blocks:
        plan = dict.fromkeys(("q", "k", "v", "up"), columns)
        plan |= dict.fromkeys(("out", "down"), parallel.RowwiseParallel())
        parallel.parallelize_module(block, mesh, plan)
    return model.cuda()


def split_along_the_sequence(rank, norm):
    mesh, model = init_device_mesh("cuda", (dist.get_world_size(),)), Model(norm, 0.1).cuda()
    for block in model.blocks:
        plan = dict.fromkeys(("first", "second"), parallel.SequenceParallel())
        plan["drop"] = parallel.SequenceParallel(use_local_output=True)
        plan |= dict.fromkeys(
            ("q", "k", "v", "up"), parallel.ColwiseParallel(input_layouts=Shard(1))
        )
        plan |= dict.fromkeys(("out", "down"), parallel.RowwiseParallel(output_layouts=Shard(1)))
        parallel.parallelize_module(block, mesh, plan)
    ends = {
        "embedding": parallel.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "head": parallel.ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    return parallel.parallelize_module(model, mesh, ends)


def split_and_sharded(rank):
    mesh = two_by_the_rest("dp", "tp")
    policy = fsdp.MixedPrecisionPolicy(BF16)
    return sharded(rank, split(rank, mesh["tp"]), mesh=mesh["dp"], mp_policy=policy)


CASES = {
    "DDP": ddp,
    "DDP, gradients in the buckets": partial(ddp, gradient_as_bucket_view=True),
    "DDP, 16-bit buckets": ddp_in_16_bits,
    "DDP, SyncBatchNorm": partial(ddp, norm=lambda width: nn.SyncBatchNorm(LENGTH)),
    "FullyShardedDataParallel": wrapped,
    "the same, from meta, bfloat16, recomputed": wrapped_from_meta,
    "the same, weights kept gathered": partial(
        wrapped, sharding_strategy=fsdp.ShardingStrategy.SHARD_GRAD_OP
    ),
    "the same, offloaded": partial(wrapped, cpu_offload=fsdp.CPUOffload(True)),
    "the same, hybrid": lambda rank: wrapped(
        rank,
        device_mesh=two_by_the_rest("copies", "shards"),
        sharding_strategy=fsdp.ShardingStrategy.HYBRID_SHARD,
    ),
    "fully_shard": sharded,
    "fully_shard, from meta, bfloat16, recomputed": sharded_from_meta,
    "fully_shard, weights kept gathered": partial(sharded, reshard_after_forward=False),
    "fully_shard, offloaded": partial(sharded, offload_policy=fsdp.CPUOffloadPolicy()),
    "fully_shard, hybrid": lambda rank: sharded(rank, mesh=two_by_the_rest("copies", "shards")),
    "tensor parallel": split,
    "tensor parallel, attention on DTensors": partial(split, local=False),
    "sequence parallel, LayerNorm": partial(split_along_the_sequence, norm=nn.LayerNorm),
    "sequence parallel, RMSNorm": partial(split_along_the_sequence, norm=nn.RMSNorm),
    "tensor parallel and fully_shard": split_and_sharded,
}


def train(rank, case, pause_s=0):
    torch.cuda.set_device(rank)
    model = CASES[case](rank)
    # A foreach step cannot mix DTensors with others, nor those of different meshes.
    groups = {}
    for weight in model.parameters():
        groups.setdefault(getattr(weight, "device_mesh", None), []).append(weight)
    optimizer = torch.optim.AdamW([{"params": group} for group in groups.values()])
    for _ in range(3):
        tokens = torch.randint(WORDS, (BATCH, LENGTH)).to(rank)
        functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(pause_s)
    return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.gpu_budget(gpu="H100", fake=True)
def test_predicted(profiler, case):
    profiler.spawn(train, case, world_size=RANKS)


@pytest.mark.parametrize("case", CASES)
def test_real(profiler, case):
    """Until NCCL's watchdog has looked, as it does ten times a second, DDP's first buckets live."""
    result = profiler.spawn(train, case, 0.4, world_size=RANKS)
    with open("real.jsonl", "a") as file:
        print(json.dumps([case, result.returned]), file=file)
