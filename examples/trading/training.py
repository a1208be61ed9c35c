"""What the models' training loops share."""

from typing import Protocol

import torch
from torch import Tensor, nn

SEED = 0


class Workload(Protocol):
    """A model with its data. Building one seeds torch, so that every run takes the same steps."""

    batch_size: int

    def step(self) -> Tensor:
        """Do one step, the same amount of work each time, and return its detached loss."""
        ...


def scaled(batch_size: int, scale: float) -> int:
    return max(1, round(batch_size * scale))


def adam(model: nn.Module, lr: float) -> torch.optim.Adam:
    return torch.optim.Adam(model.parameters(), lr=lr, betas=(0.8, 0.99), fused=True)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> Tensor:
    """Take one gradient step on `loss`, and return it without its graph."""
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()
