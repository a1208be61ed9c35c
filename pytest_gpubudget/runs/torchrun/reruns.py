"""Fresh runs under torchrun: every rank starts one process, and together they form a new world."""

import random
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from pytest_gpubudget.measure.merging import Part, merge
from pytest_gpubudget.model.errors import RunError, ShutOut
from pytest_gpubudget.model.measurement import Manner, Measured, Metric
from pytest_gpubudget.runs.pool import Launch, Pool
from pytest_gpubudget.runs.reruns import ONE_PROCESS, Request, unwrapped
from pytest_gpubudget.runs.torchrun.exchange import Exchange


class _Failure(NamedTuple):
    #: The earliest is the cause of the others.
    after_s: float
    error: RunError


@dataclass(frozen=True)
class RankRunSource:
    """Gives the gate fresh runs of all ranks, which ask for the same runs in the same order."""

    exchange: Exchange
    nodeid: str
    own: Part
    metric: Metric
    #: Of the revision (True) or of the work tree (False).
    launch: Callable[[bool], Launch]
    timeout_s: float

    def timed(self, index: int, manners: Mapping[str, Manner]) -> Measured:
        return self._run(False, "time", manners)

    def counted(self, revision: bool) -> Measured:
        return self._run(revision, "work")

    def of_revision(self) -> Measured:
        return self._run(True, "memory")

    def in_turns(self, index: int, manners: Mapping[str, Manner]) -> tuple[Measured, Measured]:
        """Whole runs take turns, as ranks that wait for each other cannot stop between steps."""
        first = self.exchange.gather(random.Random().random() < 0.5)[0]
        sides = {revision: self._run(revision, "time", manners) for revision in (first, not first)}
        return sides[False], sides[True]

    def _run(
        self,
        revision: bool,
        purpose: Literal["time", "memory", "work"],
        manners: Mapping[str, Manner] | None = None,
    ) -> Measured:
        known = {m.name: m for m in self.own.measurements}
        request = Request(self.nodeid, purpose, known, manners=manners or {})
        with ExitStack() as stack:
            variables = stack.enter_context(self.exchange.meeting_place())
            began = time.monotonic()
            try:
                launch = self.launch(revision)
                # A process group that imports have started would not survive a fork.
                launch = replace(launch, environ={**launch.environ, **variables}, may_fork=False)
                pool = stack.enter_context(closing(Pool(launch)))
                # A failure ends the process, and with it the others' wait in a collective.
                with pool.worker(self.nodeid, 0) as worker:
                    measured = unwrapped(worker.ask(request, self.timeout_s))
                reply: Part | _Failure = replace(self.own, measurements=list(measured.values()))
            except RunError as error:
                reply = _Failure(time.monotonic() - began, error)
            replies = self.exchange.gather(reply).values()
        if failures := [each for each in replies if isinstance(each, _Failure)]:
            first = min(failures, key=lambda each: each.after_s).error
            raise RunError(ONE_PROCESS) if isinstance(first, ShutOut) else first
        parts = [each for each in replies if isinstance(each, Part)]
        return {each.name: each for each in merge(parts, self.metric)}
