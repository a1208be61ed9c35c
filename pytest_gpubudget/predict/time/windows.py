"""Pooling and resampling, in which a thread finds and reads a window for each result."""

import math
from collections.abc import Iterator
from functools import partial

from pytest_gpubudget.predict.kernels.cudnn import is_channels_last
from pytest_gpubudget.predict.time.kernel import RULES, Call, Kernel, rule, touched
from pytest_gpubudget.tracking.internals import RELEASE

#: What a result of pooling costs, and each element of its window; the same for a gradient.
_POOLING = {"max": ((3.5, 0.25), (3, 0.5)), "avg": ((3.5, 0.25), (6, 0.5))}
_WITH_CHANNELS_LAST = {"max": ((3.5, 0.25), (1, 1)), "avg": ((7.7, 0.25), (6, 0.5))}
#: How many neighbours along an axis make a result.
_MODES = {"linear1d": 2, "bilinear2d": 2, "trilinear3d": 2, "bicubic2d": 4}
#: The bytes that one load brings into a thread's cache.
_SECTOR_BYTES = 32
#: Up to here, newer releases spread a bicubic image's channels over blocks.
_FEW_PIXELS = 18432


def _window(call: Call, elements: float, loads: float = 0) -> Kernel:
    return Kernel("strided", touched(*call.inputs, *call.outputs), elements=elements, loads=loads)


def _pooling(kind: str, axes: int, call: Call) -> Iterator[Kernel]:
    """A gradient gathers from all the windows that hold its element."""
    is_backward, result = "grad_output" in call.given, call.outputs[0]
    own, each = (_WITH_CHANNELS_LAST if is_channels_last(result) else _POOLING)[kind][is_backward]
    window = _over(call.given["kernel_size"], axes)
    if is_backward:
        window /= _over(call.given["stride"] or call.given["kernel_size"], axes)
    yield _window(call, result.numel() * (own + each * window))


def _over(sides: list[int], axes: int) -> float:
    return math.prod(sides * (axes // len(sides)))


def _adaptive(kind: str, call: Call) -> Iterator[Kernel]:
    """However large a window is, one thread reads it."""
    source, result = call.given["self"], call.outputs[0]
    own, each = _POOLING[kind][is_backward := "grad_output" in call.given]
    loads = 0 if is_backward else source.nbytes / result.numel() / _SECTOR_BYTES
    yield _window(call, own * result.numel() + each * source.numel(), loads)


def _interpolating(mode: str, call: Call) -> Iterator[Kernel]:
    """A thread takes one position through all channels and images, one after the other."""
    source, is_backward = call.inputs[0], "grad_output" in call.given
    resampled = source if is_backward else call.outputs[0]
    is_small = RELEASE >= (2, 12) and resampled.shape[2:].numel() <= _FEW_PIXELS
    is_parallel = {
        "bilinear2d": is_backward or (is_channels_last(source) and source.shape[1] >= 16),
        "bicubic2d": is_small and not is_backward,
    }.get(mode)
    taps = _MODES[mode] ** (source.dim() - 2)
    yield _spread(call, resampled.numel() * taps, 0 if is_parallel else source.shape[:2].numel())


@rule(*(f"grid_sampler_{axes}d{way}" for axes in (2, 3) for way in ("", "_backward")))
def _sampling(call: Call) -> Iterator[Kernel]:
    """A thread takes one position of an image through its channels."""
    source, grid = call.given["input"], call.given["grid"]
    taps = (2, 1, 4)[call.given["interpolation_mode"]] ** grid.shape[-1]
    yield _spread(call, grid.shape[:-1].numel() * source.shape[1] * taps, source.shape[1])


def _spread(call: Call, taps: int, loads: int) -> Kernel:
    """Neighbours share an index, but for a gradient each is added on its own, atomically."""
    return _window(call, taps if "grad_output" in call.given else taps / 2, loads)


@rule(*(f"upsample_nearest{axes}d{way}" for axes in (1, 2, 3) for way in ("", "_backward")))
@rule("im2col", "col2im")
def _picking(call: Call) -> Iterator[Kernel]:
    yield _window(call, call.outputs[0].numel())


for _way in ("", "_backward"):
    RULES.update({f"upsample_{mode}{_way}": partial(_interpolating, mode) for mode in _MODES})
    for _axes in (2, 3):
        RULES[f"max_pool{_axes}d_with_indices{_way}"] = partial(_pooling, "max", _axes)
        RULES[f"avg_pool{_axes}d{_way}"] = partial(_pooling, "avg", _axes)
        RULES[f"adaptive_max_pool{_axes}d{_way}"] = partial(_adaptive, "max")
        RULES[f"_adaptive_avg_pool{_axes}d{_way}"] = partial(_adaptive, "avg")
