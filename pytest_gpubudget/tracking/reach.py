"""Finding the tensors that objects hold, and the wholes that a cache has kept for other tests."""

import enum
import functools
import gc
import logging
import types
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.frames import is_users
from pytest_gpubudget.tracking.storages import Buffer, buffers_of


@dataclass(frozen=True)
class FixtureTensors:
    """What one fixture holds. Drop it once used, as it keeps the memory alive."""

    name: str
    blocks: list[Buffer]
    #: What earlier tests added, apart from `blocks`.
    inherited: list[Buffer]


def reachable(
    roots: Iterable[object], through_globals: bool = False, with_gradients: bool = True
) -> list[Buffer]:
    """The allocations that these objects keep alive, gradients included.

    The walk does not enter modules, classes, stack frames or pytest's own objects, since
    everything in the process can be reached through those. With `through_globals`, it does follow
    the globals that the user's functions name.
    """
    found: dict[int, Buffer] = {}
    gradients: dict[int, Buffer] = {}
    seen: dict[int, object] = {}
    stack = list(roots)
    with internals.DisableTorchFunction():
        while stack:
            thing = stack.pop()
            kind: type = type(thing)
            role = _role(kind)
            if role is _Role.SKIP or id(thing) in seen:
                continue
            seen[id(thing)] = thing
            if role is _Role.TENSOR:
                assert isinstance(thing, torch.Tensor)
                found.update((id(block.owner), block) for block in buffers_of(thing))
                if with_gradients and thing.is_leaf and (gradient := thing.grad) is not None:
                    stack.append(gradient)
                    for own, block in zip(buffers_of(thing), buffers_of(gradient), strict=False):
                        gradients[id(block.owner)] = block._replace(gradient_of=own.owner)
            stack.extend(_contents(thing, role))
            if through_globals and role is _Role.FUNCTION:
                stack.extend(_named_globals(thing))
    return list((found | gradients).values())


class _Role(enum.Enum):
    SKIP = enum.auto()
    TENSOR = enum.auto()
    FUNCTION = enum.auto()
    GENERATOR = enum.auto()
    CONTAINER = enum.auto()


_OPAQUE = (types.ModuleType, type, types.FrameType, types.CodeType, logging.Logger, logging.Handler)


@lru_cache(maxsize=1024)
def _role(kind: type) -> _Role:
    package = str(kind.__module__).partition(".")[0]
    if (
        kind in (int, float, str, bytes, bool, type(None))
        or issubclass(kind, _OPAQUE)
        or package in ("_pytest", "pluggy", "pytest_gpubudget")
    ):
        return _Role.SKIP
    if issubclass(kind, torch.Tensor):
        return _Role.TENSOR
    special = {types.FunctionType: _Role.FUNCTION, types.GeneratorType: _Role.GENERATOR}
    return special.get(kind, _Role.CONTAINER)


def _named_globals(function: Any) -> list[object]:
    code = function.__code__
    names = code.co_names if is_users(code.co_filename) else ()
    found = [function.__globals__.get(name) for name in names]
    spaces = [vars(each) for each in found if issubclass(type(each), (types.ModuleType, type))]
    attributes = [space.get(name) for space in spaces for name in names]
    return [*found, *attributes]


def _contents(thing: Any, role: _Role) -> list[object]:
    if role is _Role.TENSOR:
        return [vars(thing)]
    if role is _Role.FUNCTION:
        return [thing.__closure__, thing.__defaults__, thing.__kwdefaults__]
    if role is _Role.GENERATOR and thing.gi_frame is not None:
        return list(thing.gi_frame.f_locals.values())
    if type(thing) is dict and "__builtins__" in thing:  # A module's globals.
        return []
    return gc.get_referents(thing)


def wholes() -> dict[int, list[list[weakref.ref[Any]]]]:
    """By the id of a storage: the outermost modules and the cached results that it is part of."""
    things = gc.get_objects()
    modules = [thing for thing in things if issubclass(type(thing), torch.nn.Module)]
    inner = {id(m) for module in modules for m in vars(module).get("_modules", {}).values()}
    caches = (thing for thing in things if type(thing) is functools._lru_cache_wrapper)
    roots = [module for module in modules if id(module) not in inner]
    found = defaultdict(list)
    for root in [*roots, *(result for cache in caches for result in _results(cache))]:
        with suppress(Exception):  # The heap has tensors of any kind, and half-made ones.
            blocks = reachable([root], with_gradients=False)
            whole = [weakref.ref(block.owner) for block in blocks]
            for block in blocks:
                found[id(block.owner)].append(whole)
    return found


def _results(cache: Any) -> Iterator[object]:
    """Of the user's functions. A cache with a limit shows its entries, and one without, a dict."""
    code = getattr(getattr(cache, "__wrapped__", None), "__code__", None)
    if code is None or not is_users(code.co_filename):
        return
    is_limited = cache.cache_info().maxsize is not None
    for part in gc.get_referents(cache):
        if type(part) is not dict:
            yield part
        elif part is not vars(cache):
            yield from [part] if is_limited else part.values()
