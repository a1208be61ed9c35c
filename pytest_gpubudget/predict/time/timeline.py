"""Host and card on one timeline: the host launches, and the card works off what was launched."""

import hashlib
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice

from pytest_gpubudget.model.gpu_time import (
    COMPILED,
    GpuTime,
    Launching,
    Reason,
    Spread,
    Stage,
    Stretch,
    When,
)
from pytest_gpubudget.predict.time import drawing, stages
from pytest_gpubudget.predict.time.accounts import Placed, Totals, line_cost, rounded, spent
from pytest_gpubudget.predict.time.gains import Gains
from pytest_gpubudget.predict.time.launches import VERSION, Launch, Launches
from pytest_gpubudget.tracking.ledger import Line
from pytest_gpubudget.tracking.work import MAX_STEPS

#: The real time of the card's work, and that of the host's, over the predicted. The first covers
#: nine in ten of the published steps. Hosts differ more, and run the user's Python too.
CARD_RANGE, HOST_RANGE = (0.7, 1.4), (0.1, 3)
_MOST_ACCOUNTS, _MOST_DRAWN = 5000, 50_000
#: A layer counts together with its twins in the other blocks, as `blocks.*.attention`.
_BLOCK = re.compile(r"(?<=\.)\d+(?=\.)")


class GpuSteps:
    """The predicted timeline over the steps of one measurement. Each begins with an idle card."""

    def __init__(self, launches: Launches, readers: list["GpuSteps"]) -> None:
        self._launches, self._readers = launches, readers
        #: Of each step: its time, the card's work and the host's.
        self._steps: list[tuple[float, float, float]] = []
        #: Whether what precedes the loop, and what follows it, is part of the measurement.
        self.is_of_a_body = False
        self._first: Stage | None = None
        self._forget()
        self._drawn: tuple[Stretch, ...] = ()
        self._rewind()

    def _forget(self) -> None:
        #: The calls of each launch, and the idle time that is due to them.
        self._accounts: dict[Placed, list[float]] = {}
        self._lines: Totals[Line] = Totals()
        self._reasons: defaultdict[Line | None, Totals[Reason]] = defaultdict(Totals)
        self._layers: Totals[str] = Totals()
        self._kernels: Totals[str] = Totals()
        self._gains = Gains(self._launches)
        self._not_derived: set[str] = set()
        self._launching: set[Launching] = set()
        self._linked_s = 0.0

    def _rewind(self) -> None:
        #: Until when each is taken.
        self._host_s = self._card_s = self._link_s = 0.0
        self._busy_s = self._launching_s = 0.0
        #: The lead that the host lost in its latest wait, and that wait's account.
        self._lost_s, self._wait = 0.0, [0.0, 0.0]
        #: The account of the latest collective that the card did not wait for.
        self._sending = [0.0, 0.0]
        #: When each of those ends, with its account; and the latest of a running backward pass.
        self._arrivals: dict[Launch, tuple[float, list[float]]] = {}
        self._reducing: Launch | None = None
        #: When the card last began to use a result. FSDP gathers the next layer from then on.
        self._needed_s = 0.0
        self._drawing: list[drawing.Launched] | None = None
        self._in_step: dict[Placed, list[float]] = {}
        #: How many of those there were at the latest launch in a module.
        self._until_a_module = 0

    @property
    def has_a_step(self) -> bool:
        return bool(self._steps)

    def begin_step(self) -> None:
        if len(self._steps) < MAX_STEPS and self not in self._readers:
            self._rewind()
            self._drawing = [] if len(self._steps) < 2 else None
            self._readers.append(self)

    def add(self, placed: Iterable[Placed]) -> None:
        in_step, drawn = self._in_step, self._drawing
        if drawn is not None and len(drawn) >= _MOST_DRAWN:
            drawn = None
        for key in placed:
            launch, _, layer, phase = key
            if (account := in_step.get(key)) is None:
                account = in_step[key] = [0, 0.0]
            account[0] += 1
            if layer is not None:
                self._until_a_module = len(in_step)
            if self._reducing is not None and phase != "backward":
                self.wait_for(self._reducing)
                self._reducing = None
            began_s, card_s = self._host_s, self._card_s
            self._launching_s += launch.host_s
            self._host_s = host_s = began_s + launch.host_s
            if (idle_s := host_s - card_s) > 0:
                card_s = host_s
                if self._lost_s:  # Without that wait, the card would have had work in hand.
                    owed_s = min(idle_s, self._lost_s)
                    self._lost_s, idle_s = self._lost_s - owed_s, idle_s - owed_s
                    self._wait[1] += owed_s
                account[1] += idle_s
            self._card_s = card_s = card_s + launch.busy_s
            self._busy_s += launch.busy_s
            if launch.link_s:
                ready_s = max(host_s, self._needed_s) if launch.is_prefetched else card_s
                self._link_s = max(self._link_s, ready_s) + launch.link_s
                self._sending, self._arrivals[launch] = account, (self._link_s, account)
                self._reducing = launch if phase == "backward" else None
            elif launch.waits:
                self._lost_s, self._wait, self._host_s = card_s - host_s, account, card_s
            if drawn is not None:
                drawn.append((launch, layer, phase, began_s, self._host_s, card_s, self._link_s))

    def wait_for(self, collective: Launch) -> None:
        """The card's next kernel needs its result."""
        end_s, account = self._arrivals.pop(collective, (0.0, self._sending))
        if end_s > max(self._card_s, self._host_s):
            account[1] += end_s - self._card_s
            self._card_s = end_s
        self._needed_s = self._card_s

    def end_step(self) -> None:
        if self not in self._readers:
            return
        self.discard()
        if self._link_s > self._card_s:
            self._sending[1] += self._link_s - self._card_s
        if not self._steps:
            self._first = self._stage()
        if len(self._steps) == 1:  # The first step builds optimizer state, which later ones do not.
            self._forget()
        self._steps.append((max(self._card_s, self._link_s), self._busy_s, self._launching_s))
        for key, account in self._in_step.items():
            if (total := self._accounts.setdefault(key, account)) is not account:
                total[0] += account[0]
                total[1] += account[1]
        if len(self._accounts) > _MOST_ACCOUNTS:
            self._sum_up()
        if self._drawing is not None:
            self._drawn = tuple(drawing.of(self._drawing))
            self._drawing = None

    def _stage(self) -> Stage | None:
        accounts = islice(self._in_step.items(), self._until_a_module)
        return stages.of(accounts) if self.is_of_a_body else None

    def _stages(self, step_s: float) -> dict[When, Stage]:
        """A first step has a stage only if its modules take longer than all of a usual one."""
        found: dict[When, Stage] = {}
        if len(self._steps) > 1 and self._first and self._first.cost.step_s > step_s:
            found["before"] = self._first
        if self in self._readers and (last := self._stage()):
            found["after"] = last
        return found

    def discard(self) -> None:
        if self in self._readers:
            self._readers.remove(self)

    def _sum_up(self) -> None:
        for (launch, line, layer, phase), (calls, idle_s) in self._accounts.items():
            busy_s = calls * launch.busy_s
            self._reasons[line].add_reasons(launch, calls, idle_s)
            if launch.link_reason == "link":
                self._linked_s += calls * (launch.link_s or launch.reasons.get("link", 0.0))
            self._kernels.add(launch.label, busy_s, idle_s)
            if line is not None:
                self._lines.add(line, busy_s, idle_s)
            if layer is not None:
                self._layers.add(_BLOCK.sub("*", layer), busy_s, idle_s)
            self._gains.add(launch, phase, calls)
            self._not_derived.update(filter(None, [launch.not_derived]))
            self._launching.update(filter(None, [launch.manner]))
        self._accounts.clear()

    def time(self) -> GpuTime | None:
        """None if no step gave the card anything to do, or if the card's speeds are not known."""
        steps, card = self._steps[1:] or self._steps, self._launches.card
        outside = self._stages(statistics.median_low(each[0] for each in steps)) if steps else {}
        self.discard()
        self._sum_up()
        if card.speeds is None or not any(busy_s for _, busy_s, _ in steps):
            return None
        count, everywhere = len(steps), Totals[Reason]()
        rows = [tuple(map(rounded, each)) for each in zip(*steps, strict=True)]
        step_s, busy_s, host_s = map(_spread, rows)
        for reasons in self._reasons.values():
            for reason, (busy, whole) in reasons.items():
                everywhere.add(reason, busy, whole - busy)
        least_s, most_s = _range(step_s.median, busy_s.median, host_s.median)
        chip = card.speeds, card.gb_per_s, card.capability, card.multiprocessors, card.cache_bytes
        model = repr((VERSION, self._launches.constants, *chip))
        return GpuTime(
            gpu=card.name,
            model=hashlib.sha256(model.encode()).hexdigest()[:8],
            steps=count,
            step_s=step_s,
            busy_s=busy_s,
            host_s=host_s.median,
            # Compiled code may have been priced as its operators, which it is faster than.
            least_s=None if COMPILED in self._not_derived else least_s,
            most_s=None if self._not_derived else most_s,
            not_derived=tuple(sorted(self._not_derived)),
            reasons=spent(everywhere.costliest(count)),
            lines=tuple(
                line_cost(at, cost, self._reasons[at].costliest(count))
                for at, cost in self._lines.costliest(count).items()
            ),
            layers=self._layers.costliest(count),
            kernels=self._kernels.costliest(count),
            gains=self._gains.of_a_step(count, *map(statistics.fmean, rows[1:])),
            timeline=self._drawn,
            stages=outside,
            launching=tuple(sorted(self._launching)),
            link_s=rounded(self._linked_s / count),
            each_step_s=rows[0] if step_s.low < step_s.high else (),
            each_busy_s=rows[1] if busy_s.low < busy_s.high else (),
        )


def _range(step_s: float, busy_s: float, host_s: float) -> tuple[float, float]:
    """At the least, host and card overlap fully. At the most, they do no more than predicted."""
    least_s, most_s = (
        max(busy_s * card, host_s * host) for card, host in zip(CARD_RANGE, HOST_RANGE, strict=True)
    )
    return rounded(least_s), rounded(most_s * step_s / max(busy_s, host_s, 1e-12))


def _spread(seconds: Iterable[float]) -> Spread:
    ordered = sorted(seconds)
    return Spread(ordered[0], statistics.median_low(ordered), ordered[-1])
