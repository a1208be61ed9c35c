"""Finding the tensors that objects hold."""

from __future__ import annotations

import enum
import gc
import logging
import types
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from pytest_gpubudget.frames import is_users
from pytest_gpubudget.storages import Block, blocks_of


@dataclass(frozen=True)
class Holding:
    """What one fixture holds. Drop it once used, as it keeps the memory alive."""

    name: str
    blocks: list[Block]
    #: What earlier tests added, apart from `blocks`.
    inherited: list[Block]


def reachable(
    roots: Iterable[object], through_globals: bool = False, with_gradients: bool = True
) -> list[Block]:
    """The allocations that these objects keep alive, gradients included.

    The walk does not enter modules, classes, stack frames or pytest's own objects, since
    everything in the process can be reached through those. With `through_globals`, it does follow
    the globals that the user's functions name.
    """
    found: dict[int, Block] = {}
    seen: dict[int, object] = {}
    stack = list(roots)
    with torch._C.DisableTorchFunction():
        while stack:
            thing = stack.pop()
            kind: type = type(thing)
            role = _role(kind)
            if role is _Role.SKIP or id(thing) in seen:
                continue
            seen[id(thing)] = thing
            if role is _Role.TENSOR:
                assert isinstance(thing, torch.Tensor)
                found.update((id(block.owner), block) for block in blocks_of(thing))
                stack.append(thing.grad if with_gradients and thing.is_leaf else None)
            stack.extend(_contents(thing, role))
            if through_globals and role is _Role.FUNCTION:
                stack.extend(_named_globals(thing))
    return list(found.values())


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
