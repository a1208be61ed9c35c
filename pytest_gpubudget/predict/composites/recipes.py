"""Operators that torch puts together from other parts on CUDA than on the CPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.predict.composites import (
    attention,
    cells,
    higher_order,
    inference,
    quantized,
    rnn_layers,
)
from pytest_gpubudget.predict.device import dtensors
from pytest_gpubudget.predict.host import on_copies
from pytest_gpubudget.predict.kernels import indexing, norms
from pytest_gpubudget.system.patching import patched
from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.internals import RELEASE, suggest_memory_format
from pytest_gpubudget.tracking.operators import (
    are_ordinary,
    by_name,
    find,
    in_parts,
    overriding,
    tensors_in,
)

#: Takes the card and the arguments by name. None leaves the operator to torch.
Recipe = Callable[[Card, dict[str, Any]], Any]

#: The same code on every device, with temporaries that a dispatch mode would not see.
_OPAQUE = (
    *("_safe_softmax", "logsumexp", "binary_cross_entropy_with_logits", "soft_margin_loss"),
    *("_euclidean_dist", "_trilinear", "dist", "logsumexp.out", "isinf"),
    *("soft_margin_loss.out", "soft_margin_loss_backward", "soft_margin_loss_backward.grad_input"),
    *("_unsafe_masked_index", "_unsafe_masked_index_put_accumulate"),
)
_EXPLICIT = (
    internals.DispatchKey.CompositeExplicitAutograd,
    internals.DispatchKey.CompositeExplicitAutogradNonFunctional,
)
#: These have a kernel for each device, made of other operators. They have no derivative.
_FUSED: dict[str, Recipe] = {
    "_native_multi_head_attention": inference.multi_head_attention,
    "_transformer_encoder_layer_fwd": inference.encoder_layer,
}


def _dropout(card: Card, given: dict[str, Any]) -> Tensor | None:
    """The mask is kept as booleans."""
    if not (given["train"] and 0 < given["p"] < 1 and given["input"].numel()):
        return None
    return torch.native_dropout(given["input"], given["p"], True)[0]


def _attention(card: Card, given: dict[str, Any]) -> Tensor | None:
    parts = ("query", "key", "value")
    if RELEASE >= (2, 14) and all(given[name].dim() == 3 for name in parts):
        batch = _attention(card, given | {name: given[name][None] for name in parts})
        return None if batch is None else batch.squeeze(0)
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
    has_channels_last = suggest_memory_format(source) is not torch.contiguous_format
    if not is_fused or has_channels_last or list(source.shape[-len(shape) :]) != shape:
        return None
    result: Tensor = _RmsNorm.apply(source, weight, shape, given["eps"])  # type: ignore[no-untyped-call]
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
            backward = internals.fused_rms_norm_backward
            scale = _scaled(source, ctx.shape, None, ctx.eps)[1]
        return *backward(above, source, ctx.shape, scale, weight, wanted), None, None


def _scaled(source: Tensor, shape: Any, weight: Tensor | None, eps: Any) -> tuple[Tensor, Tensor]:
    """The result of RMSNorm, and the scale of each row, which is never in 16 bits."""
    wide = source.to(torch.promote_types(source.dtype, torch.float32))
    squares = wide.square().mean(list(range(-len(shape), 0)), keepdim=True)
    scale = (squares + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (wide * scale if weight is None else wide * scale * weight).to(source.dtype), scale


@cache
def _define_rms_norm() -> torch.library.Library:
    """Twins of CUDA's operators. A CPU kernel for those would change runs that predict nothing."""
    library = torch.library.Library("gpubudget", "FRAGMENT")
    backward = internals.fused_rms_norm_backward
    for name, kernel in (("_fused_rms_norm", _scaled), ("_fused_rms_norm_backward", backward)):
        library.define(str(internals.schema_of(find(name))).removeprefix("aten::"))
        library.impl(name, partial(on_copies, kernel), "CompositeExplicitAutograd")
    return library


def _group_norm(card: Card, given: dict[str, Any]) -> Any:
    """Only the CPU takes channels last. Before 2.14, the copy is what backward keeps."""
    if RELEASE >= (2, 14) or given["input"].is_contiguous():
        return None
    return in_parts(find("group_norm"), **given | {"input": given["input"].contiguous()})


def _batch_norm(card: Card, given: dict[str, Any]) -> Any:
    """cuDNN is given a copy with channels first or last, which backward keeps."""
    source = given["input"]
    if not norms.uses_cudnn(source, given["weight"], given["bias"]):
        return None
    dense = source.contiguous(memory_format=suggest_memory_format(source))
    return in_parts(find("batch_norm"), **given | {"input": dense})


def _softmax(name: str, card: Card, given: dict[str, Any]) -> Tensor | None:
    """From float16 to float32, no converted copy is made."""
    if given["self"].dtype is not torch.float16 or given["dtype"] is not torch.float32:
        return None
    result: Tensor = find(name)(given["self"], given["dim"], True)
    return result


def _one_hot(card: Card, given: dict[str, Any]) -> Tensor | None:
    """The values are not read, and nothing is compared."""
    source, classes = given["self"], given["num_classes"]
    if classes < 1 or source.dtype is not torch.int64:
        return None
    result: Tensor = source.new_zeros(*source.shape, classes).scatter_(-1, source[..., None], 1)
    return result


def _interpolate(card: Card, given: dict[str, Any]) -> Any:
    """The kernel's gradient is not deterministic, so torch then works by indexing."""
    if not torch.are_deterministic_algorithms_enabled():
        return None
    return internals.upsample_linear_vec(*given.values())


def _pad(card: Card, given: dict[str, Any]) -> Any:
    """Likewise."""
    if given["mode"] != "replicate" or not torch.are_deterministic_algorithms_enabled():
        return None
    return internals.replication_pad(given["self"], given["pad"])


RECIPES: dict[str, Recipe] = {
    "dropout": _dropout,
    "scaled_dot_product_attention": _attention,
    "linear": _linear,
    "softmax.int": partial(_softmax, "_softmax"),
    "log_softmax.int": partial(_softmax, "_log_softmax"),
    "one_hot": _one_hot,
    "group_norm": _group_norm,
    "batch_norm": _batch_norm,
    "pad": _pad,
    "upsample_bilinear2d.vec": _interpolate,
    **({"upsample_trilinear3d.vec": _interpolate} if RELEASE >= (2, 9) else {}),
    "lstm_cell": partial(cells.cell, "lstm"),
    "gru_cell": partial(cells.cell, "gru"),
    **{name: partial(rnn_layers.layers, name) for name in rnn_layers.OVERLOADS},
}


class Composites:
    """Runs composite operators as CUDA does, where `on_device` says that they would run there."""

    def __init__(self, card: Card, on_device: Callable[[list[Tensor]], bool]) -> None:
        self._card = card
        self._on_device = on_device
        recipes = dict(RECIPES)
        if RELEASE >= (2, 9):
            _define_rms_norm()
            recipes["rms_norm"] = _rms_norm
        self._kernels = {
            find(name): partial(self._run, find(name), recipe) for name, recipe in recipes.items()
        }
        self._parts = {id(func): kernel for func, kernel in self._kernels.items()} | {
            id(func): partial(internals.op_dk_of(func), key)
            for func in filter(None, map(find, _OPAQUE))
            for key in _EXPLICIT
            if internals.dispatch_has_kernel_for_dispatch_key(func.name(), key)
        }
        for name, recipe in _FUSED.items():
            self._parts[id(find(name))] = partial(self._follow, find(name), recipe)

    def parts_of(self, func: Any) -> Callable[..., Any] | None:
        """How to take apart an operator that reached the dispatch mode whole."""
        if isinstance(func, internals.HigherOrderOperator):
            return higher_order.parts_of(func)
        if isinstance(func, internals.OpOverload) and (parts := quantized.PARTS.get(func.name())):
            return lambda *args, **kwargs: parts(by_name(func, args, kwargs))
        if isinstance(func, internals.OpOverload) and func.namespace == "torch_attn":
            return partial(internals.op_dk_of(func), _EXPLICIT[0])  # varlen_attn, in Python.
        return self._parts.get(id(func))

    def _follow(self, func: Any, recipe: Recipe, *args: Any, **kwargs: Any) -> Any:
        return recipe(self._card, by_name(func, args, kwargs))

    def _run(self, func: Any, recipe: Recipe, *args: Any, **kwargs: Any) -> Any:
        is_plain = are_ordinary(args) or dtensors.can_take_cudas_parts(func, args)
        is_plain = is_plain and not internals.are_functorch_transforms_active()
        if is_plain and self._on_device(tensors_in(args)):
            result = recipe(self._card, by_name(func, args, kwargs))
            if result is not None:
                return result
        return in_parts(func, *args, **kwargs)

    @contextmanager
    def installed(self) -> Iterator[None]:
        devices = [*internals.find("get_foreach_kernels_supported_devices")(), "cpu"]
        kernels = {func: torch.compiler.disable(kernel) for func, kernel in self._kernels.items()}
        with (
            overriding("AutogradCPU", kernels),
            internals.replaced("get_foreach_kernels_supported_devices", lambda: devices),
            patched(indexing, "is_on_device", self._on_device),
            inference.taking_the_fused_path(),
        ):
            yield
