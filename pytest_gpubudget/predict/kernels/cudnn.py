"""cuDNN's workspace for a convolution, as far as shapes tell it.

Its kernels for tensor cores take channels last, in multiples of 16 bytes. Any other tensor is
copied into the workspace, and so is the result. Which kernel cuDNN picks is not published.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.tracking import internals

#: Tensor cores take channels in multiples of this many bytes.
VECTOR_BYTES = 16


class Workspace(NamedTuple):
    likely_bytes: int = 0
    most_bytes: int = 0


def workspace(
    given: dict[str, Any], results: Sequence[Any], card: Card, is_last: bool
) -> Workspace:
    """Each of the three passes has an image on either side, and the weight."""
    source, weight = given["input"], given["weight"]
    if (
        is_depthwise(given)
        or not internals.get_cudnn_enabled()
        or not _has_tensor_cores(weight, card)
    ):
        return Workspace()
    output = given.get("grad_output", results[0])
    grain, copies_all = VECTOR_BYTES // weight.element_size(), not is_last or has_odd_groups(given)
    copies = sum(
        _padded_bytes(tensor, grain)
        for tensor in (source, weight, output)
        if copies_all or tensor.shape[1] % grain
    )
    # In float32, other kernels are about as fast, unless TF32 has several times the rate.
    speeds, is_narrow = card.speeds, weight.element_size() == 2
    has_fast_tf32 = speeds is not None and (speeds.tf32 or 0) > 3 * speeds.fp32
    is_worth_it = is_narrow or (has_fast_tf32 and allows_tf32("conv"))
    # A model's first layer has kernels of its own, for the channels of an image.
    is_first = source.shape[1] <= 3 and not (is_narrow and "grad_output" in given)
    return Workspace(copies * (is_worth_it and not is_first and not is_a_product(given)), copies)


def is_depthwise(given: dict[str, Any]) -> bool:
    return bool(given["groups"] > 1 and given["weight"].shape[1] == 1)


def is_a_product(given: dict[str, Any]) -> bool:
    """Such a convolution is a product of matrices in any layout."""
    return math.prod((*given["weight"].shape[2:], *given["stride"], given["groups"])) == 1


def has_odd_groups(given: dict[str, Any]) -> bool:
    """Its kernels for narrow groups take a power of two of channels, so others are padded."""
    width = given["weight"].shape[1]
    return bool(given["groups"] > 1 and width < 64 and width.bit_count() > 1)


def layout_of(given: dict[str, Any]) -> torch.memory_format:
    """A convolution has channels last if its input or its weight has."""
    layouts = (internals.suggest_memory_format(given[name]) for name in ("input", "weight"))
    return next((a for a in layouts if a != torch.contiguous_format), torch.contiguous_format)


def has_channels_last(given: dict[str, Any]) -> bool:
    return layout_of(given) != torch.contiguous_format


def misplaced(given: dict[str, Any], is_last: bool) -> list[Tensor]:
    """The images that torch first copies into the convolution's layout."""
    images = (given[name] for name in ("input", "grad_output") if name in given)
    return [i for i in images if not (i.movedim(1, -1) if is_last else i).is_contiguous()]


def allows_tf32(kind: str) -> bool:
    """For "conv" or "matmul"."""
    if internals.RELEASE >= (2, 9):
        return bool(internals.get_fp32_precision_getter("cuda", kind) == "tf32")
    read = internals.get_cudnn_allow_tf32 if kind == "conv" else internals.get_cublas_allow_tf32
    return bool(read())


def _has_tensor_cores(weight: Tensor, card: Card) -> bool:
    least = {torch.float16: (7, 0), torch.bfloat16: (8, 0), torch.float32: (8, 0)}
    return weight.dtype in least and card.capability >= least[weight.dtype]


def is_channels_last(tensor: Tensor) -> bool:
    return tensor.dim() > 3 and not tensor.is_contiguous() and tensor.stride(1) == 1


def _padded_bytes(tensor: Tensor, grain: int) -> int:
    count, channels, *rest = tensor.shape
    return count * math.ceil(channels / grain) * math.prod(rest) * VECTOR_BYTES
