"""Bookkeeping that can wait, done in batches.

Each operator empties the processor's caches, so Python code that runs after every one takes four
times as long as the same code in a loop.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Backlog:
    """Queues that do not depend on each other. No record in them may keep a tensor alive."""

    def __init__(self) -> None:
        #: After so many operators it is worked off, though nobody has asked for a figure.
        self.limit = 100
        self.operators = 0
        self.lock = threading.RLock()
        self._queues: list[tuple[list[Any], Callable[[Any], None]]] = []

    def queue(self, work_off: Callable[[list[T]], None]) -> Callable[[T], None]:
        """Gives the function that adds a record. `work_off` gets them later, in their order."""
        records: list[T] = []
        self._queues.append((records, work_off))
        return records.append

    def catch_up(self) -> None:
        with self.lock:
            self.operators = 0
            for records, work_off in self._queues:
                if batch := records[:]:
                    del records[: len(batch)]  # Another thread may have added more.
                    work_off(batch)

    def clear(self) -> None:
        for records, _ in self._queues:
            records.clear()
