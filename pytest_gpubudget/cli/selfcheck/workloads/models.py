"""Small models of the usual kinds."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint


class Using(nn.Module):
    """A module that is called through `call(module, batch)`."""

    def __init__(self, inner: nn.Module, call: Callable[[Any, Tensor], Any]) -> None:
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, batch: Tensor) -> Any:
        return self.call(self.inner, batch)


def residual(*layers: nn.Module) -> nn.Module:
    return Using(nn.Sequential(*layers), lambda inner, x: x + inner(x))


def checkpointed(inner: nn.Module, reentrant: bool = False) -> nn.Module:
    return Using(inner, lambda inner, x: checkpoint(inner, x, use_reentrant=reentrant))


def mlp(width: int = 128, hidden: int = 512, dropout: float = 0.0) -> nn.Module:
    layers = nn.Linear(width, hidden), nn.GELU(), nn.Dropout(dropout), nn.Linear(hidden, width)
    return nn.Sequential(*layers)


def stack(count: int, layer: Callable[[], nn.Module]) -> nn.Module:
    return nn.Sequential(*(layer() for _ in range(count)))


def convolution(into: int, out: int, size: int = 3, stride: int = 1, groups: int = 1) -> nn.Module:
    layer = nn.Conv2d(into, out, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(out), nn.ReLU(inplace=True))


def cnn() -> nn.Module:
    return nn.Sequential(convolution(3, 32), convolution(32, 32), nn.MaxPool2d(2))


def resnet(width: int, blocks: int) -> nn.Module:
    layers = [convolution(3, width, 7, stride=2), nn.MaxPool2d(3, 2, 1)]
    for size in (width, 2 * width, 4 * width):
        layers += [
            residual(convolution(size, size), convolution(size, size)) for _ in range(blocks)
        ]
        layers.append(convolution(size, 2 * size, stride=2))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8 * width, 100))


def unet(width: int, depth: int) -> nn.Module:
    """Takes and returns `width` channels."""
    if not depth:
        return convolution(width, width)
    down = convolution(width, 2 * width, stride=2)
    lower = nn.Sequential(
        down, unet(2 * width, depth - 1), nn.ConvTranspose2d(2 * width, width, 2, 2)
    )
    joined = Using(lower, lambda inner, x: torch.cat([x, inner(x)], dim=1))
    return nn.Sequential(joined, convolution(2 * width, width))


def recurrent(layer: nn.Module) -> nn.Module:
    return Using(layer, lambda inner, x: inner(x)[0])


def unrolled(cell: nn.Module) -> nn.Module:
    def call(inner: nn.Module, sequence: Tensor) -> Any:
        state: Any = None
        for each in sequence:
            state = inner(each, state)
        return state[0] if isinstance(state, tuple) else state

    return Using(cell, call)


def attention(
    backend: str | None,
    width: int = 256,
    shared_heads: int = 1,
    masked: bool = False,
    **options: Any,
) -> nn.Module:
    """Heads of 64. `backend` names an `SDPBackend`; None leaves the choice to torch."""
    sizes = [width, width // shared_heads, width // shared_heads]

    def call(project: nn.Module, x: Tensor) -> Tensor:
        q, k, v = (t.unflatten(-1, (-1, 64)).transpose(1, 2) for t in project(x).split(sizes, -1))
        length = x.shape[1]
        mask = x.new_ones(length, length, dtype=torch.bool).tril() if masked else None
        with sdpa_kernel(getattr(SDPBackend, backend)) if backend else nullcontext():
            out = F.scaled_dot_product_attention(
                q, k, v, mask, enable_gqa=shared_heads > 1, **options
            )
        return out.transpose(1, 2).flatten(2)

    return Using(nn.Linear(width, sum(sizes)), call)


def encoder(width: int = 128) -> nn.Module:
    return nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True)


def decoder(width: int) -> nn.Module:
    attend = attention(None, width, is_causal=True), nn.Linear(width, width)
    return nn.Sequential(
        residual(nn.LayerNorm(width), *attend), residual(nn.LayerNorm(width), mlp(width, 4 * width))
    )


def language_model(words: int, width: int, depth: int) -> nn.Module:
    """Returns its loss."""
    blocks = stack(depth, lambda: decoder(width))
    model = nn.Sequential(nn.Embedding(words, width), blocks, nn.Linear(width, words, bias=False))
    return Using(model, lambda inner, x: F.cross_entropy(inner(x).flatten(0, 1), x.flatten()))


def with_loss(loss: Callable[[Tensor, Tensor], Tensor]) -> nn.Module:
    def call(inner: nn.Module, x: Tensor) -> Tensor:
        return loss(out := inner(x), torch.zeros_like(out))

    return Using(nn.Linear(32, 1024), call)
