"""Messages over the pipes between pytest and a worker that it started."""

from __future__ import annotations

import pickle
import queue
import threading
from collections.abc import Callable
from typing import IO, Any

#: Tells a pytest process that it is a worker: JSON with its pipes, folder and device.
WORKER_VARIABLE = "GPUBUDGET_WORKER"
#: In a fresh run, the process id of the pytest that asked for it.
SESSION_VARIABLE = "GPUBUDGET_SESSION_PID"


class Channel:
    """Reads in a thread, which gives time-outs on every system and sees the other end die."""

    def __init__(
        self, incoming: IO[bytes], outgoing: IO[bytes], on_close: Callable[[], None] | None = None
    ) -> None:
        self._outgoing = outgoing
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.reader = threading.Thread(
            target=self._read, args=(incoming, on_close), name="gpubudget-channel", daemon=True
        )
        self.reader.start()

    def _read(self, incoming: IO[bytes], on_close: Callable[[], None] | None) -> None:
        with incoming:
            try:
                while True:
                    self._inbox.put(pickle.load(incoming))
            except Exception:  # The end of the pipe, or a message that a kill cut short.
                self._inbox.put(EOFError)
        if on_close is not None:
            on_close()

    def send(self, message: object) -> None:
        self._outgoing.write(pickle.dumps(message))
        self._outgoing.flush()

    def receive(self, timeout_s: float | None = None) -> Any:
        try:
            message = self._inbox.get(timeout=timeout_s)
        except queue.Empty:
            raise TimeoutError from None
        if message is EOFError:
            raise EOFError
        return message
