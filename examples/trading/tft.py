"""The Temporal Fusion Transformer (Lim et al., 2021): quantile forecasts over several horizons."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from trading.layers import (
    GateAddNorm,
    GatedResidualNetwork,
    InterpretableAttention,
    VariableSelection,
)

QUANTILES = (0.1, 0.5, 0.9)


class Inputs(NamedTuple):
    static: Tensor  # (batch, variables)
    past: Tensor  # (batch, history, variables)
    future: Tensor  # (batch, horizon, variables): only what is known in advance


class Forecast(NamedTuple):
    quantiles: Tensor  # (batch, horizon, len(QUANTILES))
    past_selection: Tensor  # (batch, history, variables)
    attention: Tensor  # (batch, horizon, history + horizon)


class TemporalFusionTransformer(nn.Module):
    """`static`, `past` and `future` are the numbers of variables of each kind."""

    def __init__(self, static: int, past: int, future: int, width: int, heads: int) -> None:
        super().__init__()
        self.static_selection = VariableSelection(static, width, context=False)
        self.static_contexts = GatedResidualNetwork(width, width, width, groups=4)
        self.past_selection = VariableSelection(past, width, context=True)
        self.future_selection = VariableSelection(future, width, context=True)
        self.encoder = nn.LSTM(width, width, batch_first=True)
        self.decoder = nn.LSTM(width, width, batch_first=True)
        self.after_lstm = GateAddNorm(width, width)
        self.enrichment = GatedResidualNetwork(width, width, width, context=True)
        self.attention = InterpretableAttention(width, heads)
        self.after_attention = GateAddNorm(width, width)
        self.feed_forward = GatedResidualNetwork(width, width, width)
        self.after_feed_forward = GateAddNorm(width, width)
        self.head = nn.Linear(width, len(QUANTILES))

    def forward(self, inputs: Inputs) -> Forecast:
        horizon = inputs.future.shape[1]
        static, _ = self.static_selection(inputs.static)
        selection, enrichment, hidden, cell = self.static_contexts(static.expand(4, -1, -1))

        past, past_selection = self.past_selection(inputs.past, selection)
        future, _ = self.future_selection(inputs.future, selection)
        encoded, state = self.encoder(past, (hidden[None], cell[None]))
        decoded, _ = self.decoder(future, state)
        temporal = self.after_lstm(torch.cat([encoded, decoded], 1), torch.cat([past, future], 1))

        enriched = self.enrichment(temporal, enrichment)
        attended, attention = self.attention(enriched, horizon)
        fused = self.feed_forward(self.after_attention(attended, enriched[:, -horizon:]))
        fused = self.after_feed_forward(fused, temporal[:, -horizon:])
        return Forecast(self.head(fused), past_selection, attention)


def quantile_loss(predicted: Tensor, actual: Tensor) -> Tensor:
    """The mean pinball loss of (..., len(QUANTILES)) forecasts of `actual`."""
    levels = predicted.new_tensor(QUANTILES)
    error = actual[..., None] - predicted
    return torch.maximum(levels * error, (levels - 1) * error).mean()
