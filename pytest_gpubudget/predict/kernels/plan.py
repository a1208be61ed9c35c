"""How a rule describes a kernel's allocations, and what all rules share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.predict.kernels.cudnn import Workspace
from pytest_gpubudget.predict.kernels.reduction_buffer import Axis, merged
from pytest_gpubudget.tracking.internals import suggest_memory_format


class Plan(NamedTuple):
    """Scratch is in bytes, and is freed when the operator ends."""

    #: Scratch that is allocated before the results, and after them.
    before: Sequence[int] = ()
    after: Sequence[int] = ()
    #: The size of results, by position, where it is not the CPU's.
    sizes: Mapping[int, int] = {}
    last_result_first: bool = False
    uses_cublas: bool = False
    #: The name and the bytes of what a library allocates at its first use, and never frees.
    lasting: tuple[str, int] | None = None
    cudnn_workspace: Workspace | None = None
    #: What it allocates besides, which shapes do not tell.
    not_derived: str | None = None


NO_PLAN = Plan()
#: An operator's arguments, by name.
Given = dict[str, Any]
Results = Sequence[Any]
#: Takes the arguments, the results, and the card.
Rule = Callable[[Given, Results, Card], Plan]

#: By the operator's name, which stands for its in-place form too; or by name and overload.
RULES: dict[str, Rule] = {}

#: The rules that read nothing but shapes, strides, dtypes and options, whose plans are remembered.
STEADY: set[Rule] = set()


def steady(function: Rule) -> Rule:
    STEADY.add(function)
    return function


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def copying(*arguments: str) -> Rule:
    """For a kernel that needs these arguments contiguous."""
    return steady(lambda given, *_: Plan(after=copies(*(given[name] for name in arguments))))


def only_if(applies: Callable[[Given], object], usual: Rule) -> Rule:
    """Otherwise the kernel has no scratch. `applies` reads no more than a steady rule does."""

    def plan(given: Given, results: Results, card: Card) -> Plan:
        return usual(given, results, card) if applies(given) else Plan()

    return steady(plan) if usual in STEADY else plan


def size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def wide(tensor: Tensor) -> int:
    """The bytes of the type in which its elements are summed."""
    return max(tensor.element_size(), 4)


def copies(*tensors: Tensor | None, like: Tensor | None = None) -> list[int]:
    """Of those that are not contiguous; with channels last, if `like` has them there."""
    layout = torch.contiguous_format if like is None else suggest_memory_format(like)
    return [size(t) for t in tensors if t is not None and not t.is_contiguous(memory_format=layout)]


def flattening(*tensors: Tensor, start: int = 0) -> list[int]:
    """The copies that `flatten` makes, where no view will do."""
    return [size(tensor) for tensor in tensors if len(merged(_axes(tensor, start)[::-1])) > 1]


def is_in_order(tensor: Tensor) -> bool:
    """Whether an element-wise result of it is contiguous. Gaps and expanded axes do not matter."""
    strides = [stride for _, stride in _axes(tensor) if stride]
    return strides == sorted(strides, reverse=True)


def _axes(tensor: Tensor, start: int = 0) -> list[Axis]:
    axes = zip(tensor.shape[start:], tensor.stride()[start:], strict=True)
    return [(length, stride) for length, stride in axes if length != 1]


def largest(*phases: Sequence[int]) -> Sequence[int]:
    """Of a kernel that frees each phase's scratch before the next."""
    return max(phases, key=sum)


def beyond(result: Tensor, scratch: Sequence[int]) -> list[int]:
    """What scratch adds to the peak, if it is freed before the result is made."""
    return [max(sum(scratch) - size(result), 0)]


def parts(number: int, grain: int) -> int:
    return -(-number // grain)


def round_up(number: int, grain: int) -> int:
    return parts(number, grain) * grain
