"""Attention as CUDA does it: the choice of a fused operator, and kernels for those on the CPU.

The operators are CUDA's own, so autograd saves what it would save there, and their meta kernels
give the layout of the results. Only the arithmetic is done here.
"""

import math
import threading
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.functional import pad

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.system.patching import patched
from pytest_gpubudget.tracking.internals import RELEASE
from pytest_gpubudget.tracking.operators import by_name, find

_HALVES = (torch.float16, torch.bfloat16)
#: Scores that the host holds at once.
_CHUNK_ELEMENTS = 2**22


class _Call(threading.local):
    is_eager = False


_CALL = _Call()


def choose(card: Card, given: dict[str, Any]) -> str | None:
    """The fused back end that sdp_utils.cpp would pick, or None for the plain mathematics."""
    # It comes first with cuDNN over 9.15.0, which these releases are built with.
    first = ["cudnn"] if card.capability[0] in (9, 10) and RELEASE >= (2, 11) else []
    found = usable(card, given)
    return next((b for b in (*first, "flash", "efficient", None, "cudnn") if b in found), None)


def usable(card: Card, given: dict[str, Any]) -> set[str | None]:
    """The back ends that could take this call; none if no fused one could, whatever the card."""
    query, key, value, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    parts = (query, key, value)
    if not all(part.dim() == 4 and part.numel() and part.dtype == query.dtype for part in parts):
        return set()
    heads, width = query.shape[1], query.shape[3]
    is_grouped = heads != key.shape[1]
    if (
        not query.shape[0] == key.shape[0] == value.shape[0]
        or key.shape[1:3] != value.shape[1:3]
        or key.shape[3] != width
        or (is_grouped and (not given.get("enable_gqa") or heads % key.shape[1]))
        or any(part.stride(-1) != 1 for part in (*parts, mask) if part is not None)
        or (mask is not None and (given["is_causal"] or mask.dim() < 2))
        or given["dropout_p"] >= 1
    ):
        return set()

    is_half, is_recent = query.dtype in _HALVES, card.capability >= (8, 0)
    widths = (width, value.shape[3])
    trains = torch.is_grad_enabled() and any(part.requires_grad for part in parts)
    # Where shared memory is smaller, flash attention cannot train the widest heads.
    is_too_wide = card.capability in ((8, 6), (8, 9), (12, 0)) and trains and width > 192
    has_dtype = is_recent or query.dtype is not torch.bfloat16
    grain = 8 if is_half else 4 if is_recent else 1
    shuns_one_query = card.capability[0] == 10 and RELEASE >= (2, 14)
    can = {
        "flash": cuda.flash_sdp_enabled()
        and (is_half and is_recent and mask is None)
        and widths[0] == widths[1] <= 256
        and not (is_too_wide and (width <= 224 or given["dropout_p"] > 0))
        and not (given["is_causal"] and query.shape[2] != key.shape[2]),
        "efficient": cuda.mem_efficient_sdp_enabled()
        and (is_half or query.dtype is torch.float32)
        and (has_dtype and (not is_grouped or RELEASE >= (2, 14)))
        and not any(size % grain for size in widths),
        "cudnn": cuda.cudnn_sdp_enabled()
        and (is_half and is_recent and key.shape[2] > 1)
        and _suit_cudnn(widths, card, trains)
        and not (query.shape[2] == 1 and (given["dropout_p"] or shuns_one_query))
        and not (mask is not None and mask.requires_grad)
        and not (given["dropout_p"] * 16 % 1 and RELEASE >= (2, 12))
        and not torch.are_deterministic_algorithms_enabled(),
        None: cuda.math_sdp_enabled(),
    }
    return {backend for backend, is_usable in can.items() if is_usable}


def _suit_cudnn(widths: tuple[int, int], card: Card, trains: bool) -> bool:
    """Those of the keys and of the values."""
    if any(size % 8 for size in widths):
        return False
    if max(widths) <= 128:
        return True
    if RELEASE < (2, 14):
        is_allowed = max(widths) <= 256 if card.capability[0] == 9 else widths == (192, 128)
    else:
        is_allowed = widths in ((192, 128), (256, 256)) if trains else max(widths) <= 256
    return card.capability[0] in (9, 10) and is_allowed


def attend(backend: str, given: dict[str, Any]) -> Tensor:
    """What scaled_dot_product_attention does around the fused operator."""
    register_kernels()
    parts, mask = [given["query"], given["key"], given["value"]], given["attn_mask"]
    width, dtype = parts[0].shape[-1], parts[0].dtype
    options = {name: given[name] for name in ("dropout_p", "is_causal", "scale")}
    operator = partial(_eagerly, find(f"_scaled_dot_product_{backend}_attention"))
    if backend == "flash":
        options["scale"] = _scale(given)
        padded = [pad(part, (0, -width % 8)) for part in parts] if width % 8 else parts
        result: Tensor = operator(*padded, **options)[0]
        return result[..., :width] if width % 8 else result
    if mask is not None:
        if mask.dtype is torch.bool:
            mask = torch.where(mask, 0.0, mask.new_full((), -math.inf, dtype=dtype))
        length = mask.shape[-1]
        if backend == "efficient" and any(stride % 8 for stride in mask.stride()[:-1]):
            mask = pad(mask, (0, 8 - length % 8))[..., :length]
        mask = mask.expand(*parts[0].shape[:3], parts[1].shape[2])
    trains = torch.is_grad_enabled() and any(t.requires_grad for t in parts)
    return cast(Tensor, operator(*parts, mask, trains, **options)[0])


def _eagerly(operator: Any, *args: Any, **kwargs: Any) -> Any:
    with patched(_CALL, "is_eager", True):
        return operator(*args, **kwargs)


@cache
def register_kernels() -> torch.library.Library:
    """They stay, as a graph may outlive its measurement. torch has none that they could hide."""
    library = torch.library.Library("aten", "IMPL")
    for backend in ("flash", "efficient", "cudnn"):
        for suffix, kernel in (("", _forward), ("_backward", _backward)):
            operator = find(f"_scaled_dot_product_{backend}_attention{suffix}")
            library.impl(operator, partial(kernel, operator), "CPU")
    return library


def _forward(operator: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    given, results = by_name(operator, args, kwargs), empty_results(operator, args, kwargs)
    at = 2 if len(results) == 4 else 6
    if _CALL.is_eager:  # The same draws as the CPU's own attention, which backward repeats.
        results[at], generator = torch.get_rng_state(), None
    else:  # Compiled code holds each result to its shape, which has room only for a seed.
        seed = int(torch.randint(2**62, (), device="cpu")) if given["dropout_p"] else 0
        generator = generator_of(results[at].fill_(seed))
    compute(given, generator, results[0])
    return tuple(results)


def compute(
    given: dict[str, Any],
    generator: torch.Generator | None,
    result: Tensor,
    sums: Tensor | None = None,
) -> None:
    """`sums` gets the logarithm of each row's sum of exponentials."""
    kept = _kept(given, generator)
    for where, _, _, values, scores in _chunks(given):
        weights = _softmax(scores)
        result[where] = (weights if kept is None else weights * kept(where)) @ values
        if sums is not None:
            sums[where] = scores.logsumexp(-1)


def _backward(operator: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    given, results = by_name(operator, args, kwargs), empty_results(operator, args, kwargs)
    differentiate(given, generator_of(given["philox_seed"]), args[0], results)
    return tuple(results)


def differentiate(
    given: dict[str, Any], generator: torch.Generator, of_result: Tensor, results: list[Any]
) -> None:
    """Fills in the gradients of the query, the key, the value and, if asked for, the mask."""
    kept = _kept(given, generator)
    for where, queries, keys, values, scores in _chunks(given):
        above, weights = of_result[where].float(), _softmax(scores)
        factor = 1.0 if kept is None else kept(where)
        of_weights = (above @ values.mT).mul_(factor)
        of_scores = of_weights.sub_((of_weights * weights).sum(-1, keepdim=True)).mul_(weights)
        results[0][where] = of_scores @ keys * _scale(given)
        shared = (of_scores.mT @ queries * _scale(given), (weights * factor).mT @ above)
        for result, gradient in zip(results[1:3], shared, strict=True):
            group = results[0].shape[1] // result.shape[1]
            heads = slice(where[1].start // group, where[1].stop // group)
            result[where[0], heads] = gradient.unflatten(1, (-1, group)).sum(2)
        if len(results) > 3 and results[3] is not None:
            results[3][where] = of_scores


def _softmax(scores: Tensor) -> Tensor:
    return cast(Tensor, torch.ops.aten._safe_softmax(scores, -1))


def generator_of(saved: Tensor) -> torch.Generator:
    if saved.dtype is torch.uint8:
        return torch.Generator().set_state(saved)
    return torch.Generator().manual_seed(int(saved.flatten()[0]))


def _chunks(
    given: dict[str, Any],
) -> Iterator[tuple[tuple[slice, slice], Tensor, Tensor, Tensor, Tensor]]:
    """For some samples and heads at a time: where, queries, keys, values and scores."""
    query, key, value = given["query"], given["key"], given["value"]
    (batch, heads, length, _), mask = query.shape, given.get("attn_bias")
    group = heads // key.shape[1]
    at_once = max(1, _CHUNK_ELEMENTS // (length * key.shape[2] * group)) * group
    samples = max(1, at_once // heads)
    for sample in range(0, batch, samples):
        for head in range(0, heads, at_once):
            where = (slice(sample, sample + samples), slice(head, head + at_once))
            shared = (where[0], slice(head // group, (head + at_once) // group))
            keys, values = (t[shared].float().repeat_interleave(group, 1) for t in (key, value))
            queries = query[where].float()
            scores = (queries @ keys.mT).mul_(_scale(given))
            if mask is not None:
                scores += mask[where]
            if given["is_causal"]:
                scores += scores.new_full(scores.shape[-2:], -math.inf).triu_(1)
            yield where, queries, keys, values, scores


def _kept(given: dict[str, Any], generator: torch.Generator | None) -> Any:
    """A function that gives dropout's factors for a chunk; None without dropout."""
    if not (share := given["dropout_p"]):
        return None
    shape = (*given["query"].shape[:3], given["key"].shape[2])
    mask = given["query"].new_empty(shape, dtype=torch.bool)
    mask.bernoulli_(1 - share, generator=generator)
    return lambda where: mask[where].float().div_(1 - share)


def _scale(given: dict[str, Any]) -> float:
    return float(given["query"].shape[-1] ** -0.5 if given["scale"] is None else given["scale"])


def empty_results(operator: Any, args: Any, kwargs: Any) -> list[Any]:
    def like(value: Any, device: str) -> Any:
        if not isinstance(value, Tensor):
            return value
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)

    return [like(r, "cpu") for r in operator(*(like(arg, "meta") for arg in args), **kwargs)]
