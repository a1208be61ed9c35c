"""CUDA's attention on packed sequences, as nested tensors and `varlen_attn` call it, on the CPU."""

import math
from collections.abc import Iterator
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.model.errors import CannotPredict
from pytest_gpubudget.predict.composites import attention
from pytest_gpubudget.tracking.modes import unseen
from pytest_gpubudget.tracking.operators import by_name, find

_BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "efficient": SDPBackend.EFFICIENT_ATTENTION}
_NOT_COMPUTED = ("bias", "seqused_k", "seqlen_k", "alibi_slopes", "block_table", "window_size")


def backend_for(card: Card, given: dict[str, Any]) -> SDPBackend | None:
    """For nested tensors: the fused one that CUDA would take, which their lengths do not decide."""
    parts = {name: given[name] for name in ("query", "key", "value")}
    if given["attn_mask"] is not None or any(part.dim() != 4 for part in parts.values()):
        return None
    with unseen():
        for name, part in parts.items():
            dense = torch.empty(1, part.size(1), 2, part.size(3), dtype=part.dtype, device="meta")
            parts[name] = dense.requires_grad_(part.requires_grad)
    usable = attention.usable(card, given | parts)
    return next((backend for name, backend in _BACKENDS.items() if name in usable), None)


@cache
def register_kernels() -> torch.library.Library:
    """They stay, as a graph may outlive its measurement. torch has none that they could hide."""
    library = torch.library.Library("aten", "IMPL")
    for backend in _BACKENDS:
        for suffix, kernel in (("forward", _forward), ("backward", _backward)):
            operator = find(f"_{backend}_attention_{suffix}")
            library.impl(operator, partial(kernel, operator), "CPU")
    return library


def _forward(operator: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    given = by_name(operator, args, kwargs)
    results = attention.empty_results(operator, args, kwargs)
    seed = int(torch.randint(2**62, (), device="cpu")) if given["dropout_p"] else 0
    generator = attention.generator_of(results[2].copy_(torch.tensor(seed, device="cpu")))
    # Only flash attention's are laid out as the queries are, and only those reach the user.
    sums = results[1].T[:, :, None] if results[1].dim() == 2 else None
    for one, rows, _ in _sequences(given):
        of_sums = None if sums is None else _part(sums, rows)[..., 0]
        attention.compute(one, generator, _part(results[0], rows), of_sums)
    return tuple(results)


def _backward(operator: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    given = by_name(operator, args, kwargs)
    results = attention.empty_results(operator, args, kwargs)
    generator = attention.generator_of(
        given["rng_state" if "rng_state" in given else "philox_seed"]
    )
    for gradient in results[:3]:
        gradient.zero_()
    for one, rows, keys in _sequences(given):
        gradients = [_part(*pair) for pair in zip(results, (rows, keys, keys), strict=False)]
        attention.differentiate(one, generator, _part(args[0], rows), gradients)
    return tuple(results)


def _sequences(given: dict[str, Any]) -> Iterator[tuple[dict[str, Any], slice, slice]]:
    """Each as the arguments of a dense call, with the places of its queries and keys."""
    ends: list[Any] = [given.get(f"cum_seq_{of}", given.get(f"cu_seqlens_{of}")) for of in "qk"]
    unknown = [name for name in _NOT_COMPUTED if given.get(name) is not None]
    if unknown or ends[0] is None or ends[1] is None:
        what = unknown[0] if unknown else "no lengths"
        raise CannotPredict(f"without a GPU, packed attention cannot be computed with {what}")
    for of_rows, of_keys in zip(*(pairwise(each.tolist()) for each in ends), strict=True):
        rows, keys = slice(*of_rows), slice(*of_keys)
        if rows.start < rows.stop and keys.start < keys.stop:
            one: dict[str, Any] = {name: _part(given[name], keys) for name in ("key", "value")}
            one["query"] = _part(given["query"], rows)
            mask = _mask(given, rows.stop - rows.start, keys.stop - keys.start)
            one["attn_bias"] = None if mask is None else mask.expand(*one["query"].shape[:3], -1)
            yield given | one | {"is_causal": given.get("custom_mask_type") == 1}, rows, keys


def _mask(given: dict[str, Any], rows: int, keys: int) -> Tensor | None:
    """Flash attention's, which lines up the last query with the last key."""
    left, right = (given.get(f"window_size_{side}") for side in ("left", "right"))
    right = 0 if given.get("is_causal") or given.get("custom_mask_type") == 2 else right
    mask = None
    if right is not None and right >= 0:
        mask = torch.full((rows, keys), -math.inf, device="cpu").triu_(keys - rows + right + 1)
    if left is not None and left >= 0:
        before = torch.full((rows, keys), -math.inf, device="cpu").tril_(keys - rows - left - 1)
        mask = before if mask is None else mask + before
    return mask


def _part(packed: Tensor, at: slice) -> Tensor:
    """One sequence, as a batch of one with its heads first."""
    return (packed[0] if packed.dim() == 4 else packed)[at].transpose(0, 1)[None]
