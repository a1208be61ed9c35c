"""Floating-point operations of the operators that dominate training: torch's own formulas,
with those that it lacks or overcounts on a CPU. Element-wise operators count as none."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten

#: Takes an operator's arguments and its result.
Formula = Callable[[Any, Any], int]
_FUSED = [f"_scaled_dot_product_{name}_attention" for name in ("flash", "efficient", "cudnn")]


def _product(first: int) -> Formula:
    def formula(args: Any, result: Any) -> int:
        return int(2 * result.numel() * args[first].shape[-1])

    return formula


def _attention(query: int, products: int) -> Formula:
    def formula(args: Any, result: Any) -> int:
        return int(2 * products * args[query].numel() * args[query + 1].shape[-2])

    return formula


def _fused_attention(query: int, by_keys: int, by_values: int) -> Formula:
    """So many products are as wide as the keys, and as the values. Heads may be grouped, which
    the formulas of an earlier torch refuse.
    """

    def formula(args: Any, result: Any) -> int:
        queries, keys, values = (part.shape for part in args[query : query + 3])
        width = by_keys * keys[-1] + by_values * values[-1]
        return int(2 * math.prod(queries[:-1]) * keys[-2] * width)

    return formula


def _recurrent(passes: int) -> Formula:
    def formula(args: Any, result: Any) -> int:
        inputs, *weights = args[:3]
        return int(2 * passes * math.prod(inputs.shape[:-1]) * sum(w.numel() for w in weights))

    return formula


def _all_layers(passes: int) -> Formula:
    """Of the prediction's stand-in for cuDNN's RNNs."""

    def formula(args: Any, result: Any) -> int:
        weights = sum(weight.numel() for weight in args[2] if weight.dim() > 1)
        return int(2 * passes * math.prod(args[0].shape[:-1]) * weights)

    return formula


def _convolution_backward(args: Any, result: Any) -> int:
    gradient, inputs, weight, transposed, wanted = args[0], args[1], args[2], args[7], args[10]
    positions = (inputs if transposed else gradient).numel()
    return int(2 * positions * math.prod(weight.shape[1:]) * sum(wanted[:2]))


# The matrix products are in torch's registry too, where they cost several times as much a call.
_FORMULAS: dict[Any, Formula] = {
    **dict.fromkeys((aten.mm, aten.bmm, aten.mv, aten.dot), _product(0)),
    **dict.fromkeys((aten.addmm, aten.baddbmm, aten.addmv), _product(1)),
    aten._scaled_dot_product_flash_attention_for_cpu: _attention(0, products=2),
    aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention(1, products=5),
    **{getattr(aten, name): _fused_attention(0, 1, 1) for name in _FUSED},
    **{getattr(aten, f"{name}_backward"): _fused_attention(1, 3, 2) for name in _FUSED},
    aten.mkldnn_rnn_layer: _recurrent(passes=1),
    aten.mkldnn_rnn_layer_backward: _recurrent(passes=2),
    aten.convolution_backward: _convolution_backward,
}
#: The prediction's stand-ins. Masks are left out, as for the other kinds of attention.
_FLEX = {
    "gpubudget.flex_attention": _fused_attention(0, 1, 1),
    "gpubudget.flex_attention_backward": _fused_attention(0, 3, 2),
}


def formula_for(operator: Any) -> Formula | None:
    """`operator` is an overload packet, such as `aten.mm`."""
    if operator in _FORMULAS:
        return _FORMULAS[operator]
    if passes := {"gpubudget._rnn": 1, "gpubudget._rnn_backward": 2}.get(str(operator)):
        return _all_layers(passes)
    if flex := _FLEX.get(str(operator).replace("._", ".")):  # A graph's has its tensors in a list.
        return lambda args, result: flex(args[0] if type(args[0]) is list else args, result)
    if operator in flop_registry:
        return lambda args, result: int(flop_registry[operator](*args, out_val=result))
    return None
