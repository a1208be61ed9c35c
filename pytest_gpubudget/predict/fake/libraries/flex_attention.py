"""flex_attention with its backward pass, which the CPU lacks.

Compiled, it is one kernel that keeps its result and a statistic for each row. Otherwise it
writes out all of the scores, as torch warns.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pytest_gpubudget.predict.fake.compiling import stands_in_for_compiled_code
from pytest_gpubudget.predict.fake.reading.readers import name
from pytest_gpubudget.predict.fake.storages import Storages
from pytest_gpubudget.predict.time.flex import share_of
from pytest_gpubudget.system.patching import added, patched
from pytest_gpubudget.tracking import internals

__tracebackhide__ = True

_UNFUSED = "flex_attention without torch.compile"


@contextmanager
def as_on_cuda(module: Any) -> Iterator[None]:
    create_mask, convert = module.create_mask, internals.find("convert_mask_to_block_mask")
    real_attend = internals.find("flex_attention_hop")

    def attend(*args: Any) -> Any:
        return (real_attend if Storages.current is None else _attend)(*args)

    def create_unwritten(mod: Any, *args: Any, **kwargs: Any) -> Any:
        """Compiled, `create_block_mask` never writes out the whole mask."""
        is_for_blocks = sys._getframe(1).f_code.co_name == "create_block_mask"
        if not (is_for_blocks and stands_in_for_compiled_code()):
            return create_mask(mod, *args, **kwargs)
        return torch.ones((), dtype=torch.bool, device=args[4]).expand(args[:4])

    def convert_unwritten(mask: Tensor, *args: Any, **kwargs: Any) -> Any:
        if any(mask.stride()) or "Q_BLOCK_SIZE" not in kwargs:
            return convert(mask, *args, **kwargs)
        grains = kwargs["Q_BLOCK_SIZE"], kwargs["KV_BLOCK_SIZE"]
        blocks = [-(-size // grain) for size, grain in zip(mask.shape[2:], grains, strict=True)]
        partial, full = (mask.new_zeros(*mask.shape[:2], *blocks, dtype=torch.int8) for _ in "pf")
        if Storages.current is not None:
            with internals.DisableTorchFunction():
                Storages.current.forget(partial, full)
        return partial, full if kwargs.get("separate_full_blocks") else None

    with (
        added(*internals.place("validate_device"), lambda *_: None),
        internals.replaced("flex_attention_hop", attend),
        internals.replaced("convert_mask_to_block_mask", convert_unwritten),
        patched(module, "create_mask", create_unwritten),
    ):
        yield


def _attend(query: Tensor, key: Tensor, value: Tensor, score_mod: Any, *rest: Any) -> Any:
    # It always compiles itself, but only to capture its functions. So look above that.
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_name != "flex_attention":
        frame = frame.f_back
    is_fused = stands_in_for_compiled_code(frame)
    # Through one score, a gradient reaches whatever `score_mod` adds, such as a learned bias.
    zero = query.new_zeros((), dtype=torch.int32)
    score = score_mod(query.new_zeros(()), zero, zero, zero, zero)
    function: Any = _Fused if is_fused else _Unfused
    results = function.apply(query, key, value, score, (score_mod, *rest))
    return results[:2] if internals.RELEASE < (2, 9) else results


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, score: Any, rest: Any) -> Any:
        _define_operators()
        ctx.share = share = share_of(rest[1])
        result, statistics, highest = torch.ops.gpubudget.flex_attention(query, key, value, share)
        ctx.save_for_backward(query, key, value, result, statistics)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(highest)
        return result, statistics, highest

    @staticmethod
    def backward(ctx: Any, above: Tensor | None, *_: Any) -> Any:
        backward = torch.ops.gpubudget.flex_attention_backward
        *gradients, delta = backward(*ctx.saved_tensors, above, ctx.share)
        return *gradients, delta[0, 0, 0] if ctx.needs_input_grad[3] else None, None


class _Unfused(torch.autograd.Function):
    """The backward pass computes the scores again."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, score: Any, rest: Any) -> Any:
        name(_UNFUSED)
        results = internals.math_attention(query, key, value, *rest)
        ctx.save_for_backward(query, key, value, *results[:2])
        ctx.mark_non_differentiable(*results[2:])
        ctx.rest = rest
        return results

    @staticmethod
    def backward(ctx: Any, above: Tensor, of_sums: Tensor, *_: Any) -> Any:
        score_mod, *rest = ctx.rest

        def joint(score: Tensor, *others: Tensor) -> list[Tensor | None]:
            """A score's gradient comes last, and is as large after `score_mod` as before."""
            return [others[4], None, None, None, None]

        with torch.no_grad():
            backward = internals.sdpa_dense_backward
            *gradients, _none = backward(
                *ctx.saved_tensors, above, of_sums, score_mod, joint, *rest[:3], (), ()
            )
        return *gradients, above.sum() if ctx.needs_input_grad[3] else None, None


@cache
def _define_operators() -> torch.library.Library:
    """They have shapes and no kernel, so their results have no data."""
    library = torch.library.Library("gpubudget", "FRAGMENT")
    parts = "Tensor query, Tensor key, Tensor value"
    library.define(f"flex_attention({parts}, float share) -> (Tensor, Tensor, Tensor)")
    library.define(
        f"flex_attention_backward({parts}, Tensor out, Tensor logsumexp, Tensor? grad_out,"
        " float share) -> (Tensor, Tensor, Tensor, Tensor)"
    )
    library.impl("flex_attention", _shapes, "Meta")
    library.impl("flex_attention_backward", _shapes_of_gradients, "Meta")
    return library


def _shapes(query: Tensor, key: Tensor, value: Tensor, _: float) -> tuple[Tensor, Tensor, Tensor]:
    """The result is laid out as the query is."""
    order = [*sorted(range(3), key=query.stride, reverse=True), 3]
    size = (*query.shape[:3], value.shape[3])
    result = torch.empty_permuted(size, order, dtype=query.dtype, device="meta")
    return result, _by_row(query), _by_row(query)


def _shapes_of_gradients(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    """The last is each row's product of the result and its gradient."""
    return *map(torch.empty_like, (query, key, value)), _by_row(query)


def _by_row(query: Tensor) -> Tensor:
    return query.new_empty(query.shape[:3], dtype=torch.float32)
