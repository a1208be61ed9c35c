"""Corrections to torch's meta kernels, so that results are laid out as they are with data.

A layout decides whether a later `contiguous` or `reshape` copies, and whether `view` works.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pytest_gpubudget.predict.kernels.cudnn import layout_of
from pytest_gpubudget.tracking.internals import suggest_memory_format
from pytest_gpubudget.tracking.operators import by_name

__tracebackhide__ = True

#: Takes the operator and its arguments by name, on the meta device, and gives its result there.
Correction = Callable[[Any, dict[str, Any]], Any]
_CORRECTIONS: dict[str, Correction] = {}
_PADDINGS = ("reflection", "replication")


def run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operator on the meta device."""
    if correction := _CORRECTIONS.get(func.name().removeprefix("aten::")):
        return correction(func, by_name(func, args, kwargs))
    return func(*args, **kwargs)


def is_corrected(func: Any) -> bool:
    return func.name().removeprefix("aten::") in _CORRECTIONS


def _corrects(*names: str) -> Callable[[Correction], Correction]:
    def register(correction: Correction) -> Correction:
        _CORRECTIONS.update(dict.fromkeys(names, correction))
        return correction

    return register


def _laid_out(result: Tensor, layout: torch.memory_format) -> Tensor:
    return torch.empty(result.shape, dtype=result.dtype, device="meta", memory_format=layout)


@_corrects("convolution", "_convolution")
def _convolution(func: Any, given: dict[str, Any]) -> Tensor:
    return _laid_out(func(*given.values()), layout_of(given))


@_corrects("convolution_backward")
def _convolution_backward(func: Any, given: dict[str, Any]) -> Any:
    *images, bias = func(*given.values())
    layout = layout_of(given)
    return *(None if image is None else _laid_out(image, layout) for image in images), bias


@_corrects(
    *("channel_shuffle", "pixel_shuffle", "pixel_unshuffle"),
    *(f"{kind}_pad{n}d{way}" for kind in _PADDINGS for n in (2, 3) for way in ("", "_backward")),
)
def _like_its_image(func: Any, given: dict[str, Any]) -> Tensor:
    return _laid_out(func(*given.values()), suggest_memory_format(given["self"]))


@_corrects("native_layer_norm_backward")
def _layer_norm_backward(func: Any, given: dict[str, Any]) -> Any:
    return tuple(_contiguous(each) for each in func(*given.values()))


@_corrects(
    *("glu_backward", "fractional_max_pool3d_backward"),
    *("multi_margin_loss_backward", "multilabel_margin_loss_backward"),
    *("_ctc_loss_backward", "_ctc_loss_backward.Tensor"),
)
def _gradient(func: Any, given: dict[str, Any]) -> Any:
    """Its input comes after the gradient from above. Most of these have no meta kernel."""
    return _contiguous(list(given.values())[1])


@_corrects("rrelu_with_noise", "_standard_gamma", "_sample_dirichlet", "binomial")
@_corrects("_standard_gamma_grad", "_dirichlet_grad")
def _drawn(func: Any, given: dict[str, Any]) -> Any:
    return _contiguous(next(iter(given.values())))


@_corrects("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
@_corrects(*(f"fake_quantize_per_{each}_affine_cachemask" for each in ("tensor", "channel")))
def _rounded(func: Any, given: dict[str, Any]) -> Any:
    """With a mask of the elements that were in range."""
    return torch.empty_like(given["self"]), torch.empty_like(given["self"], dtype=torch.bool)


@_corrects(
    *(
        f"_fake_quantize_learnable_per_{each}_affine{way}"
        for each in ("tensor", "channel")
        for way in ("", "_backward")
    )
)
def _rounded_by_learnt_steps(func: Any, given: dict[str, Any]) -> Any:
    like = tuple(torch.empty_like(given[name]) for name in ("self", "scale", "zero_point"))
    return like if "grad" in given else like[0]


def _contiguous(result: Tensor | None) -> Tensor | None:
    return None if result is None else _laid_out(result, torch.contiguous_format)


@_corrects("bitsandbytes::int8_vectorwise_quant", "bitsandbytes::int8_double_quant")
def _without_outliers(func: Any, given: dict[str, Any]) -> Any:
    """Their columns are few, and only the values would tell which."""
    source = given["A"]
    rows, columns = source.shape[:-1].numel(), source.shape[-1]
    scales = [source.new_empty(count, dtype=torch.float32) for count in (rows, columns)]
    ways = 2 if "double" in func.name() else 1
    quantized = [source.new_empty(source.shape, dtype=torch.int8) for _ in range(ways)]
    outliers = source.new_empty(0, dtype=torch.int64) if given["threshold"] else None
    return *quantized, *scales[:ways], outliers


@_corrects("_grouped_mm")
def _grouped_product(func: Any, given: dict[str, Any]) -> Tensor:
    """The meta kernel takes only 16 bits. Each row of the result is padded to 16 bytes."""
    left, right, offsets = given["self"], given["mat2"], given["offs"]
    if left.dtype != right.dtype or (offsets is None) != (left.dim() == right.dim() == 3):
        return func(**given)  # type: ignore[no-any-return]  # It says what is wrong.
    rows, columns = left.shape[-2], right.shape[-1]
    groups = offsets.shape if left.dim() == 2 else left.shape[:1]
    size = (*groups, rows) if left.dim() == right.dim() else (rows,)
    dtype = given["out_dtype"] or left.dtype
    padded = columns + -columns % (16 // dtype.itemsize)
    return torch.empty(*size, padded, dtype=dtype, device="meta")[..., :columns]
