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

_VECTOR_BYTES = 16


class Workspace(NamedTuple):
    likely_bytes: int = 0
    most_bytes: int = 0


def workspace(given: dict[str, Any], results: Sequence[Any], card: Card) -> Workspace:
    """The same for all three passes, as each has an image on either side and the weight."""
    source, weight, groups = given["input"], given["weight"], given["groups"]
    is_depthwise = groups > 1 and weight.shape[1] == 1
    if is_depthwise or not internals.get_cudnn_enabled() or not _has_tensor_cores(weight, card):
        return Workspace()
    output = given.get("grad_output", results[0])
    is_last = any(map(is_channels_last, (source, weight)))
    grain = _VECTOR_BYTES // weight.element_size()
    copies = sum(
        _padded_bytes(tensor, grain)
        for tensor in (source, weight, output)
        if not is_last or tensor.shape[1] % grain
    )
    # In float32, other kernels are about as fast. A pointwise filter is a product in any layout.
    is_likely = weight.element_size() == 2 and math.prod(weight.shape[2:]) > 1
    return Workspace(copies if is_likely else 0, copies)


def _has_tensor_cores(weight: Tensor, card: Card) -> bool:
    least = {torch.float16: (7, 0), torch.bfloat16: (8, 0), torch.float32: (8, 0)}
    return weight.dtype in least and card.capability >= least[weight.dtype]


def is_channels_last(tensor: Tensor) -> bool:
    return tensor.dim() > 3 and not tensor.is_contiguous() and tensor.stride(1) == 1


def _padded_bytes(tensor: Tensor, grain: int) -> int:
    count, channels, *rest = tensor.shape
    return count * math.ceil(channels / grain) * math.prod(rest) * _VECTOR_BYTES
