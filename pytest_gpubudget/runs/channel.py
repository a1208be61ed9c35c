"""Messages over the pipes between pytest and a worker that it started."""

import pickle
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from pytest_gpubudget.model.errors import RunError

#: Tells a pytest process that it is a worker: JSON with its folder and its pipes.
WORKER_VARIABLE = "GPUBUDGET_WORKER"
#: From a run: "I am waiting for my turn". To a run: "it is your turn".
TURN = "turn"


class Echo(NamedTuple):
    """Answered with another, once all earlier requests have been."""

    pid: int = 0


class Channel:
    """Sends and receives objects. A thread reads, for time-outs and to see the other end die."""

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


class Connection:
    """pytest's end of a channel, on which a hang or a death is a RunError."""

    def __init__(self, channel: Channel, log: Path) -> None:
        self._channel = channel
        self._log = log

    def ask(self, request: object, timeout_s: float) -> Any:
        self.send(request)
        return self.receive(timeout_s)

    def send(self, request: object) -> None:
        with suppress(OSError):  # The process has ended, which `receive` explains.
            self._channel.send(request)

    def receive(self, timeout_s: float) -> Any:
        try:
            return self._channel.receive(timeout_s)
        except TimeoutError:
            raise RunError(
                f"a fresh process hung, and was stopped after {timeout_s:.0f} s "
                "(--gpu-budget-timeout sets the limit)"
            ) from None
        except EOFError:
            lines = self._log.read_text(errors="replace").strip().splitlines()
            said = f", saying: {' '.join(lines[-3:])[-300:]}" if lines else ""
            raise RunError.kind_for(said)(f"a fresh process ended early{said}") from None

    def close(self) -> None:
        self._channel.close()
