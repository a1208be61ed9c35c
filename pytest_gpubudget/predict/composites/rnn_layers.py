"""`nn.LSTM`, `nn.GRU` and `nn.RNN` as cuDNN runs them: all layers and steps in one operator.

It keeps its input, its output and a reserve. The host works out the values out of sight, in
float32 at least, and keeps their graph with the reserve.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.system.patching import patched
from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.internals import DispatchKey
from pytest_gpubudget.tracking.operators import find, in_parts

#: The gates of each kind.
GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
OVERLOADS = [f"{kind}.{overload}" for kind in GATES for overload in ("input", "data")]

_LAYOUT = (
    "str kind, bool has_biases, int num_layers, float dropout, bool train, bool bidirectional, "
    "int[] batch_sizes, int seed, bool records"
)
_TENSORS = "Tensor input, Tensor[] states, Tensor[] weights"


class _Layout(NamedTuple):
    kind: str
    has_biases: bool
    num_layers: int
    dropout: float
    train: bool
    bidirectional: bool
    #: Of a packed sequence.
    batch_sizes: Sequence[int]
    #: For dropout, whose masks the backward pass has to draw again.
    seed: int
    #: Whether a backward pass can follow.
    records: bool


class _Kept(threading.local):
    #: For the backward kernel: the forward pass's leaves and results, if the reserve has them.
    graph: tuple[list[Tensor], list[Tensor]] | None = None


_KEPT = _Kept()


def layers(overload: str, card: Card, given: dict[str, Any]) -> Any:
    kind, weights = overload.partition(".")[0], list(given["params"])
    source = given["input"] if "input" in given else given["data"]
    states = list(given["hx"]) if kind == "lstm" else [given["hx"]]
    tensors = [source, *states, *weights]
    if torch.is_autocast_enabled("cpu") and source.element_size() < 8:
        tensors = [tensor.to(torch.get_autocast_dtype("cpu")) for tensor in tensors]
    is_uniform = source.is_floating_point() and len({tensor.dtype for tensor in tensors}) == 1
    if not (torch.backends.cudnn.enabled and is_uniform and source.numel()):
        with _without_onednn():
            return in_parts(find(overload), **given)
    with internals.DisableTorchDispatch():
        drops = given["train"] and given["dropout"] and given["num_layers"] > 1
        layout = _Layout(
            kind,
            **{name: given[name] for name in _Layout._fields[1:6]},
            batch_sizes=given["batch_sizes"].tolist() if "batch_sizes" in given else [],
            seed=int(torch.randint(2**62, (), device="cpu")) if drops else 0,
            records=torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors),
        )
    _define()
    if given.get("batch_first"):
        tensors[0] = tensors[0].transpose(0, 1)
    output, *last = _Layers.apply(layout, len(states), *tensors)  # type: ignore[no-untyped-call]
    return output.transpose(0, 1) if given.get("batch_first") else output, *last


class _Layers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: _Layout, count: int, source: Tensor, *rest: Tensor) -> Any:
        *results, reserve = torch.ops.gpubudget._rnn(source, rest[:count], rest[count:], *layout)
        ctx.save_for_backward(source, *rest, results[0], reserve)
        ctx.layout, ctx.count = layout, count
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *above: Tensor) -> Any:
        source, *rest, _, reserve = ctx.saved_tensors
        states, weights = rest[: ctx.count], rest[ctx.count :]
        if not torch.is_grad_enabled():
            backward = torch.ops.gpubudget._rnn_backward
            with patched(_KEPT, "graph", vars(reserve.untyped_storage()).pop("graph", None)):
                return None, None, *backward(source, states, weights, above, *ctx.layout)
        # cuDNN has no second derivative, but a model that was left on the host does.
        inputs = [tensor.view_as(tensor) for tensor in (source, *rest)]
        with _without_onednn():
            results = _values(inputs, ctx.count, ctx.layout)
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        found = iter(torch.autograd.grad(results, wanted, above, create_graph=True))
        return None, None, *(next(found) if t.requires_grad else None for t in inputs)


def _values(inputs: Sequence[Tensor], count: int, layout: _Layout) -> list[Tensor]:
    """`inputs` are the sequence, `count` states, and the weights."""
    dtype = inputs[0].dtype
    source, *rest = (tensor.to(torch.promote_types(dtype, torch.float32)) for tensor in inputs)
    arguments = [rest[:count] if layout.kind == "lstm" else rest[0], rest[count:], *layout[1:6]]
    with torch.random.fork_rng([]), internals.DisableAutocast(), internals.DisableTorchFunction():
        torch.default_generator.manual_seed(layout.seed)
        if layout.batch_sizes:
            sizes = torch.tensor(layout.batch_sizes, device="cpu")
            results = in_parts(find(f"{layout.kind}.data"), source, sizes, *arguments)
        else:
            results = in_parts(find(f"{layout.kind}.input"), source, *arguments, False)
    return [result.to(dtype).contiguous() for result in results]


def _forward(source: Tensor, states: Any, weights: Any, *layout: Any) -> list[Tensor]:
    """The reserve is one byte here. A rule gives it its size."""
    reserve = source.new_empty(1, dtype=torch.uint8)
    if not _Layout(*layout).records:
        return [*_values([source, *states, *weights], len(states), _Layout(*layout)), reserve]
    vars(reserve.untyped_storage())["graph"] = graph = _graph(source, states, weights, layout)
    return [*(result.detach().clone() for result in graph[1]), reserve]


def _forward_shapes(source: Tensor, states: Any, weights: Any, *layout: Any) -> list[Tensor]:
    width = states[0].shape[-1] * (1 + _Layout(*layout).bidirectional)
    shapes = [(*source.shape[:-1], width), *(state.shape for state in states)]
    return [*map(source.new_empty, shapes), source.new_empty(1, dtype=torch.uint8)]


def _graph(source: Tensor, states: Any, weights: Any, layout: Any) -> Any:
    with _with_autograd():
        leaves = [tensor.detach().requires_grad_() for tensor in (source, *states, *weights)]
        return leaves, _values(leaves, len(states), _Layout(*layout))


def _backward(source: Tensor, states: Any, weights: Any, above: Any, *layout: Any) -> Any:
    leaves, results = _KEPT.graph or _graph(source, states, weights, layout)
    with _with_autograd():
        found = torch.autograd.grad(results, leaves, above)
    return [gradient.clone(memory_format=torch.contiguous_format) for gradient in found]


@contextmanager
def _with_autograd() -> Iterator[None]:
    """Kernels run below autograd, and under the user's hooks for saved tensors."""
    with (
        internals.SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False),
        internals.SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        torch.enable_grad(),
    ):
        yield


def _backward_shapes(source: Tensor, states: Any, weights: Any, *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (source, *states, *weights)]


@contextmanager
def _without_onednn() -> Iterator[None]:
    """Its operators are the processor's own, and have no second derivative."""
    was_enabled = internals.get_mkldnn_enabled()
    internals.set_mkldnn_enabled(False)
    try:
        yield
    finally:
        internals.set_mkldnn_enabled(was_enabled)


@cache
def _define() -> torch.library.Library:
    library = torch.library.Library("gpubudget", "FRAGMENT")
    for name, more, kernel, shapes in (
        ("_rnn", "", _forward, _forward_shapes),
        ("_rnn_backward", "Tensor[] above, ", _backward, _backward_shapes),
    ):
        library.define(f"{name}({_TENSORS}, {more}{_LAYOUT}) -> Tensor[]")
        library.impl(name, kernel, "CPU")
        library.impl(name, shapes, "Meta")
    return library
