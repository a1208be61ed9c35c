"""Memory step by step, in a buffer of fixed size, and the leak that it may show."""

from dataclasses import replace

import psutil

from pytest_gpubudget.devices.backend import Backend
from pytest_gpubudget.measure.leaks import Counts, LeakFinder, device_growth
from pytest_gpubudget.model.details import Leak, Sample
from pytest_gpubudget.model.settings import Settings
from pytest_gpubudget.stats import trend
from pytest_gpubudget.system import heap
from pytest_gpubudget.tracking import composition, internals
from pytest_gpubudget.tracking.ledger import Peak


class Series:
    """Samples memory after steps. A full buffer joins them in pairs, keeping the higher peak."""

    def __init__(self, backend: Backend, settings: Settings) -> None:
        self.samples: list[Sample] = []
        self._counts: list[Counts] = []
        self._backend, self._ledger = backend, backend.tracker.ledger if backend.tracker else None
        self._size, self._stride = settings.samples // 2 * 2, settings.sample_every
        self._has_heap = not settings.fake
        self._finder = LeakFinder(self._ledger, backend.device) if settings.leaks else None
        self._leak: Leak | None = None
        self._steps, self._examined = 0, 0
        self._process = psutil.Process()
        self._peak = Peak()
        self._earlier_bytes = backend.earlier_bytes()
        if self._ledger is not None:
            self._peak.move(backend.live_bytes(), self._ledger.count)
            self._ledger.watchers.append(self._peak)

    @property
    def is_growing(self) -> bool:
        return self._finder is not None and device_growth(self.samples) is not None

    def end_step(self) -> None:
        self._steps += 1
        if self._steps % self._stride:
            return
        self._sample()
        if len(self.samples) >= self._size:
            pairs = zip(self.samples[::2], self.samples[1::2], strict=True)
            self.samples = [_joined(*pair) for pair in pairs]
            self._counts, self._stride = self._counts[1::2], 2 * self._stride
        # Now and then, since a test's variables are gone by the time that its body has ended.
        if len(self.samples) >= trend.LEAST_POINTS and self._steps >= 2 * self._examined:
            self._examine(has_ended=False)

    def _sample(self) -> None:
        # A loop over batches that an earlier test left on the card is no leak.
        if found := self._backend.earlier_bytes() - self._earlier_bytes:
            self._earlier_bytes += found
            self.samples = [replace(s, live_bytes=s.live_bytes + found) for s in self.samples]
        live_bytes, peak, categories = self._backend.live_bytes(), None, None
        if (ledger := self._ledger) is not None:
            categories = composition.by_category(ledger.at(self._peak))
            peak = self._peak.size_bytes
            self._peak.move(live_bytes, ledger.count)
        self._counts.append(Counts(internals.get_sequence_nr(), ledger.seen if ledger else 0))
        self.samples.append(
            Sample(
                step=self._steps,
                peak_bytes=peak,
                categories=categories,
                live_bytes=live_bytes,
                allocations=self._backend.live_allocations(),
                host_bytes=self._process.memory_info().rss,
                heap_bytes=heap.used_bytes() if self._has_heap else None,
            )
        )

    def _examine(self, has_ended: bool) -> None:
        if self._finder is None or self._examined == self._steps:
            return
        found, old = self._finder.examine(self.samples, self._counts, has_ended), self._leak
        # A cycle may just have been collected, and a graph goes with the test's variables.
        stands = old is not None and (old.is_cycle or (has_ended and old.nodes_per_step))
        self._leak, self._examined = old if stands else found, self._steps

    def close(self, has_ended: bool) -> Leak | None:
        """`has_ended` says that the measured code has returned."""
        self._examine(has_ended)
        if self._steps % self._stride:
            self._sample()
        elif self.samples and self._ledger and self._peak.size_bytes:  # After the last step.
            self._sample()
            last = self.samples.pop()
            if (last.peak_bytes or 0) > (self.samples[-1].peak_bytes or 0):
                self.samples[-1] = _joined(last, self.samples[-1])
        self.discard()
        return self._leak

    def discard(self) -> None:
        if self._ledger is not None:
            self._ledger.watchers.remove(self._peak)


def _joined(first: Sample, second: Sample) -> Sample:
    higher = max(first, second, key=lambda sample: sample.peak_bytes or 0)
    return replace(second, peak_bytes=higher.peak_bytes, categories=higher.categories)
