"""A thread of the plugin's own that lasts as long as a block."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def in_background(name: str, work: Callable[[threading.Event], None]) -> Iterator[None]:
    """`work` has to return once the event is set. The prefix keeps its waits out of step times."""
    done = threading.Event()
    thread = threading.Thread(target=work, args=(done,), name=f"gpubudget-{name}", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
