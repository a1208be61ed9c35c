"""The sizes, strides and dtypes that an operator's results would have with data.

torch's meta kernels know the sizes. They know no device, so some differ from the real kernel in
strides or in what they accept. `layouts` corrects those.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pytest_gpubudget.predict.fake import layouts
from pytest_gpubudget.predict.fake.storages import Shape
from pytest_gpubudget.tracking.operators import by_name

__tracebackhide__ = True

_CACHED_SHAPES = 2**14


class Shapes:
    """Works out results on the meta device, once for each kind of call."""

    def __init__(self) -> None:
        self._known: dict[Any, Any] = {}

    def of(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result, with a `Shape` for each tensor."""
        if "generator" in kwargs:
            kwargs = kwargs | {"generator": None}
        key = (id(func), torch.get_default_dtype(), _key(args), _key(list(kwargs.items())))
        if key not in self._known:
            if len(self._known) >= _CACHED_SHAPES:
                self._known.clear()
            meta = {name: mapped(value, Tensor, _on_meta) for name, value in kwargs.items()}
            if "device" in by_name(func, (), {}):
                meta["device"] = "meta"
            result = layouts.run(func, mapped(args, Tensor, _on_meta), meta)
            self._known[key] = mapped(result, Tensor, Shape.of)
        return self._known[key]


def mapped(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """With each `kind` in it converted, also inside lists and tuples."""
    if isinstance(value, kind):
        return convert(value)
    if type(value) in (list, tuple):
        return type(value)(mapped(item, kind, convert) for item in value)
    return value


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _key(value: Any) -> Any:
    if isinstance(value, Tensor):
        return Shape.of(value)
    return tuple(map(_key, value)) if isinstance(value, list | tuple) else (type(value), value)
