"""Compiled flex attention, which takes as long as flash attention on the blocks of its mask."""

from collections.abc import Iterator, Sequence
from typing import Any

from pytest_gpubudget.predict.fake.storages import lacks_data
from pytest_gpubudget.predict.time import products
from pytest_gpubudget.predict.time.kernel import Call, Kernel, rule
from pytest_gpubudget.tracking.modes import unseen

#: A mask without data is taken to be causal.
_ASSUMED_SHARE = 0.5


def share_of(mask: Sequence[Any]) -> float:
    """Of the blocks of scores, those that are computed. `mask` is a `BlockMask` as a tuple."""
    partial, indices, full = [each for each in mask if type(each) is not int][:3]
    counts = [each for each in (partial, full) if each is not None]
    with unseen():
        if indices.shape[-2:] == (1, 1):
            return 1.0
        if any(map(lacks_data, counts)):
            return _ASSUMED_SHARE
        return float(sum(int(each.sum()) for each in counts) / indices.numel())


@rule("flex_attention", "flex_attention_backward", "_flex_attention", "_flex_attention_backward")
def _attend(call: Call) -> Iterator[Kernel]:
    query, key = call.inputs[:2]
    given = {"query": query, "key": key, "is_causal": False, "dropout_p": 0} | call.given
    return products.fused_attention("flash", call._replace(given=given), call.given["share"])
