"""Which allocations were alive at a peak, at a constant cost for each."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from pytest_gpubudget.details import Category
from pytest_gpubudget.garbage import Garbage

_ATTRIBUTE = "_gpubudget_origin"

#: A file and a line.
Line = tuple[str, int]


@dataclass(slots=True, eq=False)
class Place:
    """Where an operator was called."""

    module: str | None = None
    #: The user's lines, innermost first.
    stack: tuple[Line, ...] = ()
    #: It recorded a graph, whose backward pass has not come.
    awaits_backward: bool = False

    @property
    def line(self) -> Line | None:
        return self.stack[0] if self.stack else None


@dataclass(slots=True, eq=False)
class Origin:
    """What a storage is, and where it came from. Its category may only turn out later."""

    #: Of the census that it belongs to, since a shared fixture outlives that.
    token: object
    #: The census's count of allocations when it was first seen.
    number: int
    place: Place
    category: Category = "inputs"
    operator: str = ""
    dtype: object = None
    shape: tuple[int, ...] = ()
    #: The same line made it from a shorter one, by `cat`.
    is_extended: bool = False
    #: Its tensor, if that is part of an autograd graph.
    tensor: weakref.ref[Any] | None = None
    #: An earlier test built it.
    is_left_behind: bool = False


def was_built(owner: object) -> bool:
    """Whether a measured test has made it, as a model or as data."""
    origin: Origin | None = getattr(owner, _ATTRIBUTE, None)
    if origin is None:
        return False
    is_built = bool(origin.operator) and origin.category not in ("gradients", "optimizer state")
    return is_built or origin.is_left_behind


class Held(NamedTuple):
    number: int
    size_bytes: int
    #: None for memory that no tensor has: workspaces and scratch.
    origin: Origin | None


class Mark:
    """A peak. An allocation that is freed is remembered only if it was alive then."""

    def __init__(self) -> None:
        self.size_bytes = self.count = 0
        self.gone: list[Held] = []

    def move(self, size_bytes: int, count: int) -> None:
        self.size_bytes, self.count = size_bytes, count
        self.gone.clear()


class Census:
    def __init__(self) -> None:
        self.live_bytes = self.count = 0
        self.live: dict[object, Held] = {}
        #: Says which of `phases` is under way.
        self.phase: Callable[[], str] = lambda: "forward"
        self.phases = {name: Mark() for name in ("forward", "backward", "optimizer")}
        #: Further peaks, which their owners move back.
        self.watchers: list[Mark] = []
        self.garbage = Garbage()
        #: Storages that an earlier test built, as this one comes upon them.
        self.left_behind: list[object] = []
        self._token = object()

    @property
    def peak_bytes(self) -> int:
        return max(mark.size_bytes for mark in self.phases.values())

    def known(self, owner: object) -> Origin | None:
        origin: Origin | None = getattr(owner, _ATTRIBUTE, None)
        return origin if origin is not None and origin.token is self._token else None

    def origin(self, owner: object) -> Origin:
        if (origin := self.known(owner)) is None:
            self.count += 1
            origin = Origin(self._token, self.count, Place(), is_left_behind=was_built(owner))
            self.left_behind += [owner] * origin.is_left_behind
            setattr(owner, _ATTRIBUTE, origin)
        return origin

    def enter(self, key: object, size_bytes: int, owner: object) -> None:
        origin = None if owner is None else self.origin(owner)
        self.count += 1
        self.live_bytes += size_bytes
        self.live[key] = Held(self.count, size_bytes, origin)

    def leave(self, key: object) -> None:
        if (held := self.live.pop(key, None)) is not None:
            self.live_bytes -= held.size_bytes
            for mark in (*self.phases.values(), *self.watchers):
                if held.number <= mark.count:
                    mark.gone.append(held)

    def mark_peak(self) -> None:
        for mark in (self.phases[self.phase()], *self.watchers):
            if self.live_bytes > mark.size_bytes:
                mark.move(self.live_bytes, self.count)

    def reset_peak(self) -> None:
        for mark in self.phases.values():
            mark.move(0, 0)
        self.mark_peak()

    def at(self, mark: Mark) -> list[Held]:
        return mark.gone + [held for held in list(self.live.values()) if held.number <= mark.count]
