"""Carrying a test's function, closure and all, into the process of a rank."""

import copy
import inspect
import io
import marshal
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import CodeType, ModuleType
from typing import Any

import cloudpickle
import torch

from pytest_gpubudget.model.errors import SettingError
from pytest_gpubudget.tracking import frames
from pytest_gpubudget.tracking.reach import reachable

#: What a function can ask for by the name of a parameter.
OFFERED = ("rank", "world_size", "profiler", "device")


def pack(function: Callable[..., Any], args: Sequence[Any], own: Mapping[str, object]) -> bytes:
    """Where the objects in `own` appear, each rank gets its own of the same name."""
    names = {id(value): name for name, value in own.items()}
    return _packed(function, args, lambda value: names.get(id(value)))


def copied(
    function: Callable[..., Any], args: Sequence[Any], keeping: Sequence[object]
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """What a rank would unpack, for one in this process. Tensors without data stay so."""
    apart: dict[str, object] = {}
    copies: dict[int, Any] = {}

    def name_of(value: object) -> str | None:
        if isinstance(value, torch.Tensor):
            apart[str(id(value))] = copy.deepcopy(value, copies)
        elif _is_shared(value) or any(value is each for each in keeping):
            apart[str(id(value))] = value
        else:
            return None
        return str(id(value))

    return unpack(_packed(function, args, name_of), apart)


def _is_shared(value: object) -> bool:
    """Unpacking a class or a module in the process that has it would change the original."""
    is_librarys = inspect.isfunction(value) and not frames.is_users(value.__code__.co_filename)
    return isinstance(value, type | ModuleType) or (is_librarys and not reachable([value]))


def _packed(
    function: Callable[..., Any], args: Sequence[Any], name_of: Callable[[object], str | None]
) -> bytes:
    """An object for which `name_of` gives a name is left out."""

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: object) -> str | None:
            return name_of(value)

        def reducer_override(self, value: object) -> Any:
            if isinstance(value, CodeType):  # cloudpickle would drop the name of its file.
                return marshal.loads, (marshal.dumps(value),)
            return super().reducer_override(value)

    def dumps() -> bytes:
        Pickler(file := io.BytesIO()).dump((function, tuple(args)))
        return file.getvalue()

    # By value, as pytest may have imported the test's module under a name that finds nothing.
    inner = function.func if isinstance(function, partial) else function
    module = sys.modules.get(getattr(inner, "__module__", ""))
    if module is not None and frames.is_users(getattr(module, "__file__", None) or "<none>"):
        cloudpickle.register_pickle_by_value(module)
        try:
            with suppress(Exception):  # Such as for a lock in a global, which an import remakes.
                return dumps()
        finally:
            cloudpickle.unregister_pickle_by_value(module)
    try:
        return dumps()
    except Exception as error:
        raise SettingError(
            f"spawn cannot send the function to its ranks: {error}. "
            "Create that object inside the function"
        ) from None


def unpack(data: bytes, own: Mapping[str, object]) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: Any) -> object:
            return own[name]

    function, args = Unpickler(io.BytesIO(data)).load()
    return function, args


def bound(
    function: Callable[..., Any], args: Sequence[Any], offered: Mapping[str, object]
) -> Callable[[], Any]:
    """Parameters are filled by name and then from `args`. Any still left over, at the front,
    get the rank and the world size, as from torch.multiprocessing.spawn."""
    signature = inspect.signature(function)
    taken = function.keywords if isinstance(function, partial) else {}
    parameters = [p for p in signature.parameters.values() if p.name not in taken]
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    needed = sum(p.name not in offered and p.default is p.empty for p in positional)
    unnamed = [name for name in OFFERED[:2] if name not in signature.parameters]
    rest = [*(offered[name] for name in unnamed[: max(0, needed - len(args))]), *args]
    values: list[Any] = []
    for parameter in positional:
        if parameter.name in offered:
            values.append(offered[parameter.name])
        elif rest or parameter.default is not parameter.empty:
            values.append(rest.pop(0) if rest else parameter.default)
    keywords = {
        p.name: offered[p.name]
        for p in parameters
        if p.kind is p.KEYWORD_ONLY and p.name in offered
    }
    try:
        signature.bind(*values, *rest, **keywords)
    except TypeError as error:
        raise SettingError(
            f"spawn cannot call the function: {error}. It may take {', '.join(OFFERED)}, "
            "and what you pass after it"
        ) from None
    return partial(function, *values, *rest, **keywords)
