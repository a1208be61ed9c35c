"""Reductions and scans."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.predict.kernels import cub, reduction_buffer
from pytest_gpubudget.predict.kernels.derivatives import differing
from pytest_gpubudget.predict.kernels.plan import (
    Given,
    Plan,
    Results,
    Rule,
    copies,
    copying,
    flattening,
    is_in_order,
    parts,
    rule,
    size,
    steady,
    wide,
)

#: The elements that one thread block of a foreach kernel takes.
CHUNK = 65536


def staging(source: Tensor, dims: Any, total_bytes: int, card: Card) -> Sequence[int]:
    """The buffer and the semaphores, or nothing. `total_bytes` is the size of a running total."""
    found = reduction_buffer.of_tensor(source, dims, card)
    return (total_bytes * found.totals, 4 * found.semaphores) if found else ()


def _reduction(total_bytes: Callable[[Tensor], int]) -> Rule:
    @steady
    def plan(given: Given, results: Results, card: Card) -> Plan:
        if "other" in given:
            return Plan()
        source = given["self"]
        copy = _cast(source, results[0].dtype) if "dtype" in given else []
        # With an index, a total is a pair of a value and a 64-bit number.
        has_index = "indices" in given or len(results) > 1
        total = 16 if has_index else total_bytes(results[0])
        return Plan(after=(*copy, *staging(source, given.get("dim"), total, card)))

    return plan


rule("sum", "nansum", "mean", "prod", "linalg_vector_norm", "norm")(_reduction(wide))
_comparing = _reduction(Tensor.element_size)
rule("amax", "amin")(_comparing)
rule("var", "std", "var_mean", "std_mean")(_reduction(lambda _: 16))


def over_everything(source: Tensor, total_bytes: int, card: Card) -> list[int]:
    """The scratch of a reduction that takes a contiguous input."""
    flat = torch.empty(source.numel(), dtype=source.dtype, device="meta")
    return [*copies(source), *staging(flat, None, total_bytes, card)]


@rule("max", "min")
@steady
def _extreme(given: Given, results: Results, card: Card) -> Plan:
    if "dim" in given or "other" in given:
        return _comparing(given, results, card)
    return Plan(after=over_everything(given["self"], results[0].element_size(), card))


@rule("argmax", "argmin")
@steady
def _position(given: Given, results: Results, card: Card) -> Plan:
    source = given["self"]
    if given["dim"] is None and flattening(source):
        return Plan(after=over_everything(source, 16, card))
    return Plan(after=staging(source, given["dim"], 16, card))


@rule("any", "all", "_is_any_true", "_is_all_true")
def _truth(given: Given, results: Results, card: Card) -> Plan:
    source = given["self"]
    if source.numel() == 1 and source.dtype is not torch.bool:
        return Plan(after=[1])
    return Plan(after=staging(source, given.get("dim"), 1, card))


@rule("aminmax")
def _range(given: Given, results: Results, card: Card) -> Plan:
    source, dim = given["self"], given["dim"]
    pair = 2 * source.element_size()
    if dim is None:
        return Plan(after=over_everything(source, pair, card))
    return Plan(after=staging(source, dim, pair, card))


@rule("count_nonzero")
def _count(given: Given, results: Results, card: Card) -> Plan:
    """A comparison, and the sum of that in 64 bits."""
    source = given["self"]
    counted = torch.empty_like(source, dtype=torch.int64, device="meta")
    mask = [] if source.dtype is torch.bool else [source.numel()]
    return Plan(before=mask, after=[size(counted), *staging(counted, given["dim"], 8, card)])


@rule("renorm")
def _renorm(given: Given, results: Results, card: Card) -> Plan:
    source = given["self"]
    slices = source.shape[given["dim"]]
    factors = [slices * source.element_size()] if source.element_size() < 4 else []
    return Plan(after=[slices * wide(source), *factors])


@rule("cumsum", "cumprod", "_logcumsumexp", "logcumsumexp")
def _scan(given: Given, results: Results, card: Card) -> Plan:
    """The input is converted first. A single row is left to CUB."""
    source, result = given["self"], results[0]
    if not source.dim() or not source.numel():
        return Plan()
    converted = [size(result)] if source.dtype != result.dtype else []
    is_dense = is_in_order(source) if converted else source.is_contiguous()
    dense = [] if is_dense else [size(result)]
    is_one_row = source.numel() == source.shape[given["dim"]]
    storage = [cub.scan(source.numel(), result.element_size())] if is_one_row else []
    return Plan(after=[*converted, *dense, *storage], not_derived=differing("cumprod"))


rule("cummax", "cummin")(copying("self"))


def _cast(tensor: Tensor, dtype: torch.dtype | None) -> list[int]:
    is_widened = tensor.element_size() == 2 and dtype is torch.float32
    if dtype is None or dtype is tensor.dtype or is_widened:
        return []
    return [tensor.numel() * dtype.itemsize]


def _chunks(given: Given) -> int:
    tensors = given["self"]
    return len(tensors) * max(parts(tensor.numel(), CHUNK) for tensor in tensors)


@rule("_foreach_norm")
def _foreach_norm(given: Given, results: Results, card: Card) -> Plan:
    """A total for each chunk, as if all tensors were as long as the longest."""
    if given["ord"] not in (0, 1, 2, math.inf):  # Those are taken one tensor at a time.
        each, casts = results[0].element_size(), (_cast(t, given["dtype"]) for t in given["self"])
        later = (sum(cast) - each * (len(results) - n) for n, cast in enumerate(casts, 1))
        return Plan(after=[max(0, *later)])
    return Plan(before=[_chunks(given) * wide(results[0])])


@rule("_foreach_max")
def _foreach_max(given: Given, results: Results, card: Card) -> Plan:
    return Plan(after=[_chunks(given) * results[0].element_size()])


@rule("_softmax", "_log_softmax")
@steady
def _softmax(given: Given, results: Results, card: Card) -> Plan:
    return Plan(after=copies(given["self"]))


@rule("_softmax_backward_data")
@steady
def _softmax_backward(given: Given, results: Results, card: Card) -> Plan:
    """It multiplies the gradient by the output before its kernel runs."""
    above, output = given["grad_output"], given["output"]
    is_ordered = is_in_order(above) and (all(above.stride()) or is_in_order(output))
    return Plan(after=[*[size(output)] * (1 if is_ordered else 2), *copies(output)])


rule("_log_softmax_backward_data")(copying("grad_output"))
