"""Telling code that torch.compile traces which of its tensors are on the card, as eager code is.

The graph itself names only the CPU. A tensor's place follows from the nodes that lead to it.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from pytest_gpubudget.predict.device.redirector import (
    ON_THE_CARD,
    PLUMBING,
    Redirector,
    is_told_of_the_card,
)
from pytest_gpubudget.predict.device.triton_kernels import in_graphs as triton_calls
from pytest_gpubudget.system.patching import added
from pytest_gpubudget.tracking import internals

#: A property of tensors, by which a graph that was traced for one place is not run for the other.
_GUARDED = "_gpubudget_is_on_the_card"


def replacements() -> Iterator[tuple[Any, str, Any]]:
    """Each is an owner, a name, and what to put there, for as long as such graphs may run."""
    yield Tensor, _GUARDED, property(_is_on_the_card)


def _is_on_the_card(tensor: Tensor) -> bool:
    return Redirector.current is not None and Redirector.current.has(tensor)


@contextmanager
def answering() -> Iterator["Places"]:
    """Around one compile."""
    variable, create = internals.find("TensorVariable"), internals.find("create_proxy")
    places = Places()

    def answer(tensor: Any, name: str, truth: Callable[..., Any] | None, tracing: Any) -> Any:
        if not places.has(tensor.as_proxy().node, tracing):
            return truth and truth(tensor, tracing)
        told = {"device": Redirector.cuda, "is_cuda": True, "is_cpu": False}
        true = {"device": ON_THE_CARD, "is_cuda": False, "is_cpu": True}
        return variable.build(tracing, (told if _is_told(tracing) else true)[name])

    def create_for_the_cpu(
        tracer: Any, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **named: Any
    ) -> Any:
        """Not all calls pass the redirecting mode: those in a branch of `torch.cond` do not."""
        args, kwargs = internals.tree_map_only(torch.device, places.named, (args, kwargs))
        if triton_calls.is_a_launch(target):
            (target, args), kwargs = triton_calls.as_an_operator(kwargs), {}
        return create(tracer, kind, target, args, kwargs, *rest, **named)

    with ExitStack() as stack:
        for name in ("device", "is_cuda", "is_cpu"):
            truth = getattr(variable, method := f"method_attr_{name}", None)
            stack.enter_context(added(variable, method, partialmethod(answer, name, truth)))
        stack.enter_context(internals.replaced("create_proxy", create_for_the_cpu))
        for name in ("exchange_device", "maybe_exchange_device"):  # For `torch.cuda.device`.
            stack.enter_context(internals.replaced(name, _stay))
        yield places


def _stay(index: int) -> int:
    return index


def _is_told(tracing: Any) -> bool:
    while tracing.f_code.co_filename.startswith(PLUMBING) and tracing.parent:
        tracing = tracing.parent
    return is_told_of_the_card(tracing.f_code.co_filename)


class Places:
    """Which nodes of one compile are on the card."""

    def __init__(self) -> None:
        #: The graph makes a tensor on the card, or moves one there, whatever its inputs are.
        self.names_the_card = False
        self._known: dict[Node, bool] = {}

    def named(self, device: torch.device) -> torch.device:
        """What the graph calls a device that the code has named."""
        is_the_card = device is ON_THE_CARD or device.type == "cuda"
        self.names_the_card |= is_the_card
        return ON_THE_CARD if is_the_card else device

    def has(self, asked: Node, tracing: Any) -> bool:
        """Looks at no more inputs than it must, as each of them is guarded."""
        waiting, seen = [asked], {asked}
        while waiting:
            node = waiting.pop()
            own = self._known[node] if node in self._known else _own_place(node, tracing)
            if own:
                self._known[asked] = self._known[node] = True
                return True
            if own is None:
                sources = [each for each in _sources(node, tracing) if each not in seen]
                seen.update(sources)
                waiting += reversed(sources)
        self._known.update(dict.fromkeys(seen, False))
        return False


def _own_place(node: Node, tracing: Any) -> bool | None:
    """None if it is where its sources are."""
    value = node.meta.get("example_value")
    if isinstance(value, Tensor) and value.device.type != "cpu":
        return False
    if (given := node.meta.get("grapharg")) is not None:
        # A Python number or an array is made a tensor for each call.
        if (
            given.pass_arg_as_tensor
            or given.source is None
            or not isinstance(given.example, Tensor)
        ):
            return False
        if isinstance(given.source, internals.SyntheticLocalSource):  # For a new `Parameter`.
            return None
        source = internals.find("AttrSource")(given.source, _GUARDED)
        build = internals.find("TensorVariable").build
        return bool(build(tracing, _is_on_the_card(given.example), source).as_python_constant())
    is_a_move = node.target == "to" and len(node.args) > 1
    named = node.kwargs.get("device", node.args[1] if is_a_move else None)
    if isinstance(named, str | torch.device):
        return named is ON_THE_CARD
    return False if node.target == "cpu" else None


def _sources(node: Node, tracing: Any) -> list[Node]:
    if node.op in ("placeholder", "get_attr"):  # As a branch's argument: it goes with the graph's.
        return [each for each in tracing.output.root_tracer.graph.nodes if "grapharg" in each.meta]
    is_like_another = node.target in ("to", "type_as") and len(node.all_input_nodes) > 1
    return node.all_input_nodes[is_like_another:]
