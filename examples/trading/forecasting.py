"""Train the Temporal Fusion Transformer on price bars, and serve it with INT8 weights."""

import math

import torch
from torch import Tensor

from trading.bars import SESSION_BARS, Bars
from trading.features import (
    FEATURE_COUNT,
    GAP,
    VOLATILITY,
    VOLUME,
    make_features,
    random_windows,
    spaced_windows,
)
from trading.int8 import quantize_weights
from trading.tft import Inputs, TemporalFusionTransformer, quantile_loss
from trading.training import SEED, adam, descend, scaled

TRAINING_BATCH_SIZE = 544
INFERENCE_BATCH_SIZE = 400
HISTORY = 48
HORIZON = 4
WIDTH = 32
HEADS = 4
HELD_OUT_WINDOWS = 256
STATIC_FEATURES = [VOLUME, VOLATILITY]


class TFTTraining:
    """Learns quantiles of the price's distance from its moving average, for the next few bars."""

    def __init__(self, bars: Bars, device: torch.device, batch_scale: float = 1.0) -> None:
        torch.manual_seed(SEED)
        self.batch_size = scaled(TRAINING_BATCH_SIZE, batch_scale)
        train, held_out = make_features(bars, device)
        self.series = _with_clock(train, first_bar=0)
        self.held_out = _with_clock(held_out, first_bar=len(train))
        self.model = TemporalFusionTransformer(
            static=len(STATIC_FEATURES), past=FEATURE_COUNT, future=2, width=WIDTH, heads=HEADS
        ).to(device)
        self.optimizer = adam(self.model, lr=1e-2)

    def step(self) -> Tensor:
        inputs, actual = _split(random_windows(self.series, HISTORY + HORIZON, self.batch_size))
        return descend(self.optimizer, quantile_loss(self.model(inputs).quantiles, actual))

    def held_out_batch(self, size: int = HELD_OUT_WINDOWS) -> tuple[Inputs, Tensor]:
        return _split(spaced_windows(self.held_out, HISTORY + HORIZON, size))

    @torch.no_grad()
    def held_out_loss(self) -> float:
        inputs, actual = self.held_out_batch()
        return quantile_loss(self.model(inputs).quantiles, actual).item()


class TFTInt8Inference:
    """Forecasts held-out bars with a briefly trained model whose weights are stored as int8.

    The float weights and the optimizer are gone once this is built. What is left of them is
    `float_forecast`, to compare with, and `untrained_loss`.
    """

    def __init__(self, bars: Bars, device: torch.device, batch_scale: float = 1.0) -> None:
        self.batch_size = scaled(INFERENCE_BATCH_SIZE, batch_scale)
        training = TFTTraining(bars, device, batch_scale=1 / 8)
        self.model = training.model
        self.inputs, self.actual = training.held_out_batch(self.batch_size)
        self.untrained_loss = self.step().item()
        for _ in range(30):
            training.step()

        self.model.eval()
        self.float_forecast = self.forecast()
        quantize_weights(self.model)

    @torch.no_grad()
    def forecast(self) -> Tensor:
        return self.model(self.inputs).quantiles

    def step(self) -> Tensor:
        return quantile_loss(self.forecast(), self.actual)


def _with_clock(features: Tensor, first_bar: int) -> Tensor:
    """Append the place in the session, the one thing known in advance, as a sine and a cosine."""
    bar = first_bar + torch.arange(len(features), device=features.device)
    angle = 2 * math.pi * bar[:, None] / SESSION_BARS
    return torch.cat([features, angle.sin(), angle.cos()], 1)


def _split(batch: Tensor) -> tuple[Inputs, Tensor]:
    """Cut windows into what the model may see and what it has to forecast."""
    past, future = batch[:, :HISTORY, :FEATURE_COUNT], batch[:, HISTORY:]
    regime = past.mean(1)[:, STATIC_FEATURES]
    return Inputs(regime, past, future[..., FEATURE_COUNT:]), future[..., GAP]
