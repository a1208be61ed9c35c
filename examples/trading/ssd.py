"""The chunked state-space duality (SSD) algorithm of Mamba-2 (Dao and Gu, 2024)."""

import torch
from torch import Tensor

# A decay below exp(-20) is lost in float32 rounding. Stopping there keeps products of decays out
# of the denormal range, in which many CPUs are far slower.
_MIN_LOG_DECAY = -20.0


def ssd(x: Tensor, log_decay: Tensor, b: Tensor, c: Tensor, chunk: int) -> Tensor:
    """Compute, for every head, `y[t] = c[t] @ h[t]`, where `h` starts at zero and

        h[t] = exp(log_decay[t]) * h[t - 1] + outer(b[t], x[t])

    Inside a chunk this is masked attention. Between chunks only the state is passed on.

    Args:
        x: (batch, length, heads, head_width), which is the shape of the result too.
        log_decay: (batch, length, heads), none of it positive.
        b, c: (batch, length, state_width), shared by the heads.
        chunk: A divisor of the length.
    """
    batch, length, heads, head_width = x.shape
    if length % chunk:
        raise ValueError(f"a length of {length} does not split into chunks of {chunk}")
    x, log_decay, b, c = (part.unflatten(1, (-1, chunk)) for part in (x, log_decay, b, c))
    elapsed = log_decay.cumsum(2)  # (batch, chunks, chunk, heads)

    by_head = elapsed.transpose(2, 3).contiguous()
    attention = (c @ b.mT).tril()[:, :, None] * _decay(by_head[..., None] - by_head[..., None, :])
    within_chunk = (attention @ x.transpose(2, 3)).transpose(2, 3)

    left_at_end = x * _decay(elapsed[:, :, -1:] - elapsed)[..., None]
    added = (b.mT @ left_at_end.flatten(3)).unflatten(3, (heads, head_width))
    kept = _decay(elapsed[:, :, -1])[:, :, None, :, None]
    states = [x.new_zeros(batch, b.shape[-1], heads, head_width)]
    for chunk_added, chunk_kept in zip(added.unbind(1)[:-1], kept.unbind(1)[:-1], strict=True):
        states.append(torch.addcmul(chunk_added, chunk_kept, states[-1]))

    from_earlier = (c @ torch.stack(states, 1).flatten(3)).unflatten(3, (heads, head_width))
    return (from_earlier * _decay(elapsed)[..., None] + within_chunk).flatten(1, 2)


def _decay(log_decay: Tensor) -> Tensor:
    # The upper limit stops the masked half of the attention matrix from overflowing.
    return log_decay.clamp(_MIN_LOG_DECAY, 0).exp()
