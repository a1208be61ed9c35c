"""A fixed-size store of past transitions, kept on the training device."""

from typing import NamedTuple

import torch
from torch import Tensor


class Transitions(NamedTuple):
    market: Tensor
    position: Tensor
    action: Tensor
    reward: Tensor
    done: Tensor
    next_market: Tensor
    next_position: Tensor


class ReplayBuffer:
    """A ring: once it is full, each new transition replaces the oldest."""

    def __init__(self, capacity: int, like: Transitions) -> None:
        self.capacity = capacity
        self._store = Transitions(*(part.new_zeros(capacity, *part.shape[1:]) for part in like))
        self._added = 0

    def __len__(self) -> int:
        return min(self._added, self.capacity)

    def add(self, batch: Transitions) -> None:
        count = len(batch.action)
        if count > self.capacity:
            raise ValueError(f"{count} transitions do not fit in a buffer of {self.capacity}")
        slots = (self._added + torch.arange(count, device=batch.action.device)) % self.capacity
        for stored, part in zip(self._store, batch, strict=True):
            stored.index_copy_(0, slots, part)
        self._added += count

    def sample(self, count: int) -> Transitions:
        """Draw `count` transitions uniformly, with replacement."""
        slots = torch.randint(len(self), (count,), device=self._store.action.device)
        return Transitions(*(stored.index_select(0, slots) for stored in self._store))
