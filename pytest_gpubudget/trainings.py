"""Small trainings, on which `gpubudget selfcheck` holds predictions against a real card."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn


def _mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(512, 1024), nn.GELU(), nn.Dropout(), nn.Linear(1024, 512))


def _transformer() -> nn.Module:
    return nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)


def _cnn() -> nn.Module:
    first = (nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU())
    return nn.Sequential(*first, nn.Conv2d(32, 32, 3), nn.MaxPool2d(2))


#: The model, the shape of its batch, and whether it runs under autocast.
_TRAININGS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], bool]] = {
    "MLP with Adam": (_mlp, (1024, 512), False),
    "transformer": (_transformer, (8, 256, 128), False),
    "transformer under autocast": (_transformer, (8, 256, 128), True),
    "CNN (cuDNN, not derived)": (_cnn, (16, 3, 64, 64), False),
    "LSTM (cuDNN, not derived)": (lambda: nn.LSTM(64, 128), (64, 32, 64), False),
}
NAMES = tuple(_TRAININGS)


def train(name: str, device: torch.device) -> None:
    build, shape, is_mixed = _TRAININGS[name]
    model, batch = build().to(device), torch.randn(shape, device=device)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        with torch.autocast(device.type, enabled=is_mixed):
            output = model(batch)
        (output[0] if isinstance(output, tuple) else output).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
