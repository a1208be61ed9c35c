"""Compiled trainings for benchmarks/compiled.py, which runs them predicted and with CUDA."""

import json
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from pytest_gpubudget.cli.selfcheck.times import STEPS

WIDTH, WORDS = 128, 512


class Block(nn.Module):
    def __init__(self, share, by_hand):
        super().__init__()
        self.by_hand, self.drop = by_hand, nn.Dropout(share)
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        up, down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), up, nn.GELU(), down, self.drop)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (12, -1)).transpose(1, 2).chunk(3, 1)
        if self.by_hand:
            later = x.new_ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
            mixed = self.drop((q @ k.mT * 0.2).masked_fill(later, -math.inf).softmax(-1)) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, None, self.drop.p, is_causal=True)
        x = x + self.drop(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, share=0.0, by_hand=False, recomputes=False):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks = nn.ModuleList(Block(share, by_hand) for _ in range(2))
        self.recomputes = recomputes

    def forward(self, words):
        x = self.embed(words)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), words.flatten())


class Squared(nn.Sequential):
    def forward(self, x):
        return super().forward(x).float().square().mean()


def stack(*kinds):
    return Squared(*(each for kind in kinds for each in (nn.Linear(256, 256), kind())))


def words():
    return torch.randint(WORDS, (8, 512), device="cuda")


def numbers(*shape):
    return partial(torch.randn, shape, device="cuda")


MODELS = {
    "GPT": (Gpt, words),
    "GPT, dropout": (partial(Gpt, 0.1), words),
    "GPT, dropout, checkpoints": (partial(Gpt, 0.1, recomputes=True), words),
    "GPT, dropout, attention by hand": (partial(Gpt, 0.1, by_hand=True), words),
    "encoder layer": (
        lambda: Squared(nn.TransformerEncoderLayer(WIDTH, 4, 512, batch_first=True)),
        numbers(8, 512, WIDTH),
    ),
    "MLP, dropout": (partial(stack, nn.GELU, nn.Dropout, nn.GELU), numbers(16384, 256)),
    "MLP, norms": (
        partial(stack, *[partial(nn.RMSNorm, 256), partial(nn.Softmax, -1)] * 2),
        numbers(16384, 256),
    ),
}
CASES = [(name, casts) for name in MODELS for casts in (False, True)]


def training(name, casts):
    build, batch = MODELS[name]
    model, batch = torch.compile(build().cuda()), batch()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        with torch.autocast("cuda", torch.bfloat16, enabled=casts):
            loss = model(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    step()
    return step


@pytest.mark.gpu_budget
@pytest.mark.parametrize(("name", "casts"), CASES)
def test_predicted(profiler, name, casts):
    step = training(name, casts)
    with profiler.measure(f"{name}{', bf16' * casts}"):
        step()


@pytest.mark.parametrize(("name", "casts"), CASES)
def test_real(name, casts):
    torch.compiler.reset()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    step = training(name, casts)
    torch.cuda.reset_peak_memory_stats()
    step()
    with open("real.jsonl", "a") as file:
        row = f"{name}{', bf16' * casts}", torch.cuda.max_memory_allocated()
        print(json.dumps(row), file=file)


@pytest.mark.gpu_budget
@pytest.mark.parametrize("name", [name for name in STEPS if name.startswith("compiled")])
def test_timed(profiler, name):
    profiler(STEPS[name](profiler.device), name=name, warmup=1, steps=2)
