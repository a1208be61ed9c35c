"""Messages over the pipes between pytest and a worker that it started."""

from __future__ import annotations

import pickle
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, NamedTuple

#: Tells a pytest process that it is a worker: JSON with its folder and its pipes.
WORKER_VARIABLE = "GPUBUDGET_WORKER"
#: In a fresh run, the process id of the pytest that asked for it.
SESSION_VARIABLE = "GPUBUDGET_SESSION_PID"
#: From a run: "I am waiting for my turn". To a run: "it is your turn".
TURN = "turn"


class Echo(NamedTuple):
    """Answered with another, once all earlier requests have been."""

    pid: int = 0


class Channel:
    """Reads in a thread, which gives time-outs on every system and sees the other end die."""

    def __init__(
        self,
        incoming: IO[bytes],
        outgoing: IO[bytes],
        on_turn: Callable[[], object] | None = None,
        on_close: Callable[[], None] | None = None,
    ) -> None:
        self._outgoing = outgoing
        self._on_turn = on_turn
        self._on_close = on_close
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.reader = threading.Thread(
            target=self._read, args=(incoming,), name="gpubudget-channel", daemon=True
        )
        self.reader.start()

    def _read(self, incoming: IO[bytes]) -> None:
        # Ends with the pipe, or with a message that a kill cut short.
        with incoming, suppress(Exception):
            while True:
                message = pickle.load(incoming)
                if self._on_turn is not None and message == TURN:
                    self._on_turn()
                else:
                    self._inbox.put(message)
        self._inbox.put(EOFError)
        if self._on_close is not None:
            self._on_close()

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

    def close(self) -> None:
        """After the other end has been killed."""
        with suppress(OSError):
            self._outgoing.close()
        self.reader.join(timeout=1)
