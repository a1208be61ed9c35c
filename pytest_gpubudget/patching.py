"""Replacing an attribute for a while. unittest.mock does this too, but imports asyncio."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager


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
    """As `patched`, for an attribute that the owner may lack, or only inherit."""
    if name in vars(owner):
        with patched(owner, name, value):
            yield
        return
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name)


@contextmanager
def in_new_threads(context: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
    """Threads that start in this block run inside `context()`, as torch's modes are per thread."""
    start = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def start_inside(thread: threading.Thread) -> None:
        with context():
            start(thread)

    with patched(threading.Thread, "_bootstrap_inner", start_inside):
        yield
