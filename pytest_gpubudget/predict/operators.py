"""Reading torch's operators: their arguments by name, and the tensors among them."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pytest_gpubudget import nodes

#: Tensors whose operators are torch's own.
PLAIN = (Tensor, torch.nn.Parameter)
#: Of the installed torch, as (2, 13). Rules follow it where releases differ.
RELEASE = tuple(int(part) for part in torch.__version__.split(".")[:2])

_PARAMETERS: dict[int, tuple[Any, dict[str, Any]]] = {}
_COMPOSITE: dict[int, tuple[Any, bool]] = {}


def derivative() -> str | None:
    """The name of the autograd node that is running, as "MulBackward0"."""
    node = nodes.running()
    return None if node is None else node.name()


class _InPlaceInBackward:
    """The operators that the running derivative does in place, unless a dispatch mode is on."""

    _ALWAYS = frozenset({"add", "index_add", "index_put", "scatter", "scatter_add"})
    #: By the start of the derivative's name.
    _ONLY_IN: Mapping[object, tuple[str, ...]] = {
        "masked_fill": ("Maximum", "Minimum", "Fmax", "Fmin", "Clamp", "ForeachM", "ForeachClamp"),
        "put": ("Take",),
        "sub": ("BinaryCrossEntropyWithLogits",),
        "mul": ("BinaryCrossEntropy",),
    }
    #: These add two terms of their own out of place.
    _ADDING = ("VarMean", "StdMean")

    def __contains__(self, name: object) -> bool:
        if name in self._ALWAYS:
            return name != "add" or not (derivative() or "").startswith(self._ADDING)
        return name in self._ONLY_IN and (derivative() or "").startswith(self._ONLY_IN[name])


IN_PLACE_IN_BACKWARD = _InPlaceInBackward()


def by_name(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """With the defaults, which the dispatcher leaves out."""
    if id(func) not in _PARAMETERS:  # An operator's own hash is slow. The entry keeps its id taken.
        _PARAMETERS[id(func)] = func, {a.name: a.default_value for a in func._schema.arguments}
    defaults = _PARAMETERS[id(func)][1]
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and value and type(value[0]) is not int:
            found += tensors_in(value)
    return found


def is_composite(func: Any) -> bool:
    """Made of other operators. Under inference_mode it arrives whole, hiding its temporaries."""
    if id(func) not in _COMPOSITE:
        composite = False
        if isinstance(func, torch._ops.OpOverload) and torch._C._dispatch_has_kernel(func.name()):
            implicit, *own = (
                torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key)
                for key in ("CompositeImplicitAutograd", "CPU", "CUDA", "CompositeExplicitAutograd")
            )
            composite = implicit and not any(own)
        _COMPOSITE[id(func)] = func, composite
    return _COMPOSITE[id(func)][1]


def in_parts(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a composite operator as torch itself would."""
    return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def are_ordinary(values: Iterable[Any]) -> bool:
    """Other kinds of tensor may have a kernel of their own for a composite operator."""
    return all(
        type(value) in PLAIN
        and value.layout is torch.strided
        and not value.is_nested
        and not value.is_quantized
        for value in values
        if isinstance(value, Tensor)
    )


def find(name: str) -> Any:
    """`aten`'s operator of this name, as in "sum.dim_IntList"; None if this torch lacks it."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)


@contextmanager
def overriding(key: str, kernels: Mapping[Any, Any]) -> Iterator[None]:
    """Gives `aten`'s operators these kernels for one dispatch key."""
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About replacing a kernel.
            for func, kernel in kernels.items():
                library.impl(func, kernel, key)
                func._dispatch_cache.clear()
        yield
    finally:
        library._destroy()
        # torch.compile remembers which key has a kernel, and would trace wrong gradients.
        for func in kernels:
            func._dispatch_cache.clear()
