"""The fused path that `MultiheadAttention` and `TransformerEncoderLayer` take for inference.

Both avoid it under a torch function mode, such as the one that stands in for CUDA. Here they take
it again, and its two operators are spelled out with the temporaries that CUDA's have.
"""

import math
import sys
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.predict.composites import attention
from pytest_gpubudget.system.patching import patched
from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.operators import PLAIN, find

_LAYERS = (nn.MultiheadAttention.forward.__code__, nn.TransformerEncoderLayer.forward.__code__)
_KEY_PADDING = 1


def _has_torch_function(values: Any) -> bool:
    if torch.compiler.is_compiling() or sys._getframe(1).f_code not in _LAYERS:
        return bool(internals.has_torch_function(values))
    return not all(value is None or type(value) in PLAIN for value in values)


def taking_the_fused_path() -> AbstractContextManager[Any]:
    internals.register_builtin(_has_torch_function, "aten::has_torch_function")
    return patched(torch.overrides, "has_torch_function", _has_torch_function)


def multi_head_attention(card: Card, given: dict[str, Any]) -> Any:
    """Of a sequence to itself, which is all that the modules ask."""
    source, heads, mask = given["query"], given["num_head"], given["mask"]
    if not all(given.get(name, source) is source for name in ("key", "value")):
        on_the_cpu = internals.op_dk_of(find("_native_multi_head_attention"))
        return on_the_cpu(internals.DispatchKey.CPU, **given)
    batch, length, width = source.shape
    shape = (batch, length, 3, heads, width // heads)
    if mask is None and not given["need_weights"] and not shape[-1] % 8:
        each = source.new_empty(batch, heads, length, shape[-1], device="meta")
        options = {"attn_mask": None, "is_causal": False, "dropout_p": 0.0}
        if attention.choose(card, {"query": each, "key": each, "value": each, **options}):
            packed = functional.linear(source, given["qkv_weight"], given["qkv_bias"]).view(shape)
            mixed = functional.scaled_dot_product_attention(*packed.permute(2, 0, 3, 1, 4))
            return _projected(mixed, given), None

    packed = (source @ given["qkv_weight"].t()).add_(given["qkv_bias"]).view(shape)
    packed = packed.permute(2, 0, 3, 1, 4).clone(memory_format=torch.contiguous_format)
    queries, keys, values = packed
    weights = queries.div_(math.sqrt(shape[-1])) @ keys.mT
    if mask is None:
        find("_softmax.out")(weights, -1, False, out=weights)
    else:
        mask = mask[:, None, None] if given["mask_type"] == _KEY_PADDING else mask
        mask = mask.bool()
        weights = weights.masked_fill_(mask, -math.inf).softmax(-1)
        del mask
    torch.bmm(weights.flatten(0, 1), values.flatten(0, 1), out=queries.flatten(0, 1))
    if not given["need_weights"]:
        del weights
        return _projected(queries, given), None
    result = _projected(queries, given)
    return result, weights.mean(1) if given["average_attn_weights"] else weights


def _projected(mixed: Tensor, given: dict[str, Any]) -> Tensor:
    joined = mixed.transpose(1, 2).flatten(2)
    return functional.linear(joined, given["proj_weight"], given["proj_bias"])


def encoder_layer(card: Card, given: dict[str, Any]) -> Tensor:
    def norm(x: Tensor, n: int) -> Tensor:
        weights = given[f"norm_weight_{n}"], given[f"norm_bias_{n}"]
        return functional.layer_norm(x, x.shape[-1:], *weights, given["eps"])

    source, is_first = given["src"], given["norm_first"]
    x: Tensor = norm(source, 1) if is_first else source
    options = {"num_head": given["num_heads"], "need_weights": False}
    x = multi_head_attention(card, {**given, **options, "query": x})[0].add_(source)
    x = skipped = x if is_first else norm(x, 1)
    x = norm(x, 2) if is_first else x
    inner = internals.addmm_activation(
        given["ffn_bias_1"], x.flatten(0, 1), given["ffn_weight_1"].t(), use_gelu=given["use_gelu"]
    )
    x = functional.linear(inner, given["ffn_weight_2"], given["ffn_bias_2"]).view(source.shape)
    del inner
    x.add_(skipped)
    return x if is_first else norm(x, 2)
