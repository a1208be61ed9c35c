"""Seeded random trainings and requests. Prints their peaks, measured or else predicted.

python -m data.operators.programs CARD FIRST_SEED COUNT
"""

import gc
import json
import random
import sys
from contextlib import nullcontext

import torch
from torch import nn
from torch.nn import functional as fn
from torch.utils.checkpoint import checkpoint

from pytest_gpubudget import Profiler

from .traces import this_side


class Attention(nn.Module):
    """Its dropout keeps cuDNN away, whose scratch is invented."""

    def __init__(self, width, dice):
        super().__init__()
        self.shared, self.is_masked = dice.choice([1, 4]), dice.random() < 0.5
        self.query, self.pairs = nn.Linear(width, width), nn.Linear(width, width * self.shared // 2)

    def forward(self, x):
        query = self.query(x).unflatten(-1, (4, -1)).transpose(1, 2)
        key, value = self.pairs(x).unflatten(-1, (2, self.shared, -1)).permute(2, 0, 3, 1, 4)
        mask = torch.ones(x.shape[1], x.shape[1], device="cuda").bool() if self.is_masked else None
        mixed = fn.scaled_dot_product_attention(query, key, value, mask, 0.1, enable_gqa=True)
        return mixed.transpose(1, 2).flatten(2)


class Cell(nn.Module):
    def __init__(self, width, dice):
        super().__init__()
        self.cell = dice.choice([nn.LSTMCell, nn.GRUCell])(width, width)

    def forward(self, x):
        state = self.cell(x.flatten(0, 1))
        return (state[0] if isinstance(state, tuple) else state).view(x.shape)


class AcrossChannels(nn.Module):
    def __init__(self, width, dice):
        super().__init__()
        self.layer = dice.choice([nn.GroupNorm(4, width), nn.BatchNorm1d(width), nn.MaxPool1d(1)])

    def forward(self, x):
        return self.layer(x.mT).mT


def positions(x):
    return torch.arange(x.shape[1], device="cuda").flip(0)


LAYERS = [
    *(Attention, Cell, AcrossChannels),
    lambda width, _: nn.Sequential(
        nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
    ),
    lambda width, dice: dice.choice([nn.LayerNorm, nn.RMSNorm])(width),
    lambda width, _: nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True),
]
FUNCTIONS = [
    *(fn.dropout, fn.silu, fn.logsigmoid),
    lambda x: x[:, positions(x)],
    lambda x: x.index_add(1, positions(x), x),
    lambda x: x.sort(-1).values,
    lambda x: x * x.topk(4).values.softmax(-1).sum(-1, keepdim=True),
    lambda x: x.cumsum(1) / x.shape[1],
    lambda x: x - x.logsumexp(-1, keepdim=True),
    lambda x: x.roll((1, 2), (1, 2)),
    lambda x: torch.cat(x.chunk(2, -1)[::-1], -1),
    lambda x: fn.interpolate(fn.avg_pool2d(x[None], 2), x.shape[1:], mode="bilinear")[0],
]
OPTIMIZERS = [
    lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9),
    lambda weights: torch.optim.AdamW(weights),
    lambda weights: torch.optim.AdamW(weights, fused=True),
    lambda weights: torch.optim.Adam(weights, capturable=True),
    lambda weights: torch.optim.RMSprop(weights, foreach=False),
]


def training(dice):
    width, words = dice.choice([64, 128, 192]), dice.choice([100, 2000])
    shape = (dice.choice([4, 12, 36]), dice.choice([32, 50, 96]))
    steps = [dice.choice(LAYERS)(width, dice) for _ in range(3)] + dice.sample(FUNCTIONS, 3)
    dice.shuffle(steps)
    steps = [nn.Embedding(words, width), *steps, nn.Linear(width, words)]
    model = nn.ModuleList(step for step in steps if isinstance(step, nn.Module)).cuda()
    optimizer = dice.choice(OPTIMIZERS)(model.parameters())
    dtype = dice.choice([None, torch.float16, torch.bfloat16])
    again = dice.choice([None, *steps[1:]])
    for _ in range(2):
        x = targets = torch.randint(words, shape, device="cuda")
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            for step in steps:
                x = checkpoint(step, x, use_reentrant=False) if step is again else step(x)
            loss = fn.cross_entropy(x.flatten(0, 1), targets.flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def requests(dice):
    """Few sizes, so that free blocks tie."""
    sizes, live = [int(2 ** dice.uniform(8, 25.5)) for _ in range(10)], []
    for _ in range(400):
        if live and dice.random() < 0.47:
            del live[dice.randrange(len(live))]
        else:
            live.append(torch.empty(dice.choice(sizes), dtype=torch.uint8, device="cuda"))


def peaks(program, seed, card, has_card):
    gc.collect()
    if has_card:
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    with nullcontext() if has_card else Profiler("cpu", gpu=card).measure() as result:
        program(random.Random(seed))
        found = [torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()]
    return [*found, [] if has_card else result.prediction.not_derived]


def main(card, first, count):
    has_card, seeds = torch.cuda.is_available(), range(int(first), int(first) + int(count))
    if has_card:
        torch.cuda.init()
    with this_side(card):
        programs = [(program, seed) for program in (training, requests) for seed in seeds]
        print(json.dumps({f"{p.__name__} {n}": peaks(p, n, card, has_card) for p, n in programs}))


if __name__ == "__main__":
    main(*sys.argv[1:])
