"""Results that CUDA lays out otherwise than the CPU. That decides which later operators copy."""

import operator
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pytest_gpubudget.predict.kernels import cudnn, norms
from pytest_gpubudget.tracking.frames import AUTHORS
from pytest_gpubudget.tracking.operators import by_name

#: Takes the operator, its arguments and the CPU's results. Gives the first few as CUDA has them.
_Correction = Callable[[Any, Any, Sequence[Any]], list[Any]]


def _channels_first(func: Any, args: Any, results: Sequence[Any]) -> list[Any]:
    return [results[0].contiguous()]


def _convolution(func: Any, args: Any, results: Sequence[Any]) -> list[Any]:
    """The CPU has no transposed one for volumes with channels last."""
    if args[0].dim() < 5:
        return []
    layout = cudnn.layout_of(by_name(func, args, {}))
    return [each if each is None else each.contiguous(memory_format=layout) for each in results[:2]]


def _batch_norm(func: Any, args: Any, results: Sequence[Any]) -> list[Any]:
    """torch's own kernel keeps the order of the axes, as of a sequence that was transposed."""
    if args[0].stride() == results[0].stride() or norms.uses_cudnn(*args[:3]):
        return []
    return [torch.empty_like(args[0]).copy_(results[0])]


_CORRECTIONS: dict[str, _Correction] = {
    **{
        f"{kind}_pad{axes}d{way}": _channels_first
        for kind in ("reflection", "replication")
        for axes in (2, 3)
        for way in ("", "_backward")
    },
    **dict.fromkeys(("channel_shuffle", "pixel_shuffle", "pixel_unshuffle"), _channels_first),
    **dict.fromkeys(("convolution", "convolution_backward"), _convolution),
    "native_batch_norm": _batch_norm,
}


def corrected(
    func: Any, name: str, kernel: Callable[..., Any], on_device: Callable[[Sequence[Tensor]], bool]
) -> Callable[..., Any]:
    """The operator's kernel, with CUDA's layouts for tensors that are on the device."""
    if (correction := _CORRECTIONS.get(name)) is None:
        return kernel

    def run(*args: Any, **kwargs: Any) -> Any:
        result = kernel(*args, **kwargs)
        results = result if isinstance(result, tuple) else (result,)
        changed = [] if kwargs else correction(func, args, results)
        if all(map(operator.is_, changed, results)) or not on_device(args[:1]) or _is_traced():
            return result
        return (*changed, *results[len(changed) :]) if results is result else changed[0]

    return run


def _is_traced() -> bool:
    """A compiled or exported graph has views that rest on the CPU's layouts."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    return any(file.startswith("<eval_with_key>") or AUTHORS[file] == "inductor" for file in files)
