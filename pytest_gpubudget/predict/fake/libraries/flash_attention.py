"""The functions of the `flash_attn` package, by torch's own copy of the same kernels."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from pytest_gpubudget.predict.composites import attention
from pytest_gpubudget.predict.fake.reading.readers import name
from pytest_gpubudget.predict.fake.storages import Storages, lacks_data
from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.modes import unseen

__tracebackhide__ = True

_STAND_IN = "flash_attn, for which torch's flash attention stands in"


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    **_: Any,
) -> Tensor:
    """Of tensors shaped batch, length, heads, width. A window or a cap changes no memory."""
    if q.dtype not in (torch.float16, torch.bfloat16):
        raise RuntimeError("FlashAttention only supports float16 and bfloat16")
    name(_STAND_IN)
    given = {"query": q.transpose(1, 2), "key": k.transpose(1, 2), "value": v.transpose(1, 2)}
    is_causal = causal and q.shape[1] == k.shape[1]
    options = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": softmax_scale}
    result = attention.attend("flash", given | options | {"attn_mask": None})
    if Storages.current is not None:  # Even of small constants, as not every option was heeded.
        with internals.DisableTorchFunction():
            Storages.current.forget(result)
    return result.transpose(1, 2)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = None,
    softcap: float = 0.0,
    deterministic: bool = False,
) -> Tensor:
    """Of sequences that lie end to end. Their memory is that of as many tokens in equal rows."""
    rows = _rows(len(q), len(k), cu_seqlens_k)
    q, k, v = (part.unflatten(0, (rows, -1)) for part in (q, k, v))
    return flash_attn_func(q, k, v, dropout_p, softmax_scale, causal).flatten(0, 1)


def _rows(queries: int, keys: int, boundaries: Tensor) -> int:
    """The most that both divide into, and whose attention is no less work than the sequences'."""
    if lacks_data(boundaries):
        return 1
    with unseen():
        work = sum((end - start) ** 2 for start, end in pairwise(boundaries.tolist()))
    most = max(1, keys**2 // max(work, 1))
    return next(rows for rows in range(most, 0, -1) if not queries % rows and not keys % rows)
