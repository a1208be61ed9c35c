"""Price bars, and a seeded synthetic market that produces them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

BAR_COUNT = 10_000
SESSION_BARS = 78  # Five-minute bars in a trading day.


@dataclass(frozen=True)
class Bars:
    """OHLCV columns, oldest bar first: float64 vectors of one length, on the host."""

    source: str
    open: Tensor
    high: Tensor
    low: Tensor
    close: Tensor
    volume: Tensor

    def __len__(self) -> int:
        return len(self.close)


def synthetic_bars(count: int = BAR_COUNT, *, seed: int = 0, trend: float = 0.6) -> Bars:
    """Simulate a market with trends, clustered volatility and a daily cycle in volume.

    `trend` is the size of the predictable part of a return, relative to its noise. At zero the
    price is a random walk.
    """
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(6, count, generator=generator, dtype=torch.float64)

    volatility = 1e-3 * (0.3 * _autoregression(noise[0], memory=0.98)).exp()
    returns = volatility * (trend * _autoregression(noise[1], memory=0.95) + noise[2])
    close = 100 * returns.cumsum(0).exp()
    open_ = close / returns.exp()
    time_of_day = 2 * math.pi * torch.arange(count) / SESSION_BARS
    return Bars(
        source="synthetic",
        open=open_,
        high=torch.maximum(open_, close) * (0.5 * volatility * noise[3].abs()).exp(),
        low=torch.minimum(open_, close) / (0.5 * volatility * noise[4].abs()).exp(),
        close=close,
        volume=(1e7 * volatility * (0.5 * time_of_day.cos() + 0.3 * noise[5]).exp()).round(),
    )


def _autoregression(shocks: Tensor, memory: float) -> Tensor:
    """An AR(1) process of unit variance, driven by standard normal `shocks`."""
    level, levels = 0.0, []
    for shock in shocks.tolist():
        level = memory * level + math.sqrt(1 - memory**2) * shock
        levels.append(level)
    return torch.tensor(levels, dtype=shocks.dtype)
