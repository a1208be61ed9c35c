"""Single operators, with the arithmetic and the traffic that each needs at least."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import Step

_DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.half}
Shape = tuple[int, ...]
LAUNCHES = 200


@dataclass(frozen=True)
class Kernel:
    operator: str
    #: Takes random tensors of `shapes`, and returns the call that is timed.
    prepare: Callable[..., Step]
    shapes: list[Shape]
    dtype: str
    #: Elements read and written, if each is touched once.
    elements: int
    #: Of products only, two for each multiply-add.
    flops: int = 0

    @property
    def name(self) -> str:
        shapes = ("x".join(map(str, shape)) for shape in self.shapes[:2])
        return "-".join([self.operator, self.dtype, *dict.fromkeys(shapes)])

    def describe(self) -> dict[str, Any]:
        facts = {name: getattr(self, name) for name in ("operator", "shapes", "dtype", "flops")}
        return facts | {"bytes": self.elements * _DTYPES[self.dtype].itemsize}

    def __call__(self, device: torch.device) -> Step:
        torch.set_float32_matmul_precision("high" if self.dtype == "tf32" else "highest")
        torch.backends.cudnn.allow_tf32 = self.dtype == "tf32"
        dtype = _DTYPES[self.dtype]
        return self.prepare(*(torch.randn(s, device=device, dtype=dtype) for s in self.shapes))


def _calling(function: Callable[..., object], **options: Any) -> Callable[..., Step]:
    return lambda *tensors: partial(function, *tensors, **options)


def _products() -> Iterator[Kernel]:
    sizes = [(n, n, n) for n in (256, 1024, 2048, 4096, 8192)]
    sizes += [(8192, 768, 3072), (16, 4096, 4096), (32768, 128, 512), (4095, 4095, 4095)]
    cases = [(size, dtype) for dtype in ("fp32", "tf32", "bf16") for size in sizes]
    for (m, k, n), dtype in [*cases, ((4096, 4096, 4096), "fp16")]:
        elements = m * k + k * n + m * n
        yield Kernel("mm", _calling(torch.mm), [(m, k), (k, n)], dtype, elements, 2 * m * k * n)


def _passes() -> Iterator[Kernel]:
    for n in (2**10, 2**16, 2**20, 2**22, 2**24, 2**26, 2**28):
        yield Kernel("add", _calling(torch.add), [(n,), (n,)], "fp32", 3 * n)
        yield Kernel("sum", _calling(torch.sum), [(n,)], "fp32", n)
    rows, n = (16384, 4096), 16384 * 4096
    operators: dict[str, tuple[Callable[[Tensor], object], int]] = {
        "gelu": (F.gelu, 2 * n),
        "dropout": (F.dropout, 2 * n),
        "transpose": (lambda x: x.t().contiguous(), 2 * n),
        "sum-rows": (lambda x: x.sum(1), n),
        "sum-columns": (lambda x: x.sum(0), n),
        "softmax": (lambda x: x.softmax(1), 2 * n),
        "layer-norm": (lambda x: F.layer_norm(x, rows[1:]), 2 * n),
        "rms-norm": (lambda x: F.rms_norm(x, rows[1:]), 2 * n),
        "group-norm": (lambda x: F.group_norm(x.view(64, 256, 64, 64), 32), 2 * n),
    }
    for name, (function, elements) in operators.items():
        for dtype in ("fp32", "bf16"):
            yield Kernel(name, _calling(function), [rows], dtype, elements)
    maps = (64, 256, 64, 64)
    yield Kernel("batch-norm", _batch_norm, [maps, (256,), (256,)], "fp32", 2 * n)
    yield Kernel("max-pool", _calling(F.max_pool2d, kernel_size=2), [maps], "fp32", n + n // 4)


def _batch_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Step:
    return partial(F.batch_norm, x, None, None, weight, bias, training=True)


def _convolve(layout: torch.memory_format, *tensors: Tensor) -> Step:
    x, weight = (each.contiguous(memory_format=layout) for each in tensors)
    groups = x.shape[1] // weight.shape[1]
    return partial(F.conv2d, x, weight, padding=weight.shape[-1] // 2, groups=groups)


def _convolutions() -> Iterator[Kernel]:
    nchw, nhwc = torch.contiguous_format, torch.channels_last
    for x, weight in [
        ((64, 64, 56, 56), (64, 64, 3, 3)),
        ((64, 256, 14, 14), (256, 256, 3, 3)),
        ((64, 256, 56, 56), (64, 256, 1, 1)),
        ((64, 96, 56, 56), (96, 1, 7, 7)),
    ]:
        pixels = x[0] * x[2] * x[3]
        elements = math.prod(x) + math.prod(weight) + pixels * weight[0]
        for name, dtype, layout in [
            ("conv", "tf32", nchw),
            ("conv", "bf16", nchw),
            ("conv-channels-last", "bf16", nhwc),
        ]:
            flops = 2 * pixels * math.prod(weight)
            yield Kernel(name, partial(_convolve, layout), [x, weight], dtype, elements, flops)


def _attend(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v)


def _attentions() -> Iterator[Kernel]:
    for backend in ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"):
        name = f"attention-{backend.partition('_')[0].lower()}"
        call = _calling(partial(_attend, getattr(SDPBackend, backend)))
        for shape in ((16, 12, 1024, 64), (1, 8, 4096, 128)):
            n = math.prod(shape)
            yield Kernel(name, call, [shape] * 3, "bf16", 4 * n, 4 * n * shape[2])


def _adamw(weights: Tensor, **options: Any) -> Step:
    parameters = [torch.nn.Parameter(row.clone()) for row in weights]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return torch.optim.AdamW(parameters, **options).step


def _optimizers() -> Iterator[Kernel]:
    kinds: dict[str, Any] = {
        "loop": {"foreach": False},
        "foreach": {"foreach": True},
        "fused": {"fused": True},
    }
    for kind, options in kinds.items():
        for shape in ((16, 2**22), (256, 2**12)):  # So many parameters, of this size.
            prepare = partial(_adamw, **options)
            yield Kernel(f"adamw-{kind}", prepare, [shape], "fp32", 7 * math.prod(shape))


def _copy(to_card: bool, pinned: bool, x: Tensor) -> Step:
    host = torch.zeros(x.shape, pin_memory=pinned)
    target, source = (x, host) if to_card else (host, x)
    return partial(target.copy_, source, non_blocking=pinned)


def _after_launch(wait: Callable[[Tensor], object]) -> Callable[..., Step]:
    return _calling(lambda x: wait(x.add_(1)))


def _host() -> Iterator[Kernel]:
    for n in (2**10, 2**18, 2**24):
        for way in ("to-card", "to-host"):
            for kind in ("pinned", "pageable"):
                prepare = partial(_copy, way == "to-card", kind == "pinned")
                yield Kernel(f"copy-{way}-{kind}", prepare, [(n,)], "fp32", n)
    waits: dict[str, Callable[[Tensor], object]] = {
        "launch": lambda x: None,
        "launch-synchronize": lambda x: torch.cuda.synchronize(),
        "launch-item": Tensor.item,
        "launch-nonzero": Tensor.nonzero,
    }
    for name, wait in waits.items():
        yield Kernel(name, _after_launch(wait), [(1,)], "fp32", 2)
    yield Kernel("launch-training", _layers, [(8, 8)], "fp32", 0)
    yield Kernel("allocate-empty-cache", _calling(_allocate_and_release), [(2**24,)], "fp32", 0)


def _layers(x: Tensor) -> Step:
    """LAUNCHES of them in training, with autograd and the Python of modules: eight for a block."""
    kinds = partial(nn.Linear, 8), nn.LayerNorm, lambda _: nn.GELU()
    model = nn.Sequential(*(kind(8) for _ in range(LAUNCHES // 8) for kind in kinds)).to(x)

    def step() -> None:
        model(x.detach().requires_grad_()).backward(x)
        model.zero_grad()

    return step


def _allocate_and_release(x: Tensor) -> None:
    torch.empty_like(x)
    torch.cuda.empty_cache()


KERNELS = {
    kernel.name: kernel
    for family in (_products, _passes, _convolutions, _attentions, _optimizers, _host)
    for kernel in family()
}
