"""Replacing an attribute for a while. unittest.mock does this too, but imports asyncio."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Generic, TypeVar

T = TypeVar("T")
_MISSING = object()


@contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def added(owner: object, name: str, value: object) -> Iterator[None]:
    """As `patched`, for an attribute that the owner may lack, or only inherit.

    It may be in force for long, so what someone else has put there meanwhile stays.
    """
    before = vars(owner).get(name, _MISSING)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if vars(owner).get(name) is value:
            if before is _MISSING:
                delattr(owner, name)
            else:
                setattr(owner, name, before)


class Shared(Generic[T]):
    """A context that is in force while anyone holds it. They may let go in any order."""

    def __init__(self, context: Callable[[], AbstractContextManager[object]]) -> None:
        self.holders: list[T] = []
        self._context = context
        self._stack = ExitStack()

    @contextmanager
    def held(self, holder: T) -> Iterator[None]:
        if not self.holders:
            self._stack.enter_context(self._context())
        self.holders.append(holder)
        try:
            yield
        finally:
            del self.holders[-1 - self.holders[::-1].index(holder)]
            if not self.holders:
                self._stack.close()


@contextmanager
def in_new_threads(context: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
    """Threads that start in this block run inside `context()`, as torch's modes are per thread."""
    start = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def start_inside(thread: threading.Thread) -> None:
        with context():
            start(thread)

    with patched(threading.Thread, "_bootstrap_inner", start_inside):
        yield
