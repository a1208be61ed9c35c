"""Waiting for the work that the GPUs have been given, and learning afterwards when it was done."""

from collections.abc import Sequence

import torch

from pytest_gpubudget.devices.cuda.card_peaks import CardPeaks
from pytest_gpubudget.system import clock
from pytest_gpubudget.tracking import internals

#: An event in the current stream of each card that is in use.
Stamp = dict[torch.device, torch.cuda.Event]


class CardQueue:
    """Waits for the test's own card, which comes first, and for others that it has memory on."""

    def __init__(self, cards: Sequence[CardPeaks]) -> None:
        self.device = cards[0].device
        self._others = cards[1:]
        self._others_in_use: list[torch.device] = []

    @property
    def in_use(self) -> list[torch.device]:
        """Touching another would create a context on it."""
        return [self.device] * has_context(self.device) + self._others_in_use

    def is_capturing(self) -> bool:
        """While a CUDA graph is captured, nothing runs and nothing may be waited for."""
        return is_capturing(self.device)

    def synchronize(self) -> None:
        if not self.is_capturing():
            self._others_in_use = [c.device for c in self._others if c.read("current").reserved]
            for device in self.in_use:
                torch.cuda.synchronize(device)

    def stamp(self) -> Stamp:
        return {} if self.is_capturing() else {each: event_on(each) for each in self.in_use}

    def times_of(self, stamps: Sequence[Stamp]) -> list[float]:
        """When the cards had reached each, on the host's clock. Call it once they are idle."""
        times = [float("-inf")] * len(stamps)
        for device in {device for stamp in stamps for device in stamp}:
            (anchor := event_on(device)).synchronize()
            now = clock.now()
            for index, stamp in enumerate(stamps):
                if device in stamp:
                    times[index] = max(times[index], now - stamp[device].elapsed_time(anchor) / 1e3)
        return times


def has_context(device: torch.device) -> bool:
    return torch.cuda.is_initialized() and bool(internals.cuda_hasPrimaryContext(device.index))


def is_capturing(device: torch.device) -> bool:
    """A rank that never calls `set_device` has another card as its current one."""
    if not torch.cuda.is_initialized():
        return False
    if torch.cuda.is_current_stream_capturing():
        return True
    if torch.cuda.current_device() == device.index or not has_context(device):
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def event_on(device: torch.device) -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event
