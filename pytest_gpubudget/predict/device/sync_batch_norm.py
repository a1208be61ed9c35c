"""CPU kernels for `SyncBatchNorm`, whose five operators torch has only for a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from pytest_gpubudget.tracking import internals

Pair = tuple[Tensor, Tensor]


@contextmanager
def standing_in() -> Iterator[None]:
    library = torch.library.Library("aten", "IMPL")
    kernels = (_stats, _gather_stats_with_counts, _elemt, _backward_reduce, _backward_elemt)
    try:
        for kernel in kernels:
            name = f"batch_norm{kernel.__name__}"
            for key in ("CPU", "Meta"):
                if not internals.dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key):
                    library.impl(name, kernel, key)
        # DDP would refuse such a model, as it is told the truth about its device.
        with internals.replaced("passing_sync_batchnorm_handle", lambda ddp, module: None):
            yield
    finally:
        internals.destroy(library)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _but_channels(batch: Tensor) -> list[int]:
    return [0, *range(2, batch.dim())]


def _spread(by_channel: Tensor, batch: Tensor) -> Tensor:
    return by_channel.reshape(-1, *[1] * (batch.dim() - 2))


def _stats(batch: Tensor, eps: float) -> Pair:
    variance, mean = torch.var_mean(_wide(batch), _but_channels(batch), correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats_with_counts(
    batch: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> Pair:
    """From a row for each rank."""
    total = _wide(counts).sum()
    shares = counts[:, None] / total
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    for running, new in ((running_mean, mean), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.lerp_(new.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def _elemt(
    batch: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    eps: float,
) -> Tensor:
    scale = invstd if weight is None else invstd * weight
    result = (batch - _spread(mean, batch)) * _spread(scale, batch)
    return (result if bias is None else result + _spread(bias, batch)).to(batch.dtype)


def _backward_reduce(
    gradient: Tensor, batch: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *_: bool
) -> tuple[Tensor, ...]:
    others, dtype = _but_channels(batch), (mean if weight is None else weight).dtype
    plain = _wide(gradient).sum(others)
    centred = (gradient * (batch - _spread(mean, batch))).sum(others)
    return plain, centred, (centred * invstd).to(dtype), plain.to(dtype, copy=True)


def _backward_elemt(
    gradient: Tensor,
    batch: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    plain: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Tensor:
    total, scale = counts.sum(), invstd if weight is None else invstd * weight
    along = (batch - _spread(mean, batch)) * _spread(centred * invstd**2 / total, batch)
    rest = gradient - _spread(plain / total, batch) - along
    return (rest * _spread(scale, batch)).to(batch.dtype)
