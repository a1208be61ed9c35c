"""The suite that error_rates.py runs: 20 tests on an MLP, a CNN and a transformer.

One has a step of over 100 ms. EXTRA=0.05 makes each step compute for a further 5% of the CPU time
that it has just used. LOOPS adds a fixed amount of single-threaded work, which `test_calibrate`
sets at 20% of a plain step on torch's own threads.
"""

import json
import os
import statistics
import time
from functools import partial
from timeit import timeit

import pytest
import torch
from torch import nn

EXTRA = float(os.environ.get("EXTRA", "0"))
LOOPS = json.loads(os.environ.get("LOOPS", "{}"))


def mlp(size):
    layers = [nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)]
    return nn.Sequential(*layers), torch.randn(8 * size, 256)


def cnn(size):
    first = [nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()]
    second = [nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*first, *second, nn.Linear(8192, 10)), torch.randn(size, 3, 32, 32)


def transformer(size):
    layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
    return layer, torch.randn(size, 32, 64)


def long_cnn(size):
    return cnn(504 * size)


CASES = [(model, size) for size in range(4, 11) for model in (mlp, cnn, transformer)][:19]
CASES += [(long_cnn, 1)]
cases = pytest.mark.parametrize(("model", "size"), CASES)


def serial_work(loops):
    return sum(number * number % 7 for number in range(loops))


def build(model, size):
    torch.manual_seed(0)
    network, batch = model(size)
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-6)
    loops = LOOPS.get(f"{model.__name__}-{size}", 0)

    def step():
        began = time.thread_time()
        network(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        serial_work(loops)
        end = time.thread_time() + EXTRA * (time.thread_time() - began)
        while time.thread_time() < end:
            pass

    return step


@cases
@pytest.mark.gpu_budget(work=None, growth=None)
def test_gate(profiler, model, size):
    profiler(build(model, size))


@cases
def test_calibrate(model, size):
    """Step and work take turns, so that the machine's pace cancels."""
    step, loops, ratios = build(model, size), 10_000, []
    for _ in range(40):
        ratios.append(timeit(step, number=1) / timeit(partial(serial_work, loops), number=1))
    found = round(0.2 * loops * statistics.median(ratios[5:]))
    with open("loops.jsonl", "a") as file:
        print(json.dumps([f"{model.__name__}-{size}", found]), file=file)


@cases
def test_peers(benchmark, model, size):
    """pytest-benchmark, whose step times the plain Welch test uses too."""
    benchmark.pedantic(build(model, size), rounds=40, warmup_rounds=5)


@pytest.mark.gpu_budget(work=None, growth=None)
@pytest.mark.parametrize("turn", range(5))
def test_ten_ms(profiler, turn):
    profiler(build(mlp, int(os.environ["SIZE"])))
