"""Indexing, scattering and embeddings."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.predict.kernels import cub
from pytest_gpubudget.predict.kernels.plan import (
    Given,
    Plan,
    Results,
    beyond,
    copies,
    flattening,
    largest,
    parts,
    round_up,
    rule,
    size,
    steady,
    wide,
)
from pytest_gpubudget.tracking.internals import RELEASE

MASKS = "indexing by a mask"
DETERMINISTIC = "deterministic scattering"

#: Whether one of these tensors is on the card. It is set while a prediction runs.
is_on_device: Callable[[list[Tensor]], bool] = bool


def _indices(given: Given) -> list[Tensor]:
    return [index for index in given["indices"] if index is not None]


def _prepared(indices: list[Tensor]) -> list[int]:
    """The kernel takes 64-bit indices on the card, all with the same strides."""
    moved = [8 * i.numel() for i in indices if i.element_size() != 8 or not is_on_device([i])]
    if len(indices) == 1:
        return moved
    shape = torch.broadcast_shapes(*(index.shape for index in indices))
    expanded = [index.expand(shape) for index in indices]
    return moved + (copies(*expanded) if len({i.stride() for i in expanded}) > 1 else [])


@rule("index", "_unsafe_index")
def _index(given: Given, results: Results, card: Card) -> Plan:
    indices = _indices(given)
    if any(index.element_size() == 1 for index in indices):
        return Plan(not_derived=MASKS)
    return Plan(before=_prepared(indices))


@rule("index_put", "_index_put_impl", "_unsafe_index_put")
def _index_put(given: Given, results: Results, card: Card) -> Plan:
    """To add up what goes to one place, it sorts the offsets of all places."""
    target, values, indices = given["self"], given["values"], _indices(given)
    if any(index.element_size() == 1 for index in indices):
        is_a_fill = len(indices) == 1 and values.numel() == 1 and not given["accumulate"]
        return Plan() if is_a_fill and not is_on_device([values]) else Plan(not_derived=MASKS)
    if not (given["accumulate"] or torch.are_deterministic_algorithms_enabled()):
        return Plan(after=_prepared(indices))

    count = math.prod(torch.broadcast_shapes(*(index.shape for index in indices)))
    if not count * target.numel():
        return Plan()
    dims = [dim for dim, index in enumerate(given["indices"]) if index is not None]
    are_apart = dims[-1] - dims[0] >= len(dims)
    others = math.prod(length for dim, length in enumerate(target.shape) if dim not in dims)
    row = others if are_apart else math.prod(target.shape[dims[-1] + 1 :])
    spread = count * others * values.element_size()
    is_ready = size(values) == spread and values.is_contiguous()
    storage = cub.sort(count, 8, 8, max(((target.numel() - 1) // row).bit_length(), 1))
    return Plan(
        after=[
            *copies(results[0]),
            8 * count,
            *([] if is_ready else [spread]),
            *([size(target)] if are_apart else []),
            *[8 * count] * 3,
            storage,
        ]
    )


@rule("scatter", "scatter_add", "index_add", "index_copy")
def _scatter(given: Given, results: Results, card: Card) -> Plan:
    return Plan(not_derived=DETERMINISTIC if torch.are_deterministic_algorithms_enabled() else None)


@rule("scatter_reduce", "index_reduce")
def _scatter_mean(given: Given, results: Results, card: Card) -> Plan:
    """A mean scatters ones too, and looks for the counts that stay zero."""
    plan = _scatter(given, results, card)
    if given["reduce"] != "mean":
        return plan
    counts, empty = size(results[0]), results[0].numel()
    if "src" in given:
        return plan._replace(after=[size(given["src"]), counts, empty])
    return plan._replace(after=largest([counts, size(given["source"])], [counts, empty]))


@rule("masked_scatter")
def _masked_scatter(given: Given, results: Results, card: Card) -> Plan:
    """A scan of the mask tells where each element comes from."""
    count, mask = results[0].numel(), given["mask"].expand(results[0].shape)
    return Plan(after=[8 * count, *copies(mask), cub.scan(count, 8)] if count else [])


@rule("roll")
def _roll(given: Given, results: Results, card: Card) -> Plan:
    """One dimension at a time, of a contiguous input."""
    source = given["self"]
    steps = len(given["dims"]) - 1
    return Plan(before=[*copies(source), *[size(source)] * steps][: max(steps, 1)])


@rule("unfold_backward")
def _windows_backward(given: Given, results: Results, card: Card) -> Plan:
    """Windows that overlap need the position of each element."""
    if given["step"] >= given["size"] or not results[0].dim():
        return Plan()
    windows = given["grad_in"].shape[given["dim"] % results[0].dim()]
    return Plan(after=[8 * ((windows - 1) * given["step"] + given["size"])])


rule("embedding")(steady(lambda given, *_: Plan(after=flattening(given["indices"]))))


def _summing_rows(given: Given, gradient: Tensor, result: Tensor, card: Card) -> Plan:
    """The indices are sorted, and the gradients of equal ones summed ten rows at a time."""
    indices, words = given["indices"], given["num_weights"]
    count, each = indices.numel(), indices.element_size()
    segments = min(count, words)
    partial_sums = count // 10 + segments
    if "offset2bag" not in given and _adds_atomically(segments, partial_sums, gradient, card):
        sums = [partial_sums * each, *([4 * result.numel()] if result.element_size() < 4 else [])]
    else:
        sums = [partial_sums * gradient.shape[-1] * wide(gradient)]
    held = [size(indices)] * (2 if given["scale_grad_by_freq"] else 1) + [8]
    lengths, scan = [segments * each] * 2, cub.SCAN_BY_KEY
    bits = max(words.bit_length(), 1) if RELEASE >= (2, 13) else 8 * each
    return Plan(
        before=[*copies(indices, gradient), size(indices), size(indices)],
        after=largest(
            beyond(result, [size(indices), cub.sort(count, each, each, bits)]),
            [*held, size(indices), scan],
            [*held, *lengths, scan],
            [*held, *lengths, 8, partial_sums * each, *sums],
        ),
    )


def _adds_atomically(segments: int, partial_sums: int, gradient: Tensor, card: Card) -> bool:
    """So it does where a thread block for each distinct index would leave the card idle."""
    width = max(round_up(gradient.shape[-1], 32), 32)
    blocks = parts(segments * width, min(width, 1024))
    return (
        RELEASE >= (2, 11)
        and blocks < 4 * card.multiprocessors
        and partial_sums > 4 * blocks
        and not torch.are_deterministic_algorithms_enabled()
    )


@rule("embedding_dense_backward")
def _embedding_backward(given: Given, results: Results, card: Card) -> Plan:
    gradient, indices = given["grad_output"], given["indices"]
    if indices.numel() <= 3072 and not given["scale_grad_by_freq"]:
        return Plan(before=copies(indices, gradient))
    return _summing_rows(given, gradient, results[0], card)


_MAXIMUM = 2


@rule("_embedding_bag", "_embedding_bag_forward_only")
def _bag(given: Given, results: Results, card: Card) -> Plan:
    """It notes the bag of each index and the size of each bag, whatever the mode."""
    each = max(given["indices"].element_size(), given["offsets"].element_size())
    maxima = results[0].numel() * each if given["mode"] == _MAXIMUM else 0
    bags = given["offsets"].numel() * each
    return Plan(sizes={1: given["indices"].numel() * each, 2: bags, 3: maxima})


@rule("_embedding_bag_backward", "_embedding_bag_dense_backward")
def _bag_backward(given: Given, results: Results, card: Card) -> Plan:
    if given.get("sparse"):
        return Plan(not_derived="sparse gradients")
    if given["mode"] == _MAXIMUM or not given["indices"].numel():
        return Plan(before=copies(given["grad"]))
    return _summing_rows(given, given["grad"], results[0], card)
