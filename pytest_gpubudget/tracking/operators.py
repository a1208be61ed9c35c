"""Reading torch's operators: their arguments by name, and the tensors among them."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from pytest_gpubudget.tracking import internals, nodes
from pytest_gpubudget.tracking.flops import formula_for

#: Tensors whose operators are torch's own.
PLAIN = (Tensor, torch.nn.Parameter)
_PARAMETERS: dict[int, tuple[Any, dict[str, Any]]] = {}
# The host has to wait for these, to learn a value or the size of the result.
_SYNCS = {
    *("_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
}
_NO_TRAFFIC = {"_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty", "set_"}
# These read only as much of their first argument as they return.
_LOOKUPS = {"embedding", "gather", "index", "index_select", "take"}
# How many of these there are depends on the mode.
_UNCOUNTED = {"detach", "lift_fresh", "alias"}
#: Views whose derivatives have kernels.
_PARTIAL_VIEWS = {
    *("select", "slice", "split", "split_with_sizes", "unbind", "diagonal", "unfold", "expand"),
    "as_strided",
}
_METHODS = {"aten::t": Tensor.t, "aten::detach": Tensor.detach}
#: What derivatives do in place: all of them, or those whose name starts so.
_IN_PLACE = {"add", "index_add", "index_put", "scatter", "scatter_add"}
_IN_PLACE_ONLY_IN = {
    "masked_fill": ("Maximum", "Minimum", "Fmax", "Fmin", "Clamp", "ForeachM", "ForeachClamp"),
    "put": ("Take",),
    "sub": ("BinaryCrossEntropyWithLogits",),
    "mul": ("BinaryCrossEntropy",),
}
#: These add two terms of their own out of place.
_ADDING = ("VarMean", "StdMean")


class Operator:
    """All that can be decided about an operator before it is called."""

    def __init__(self, func: Any) -> None:
        is_torchs = isinstance(func, internals.OpOverload)
        self.func = func
        #: As in `mm`; and as in `aten::mm`, or None if it is no work.
        self.name: str = getattr(func, "__name__", "").partition(".")[0]
        is_work = is_torchs and func.namespace not in ("profiler", "prim")
        is_work = is_work and self.name not in _UNCOUNTED
        self.label = f"{func.namespace}::{self.name}" if is_work else None
        self.is_view: bool = is_torchs and func.is_view
        self.is_partial_view = self.is_view and self.name in _PARTIAL_VIEWS
        #: The first argument that it reads whole; None if it moves no data.
        self.reads_from: int | None = None
        if self.label and not self.is_view and self.name not in _NO_TRAFFIC:
            self.reads_from = int(self.name in _LOOKUPS)
        self.flops = formula_for(func.overloadpacket) if self.label else None
        self.writes: bool = is_torchs and internals.schema_of(func).is_mutable
        self.syncs = self.name in _SYNCS
        self.may_sync = self.syncs or self.label in ("aten::index", "aten::_to_copy")
        self.may_work_in_place = self.name in _IN_PLACE or self.name in _IN_PLACE_ONLY_IN
        #: How to run it so that the operators it is made of are seen. A back end may change these.
        self.parts: Callable[..., Any] | None = None
        self.is_composite = is_composite(func)
        if self.is_composite:
            self.parts = partial(in_parts, func)
        self.kernel: Callable[..., Any] = func
        if type(func) is internals.OpOverload:  # The same, by a shorter way.
            self.kernel = _METHODS.get(func.name()) or internals.op_of(func)
        self.rule: Any = None
        self.pricing: Any = None
        #: What tells two of its calls apart, besides their tensors.
        self.reads_options = False
        self.switch: Any = None


class Known:
    """What has been worked out for one call, and holds for each equal one."""

    __slots__ = ("amounts", "launch", "plan")

    def __init__(self) -> None:
        self.amounts: tuple[int, int, int] | None = None
        self.launch: Any = None
        self.plan: Any = None


def derivative() -> str | None:
    """The name of the autograd node that is running, as "MulBackward0"."""
    node, _ = nodes.running()
    return None if node is None else node.name()


def works_in_place(operator: Operator, first: Tensor) -> bool:
    """Whether the running derivative would do this one in place, were no dispatch mode on."""
    if internals.current_graph_task_id() == -1:
        return False
    if operator.name == "add":
        # The engine sums a tensor's gradients so, unless the first is a view, as a weight's from
        # `linear` is, or a graph is recorded.
        is_free = not (internals.is_view(first) or torch.is_grad_enabled())
        return is_free and not (derivative() or "").startswith(_ADDING)
    if operator.name in _IN_PLACE:
        return True
    return (derivative() or "").startswith(_IN_PLACE_ONLY_IN.get(operator.name, ()))


def by_name(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """With the defaults, which the dispatcher leaves out."""
    if id(func) not in _PARAMETERS:  # An operator's own hash is slow. The entry keeps its id taken.
        is_named = not isinstance(func, internals.HigherOrderOperator)
        parameters = internals.schema_of(func).arguments if is_named else ()
        _PARAMETERS[id(func)] = func, {each.name: each.default_value for each in parameters}
    defaults = _PARAMETERS[id(func)][1]
    given = defaults.copy()
    given.update(zip(defaults, args), **kwargs)  # noqa: B905 (a keyword makes it twice as slow)
    return given


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and value and type(value[0]) is not int:
            found += tensors_in(value)
    return found


def is_composite(func: Any) -> bool:
    """Made of other operators. Under inference_mode it arrives whole, hiding its temporaries."""
    return isinstance(func, internals.OpOverload) and _has_only_parts(func.name())


@cache
def _has_only_parts(name: str) -> bool:
    if not internals.dispatch_has_kernel(name):
        return False
    implicit, *own = (
        internals.dispatch_has_kernel_for_dispatch_key(name, key)
        for key in ("CompositeImplicitAutograd", "CPU", "CUDA", "CompositeExplicitAutograd")
    )
    return bool(implicit and not any(own))


def in_parts(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a composite operator as torch itself would."""
    return internals.op_dk_of(func)(
        internals.DispatchKey.CompositeImplicitAutograd, *args, **kwargs
    )


def are_ordinary(values: Iterable[Any]) -> bool:
    """Other kinds of tensor may have a kernel of their own for a composite operator."""
    for value in values:
        if type(value) in PLAIN:
            if value.layout is not torch.strided or value.is_nested or value.is_quantized:
                return False
        elif isinstance(value, Tensor):
            return False
    return True


def find(name: str) -> Any:
    """`aten`'s operator of this name, as in "sum.dim_IntList"; None if this torch lacks it."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)


@contextmanager
def overriding(key: str, kernels: Mapping[Any, Any]) -> Iterator[None]:
    """Gives `aten`'s operators these kernels for one dispatch key."""
    library = torch.library.Library("aten", "IMPL")
    # A compile overrides some of those that a measurement has.
    again = {"allow_override": True} if internals.RELEASE >= (2, 10) else {}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About replacing a kernel.
            for func, kernel in kernels.items():
                library.impl(func, kernel, key, **again)
                internals.dispatch_cache_of(func).clear()
        yield
    finally:
        internals.destroy(library)
        # torch.compile remembers which key has a kernel, and would trace wrong gradients.
        for func in kernels:
            internals.dispatch_cache_of(func).clear()
