"""Operators that work element by element."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pytest_gpubudget.cards import Card
from pytest_gpubudget.predict.kernels.plan import Given, Plan, rule


@rule("native_dropout")
def _dropout(given: Given, results: Sequence[Any], card: Card) -> Plan:
    return Plan(last_result_first=True)


@rule("log_sigmoid_forward")
def _log_sigmoid(given: Given, results: Sequence[Any], card: Card) -> Plan:
    return Plan(sizes={1: 0})


@rule("bernoulli")
def _bernoulli(given: Given, results: Sequence[Any], card: Card) -> Plan:
    """Probabilities are read as float32."""
    chances = given.get("p", given["self"])
    if isinstance(chances, Tensor) and chances.element_size() < 4:
        return Plan(after=[4 * chances.numel()])
    return Plan()


@rule("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor")
def _normal(given: Given, results: Sequence[Any], card: Card) -> Plan:
    """The forms that initialise weights, with two numbers, have no scratch."""
    return Plan(not_derived="torch.normal of tensors")
