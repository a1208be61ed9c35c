"""The reference step: fixed work, run between the user's steps, that shows the machine's pace.

Stored times are relative to it, so changing it needs a new baseline format version.
"""

from __future__ import annotations

import json
from functools import cache

import torch
from torch import layer_norm, mm, tanh

from pytest_gpubudget.measure import clock

_TEXT = json.dumps({f"key {n}": n * 0.37 if n % 2 else f"value {n}" for n in range(250)})


def time_reference(rounds: int) -> tuple[float, float]:
    """Mean CPU seconds of the part that is plain Python, and of the part that is torch.

    The user's modes and autocast are off, and it uses no module, autograd or random number: so
    settings that slow the user's step leave it alone, and it leaves the user's code alone.
    """
    python_s = torch_s = 0.0
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
        torch.inference_mode(False),
    ):
        # The first round only refills the caches, which the user's step has a say in.
        for counts in (False, *[True] * rounds):
            began = clock.cpu_time()
            json.dumps(json.loads(_TEXT))
            between = clock.cpu_time()
            _forward(*_tensors())
            if counts:
                python_s += between - began
                torch_s += clock.cpu_time() - between
    return max(python_s / rounds, 1e-9), max(torch_s / rounds, 1e-9)


def _forward(small: torch.Tensor, square: torch.Tensor, wide: torch.Tensor) -> None:
    """Like training, a mix of dispatch, matrix products and passes over memory."""
    for _ in range(4):
        small = layer_norm(tanh(mm(small, square)) + small, (32,)).softmax(1)
        small = (small - small.mean(1, keepdim=True)).square().t().contiguous().t()
    mm(wide, wide.t())
    (wide * wide + wide).relu_().sum()


@cache
def _tensors() -> tuple[torch.Tensor, ...]:
    return tuple(
        torch.linspace(0, 1, rows * columns, dtype=torch.float32, device="cpu").view(rows, columns)
        for rows, columns in ((16, 32), (32, 32), (128, 384))
    )
