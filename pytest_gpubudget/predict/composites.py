"""Operators that torch puts together from other parts on CUDA than on the CPU."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from pytest_gpubudget.cards import Card
from pytest_gpubudget.patching import patched
from pytest_gpubudget.predict import attention
from pytest_gpubudget.predict.operators import (
    are_ordinary,
    by_name,
    find,
    in_parts,
    overriding,
    tensors_in,
)

#: Takes the card and the arguments by name. None leaves the operator to torch.
Recipe = Callable[[Card, dict[str, Any]], Tensor | None]

#: The same code on every device, with temporaries that a dispatch mode would not see.
_OPAQUE = (
    *("_safe_softmax", "logsumexp", "binary_cross_entropy_with_logits", "soft_margin_loss"),
    *("_euclidean_dist", "_trilinear", "dist"),
)


def _dropout(card: Card, given: dict[str, Any]) -> Tensor | None:
    """The mask is kept as booleans."""
    if not (given["train"] and 0 < given["p"] < 1 and given["input"].numel()):
        return None
    return torch.native_dropout(given["input"], given["p"], True)[0]


def _attention(card: Card, given: dict[str, Any]) -> Tensor | None:
    if backend := attention.choose(card, given):
        return attention.attend(backend, given)
    if not torch.backends.cuda.math_sdp_enabled() or given["query"].dim() != 4:
        return None
    mask, dtype = given.pop("attn_mask"), given["query"].dtype
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, 0.0, mask.new_full((), -torch.inf, dtype=dtype))
    result: Tensor = find("_scaled_dot_product_attention_math")(**given, attn_mask=mask)[0]
    return result


def _linear(card: Card, given: dict[str, Any]) -> Tensor | None:
    """The bias is added in place, which torch does not do under a dispatch mode."""
    source, bias = given["input"], given["bias"]
    if bias is None or bias.dim() != 1 or source.dim() == 2 or source.is_contiguous():
        return None
    return torch.matmul(source, given["weight"].t()).add_(bias)


def _rms_norm(card: Card, given: dict[str, Any]) -> Tensor | None:
    source, weight, shape = given["input"], given["weight"], given["normalized_shape"]
    is_fused = source.is_floating_point() and (weight is None or weight.dtype == source.dtype)
    if not is_fused or list(source.shape[-len(shape) :]) != shape:
        return None
    result: Tensor = _RmsNorm.apply(source.contiguous(), weight, shape, given["eps"])  # type: ignore[no-untyped-call]
    return result


class _RmsNorm(torch.autograd.Function):
    """Keeps only the input, the weight and one number a row."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, weight: Tensor | None, shape: Any, eps: Any) -> Any:
        result, scale = torch.ops.gpubudget._fused_rms_norm(source, shape, weight, eps)
        ctx.save_for_backward(source, weight, scale)
        ctx.shape, ctx.eps = shape, eps
        return result

    @staticmethod
    def backward(ctx: Any, above: Tensor) -> Any:
        source, weight, scale = ctx.saved_tensors
        wanted = list(ctx.needs_input_grad[:2])
        backward = torch.ops.gpubudget._fused_rms_norm_backward
        if torch.is_grad_enabled():  # For a second derivative, the scale has to follow the input.
            backward = _decomposition("_fused_rms_norm_backward")
            scale = _decomposition("_fused_rms_norm")(source, ctx.shape, None, ctx.eps)[1]
        return *backward(above, source, ctx.shape, scale, weight, wanted), None, None


def _decomposition(name: str) -> Any:
    return getattr(sys.modules["torch._decomp.decompositions"], name)


@cache
def _define_rms_norm() -> torch.library.Library:
    """Twins of CUDA's operators. A CPU kernel for those would change runs that predict nothing."""
    library = torch.library.Library("gpubudget", "DEF")
    for name in ("_fused_rms_norm", "_fused_rms_norm_backward"):
        library.define(str(find(name)._schema).removeprefix("aten::"))
        library.impl(name, _decomposition(name), "CompositeExplicitAutograd")
    return library


def _softmax(name: str, card: Card, given: dict[str, Any]) -> Tensor | None:
    """From float16 to float32, no converted copy is made."""
    if given["self"].dtype is not torch.float16 or given["dtype"] is not torch.float32:
        return None
    result: Tensor = find(name)(given["self"], given["dim"], True)
    return result


def widening(func: Any) -> Callable[..., Tensor] | None:
    """For the softmax operators that change the dtype on CUDA alone: the same on the CPU."""

    def forward(source: Tensor, dim: int, widens: bool) -> Any:
        return func(source.float() if widens else source, dim, False)

    def backward(above: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Any:
        return func(above, output, dim, output.dtype).to(dtype)

    name = func.name().removeprefix("aten::").replace("_log", "")
    return {"_softmax": forward, "_softmax_backward_data": backward}.get(name)  # type: ignore[return-value]


def _one_hot(card: Card, given: dict[str, Any]) -> Tensor | None:
    """The values are not read, and nothing is compared."""
    source, classes = given["self"], given["num_classes"]
    if classes < 1 or source.dtype is not torch.int64:
        return None
    result: Tensor = source.new_zeros(*source.shape, classes).scatter_(-1, source[..., None], 1)
    return result


_RECIPES: dict[str, Recipe] = {
    "dropout": _dropout,
    "scaled_dot_product_attention": _attention,
    "linear": _linear,
    "softmax.int": partial(_softmax, "_softmax"),
    "log_softmax.int": partial(_softmax, "_log_softmax"),
    "one_hot": _one_hot,
}


class Composites:
    """`on_device` says whether an operator with these arguments would run on the card."""

    def __init__(self, card: Card, on_device: Callable[[list[Tensor]], bool]) -> None:
        self._card = card
        self._on_device = on_device
        recipes = dict(_RECIPES)
        if hasattr(sys.modules.get("torch._decomp.decompositions"), "_fused_rms_norm"):
            _define_rms_norm()
            recipes["rms_norm"] = _rms_norm
        self._kernels = {
            find(name): partial(self._run, find(name), recipe) for name, recipe in recipes.items()
        }
        explicit = torch._C.DispatchKey.CompositeExplicitAutograd
        self._parts = {id(func): kernel for func, kernel in self._kernels.items()} | {
            id(func): partial(func._op_dk, explicit)
            for func in map(find, _OPAQUE)
            if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), explicit)
        }

    def parts_of(self, func: Any) -> Callable[..., Any] | None:
        """How to take apart an operator that reached the dispatch mode whole."""
        return self._parts.get(id(func))

    def _run(self, func: Any, recipe: Recipe, *args: Any, **kwargs: Any) -> Any:
        is_plain = are_ordinary(args) and not torch._C._are_functorch_transforms_active()
        if is_plain and self._on_device(tensors_in(args)):
            result = recipe(self._card, by_name(func, args, kwargs))
            if result is not None:
                return result
        return in_parts(func, *args, **kwargs)

    @contextmanager
    def installed(self) -> Iterator[None]:
        optimizers = sys.modules["torch.optim.optimizer"]
        devices = [*optimizers._get_foreach_kernels_supported_devices(), "cpu"]
        kernels = {func: torch.compiler.disable(kernel) for func, kernel in self._kernels.items()}
        with (
            overriding("AutogradCPU", kernels),
            patched(optimizers, "_get_foreach_kernels_supported_devices", lambda: devices),
        ):
            yield
