"""Normalisation layers."""

import math

import torch
from torch import Tensor

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.predict.kernels.plan import (
    Given,
    Plan,
    Results,
    copies,
    flattening,
    parts,
    rule,
    size,
    steady,
    wide,
)
from pytest_gpubudget.predict.kernels.reducing import staging
from pytest_gpubudget.predict.kernels.reduction_buffer import power_of_two
from pytest_gpubudget.tracking.internals import RELEASE


@rule("native_layer_norm", "_fused_rms_norm")
@steady
def _norm(given: Given, results: Results, card: Card) -> Plan:
    source = given["input"]
    statistics = {n: results[n].numel() * wide(source) for n in range(1, len(results))}
    return Plan(before=copies(source, given["weight"], given.get("bias")), sizes=statistics)


@rule("native_layer_norm_backward", "_fused_rms_norm_backward")
@steady
def _norm_backward(given: Given, results: Results, card: Card) -> Plan:
    """Of very many short rows, the weights' gradients are summed in blocks first."""
    source, width = given["input"], math.prod(given["normalized_shape"])
    rows, sums = source.numel() // max(width, 1), []
    wanted = [result for result in results[1:] if result is not None]
    if wanted and rows > 65536 and width // 32 < card.multiprocessors // 2 and RELEASE >= (2, 8):
        blocks = min(32768 // parts(width, 32), parts(rows, 32))
        partial = wanted[0].new_empty(blocks, width, device="meta")
        sums = [size(partial)] * len(wanted)
        sums += [size(wanted[0]), *staging(partial, 0, wide(partial), card)]
    inputs = copies(source, given["weight"], given.get("bias"))
    return Plan(before=inputs, after=[*copies(given["grad_out"]), *sums])


@rule("native_group_norm")
@steady
def _group_norm(given: Given, results: Results, card: Card) -> Plan:
    """The weights and the statistics are folded into a factor and a term for each channel."""
    source = given["input"]
    is_folded = given["HxW"] > 1 and (given["weight"] is not None or given["bias"] is not None)
    folded = [given["N"] * given["C"] * wide(source)] * 2 if is_folded else []
    is_widened = source.element_size() < 4 and RELEASE >= (2, 13)
    statistics = [given["N"] * given["group"] * 4] * 2 if is_widened else []
    return Plan(after=[*copies(source), *statistics, *folded])


@rule("native_group_norm_backward")
@steady
def _group_norm_backward(given: Given, results: Results, card: Card) -> Plan:
    source = given["input"]
    channels, groups = (given["N"] * given[name] * wide(source) for name in ("C", "group"))
    has_pixels = given["HxW"] > 1
    scratch = [channels] * 2 if has_pixels else []
    if given["output_mask"][0]:
        scratch += [groups] * 2 + [channels] * (has_pixels and given["weight"] is not None)
    return Plan(before=copies(source, given["grad_out"]), after=scratch)


def uses_cudnn(source: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
    """For batch normalisation."""
    return (
        torch.backends.cudnn.enabled
        and weight is not None
        and bias is not None
        and source.dim() >= 3
        and source.dtype is not torch.bfloat16
        and weight.element_size() >= 4
    )


def _has_channels_last(source: Tensor) -> bool:
    if source.is_contiguous() and source.stride(1) == 1:
        return True
    return source.dim() > 3 and source.movedim(1, -1).is_contiguous()


def _staging_by_channel(source: Tensor, totals: int) -> list[int]:
    """With channels last, several thread blocks share a channel's `totals` running totals."""
    channels = source.shape[1]
    rows = source.numel() // channels
    height = min(power_of_two(parts(rows, 16)), 512 // min(power_of_two(channels), 32))
    width = min(power_of_two(channels), 512 // height)
    blocks = min(parts(rows, 16 * height), 128)
    if blocks < 8:
        return []
    return [totals * channels * blocks * wide(source), 4 * parts(channels, width)]


@rule("native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update")
@rule("_native_batch_norm_legit_no_training")
def _batch_norm(given: Given, results: Results, card: Card) -> Plan:
    """Statistics are never in 16 bits. torch's own kernel returns them in evaluation too."""
    source = given["input"]
    trains = given.get("training", len(results) > 3)
    is_own = not uses_cudnn(source, given["weight"], given["bias"])
    statistics = dict.fromkeys((1, 2), source.shape[1] * wide(source) if trains or is_own else 0)
    is_scanned = is_own and trains and source.numel()
    return Plan(sizes=statistics, after=_taking_statistics(source, card) if is_scanned else [])


def _taking_statistics(source: Tensor, card: Card) -> list[int]:
    """A layout that has no kernel is left to `var_mean`, which takes bfloat16 as float32."""
    if source.is_contiguous():
        return _staging_by_channel(source, 4) if source.stride(1) == 1 else []
    if source.dim() == 4 and _has_channels_last(source):
        return _staging_by_channel(source, 4)
    widened = []
    if source.dtype is torch.bfloat16:
        source = torch.empty_like(source, dtype=torch.float32, device="meta")
        widened = [size(source)]
    return [*widened, *staging(source, [0, *range(2, source.dim())], 16, card)]


@rule("native_batch_norm_backward", "batch_norm_backward")
def _batch_norm_backward(given: Given, results: Results, card: Card) -> Plan:
    source, above = given["input"], given["grad_out"]
    trains = given.get("train", given.get("update"))
    if trains and uses_cudnn(source, given["weight"], results[2]):
        return Plan(before=copies(above, like=source))
    if not (trains or any(given["output_mask"][1:])):
        return Plan()
    if not _has_channels_last(source):
        return Plan(before=flattening(source, above, start=2))
    if not given["output_mask"][0]:
        return Plan()
    # Two sums for each channel, and the gradients of both weights, wanted or not.
    unwanted = [
        size(given["weight"]) for r in results[1:] if r is None and given["weight"] is not None
    ]
    return Plan(before=[source.shape[1] * wide(source)] * 2 + unwanted)
