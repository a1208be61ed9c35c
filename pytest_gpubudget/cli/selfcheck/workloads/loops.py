"""Steps that are bound by the card, by launches, or by neither, each with a slowed twin."""

import time
from functools import partial

import torch

from . import Step


def _products(device: torch.device, count: int = 10) -> Step:
    torch.set_float32_matmul_precision("highest")
    size = 2048 if device.type == "cuda" else 256
    matrix = torch.randn(size, size, device=device)

    def step() -> None:
        for _ in range(count):
            matrix @ matrix

    return step


def _launches(device: torch.device, count: int = 400) -> Step:
    vector = torch.zeros(256, device=device)

    def step() -> None:
        for _ in range(count):
            vector.add_(1)

    return step


def _overlapped(device: torch.device, reads_loss: bool = False) -> Step:
    """The host prepares a batch while the card works on the last, unless it waits for the loss."""
    multiply, loss = _products(device), torch.ones(1, device=device)

    def step() -> object:
        ready = time.perf_counter() + 0.003
        while time.perf_counter() < ready:
            pass
        multiply()
        return loss.sum().item() if reads_loss else loss.sum()

    return step


LOOPS = {"card-bound": _products, "launch-bound": _launches, "overlapped": _overlapped}
SLOWED = {
    "card-bound": partial(_products, count=13),
    "launch-bound": partial(_launches, count=520),
    "overlapped": partial(_overlapped, reads_loss=True),
}
