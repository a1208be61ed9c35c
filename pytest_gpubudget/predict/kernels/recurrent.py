"""Recurrent layers and cells."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pytest_gpubudget.cards import Card
from pytest_gpubudget.predict.kernels.plan import Given, Plan, copies, rule, size, wide
from pytest_gpubudget.predict.kernels.reducing import staging
from pytest_gpubudget.predict.rnn_layers import GATES

RNNS = "cuDNN RNNs"


def _state_bytes(given: Given) -> int:
    """Of one layer's hidden states, at every step and in each direction."""
    source, hidden = given["input"], given["states"][-1].shape[-1]
    return int(size(source) // source.shape[-1] * hidden * (1 + given["bidirectional"]))


@rule("_rnn")
def _layers(given: Given, results: Sequence[Any], card: Card) -> Plan:
    """The least that cuDNN can do with: one layer's gates to work in, and each layer's to keep."""
    gates, state = GATES[given["kind"]], _state_bytes(given)
    reserve = given["num_layers"] * (gates + 1) * state if given["train"] else 0
    return Plan(
        before=copies(given["input"]),
        after=[gates * state],
        sizes={len(results) - 1: reserve},
        not_derived=RNNS,
    )


@rule("_rnn_backward")
def _layers_backward(given: Given, results: Sequence[Any], card: Card) -> Plan:
    work = GATES[given["kind"]] * _state_bytes(given)
    return Plan(before=copies(given["input"], *given["above"]), after=[work], not_derived=RNNS)


@rule("_thnn_fused_lstm_cell_backward_impl", "_thnn_fused_gru_cell_backward")
def _cell_backward(given: Given, results: Sequence[Any], card: Card) -> Plan:
    """A bias's gradient is that of the gates, summed over the batch."""
    gates = results[0]
    is_summed = given["has_bias"] and gates is not None
    return Plan(after=staging(gates, 0, wide(gates), card) if is_summed else ())
