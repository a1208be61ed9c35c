"""Bookkeeping that can wait, done in batches.

Each operator empties the processor's caches, so Python code that runs after every one takes four
times as long as the same code in a loop.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any


class Backlog(deque[tuple[Callable[..., None], tuple[Any, ...]]]):
    """Functions with their arguments, none of which may keep a tensor alive."""

    def __init__(self) -> None:
        super().__init__()
        #: From this length it is worked off, though nobody has asked for a figure.
        self.limit = 200
        self.lock = threading.RLock()

    def catch_up(self) -> None:
        with self.lock:
            while self:
                function, arguments = self.popleft()
                function(*arguments)
