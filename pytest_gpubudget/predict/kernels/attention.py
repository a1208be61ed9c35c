"""The fused attention kernels."""

import math

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.predict.kernels.plan import (
    Given,
    Plan,
    Results,
    copies,
    largest,
    parts,
    round_up,
    rule,
    size,
)
from pytest_gpubudget.tracking.internals import RELEASE

WORKSPACES = "cuDNN attention workspaces"


def _flash_width(width: int) -> int:
    return round_up(width, 32 if width <= 192 else 256)


def _splits(blocks: int, key_blocks: int, card: Card) -> int:
    """Into how many parts the keys are split, where the queries alone would not fill the card."""
    slots = 2 * card.multiprocessors
    if blocks >= 0.8 * slots:
        return 1
    use = {
        n: blocks * n / slots / math.ceil(blocks * n / slots)
        for n in range(1, min(128, slots, key_blocks) + 1)
        if n == 1 or parts(key_blocks, n) != parts(key_blocks, n - 1)
    }
    return next(n for n, share in use.items() if share >= 0.85 * max(use.values()))


@rule("_scaled_dot_product_flash_attention")
def _flash(given: Given, results: Results, card: Card) -> Plan:
    """Each part of the keys gives a result in float32."""
    state = {6: 16, 7: 8} if RELEASE >= (2, 7) else {6: 0, 7: 0}  # Of the random numbers.
    if given["dropout_p"]:
        return Plan(sizes=state, after=[state[6]])
    (batch, heads, length, width), key = given["query"].shape, given["key"]
    if length == 1:  # The heads that share keys are taken as the queries of one.
        heads, length = key.shape[1], heads // key.shape[1]
    key_blocks = parts(key.shape[2], 256 if width <= 64 else 128 if width <= 128 else 64)
    splits = _splits(batch * heads * parts(length, 64), key_blocks, card)
    rows = 4 * splits * batch * heads * length
    return Plan(sizes=state, after=[rows, rows * _flash_width(width)] if splits > 1 else [])


@rule("_scaled_dot_product_efficient_attention", "_efficient_attention_forward")
def _efficient(given: Given, results: Results, card: Card) -> Plan:
    """A 16-bit result that is too wide for the registers is summed in float32."""
    state = 8 if RELEASE >= (2, 14) and not given["dropout_p"] else 0
    is_summed = results[0].element_size() == 2 and results[0].shape[-1] > 128
    return Plan(sizes={2: state, 3: state}, after=[4 * results[0].numel()] if is_summed else [])


@rule("_scaled_dot_product_cudnn_attention")
def _cudnn(given: Given, results: Results, card: Card) -> Plan:
    return Plan(sizes={6: 8, 7: 8}, not_derived=WORKSPACES)


def _for_each_user(given: Given) -> list[int]:
    """Shared heads get a gradient for each head that uses them, which are then summed."""
    group = given["query"].shape[1] // given["key"].shape[1]
    return [size(given[name]) * group for name in ("key", "value")] if group > 1 else []


@rule("_scaled_dot_product_flash_attention_backward")
@rule("_scaled_dot_product_cudnn_attention_backward")
def _flash_backward(given: Given, results: Results, card: Card) -> Plan:
    """The query's gradient is summed in float32. cuDNN pads nothing, and takes any layout."""
    batch, heads, length, width = given["query"].shape
    before = []
    if not (is_cudnn := "attn_bias" in given):
        length, width = round_up(length, 128), _flash_width(width)
        before = copies(given["grad_out"].transpose(1, 2), given["out"].transpose(1, 2))
    rows = batch * heads * length
    return Plan(
        before=before,
        after=[4 * rows, 4 * rows * width, *_for_each_user(given)],
        not_derived=WORKSPACES if is_cudnn else None,
    )


@rule("_scaled_dot_product_efficient_attention_backward")
def _efficient_backward(given: Given, results: Results, card: Card) -> Plan:
    """The query's gradient is summed in float32 tiles, each with a lock of 16 bytes."""
    query, value = given["query"], given["value"]
    batch, heads, length, _ = query.shape
    rows = 4 * batch * heads * length
    workspace = _efficient_workspace(given, length, value.shape[2], card)
    bias = results[3]
    padded = 0 if bias is None else size(bias) // bias.shape[-1] * round_up(bias.shape[-1], 16)
    sums = largest([rows, batch * heads * workspace], _product(given, rows))
    return Plan(
        before=copies(given["grad_out_"].transpose(1, 2)),
        sizes={3: padded},
        after=[*_for_each_user(given), *sums],
    )


def _product(given: Given, rows: int) -> list[int]:
    """In float32, the product of the result and its gradient is a tensor."""
    return [] if given["query"].element_size() == 2 else [size(given["out"]), rows, rows]


def _efficient_workspace(given: Given, length: int, keys: int, card: Card) -> int:
    """Of one head of one sample."""
    query, value = given["query"], given["value"]
    width = query.shape[3]
    is_half, widest = query.element_size() == 2, max(width, value.shape[3])
    has_room = card.capability >= (8, 0) and card.capability not in ((8, 6), (8, 9), (12, 0))
    down = 128 if widest > 64 and has_room else 64
    across = 128 if is_half and down == 128 and widest <= 128 else 64
    workspace = parts(length, down) * parts(width, across) * (4 * down * across + 16)
    if is_half and (widest > 128 or (widest > 64 and not has_room)):  # So are the others.
        columns = round_up(width, down) + round_up(value.shape[3], down)
        workspace += 4 * round_up(keys, across) * columns
    return workspace


@rule("_flash_attention_forward")
def _packed_flash(given: Given, results: Results, card: Card) -> Plan:
    state = {2: 16, 3: 8} if RELEASE >= (2, 7) else {2: 0, 3: 0}
    return Plan(sizes=state, after=[state[2]] if given["dropout_p"] else [])


@rule("_flash_attention_backward")
def _packed_flash_backward(given: Given, results: Results, card: Card) -> Plan:
    """Each sequence has room for a further block of rows."""
    tokens, heads, width = given["query"].shape
    rows = 4 * heads * (tokens + 128 * (len(given["cum_seq_q"]) - 1))
    return Plan(
        before=copies(given["grad_out"], given["out"]),
        after=[rows, rows * _flash_width(width), *_for_each_user(given)],
    )


@rule("_efficient_attention_backward")
def _packed_efficient_backward(given: Given, results: Results, card: Card) -> Plan:
    """Each sequence has the workspace of the longest."""
    _, tokens, heads, _ = given["query"].shape
    sequences, rows = len(given["cu_seqlens_q"]) - 1, 4 * heads * tokens
    workspace = _efficient_workspace(given, given["max_seqlen_q"], given["max_seqlen_k"], card)
    sums = largest([rows, sequences * heads * workspace], _product(given, rows))
    return Plan(before=copies(given["grad_out_"]), after=sums)
