"""Recurrent layers and cells."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pytest_gpubudget.cards import Card
from pytest_gpubudget.predict.kernels.plan import Given, Plan, rule, size, wide
from pytest_gpubudget.predict.kernels.reducing import staging


@rule("mkldnn_rnn_layer")
def _lstm(given: Given, results: Sequence[Any], card: Card) -> Plan:
    """oneDNN's reserve depends on the processor. Any LSTM keeps four gates and the cell."""
    return Plan(sizes={3: 5 * size(results[0]) if torch.is_grad_enabled() else 0})


@rule("_thnn_fused_lstm_cell_backward_impl", "_thnn_fused_gru_cell_backward")
def _cell_backward(given: Given, results: Sequence[Any], card: Card) -> Plan:
    """A bias's gradient is that of the gates, summed over the batch."""
    gates = results[0]
    is_summed = given["has_bias"] and gates is not None
    return Plan(after=staging(gates, 0, wide(gates), card) if is_summed else ())
