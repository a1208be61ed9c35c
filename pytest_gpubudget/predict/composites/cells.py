"""LSTM and GRU cells as CUDA runs them: two products, and one fused operator for the rest.

The fused operators are CUDA's own, so autograd saves what it would save there. These are kernels
for them on the CPU.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.operators import find


def cell(kind: str, card: Card, given: dict[str, Any]) -> Any:
    """None where the arguments are not those of a plain cell, so that torch says what is wrong."""
    source, state, biases = given["input"], given["hx"], (given["b_ih"], given["b_hh"])
    hidden, kept = (state[0], state[-1]) if kind == "lstm" else (state, state)
    gates = (4 if kind == "lstm" else 3) * hidden.shape[-1]
    if (
        not (source.dim() == hidden.dim() == 2 and source.is_floating_point())
        or (len(source), gates, kept.shape) != (len(hidden), len(given["w_ih"]), hidden.shape)
        or source.shape[1] != given["w_ih"].shape[1]
        or (biases[0] is None) != (biases[1] is None)
    ):
        return None
    _register_kernels()
    products = source @ given["w_ih"].t(), hidden @ given["w_hh"].t()
    results = find(f"_thnn_fused_{kind}_cell")(*products, kept, *biases)
    return results[:2] if kind == "lstm" else results[0]


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm(of_input: Tensor, of_hidden: Tensor, old: Tensor, *biases: Tensor | None) -> Any:
    gates = of_input + of_hidden
    for bias in biases:
        gates = _biased(gates, bias)
    admit, keep, candidate, emit = gates.chunk(4, 1)
    admit, keep, candidate, emit = admit.sigmoid(), keep.sigmoid(), candidate.tanh(), emit.sigmoid()
    new = keep * old + admit * candidate
    return emit * new.tanh(), new, torch.cat([admit, keep, candidate, emit], 1)


def _lstm_backward(
    of_hidden: Tensor | None, of_new: Tensor | None, old: Tensor, new: Tensor, *rest: Any
) -> Any:
    saved, has_bias = rest
    if of_hidden is None and of_new is None:
        return None, None, None
    admit, keep, candidate, emit = saved.chunk(4, 1)
    squashed = new.tanh()
    of_hidden = torch.zeros_like(new) if of_hidden is None else of_hidden
    total = _biased(of_hidden * emit * (1 - squashed.square()), of_new)
    of_gates = torch.cat(
        [
            total * candidate * admit * (1 - admit),
            total * old * keep * (1 - keep),
            total * admit * (1 - candidate.square()),
            of_hidden * squashed * emit * (1 - emit),
        ],
        1,
    )
    return of_gates, total * keep, of_gates.sum(0) if has_bias else None


def _gru(
    of_input: Tensor,
    of_hidden: Tensor,
    old: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> Any:
    inputs = _biased(of_input, input_bias).chunk(3, 1)
    hiddens = _biased(of_hidden, hidden_bias).chunk(3, 1)
    reset, keep = ((inputs[n] + hiddens[n]).sigmoid() for n in (0, 1))
    candidate = (inputs[2] + reset * hiddens[2]).tanh()
    saved = torch.cat([reset, keep, candidate, old, hiddens[2]], 1)
    return candidate + keep * (old - candidate), saved


def _gru_backward(above: Tensor, saved: Tensor, has_bias: bool) -> Any:
    reset, keep, candidate, old, recalled = saved.chunk(5, 1)
    of_candidate = above * (1 - keep) * (1 - candidate.square())
    shared = [
        of_candidate * recalled * reset * (1 - reset),
        above * (old - candidate) * keep * (1 - keep),
    ]
    of_gates = [torch.cat([*shared, last], 1) for last in (of_candidate, of_candidate * reset)]
    return *of_gates, above * keep, *(gates.sum(0) if has_bias else None for gates in of_gates)


@cache
def _register_kernels() -> torch.library.Library:
    """They stay, as a graph may outlive its measurement. torch has none that they could hide."""
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in (
        ("_thnn_fused_lstm_cell", _lstm),
        ("_thnn_fused_lstm_cell_backward_impl", _lstm_backward),
        ("_thnn_fused_gru_cell", _gru),
        ("_thnn_fused_gru_cell_backward", _gru_backward),
    ):
        library.impl(name, kernel, "CPU")
        if not internals.dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "Meta"):
            library.impl(name, kernel, "Meta")
    return library
