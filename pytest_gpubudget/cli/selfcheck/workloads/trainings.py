"""Training steps, at sizes where tensors outweigh the cuBLAS workspaces.

Saved campaigns refer to these by name, so a case that changes needs a new name.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn, optim
from torch.nn import functional as F

from . import Step
from . import models as m

BF16, FP16 = torch.bfloat16, torch.float16


@dataclass(frozen=True)
class Training:
    model: Callable[[], nn.Module]
    batch: tuple[int, ...]
    #: None is inference.
    optimizer: Callable[..., optim.Optimizer] | None = optim.AdamW
    #: The batch holds whole numbers below this.
    words: int | None = None
    dtype: torch.dtype = torch.float32
    autocast: torch.dtype | None = None
    tf32: bool = False
    channels_last: bool = False
    cudnn_benchmark: bool = False
    compile_mode: str | None = None
    #: Too much work for a CPU, so it is predicted on tensors without data.
    fake: bool = False

    @property
    def searches(self) -> bool:
        """Whether its first step tries out kernels, in scratch that later steps do not need."""
        return self.cudnn_benchmark or self.compile_mode is not None

    def __call__(self, device: torch.device) -> Step:
        torch.manual_seed(0)
        torch.backends.cudnn.benchmark = self.cudnn_benchmark
        torch.set_float32_matmul_precision("high" if self.tf32 else "highest")
        model: Any = self.model().to(device, self.dtype).train(self.optimizer is not None)
        if self.words:
            batch = torch.randint(self.words, self.batch, device=device)
        else:
            batch = torch.randn(self.batch, device=device, dtype=self.dtype)
        if self.channels_last:
            model = model.to(memory_format=torch.channels_last)
            batch = batch.contiguous(memory_format=torch.channels_last)
        optimizer = self.optimizer and self.optimizer(model.parameters(), lr=1e-4)
        if self.compile_mode:
            from pytest_gpubudget.tracking.internals import config

            # Several cases compile at once, and each would start a process for every core.
            config.compile_threads = 4 if "autotune" in self.compile_mode else 1
            model = torch.compile(model, mode=self.compile_mode, dynamic=False)

        def loss() -> Any:
            with torch.autocast(device.type, self.autocast, enabled=self.autocast is not None):
                output = model(batch)
            return output.float().square().mean() if output.dim() else output

        def train() -> None:
            assert optimizer is not None
            loss().backward()
            optimizer.step()
            optimizer.zero_grad()

        def infer() -> None:
            with torch.inference_mode():
                loss()

        return train if optimizer else infer


def _after_linear(layer: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Linear(32, 1024), layer)


def _after_convolution(layer: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Conv2d(8, 64, 1), layer)


def _twice(layer: Callable[..., nn.Module], *args: int, **options: Any) -> Callable[[], nn.Module]:
    return lambda: nn.Sequential(layer(*args, **options), nn.ReLU(), layer(*args, **options))


def _attending(backend: str | None, dtype: torch.dtype = BF16, **options: Any) -> Training:
    return Training(partial(m.attention, backend, **options), (192, 256, 256), dtype=dtype)


def _optimizing(optimizer: Callable[..., optim.Optimizer], **options: Any) -> Training:
    weights = partial(m.stack, 6, lambda: nn.Linear(2048, 2048))
    return Training(weights, (16, 2048), partial(optimizer, **options))


def _blocks(wrap: Callable[[nn.Module], nn.Module]) -> nn.Module:
    return nn.Sequential(nn.Linear(64, 64), m.stack(3, lambda: wrap(m.mlp(64, 512))))


T = Training
_ROWS, _NARROW, _TOKENS = (32768, 128), (32768, 32), (64, 256, 128)
_IMAGES, _MAPS, _SEQUENCES = (32, 3, 128, 128), (32, 8, 96, 96), (128, 512, 64)
_SMALL_RESNET, _RESNET = partial(m.resnet, 16, 1), partial(m.resnet, 64, 3)
_SMALL_GPT = partial(m.language_model, 4096, 128, 1)
_GPT = partial(m.language_model, 16384, 768, 4)

TRAININGS = {
    "mlp": T(m.mlp, _ROWS),
    "mlp-dropout": T(partial(m.mlp, dropout=0.1), _ROWS),
    "mlp-autocast-bf16": T(m.mlp, _ROWS, autocast=BF16),
    "mlp-autocast-fp16": T(partial(m.mlp, 16, 1024), (32768, 16), autocast=FP16),
    "mlp-inference": T(m.mlp, (65536, 128), None),
    "mlp-large": T(partial(m.mlp, 2048, 8192), (8192, 2048), fake=True),
    "mlp-large-tf32": T(partial(m.mlp, 2048, 8192), (8192, 2048), tf32=True, fake=True),
    "conv": T(m.cnn, _IMAGES),
    "conv-channels-last": T(m.cnn, _IMAGES, channels_last=True),
    "conv-autocast": T(m.cnn, _IMAGES, autocast=BF16, fake=True),
    "conv-autocast-channels-last": T(m.cnn, _IMAGES, autocast=BF16, channels_last=True),
    "conv-inference": T(m.cnn, (64, 3, 128, 128), None),
    "conv-depthwise": T(_twice(nn.Conv2d, 96, 96, 7, padding=3, groups=96), (32, 96, 64, 64)),
    "conv-grouped": T(_twice(nn.Conv2d, 128, 128, 3, padding=1, groups=32), (32, 128, 56, 56)),
    "conv-1d": T(_twice(nn.Conv1d, 32, 32, 5), (64, 32, 8192)),
    "conv-3d": T(_twice(nn.Conv3d, 8, 8, 3), (8, 8, 32, 80, 80)),
    # cuDNN keeps one plan for a shape, searched for or not, so these have shapes of their own.
    "conv-benchmark": T(m.cnn, (40, 3, 128, 128), cudnn_benchmark=True),
    "resnet-benchmark": T(_SMALL_RESNET, (40, 3, 224, 224), cudnn_benchmark=True),
    "resnet": T(_SMALL_RESNET, (48, 3, 224, 224)),
    "resnet-large": T(_RESNET, (128, 3, 224, 224), fake=True),
    "resnet-large-autocast": T(_RESNET, (128, 3, 224, 224), autocast=BF16, fake=True),
    "unet": T(partial(m.unet, 8, 2), (16, 8, 192, 192)),
    "lstm": T(lambda: m.recurrent(nn.LSTM(64, 128)), _SEQUENCES),
    "lstm-two-layers-both-ways": T(
        lambda: m.recurrent(nn.LSTM(64, 48, 2, batch_first=True, dropout=0.1, bidirectional=True)),
        (512, 128, 64),
    ),
    "gru": T(lambda: m.recurrent(nn.GRU(64, 128)), _SEQUENCES),
    "lstm-cell": T(lambda: m.unrolled(nn.LSTMCell(64, 128)), (16, 4096, 64)),
    "gru-cell": T(lambda: m.unrolled(nn.GRUCell(64, 128)), (16, 4096, 64)),
    "attention-default": _attending(None, is_causal=True),
    "attention-default-mask": _attending(None, masked=True),
    "attention-default-dropout": _attending(None, dropout_p=0.1),
    "attention-flash": _attending("FLASH_ATTENTION", is_causal=True),
    "attention-flash-grouped": _attending("FLASH_ATTENTION", shared_heads=4),
    "attention-efficient-mask": _attending("EFFICIENT_ATTENTION", torch.float32, masked=True),
    "attention-cudnn": _attending("CUDNN_ATTENTION", is_causal=True),
    "attention-cudnn-grouped": _attending("CUDNN_ATTENTION", shared_heads=4),
    "attention-math": _attending("MATH", torch.float32),
    "encoder": T(m.encoder, _TOKENS),
    "encoder-autocast": T(m.encoder, _TOKENS, autocast=BF16),
    "encoder-inference": T(m.encoder, (256, 256, 128), None),
    "gpt": T(_SMALL_GPT, (32, 256), words=4096),
    "gpt-large": T(_GPT, (8, 1024), words=16384, fake=True),
    "gpt-large-autocast": T(_GPT, (8, 1024), words=16384, autocast=BF16, fake=True),
    "norm-layer": T(lambda: _after_linear(nn.LayerNorm(1024)), _NARROW),
    "norm-rms-autocast": T(lambda: _after_linear(nn.RMSNorm(1024)), _NARROW, autocast=BF16),
    "norm-group": T(lambda: _after_convolution(nn.GroupNorm(8, 64)), _MAPS, channels_last=True),
    "embedding": T(lambda: nn.Embedding(65536, 256), (256, 256), words=65536),
    "loss-mse": T(partial(m.with_loss, F.mse_loss), _NARROW),
    "loss-bce": T(partial(m.with_loss, F.binary_cross_entropy_with_logits), _NARROW),
    "optimizer-sgd": _optimizing(optim.SGD, momentum=0.9),
    "optimizer-adamw": _optimizing(optim.AdamW),
    "optimizer-adamw-fused": _optimizing(optim.AdamW, fused=True),
    "optimizer-adamw-loop": _optimizing(optim.AdamW, foreach=False),
    "checkpoint": T(partial(_blocks, m.checkpointed), (32768, 64)),
    "checkpoint-reentrant": T(
        partial(_blocks, partial(m.checkpointed, reentrant=True)), (32768, 64)
    ),
    "compiled-mlp": T(m.mlp, _ROWS, compile_mode="default"),
    "compiled-gpt": T(_SMALL_GPT, (32, 256), words=4096, compile_mode="default"),
    "compiled-max-autotune": T(
        _twice(nn.Linear, 256, 256, bias=False),
        (65536, 256),
        tf32=True,
        compile_mode="max-autotune-no-cudagraphs",
    ),
    "compiled-reduce-overhead": T(m.mlp, _ROWS, compile_mode="reduce-overhead"),
}
