"""Derivatives that torch works out in another way under a dispatch mode, such as the prediction's.

Those that only give up working in place are known to `works_in_place`.
"""

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.predict.kernels.plan import Given, Plan, Results, Rule, rule
from pytest_gpubudget.tracking.operators import derivative

_SHARING_AMONG_TIES = ("MaxBackward1", "MinBackward1", "MedianBackward0", "ForeachMaxBackward")
#: For an operator: the derivatives that use it only on their other way, by the start of their name.
_TELLTALES = {
    "add.Scalar": ("BinaryCrossEntropyWithLogits",),
    "neg": ("BinaryCrossEntropyWithLogits",),
    "cumprod": ("Prod", "Cumprod"),
    "where": ("MaskedFillBackward1",),
}


def differing(operator: str) -> str | None:
    """The running derivative, if this operator shows that it takes another way than on a GPU."""
    name = derivative()
    return name if name and name.startswith(_TELLTALES[operator]) else None


def _naming(operator: str) -> Rule:
    return lambda *_: Plan(not_derived=differing(operator))


for _operator in ("add.Scalar", "neg", "where"):
    rule(_operator)(_naming(_operator))


@rule("logical_and")
def _logical_and(given: Given, results: Results, card: Card) -> Plan:
    """These do it in place, on a temporary that lives as long as the result."""
    return Plan(sizes={0: 0} if (derivative() or "").startswith(_SHARING_AMONG_TIES) else {})
