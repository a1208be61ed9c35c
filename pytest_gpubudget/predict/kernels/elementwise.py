"""Operators that work element by element, and losses."""

from operator import itemgetter

import torch
from torch import Tensor

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.predict.kernels.plan import (
    Given,
    Plan,
    Results,
    copies,
    copying,
    largest,
    only_if,
    rule,
    size,
    steady,
    wide,
)
from pytest_gpubudget.predict.kernels.reducing import over_everything, staging


@rule("native_dropout")
@steady
def _dropout(given: Given, results: Results, card: Card) -> Plan:
    return Plan(last_result_first=True)


@rule("log_sigmoid_forward")
def _log_sigmoid(given: Given, results: Results, card: Card) -> Plan:
    return Plan(sizes={1: 0})


@rule("bernoulli")
def _bernoulli(given: Given, results: Results, card: Card) -> Plan:
    """Probabilities are read as float32."""
    chances = given.get("p", given["self"])
    if isinstance(chances, Tensor) and chances.element_size() < 4:
        return Plan(after=[4 * chances.numel()])
    return Plan()


@rule("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor")
@steady
def _normal(given: Given, results: Results, card: Card) -> Plan:
    """Deviations in a tensor are checked by their minimum. A single one gets a buffer."""
    if not isinstance(deviations := given["std"], Tensor):
        return Plan(after=[size(results[0])])
    each = deviations.element_size()
    return Plan(after=largest([each, *over_everything(deviations, each, card)], [each, 1]))


@rule("mse_loss", "smooth_l1_loss", "binary_cross_entropy", "huber_loss")
@steady
def _loss(given: Given, results: Results, card: Card) -> Plan:
    """The scalar is written over the element-wise losses, and so keeps their buffer."""
    if not given["reduction"]:
        return Plan()
    shape = torch.broadcast_shapes(given["self"].shape, given["target"].shape)
    each = torch.empty(shape, dtype=results[0].dtype, device="meta")
    summing = staging(each, None, wide(each), card)
    if "delta" in given:  # huber_loss reduces into a tensor of its own.
        return Plan(before=[size(each)], after=summing)
    second = each.element_size() if "weight" in given else size(each)
    return Plan(sizes={0: max(size(each), each.element_size())}, after=[second, *summing])


rule("nll_loss_forward")(copying("self", "target", "weight"))
rule("nll_loss_backward")(copying("self", "target", "weight", "grad_output"))
# Of pixels, only the kernels that reduce need contiguous arguments.
rule("nll_loss2d_forward")(only_if(itemgetter("reduction"), copying("self", "target", "weight")))
rule("nll_loss2d_backward")(only_if(itemgetter("reduction"), copying("target", "weight")))


@rule("multi_margin_loss", "multilabel_margin_loss_forward")
def _margin(given: Given, results: Results, card: Card) -> Plan:
    """A loss for each sample, which are then summed."""
    source = given["self"]
    is_summed = given["reduction"] and source.dim() == 2
    losses = [len(source) * source.element_size()] if is_summed else []
    return Plan(after=[*copies(source, given["target"], given.get("weight")), *losses])


rule("multi_margin_loss_backward")(copying("self", "grad_output", "target", "weight"))
rule("multilabel_margin_loss_backward")(copying("self", "grad_output", "target"))
