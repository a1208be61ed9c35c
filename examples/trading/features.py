"""Turn price bars into standardised model inputs, and cut them into windows."""

import torch
from torch import Tensor
from torch.nn import functional as F

from trading.bars import Bars

FEATURE_COUNT = 5
RETURN, RANGE, VOLUME, VOLATILITY, GAP = range(FEATURE_COUNT)

AVERAGE_BARS = 24
TRAIN_SHARE = 0.8


def make_features(bars: Bars, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the training bars and the later, held-out ones, each as (bars, FEATURE_COUNT).

    Price moves are in units of recent volatility, so that calm and wild years look alike. `GAP`
    is the distance of the price from its moving average. Means and scales come from the training
    bars only, and outliers are clipped.
    """
    log_close = bars.close.log()
    returns = log_close.diff(prepend=log_close[:1])
    variance = _moving_average(returns.square(), 4 * AVERAGE_BARS)
    volatility = variance.sqrt().clamp(min=1e-6)
    log_volume = bars.volume.log1p()
    columns = torch.stack(
        [
            returns / volatility,
            (bars.high / bars.low).log() / volatility,
            log_volume - _moving_average(log_volume, 4 * AVERAGE_BARS),
            volatility.log(),
            (log_close - _moving_average(log_close, AVERAGE_BARS)) / volatility,
        ],
        dim=1,
    )
    split = int(TRAIN_SHARE * len(bars))
    scale, mean = torch.std_mean(columns[:split], dim=0)
    features = ((columns - mean) / scale.clamp(min=1e-6)).clamp(-5, 5).to(device, torch.float32)
    return features[:split], features[split:]


def windows(series: Tensor, length: int) -> Tensor:
    """Every run of `length` consecutive rows, as a (windows, length, columns) view."""
    return series.unfold(0, length, 1).transpose(1, 2)


def random_windows(series: Tensor, length: int, count: int) -> Tensor:
    every = windows(series, length)
    return every.index_select(0, torch.randint(len(every), (count,), device=series.device))


def spaced_windows(series: Tensor, length: int, count: int) -> Tensor:
    every = windows(series, length)
    starts = torch.arange(count, device=series.device) * len(every) // count
    return every.index_select(0, starts)


def _moving_average(values: Tensor, length: int) -> Tensor:
    """The mean of each value and those before it, `length` of them at most."""
    sums = F.pad(values, (length - 1, 0)).unfold(0, length, 1).sum(1)
    return sums / torch.arange(1, len(values) + 1).clamp(max=length)
