"""Convolutions, pooling, upsampling and padding: the copies that bring images into a layout."""

import torch

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.predict.kernels.cudnn import has_channels_last, misplaced, workspace
from pytest_gpubudget.predict.kernels.plan import (
    Given,
    Plan,
    Results,
    Rule,
    copies,
    copying,
    only_if,
    rule,
    size,
)
from pytest_gpubudget.tracking.internals import RELEASE

CONVOLUTIONS = "cuDNN convolution workspaces"


@rule("convolution", "_convolution", "convolution_backward")
def _convolution(given: Given, results: Results, card: Card) -> Plan:
    """cuDNN takes channels first or last."""
    is_last = has_channels_last(given)
    others = list(map(size, misplaced(given, is_last)))
    needed = workspace(given, results, card, is_last)
    return Plan(before=others, cudnn_workspace=needed, not_derived=CONVOLUTIONS)


@rule("im2col", "col2im")
def _columns(given: Given, results: Results, card: Card) -> Plan:
    """The result begins as large as the input, and is then resized, which never shrinks it."""
    source = given["self"]
    first = [size(source)] if size(results[0]) > size(source) else []
    return Plan(before=[*first, *copies(source)], sizes={0: max(size(source), size(results[0]))})


def _either_layout(deciding: str, *arguments: str) -> Rule:
    """For a kernel that takes channels first or last, as one argument suggests."""
    return lambda given, *_: Plan(
        after=copies(*(given[name] for name in arguments), like=given[deciding])
    )


def _channels_first(*arguments: str) -> Rule:
    """For a kernel that works on contiguous copies of its results too."""
    return lambda given, results, _: Plan(
        after=copies(*results, *(given[name] for name in arguments))
    )


def _is_a_batch(given: Given) -> bool:
    """Adaptive pooling reads an input without a batch axis where it lies."""
    return bool(given["self"].dim() == len(given["output_size"]) + 2)


def _resampling(argument: str) -> Rule:
    """Its kernel for channels last needs four of them, which a colour image lacks."""
    wide, narrow = _either_layout(argument, argument), _channels_first(argument)

    def plan(given: Given, results: Results, card: Card) -> Plan:
        if (image := given[argument]).shape == results[0].shape:
            return Plan()
        return (wide if image.shape[1] >= 4 else narrow)(given, results, card)

    return plan


@rule("max_pool3d_with_indices")
def _max_of_volumes(given: Given, results: Results, card: Card) -> Plan:
    is_replaced = RELEASE >= (2, 13) and torch.are_deterministic_algorithms_enabled()
    named = "deterministic max_pool3d" if is_replaced else None
    return Plan(after=copies(given["self"], like=given["self"]), not_derived=named)


rule("max_pool2d_with_indices", "avg_pool2d")(_either_layout("self", "self"))
rule("max_pool2d_with_indices_backward", "avg_pool2d_backward")(
    _either_layout("self", "self", "grad_output")
)
rule("max_pool3d_with_indices_backward", "_adaptive_avg_pool2d_backward")(
    _either_layout("self", "grad_output")
)

rule("_adaptive_avg_pool2d")(only_if(_is_a_batch, _either_layout("self", "self")))
rule("adaptive_max_pool2d")(only_if(_is_a_batch, _channels_first("self")))
rule("_adaptive_avg_pool3d", "adaptive_max_pool3d")(only_if(_is_a_batch, copying("self")))

rule("upsample_nearest2d", "_upsample_nearest_exact2d")(_resampling("self"))
rule(
    *("upsample_nearest2d_backward", "_upsample_nearest_exact2d_backward"),
    "upsample_bilinear2d_backward",
)(_resampling("grad_output"))

rule("upsample_nearest3d", "_upsample_nearest_exact3d")(_channels_first("self"))
rule("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa")(_channels_first("self"))
rule("adaptive_max_pool2d_backward")(_channels_first("grad_output", "indices"))
rule("upsample_trilinear3d_backward")(_channels_first("grad_output"))

rule("avg_pool3d", "upsample_nearest1d", "_upsample_nearest_exact1d")(copying("self"))
rule("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")(copying("self"))
rule("max_unpool2d", "max_unpool3d")(copying("self", "indices"))
rule(
    *("avg_pool3d_backward", "_adaptive_avg_pool3d_backward", "adaptive_max_pool3d_backward"),
    *("upsample_nearest1d_backward", "_upsample_nearest_exact1d_backward"),
    *("upsample_nearest3d_backward", "_upsample_nearest_exact3d_backward"),
    *("_upsample_bilinear2d_aa_backward", "_upsample_bicubic2d_aa_backward"),
    *("upsample_linear1d_backward", "upsample_bicubic2d_backward"),
    *("reflection_pad1d_backward", "reflection_pad2d_backward", "fractional_max_pool2d_backward"),
)(copying("grad_output"))
