"""What the two back ends that follow operators share: the CPU's and the predicted one."""

import gc
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Generic, TypeVar

import torch

from pytest_gpubudget.devices.stopwatch import Stopwatch
from pytest_gpubudget.model.measurement import GpuStatus
from pytest_gpubudget.system.patching import patched
from pytest_gpubudget.tracking import compiled, internals, reach
from pytest_gpubudget.tracking.ledger import was_built
from pytest_gpubudget.tracking.reach import FixtureTensors
from pytest_gpubudget.tracking.tracker import Tracker

__tracebackhide__ = True
T = TypeVar("T", bound=Tracker)


class TrackedBackend(ABC, Generic[T]):
    """A back end that follows each operator, with a new tracker for each test."""

    device = torch.device("cpu")
    slows_steps = True
    others = ()
    restarts = 0
    tracker: T

    def __init__(self) -> None:
        self.before_allocating: Callable[[], None] | None = None
        self._hooks = ExitStack()
        self._fixture_bytes: dict[str, int] = {}
        self._wholes: dict[int, list[list[weakref.ref[Any]]]] | None = None
        self._rest_bytes = 0

    @abstractmethod
    def _begin(self, holdings: Sequence[FixtureTensors]) -> dict[str, int]:
        """Makes a new tracker, with what the fixtures hold. Returns that, by fixture."""

    @abstractmethod
    def _hold(self, storages: Sequence[Any]) -> None:
        """Counts these, which no operator has shown."""

    def _see_buffer(self, buffer: torch.Tensor) -> None:
        """Compiled code has allocated this."""
        with internals.DisableTorchFunction():
            self._hold([buffer.untyped_storage()])

    def _see_resized(self, storage: torch.UntypedStorage) -> None:
        self._hold([storage])

    @contextmanager
    def tracking(self, holdings: Sequence[FixtureTensors]) -> Iterator[None]:
        # Restarts the collector's counts, so that earlier tests do not decide when it runs.
        gc.collect(1)
        self._wholes, self._rest_bytes = None, 0
        self._fixture_bytes = self._begin(holdings)
        tracker = self.tracker
        tracker.work.inherits = any(holding.inherited for holding in holdings)
        del holdings
        tracker.ledger.left_behind.clear()
        tracker.before_allocating = self.before_allocating
        try:
            with patched(tracker, "on_left_behind", self._count_the_rest):
                self._install()
                yield
        finally:
            self._hooks.close()
            tracker.settle()
            tracker.ledger.close()

    def _install(self) -> None:
        resize = torch.UntypedStorage.resize_

        def resize_and_see(storage: torch.UntypedStorage, size: int) -> Any:
            """FSDP frees and refills its gathered weights this way, which is no operator."""
            if self.before_allocating is not None:
                self.before_allocating()
            result = resize(storage, size)
            self._see_resized(storage)
            return result

        self._hooks.enter_context(compiled.reporting_buffers(self._see_buffer))
        self._hooks.enter_context(patched(torch.UntypedStorage, "resize_", resize_and_see))
        self._hooks.enter_context(self.tracker.following())

    @contextmanager
    def pause(self) -> Iterator[None]:
        if not self.tracker.is_innermost:  # The user's own mode lies on top.
            yield
            return
        self._hooks.close()
        try:
            yield
        finally:
            self._install()

    def _count_the_rest(self) -> None:
        """Of what the test has come upon: run alone, it would have built that whole."""
        ledger, self.tracker.work.inherits = self.tracker.ledger, True
        with internals.DisableTorchDispatch():
            self._wholes = reach.wholes() if self._wholes is None else self._wholes
        wholes = (w for owner in ledger.left_behind for w in self._wholes.pop(id(owner), ()))
        owners = [each() for whole in wholes for each in whole]
        before = self.live_bytes()
        self._hold([each for each in owners if was_built(each) and id(each) not in ledger.storages])
        self._rest_bytes += max(0, self.live_bytes() - before)
        ledger.left_behind.clear()

    def live_bytes(self) -> int:
        self.tracker.settle()
        return self.tracker.ledger.live_bytes

    def collected_bytes(self) -> int:
        self.tracker.settle()
        return self.tracker.ledger.garbage.collected_bytes

    def live_allocations(self) -> int | None:
        self.tracker.settle()
        return len(self.tracker.ledger.live)

    def earlier_bytes(self) -> int:
        return 0

    def synchronize(self) -> None:
        """Each operator is done when it returns."""

    def stopwatch(self, with_reference: bool, block: int) -> Stopwatch:
        return Stopwatch(self.synchronize, with_reference)

    def status(self) -> GpuStatus | None:
        return None

    def _on_other_devices(self) -> str | None:
        if others := " and ".join(sorted(self.tracker.other_devices)):
            return f"the test has tensors on {others}, and only the CPU's were counted"
        return None
