"""How the host computes what the CPU has no kernel for, or only a slow one.

The prediction sees the operator and its results, and none of the temporaries that are made here.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pytest_gpubudget.predict.device import presence
from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.internals import TorchDispatchMode
from pytest_gpubudget.tracking.modes import pushed
from pytest_gpubudget.tracking.operators import are_ordinary, tensors_in

_HALVES = (torch.float16, torch.bfloat16)
#: In 16 bits, these are tens of times slower on a CPU that lacks the instructions.
_HEAVY = {
    *("mm", "addmm", "_addmm_activation", "bmm", "baddbmm", "addbmm", "mv", "addmv"),
    *("convolution", "convolution_backward", "_grouped_mm"),
}
#: Only CUDA has these in 16 bits.
_MISSING = {
    *("avg_pool3d", "avg_pool3d_backward", "multi_margin_loss", "multi_margin_loss_backward"),
    *("_upsample_bilinear2d_aa", "_upsample_bilinear2d_aa_backward", "round.decimals"),
    *("_upsample_bicubic2d_aa", "_upsample_bicubic2d_aa_backward", "polygamma"),
    *("multilabel_margin_loss_forward", "multilabel_margin_loss_backward"),
    *("_standard_gamma", "_standard_gamma_grad", "_sample_dirichlet", "_dirichlet_grad"),
    "binomial",
}


def widening(func: Any, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """What to run in place of an operator, to get what CUDA would. `kernel` runs it as it is."""
    name = func.name().removeprefix("aten::")
    if name in _HEAVY:
        return partial(_if_it_computes, kernel)
    if name in _MISSING:
        return partial(_in_float32, func)
    if name.removesuffix("_out") in ("mm.dtype", "bmm.dtype", "addmm.dtype", "baddbmm.dtype"):
        return partial(_product_in, func.overloadpacket.default)
    if name.startswith("_scaled_dot_product_flash_attention_for_cpu"):
        return partial(_attention, func)
    if name == "histc":
        return partial(_histogram, func)
    if name in ("native_group_norm", "native_group_norm_backward", "max_unpool2d", "roll"):
        return partial(on_copies, func)
    if name in ("_softmax", "_log_softmax"):
        return partial(_softmax, func)
    if name in ("_softmax_backward_data", "_log_softmax_backward_data"):
        return partial(_softmax_backward, func)
    return kernel


_KERNELS: dict[int, tuple[Any, Callable[..., Any]]] = {}
_HISTOGRAMS = {torch.histc, Tensor.histc}
_BACKWARD = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}


def kernel_for(func: Any) -> Callable[..., Any]:
    if id(func) not in _KERNELS:  # An operator's own hash is slow. The entry keeps its id taken.
        _KERNELS[id(func)] = func, widening(func, func)
    return _KERNELS[id(func)][1]


class _Widening(TorchDispatchMode):
    supports_higher_order_operators = True
    #: If so, the backward pass needs it too.
    was_needed = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kernel = kernel_for(func)
        if kernel is not func:
            self.was_needed |= any(tensor.dtype in _HALVES for tensor in tensors_in(args))
        return kernel(*args, **kwargs or {})


class Widener:
    """Computes 16-bit calls in float32 while no operator is followed, as in timed steps."""

    def __init__(self) -> None:
        self._mode = _Widening()  # type: ignore[no-untyped-call]

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_narrow = internals.is_any_autocast_enabled() or (
            self._mode.was_needed and func in _BACKWARD
        )
        if not is_narrow and args and type(args[0]) is Tensor:
            with internals.DisableTorchFunction():
                is_narrow = args[0].dtype in _HALVES
        is_narrow = is_narrow and presence.is_shown() and not internals.len_torch_dispatch_stack()
        if not (is_narrow or func in _HISTOGRAMS):
            return func(*args, **kwargs)
        with pushed(self._mode):
            return func(*args, **kwargs)


def on_copies(kernel: Callable[..., Any], *args: Any) -> Any:
    """So that the results are contiguous, where CUDA's are and the CPU's follow the input."""
    return kernel(*(arg.contiguous() if isinstance(arg, Tensor) else arg for arg in args))


def _if_it_computes(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Another dispatch mode would see the conversions, and that of `fake=True` computes nothing."""
    if args[0].dtype not in _HALVES or internals.len_torch_dispatch_stack():
        return func(*args, **kwargs)
    return _in_float32(func, *args, **kwargs)


def _in_float32(func: Any, *args: Any, **kwargs: Any) -> Any:
    tensors = [arg for arg in args if isinstance(arg, Tensor) and arg.is_floating_point()]
    dtype = tensors[0].dtype if tensors else torch.float32
    is_uniform = all(tensor.dtype is dtype and tensor.is_cpu for tensor in tensors)
    if dtype not in _HALVES or not is_uniform or not are_ordinary(tensors):
        return func(*args, **kwargs)
    result = func(*(converted(arg, torch.float32) for arg in args), **kwargs)
    if isinstance(result, Tensor):
        return result.to(dtype)
    return tuple(converted(part, dtype) for part in result)


def converted(value: Any, dtype: torch.dtype) -> Any:
    return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value


def _attention(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Its statistics, which have three dimensions, are float32 in any case."""
    if (dtype := args[0].dtype) not in _HALVES or internals.len_torch_dispatch_stack():
        return func(*args, **kwargs)
    kwargs = {name: converted(value, torch.float32) for name, value in kwargs.items()}
    results = func(*(converted(arg, torch.float32) for arg in args), **kwargs)
    return tuple(part.to(dtype) if part.dim() == 4 else part for part in results)


def _product_in(product: Any, *args: Any, out: Tensor | None = None, **kwargs: Any) -> Any:
    """Only CUDA's products take the result's dtype, which is their last argument."""
    result = product(*(operand.float() for operand in args[:-1]), **kwargs).to(args[-1])
    if out is None:
        return result
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def _histogram(func: Any, source: Tensor, *args: Any) -> Any:
    """Only CUDA's counts whole numbers, as a mixture of experts does with its choices."""
    if source.is_floating_point():
        return func(source, *args)
    return func(source.double(), *args).to(source.dtype)


def _softmax(func: Any, source: Tensor, dim: int, widens: bool) -> Any:
    """Only on CUDA can it change the dtype."""
    return func(source.float() if widens else source, dim, False)


def _softmax_backward(func: Any, above: Tensor, output: Tensor, dim: int, dtype: Any) -> Any:
    return func(above, output, dim, output.dtype).to(dtype)
