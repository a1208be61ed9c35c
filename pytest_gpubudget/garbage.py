"""The device's memory that only the garbage collector has freed. When it runs is chance."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Garbage:
    def __init__(self) -> None:
        self.collected_bytes = 0
        self._is_collecting = False

    def note_death(self, size_bytes: int) -> None:
        if self._is_collecting:
            self.collected_bytes += size_bytes

    @contextmanager
    def watching(self, allocated: Callable[[], int] = lambda: 0) -> Iterator[None]:
        """`allocated` is for a device whose single allocations are not followed."""
        before = 0

        def around_a_collection(phase: str, _: object) -> None:
            nonlocal before
            self._is_collecting = phase == "start"
            if self._is_collecting:
                before = allocated()
            else:
                self.collected_bytes += max(0, before - allocated())

        gc.callbacks.append(around_a_collection)
        try:
            yield
        finally:
            gc.callbacks.remove(around_a_collection)
