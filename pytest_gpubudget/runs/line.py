"""pytest's end of the channel to a process that makes fresh runs."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

from pytest_gpubudget.errors import RunError
from pytest_gpubudget.runs.channel import Channel


class Line:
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
            raise RunError(f"a fresh process ended early{said}") from None

    def close(self) -> None:
        self._channel.close()
