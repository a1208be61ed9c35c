"""Fresh runs under torchrun: every rank starts one process, and together they form a new world."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from pytest_gpubudget.measure.merging import Part, merge
from pytest_gpubudget.model.errors import RunError, ShutOut
from pytest_gpubudget.model.measurement import Manner, Measured, Metric
from pytest_gpubudget.runs.pool import Launch, Pool
from pytest_gpubudget.runs.reruns import ONE_PROCESS, Request
from pytest_gpubudget.runs.torchrun.exchange import Exchange
from pytest_gpubudget.system.processes import free_port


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
        port = self.exchange.gather(free_port())[0]
        known = {m.name: m for m in self.own.measurements}
        request = Request(self.nodeid, purpose, known, manners=manners or {})
        own = {"MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "False"}
        pool = None
        try:
            try:
                launch = self.launch(revision)
                # A process group that imports have started would not survive a fork.
                pool = Pool(replace(launch, environ={**launch.environ, **own}, may_fork=False))
                with pool.worker(self.nodeid, 0) as worker:
                    reply = worker.ask(request, self.timeout_s)
            except RunError as error:
                reply = error
            if not isinstance(reply, RunError):
                reply = replace(self.own, measurements=list(reply.values()))
            replies = self.exchange.gather(reply)
        finally:
            if pool is not None:
                pool.close()
        for reply in replies.values():
            if isinstance(reply, RunError):
                raise RunError(ONE_PROCESS) if isinstance(reply, ShutOut) else reply
        return {each.name: each for each in merge(list(replies.values()), self.metric)}
