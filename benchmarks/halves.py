"""How long 16-bit steps take to predict, over float32 ones: the tracked steps, and the timed."""

import statistics

import torch
from tabulate import tabulate
from torch import nn

from pytest_gpubudget import Profiler

MODELS = {
    "MLP": (lambda: nn.Sequential(nn.Linear(512, 1024), nn.GELU(), nn.Linear(1024, 8)), (512, 512)),
    "CNN": (lambda: nn.Sequential(nn.Conv2d(16, 32, 3), nn.Conv2d(32, 32, 3)), (8, 16, 48, 48)),
    "transformer": (lambda: nn.TransformerEncoderLayer(128, 4, 512, 0.0), (128, 8, 128)),
    "LSTM": (lambda: nn.LSTM(64, 128), (64, 32, 64)),
    "GRU": (lambda: nn.GRU(64, 128), (64, 32, 64)),
}
KINDS = {
    "float32": (torch.float32, None),
    "float16": (torch.float16, None),
    "bfloat16": (torch.bfloat16, None),
    "float16 autocast": (torch.float32, torch.float16),
    "bfloat16 autocast": (torch.float32, torch.bfloat16),
}


def seconds(build, shape, dtype, cast):
    profiler = Profiler("cpu", gpu="A100")
    model, x = build().to("cuda", dtype), torch.randn(shape).to("cuda", dtype)

    def step():
        with torch.autocast("cuda", cast, enabled=cast is not None):
            output = model(x)
        (output[0] if isinstance(output, tuple) else output).float().square().sum().backward()

    times = profiler(step, steps=30, warmup=0).times_s
    return statistics.median(times[:20]), statistics.median(times[20:])


def main():
    torch.set_num_threads(1)
    rows = []
    for name, model in MODELS.items():
        wide, *narrow = (seconds(*model, *kind) for kind in KINDS.values())
        rows.append([name, *(f"{a / wide[0]:.2f}, {b / wide[1]:.2f}" for a, b in narrow)])
    print(tabulate(rows, ["tracked, timed", *list(KINDS)[1:]]))


if __name__ == "__main__":
    main()
