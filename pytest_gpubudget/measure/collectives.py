"""Time in collectives and the bytes they send, for any back end of torch.distributed.

Every collective is an operator, also those that DDP starts from C++. A kernel in front of the
back end's sees them without a dispatch mode, and neither waits for them nor reorders them.
"""

import statistics
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from pytest_gpubudget.devices.cuda.queue import event_on, is_capturing
from pytest_gpubudget.model.details import Communication
from pytest_gpubudget.stats.sampling import warmup_steps
from pytest_gpubudget.system import clock
from pytest_gpubudget.system.patching import patched
from pytest_gpubudget.tracking import internals, nodes
from pytest_gpubudget.tracking.collectives import OPERATORS, Collective, collective_of, group_of
from pytest_gpubudget.tracking.modes import modes_set_aside
from pytest_gpubudget.tracking.operators import by_name

_WAIT = "wait"
_KEPT_STEPS = 1000


def covered(intervals: Iterable[tuple[float, float]]) -> float:
    """The length of their union."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(intervals):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


@dataclass
class _Call:
    kind: str
    bytes_sent: float
    #: Stamps; `ended` is None while it is in flight.
    began: Any
    ended: Any = None
    #: By all ranks together, where this one stands for them.
    bytes_sent_by_all: float = 0


class Collectives:
    """Sees and times every collective of this rank."""

    is_timed = True

    def __init__(self, device: torch.device) -> None:
        #: Each gets the calls of its current step.
        self.readers: list[list[_Call]] = []
        self._device, self._on_gpu = device, device.type == "cuda"
        #: On a predicted GPU, tensors are kept for as long as NCCL would keep them.
        self.stands_in_for_nccl = False
        self._has_ended_one = False
        #: The works that reduce the gradients of one backward pass, and its number.
        self._reducing: list[Any] = []
        self._backward = -1
        self._wait = dist.Work.wait

    def settle(self) -> None:
        """Waits for gloo's threads to let go of the tensors of what has ended.

        They do so a moment after the caller goes on, which would make a peak a matter of chance.
        """
        if self._has_ended_one and not self._on_gpu:
            self._has_ended_one = False
            clock.wait_for_threads(b"gloo")

    def stamp(self) -> Any:
        """A GPU's collectives run behind the host, so their time is read on its streams."""
        return event_on(self._device) if self._on_gpu else clock.now()

    def _release_buckets(self) -> None:
        """NCCL keeps a work's tensors until it is waited for, which DDP does only to its future.

        They then go at the first collective after a watchdog thread has looked, so whether two
        buckets are alive at once is a matter of chance. This frees them as a quick watchdog would.
        """
        while self._reducing:
            with suppress(RuntimeError):  # Its error is the test's to meet.
                self._wait(self._reducing.pop())

    def seconds(self, earlier: Any, later: Any) -> float:
        if not self._on_gpu:
            return float(later - earlier)
        later.synchronize()
        return float(earlier.elapsed_time(later)) / 1e3

    @contextmanager
    def watching(self) -> Iterator[None]:
        library = torch.library.Library("c10d", "IMPL")

        def timed_wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            self._reducing = [each for each in self._reducing if each is not work]
            # gloo copies some results into place only now, which is no work of the card's.
            with modes_set_aside() if self.stands_in_for_nccl else nullcontext():
                return self._timed(_WAIT, 0, partial(self._wait, work, *args, **kwargs))

        try:
            for name in filter(partial(hasattr, torch.ops.c10d), OPERATORS):
                library.impl(name, partial(self._kernel, name), "BackendSelect", with_keyset=True)
            with patched(dist.Work, "wait", timed_wait):
                yield
        finally:
            internals.destroy(library)
            self._release_buckets()

    def _kernel(self, name: str, keys: Any, *args: Any, **kwargs: Any) -> Any:
        operator = getattr(torch.ops.c10d, name).default
        keys = keys.remove(internals.DispatchKey.BackendSelect)
        found = collective_of(operator, args, kwargs)
        assert found is not None
        group = group_of(by_name(operator, args, kwargs))
        start = partial(operator.redispatch, keys, *args, **kwargs)
        run = partial(self._timed, found.kind, found.bytes_sent, start)
        is_nccl = self._on_gpu and not is_capturing(self._device) and _is_nccl(group, self._device)
        return self._keeping_buckets(run) if is_nccl or self.stands_in_for_nccl else run()

    def _keeping_buckets(self, run: Callable[[], Any]) -> Any:
        """Starts a collective. If it reduces gradients, its work is kept for `_release_buckets`."""
        if (backward := internals.current_graph_task_id()) != self._backward:
            self._release_buckets()
        self._backward, result = backward, run()
        # Holding any other work would keep tensors alive that its caller is done with.
        node = type(nodes.running()[0]).__name__
        if backward != -1 and node in ("AccumulateGrad", "NoneType") and (work := _work(result)):
            self._reducing.append(work)
        return result

    def _timed(self, kind: str, sent: float, run: Callable[[], Any]) -> Any:
        if self._on_gpu and is_capturing(self._device):
            return run()
        call = _Call(kind, sent, self.stamp())
        for reader in self.readers:
            reader.append(call)
        result = run()

        def end(_: object = None) -> None:
            call.ended, self._has_ended_one = self.stamp(), True

        # Work without a future, such as gloo's send, is timed while it is waited for.
        with suppress(RuntimeError, AttributeError, TypeError):
            if work := _work(result):
                work.get_future().add_done_callback(end)
                return result
        end()
        return result


class UntimedCollectives(Collectives):
    """Those of a rank that stands for all, which send nothing. Each is handed to `see`."""

    is_timed = False

    def __init__(self, world_size: int) -> None:
        super().__init__(torch.device("cpu"))
        self._world_size = world_size

    def settle(self) -> None:
        """No thread has their tensors."""

    def see(self, found: Collective, start: Callable[[], Any]) -> Any:
        now, by_all = self.stamp(), found.mean_bytes_sent * self._world_size
        for reader in self.readers:
            reader.append(_Call(found.kind, found.bytes_sent, now, now, by_all))
        return self._keeping_buckets(start) if self.stands_in_for_nccl else start()


def _is_nccl(group: Any, device: torch.device) -> bool:
    """A group that was started without naming a back end calls its own "undefined"."""
    with suppress(RuntimeError):
        return bool(internals.get_backend_of(group)(device).name() == "nccl")
    return False


def _work(result: Any) -> Any:
    """None if the collective ran in the caller's stream."""
    boxed = result[-1] if isinstance(result, tuple) else result
    with suppress(RuntimeError, AttributeError, TypeError):
        return dist.Work.unbox(boxed) if isinstance(boxed, torch.ScriptObject) else None
    return None


class _Step(NamedTuple):
    wall_s: float
    seconds: float
    bytes_sent: float
    bytes_sent_by_all: float
    calls: Counter[str]


class StepCollectives:
    """The collectives over the steps of one measurement."""

    def __init__(self, collectives: Collectives) -> None:
        self._collectives, self.settle = collectives, collectives.settle
        self._calls: list[_Call] = []
        self._began: Any = None
        self._ended: deque[tuple[Any, list[_Call]]] = deque()
        self._steps: deque[_Step] = deque(maxlen=_KEPT_STEPS)

    def begin_step(self) -> None:
        self.discard()
        self._calls, self._began = [], self._collectives.stamp()
        self._collectives.readers.append(self._calls)

    def end_step(self) -> None:
        self.discard()
        self._ended.append((self._began, self._calls))

    def time_step(self, wall_s: float) -> list[tuple[str, float, float]]:
        """Of the oldest step that has ended: each call's kind, start and end from its start."""
        began, calls = self._ended.popleft()

        def offset(stamp: Any) -> float:
            if stamp is None:
                return wall_s
            return min(wall_s, max(0.0, self._collectives.seconds(began, stamp)))

        spans = [(call.kind, offset(call.began), offset(call.ended)) for call in calls]
        seconds = covered((start, end) for _, start, end in spans)
        kinds = Counter(call.kind for call in calls if call.kind != _WAIT)
        sent = sum(call.bytes_sent for call in calls)
        by_all = sum(call.bytes_sent_by_all for call in calls)
        self._steps.append(_Step(wall_s, seconds, sent, by_all, kinds))
        return spans

    def discard(self) -> None:
        readers = self._collectives.readers
        readers[:] = [reader for reader in readers if reader is not self._calls]

    def communication(self, timed_steps: int) -> Communication | None:
        """Over the last `timed_steps` steps, less the warm-up and the measurement's first."""
        self.discard()
        steps = (list(self._steps)[1:] or list(self._steps))[-timed_steps:]
        if not steps:
            return None
        if is_timed := self._collectives.is_timed:
            steps = steps[warmup_steps([step.wall_s for step in steps]) :]
        calls = sum((step.calls for step in steps), Counter[str]())
        seconds, wall_s = sum(step.seconds for step in steps), sum(step.wall_s for step in steps)
        by_all = round(statistics.fmean(step.bytes_sent_by_all for step in steps))
        return Communication(
            seconds=seconds / len(steps) if is_timed else None,
            share=seconds / wall_s if is_timed else None,
            step_s=wall_s / len(steps) if is_timed else None,
            bytes_sent=round(statistics.fmean(step.bytes_sent for step in steps)),
            calls={kind: round(count / len(steps), 2) for kind, count in sorted(calls.items())},
            bytes_sent_by_all=None if is_timed else by_all,
        )
