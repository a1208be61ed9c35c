"""Ending a test under torchrun when a rank hangs or dies, also from inside a collective."""

import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pytest_gpubudget.model.errors import RankError
from pytest_gpubudget.runs import whereabouts
from pytest_gpubudget.runs.torchrun.exchange import Exchange

_EVERY_S, _ANSWER_S = 0.25, 2
#: A rank inside a collective sees no signal until another's connections close. So the others
#: go first, and rank 0 lives to write the report.
_EXIT_S, _LAST_EXIT_S = 2, 15
_HUNG = "hung"


class Watchdog:
    def __init__(self, exchange: Exchange, timeout_s: float) -> None:
        self._exchange = exchange
        self._timeout_s = timeout_s
        self._deadline: float | None = None
        self._cause: str | None = None
        #: Whether it is this rank's failure that the ranks were stopped with.
        self.has_given_the_cause = False
        self._may_raise = False
        self._stderr = os.dup(2)
        self._closed = threading.Event()
        self._old_handler = signal.signal(signal.SIGTERM, self._on_signal)
        threading.Thread(target=self._watch, name="gpubudget-watchdog", daemon=True).start()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The block raises RankError if it, or another rank, takes too long."""
        self._deadline, self._cause = time.monotonic() + self._timeout_s, None
        self._may_raise = True
        try:
            yield
        finally:
            self._may_raise, self._deadline = False, None

    def pause(self) -> None:
        self._deadline = None

    def expect_the_others(self, within_s: float, cause: str) -> None:
        """This rank has failed, and the others may be waiting for it in a collective."""
        self._cause = cause
        # Before their own time is up, or they would report a hang and not its cause.
        self._deadline = min(time.monotonic() + within_s, (self._deadline or math.inf) - _ANSWER_S)

    def _on_signal(self, *_: object) -> None:
        exchange = self._exchange
        exchange.broken = exchange.broken or "A rank died, and torchrun stopped the others"
        if self._may_raise:
            self._may_raise = False
            raise RankError(exchange.broken)

    def _watch(self) -> None:
        exchange = self._exchange
        while not self._closed.wait(_EVERY_S):
            try:
                if (deadline := self._deadline) is not None and time.monotonic() > deadline:
                    exchange.post(_HUNG, (exchange.world.rank, self._cause))
                if not exchange.has(_HUNG):
                    continue
                rank, cause = exchange.read(_HUNG)
                self.has_given_the_cause = cause is not None and rank == exchange.world.rank
                exchange.broken = cause or self._whereabouts()
            except RankError as error:
                exchange.broken = exchange.broken or str(error)
            self._interrupt()
            return

    def _whereabouts(self) -> str:
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        stack = [(each.f_code.co_filename, line) for each, line in traceback.walk_stack(frame)]
        where = "had finished" if "exchange" in stack[0][0] else whereabouts.describe(stack)
        found = self._exchange.meet("at", where, _ANSWER_S)
        places = [found.get(rank, "does not answer") for rank in range(self._exchange.world.size)]
        return whereabouts.hung(self._timeout_s, "--gpu-budget-timeout", places)

    def _interrupt(self) -> None:
        if not self._may_raise:
            return
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        self._closed.wait(_EXIT_S if self._exchange.world.rank else _LAST_EXIT_S)
        if self._may_raise:
            with suppress(OSError):
                message = f"\ngpubudget: {self._exchange.broken}\n"
                os.write(self._stderr, message.encode(errors="backslashreplace"))
            os._exit(1)

    def close(self) -> None:
        self._closed.set()
        os.close(self._stderr)
        signal.signal(signal.SIGTERM, self._old_handler)
