"""How much of a GPU's time the card's own state can explain: throttling, and other programs."""

import os
import statistics
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from pytest_gpubudget.devices.cuda.nvml import THROTTLING, Driver
from pytest_gpubudget.model.measurement import Run
from pytest_gpubudget.system import clock
from pytest_gpubudget.system.roles import SESSION_VARIABLE

_IDLE = 0x1
#: These divide the clock in hardware, which the clock that is reported need not show.
_BRAKES = 0x8 | 0x40 | 0x80
_HELD_DOWN = 0x10 | 0x20
#: A neighbour's turns cost us the switches too.
_PER_NEIGHBOUR = 2
#: A run of which no more than this can be explained, as beside a desktop, is undisturbed.
_SLIGHT = 0.1
#: The driver's figures are for periods of up to a second.
_PERIOD_S, _POLL_S = 1.0, 0.02


class Hindrance:
    """Reads what slowed the cards in one run. `family` gives the processes that take turns."""

    def __init__(
        self, cards: Callable[[], Sequence[Driver]], family: Callable[[Driver], Collection[int]]
    ) -> None:
        self._cards, self._family = cards, family
        self._began = clock.unix_time()
        self._bits = 0
        self._clocks_mhz: list[int] = []

    def of_the_latest_steps(self) -> float:
        """The share of their time that throttling can explain. Call it as soon as they end."""
        share = 0.0
        for card in self._cards():
            bits, mhz, top_mhz = card.clocks()
            if mhz and not bits & _IDLE:
                self._clocks_mhz.append(mhz)
            if bits & (_BRAKES | _HELD_DOWN):
                self._bits |= bits & (_BRAKES | _HELD_DOWN)
                slowed = 1 - mhz / top_mhz if mhz and top_mhz and not bits & _BRAKES else 0
                share = max(share, slowed if slowed > 0 else 1.0)
        return share

    def added_to(self, run: Run, may_wait: bool) -> Run:
        """With `may_wait`, a neighbour that the driver tells little about is listened for."""
        busy = max((self._neighbours(card, may_wait) for card in self._cards()), default=0.0)
        taken = min(1.0, _PER_NEIGHBOUR * busy)
        share = 1 - (1 - run.card_share) * (1 - taken)
        reason = None
        if share > _SLIGHT:
            names = ", ".join(name for bit, name in THROTTLING.items() if bit & self._bits)
            reason = f"the GPU was throttled ({names})"
            reason = reason if run.card_share > taken else "another process was using the GPU"
        mhz = round(statistics.fmean(self._clocks_mhz)) if self._clocks_mhz else None
        return replace(run, card_share=share, disturbance=reason, clock_mhz=mhz)

    def _neighbours(self, card: Driver, may_wait: bool) -> float:
        """The share of the time for which they kept the card busy."""
        family = self._family(card)
        if (count := card.status(family).other_processes) == 0:
            return 0.0
        # Where this process is listed under another id, only their number tells of others.
        ours = 1 + (SESSION_VARIABLE in os.environ)
        if count is None and (listed := card.process_count()) is not None and listed <= ours:
            return 0.0
        if count and (busy := card.busy_with_others(family, self._began - _PERIOD_S)) is not None:
            return busy
        if may_wait and (busy := _busy_without_us(card)) is not None:
            return busy
        return float(bool(count))


def _busy_without_us(card: Driver) -> float | None:
    """Idles until the driver's period holds none of this process's work."""
    lowest = 1.0
    for _ in range(round(2.1 * _PERIOD_S / _POLL_S)):
        if (busy := card.busy()) is None:
            return None
        if (lowest := min(lowest, busy)) * _PER_NEIGHBOUR <= _SLIGHT:
            break
        clock.sleep(_POLL_S)
    return lowest
