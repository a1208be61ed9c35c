"""The suite that error_rates.py runs: 20 tests on an MLP, a CNN and a transformer.

One of them has a step of over 100 ms. EXTRA=0.2 adds serial work to each step: 20% of the CPU time
that its main thread has just used, or of the test's entry in STEPS_MS, if that is given.
"""

import json
import os
import time

import pytest
import torch
from torch import nn

EXTRA = float(os.environ.get("EXTRA", "0"))
STEPS_MS = json.loads(os.environ.get("STEPS_MS", "{}"))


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
    return cnn(448 * size)


CASES = [(model, size) for size in range(4, 11) for model in (mlp, cnn, transformer)][:19]
CASES += [(long_cnn, 1)]
cases = pytest.mark.parametrize(("model", "size"), CASES)


def build(model, size):
    torch.manual_seed(0)
    network, batch = model(size)
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-6)
    step_s = STEPS_MS.get(f"{model.__name__}-{size}", 0) / 1e3

    def step():
        began = time.thread_time()
        network(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        end = time.thread_time() + EXTRA * (step_s or time.thread_time() - began)
        while time.thread_time() < end:
            pass

    return step


@cases
@pytest.mark.gpu_budget(work=None, growth=None)
def test_gate(profiler, model, size):
    profiler(build(model, size))


@cases
def test_peers(benchmark, model, size):
    """pytest-benchmark, whose step times the plain Welch test uses too."""
    benchmark.pedantic(build(model, size), rounds=40, warmup_rounds=5)


@pytest.mark.gpu_budget(work=None, growth=None)
@pytest.mark.parametrize("turn", range(5))
def test_ten_ms(profiler, turn):
    profiler(build(mlp, int(os.environ["SIZE"])))
