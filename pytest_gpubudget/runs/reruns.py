"""Asking the pools for the fresh runs of one test."""

import random
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Literal

from pytest_gpubudget.model.errors import RunError, ShutOut
from pytest_gpubudget.model.measurement import Manner, Measured, Measurement
from pytest_gpubudget.runs.channel import TURN, Connection
from pytest_gpubudget.runs.pool import Pool
from pytest_gpubudget.runs.spare import Spare

ONE_PROCESS = "the GPU is in exclusive-process mode, and admits no process beside pytest's own"
_PATIENCE_S = 10


@dataclass(frozen=True)
class Request:
    nodeid: str
    #: "time" tracks nothing, "memory" measures as pytest does, and "work" is instrumented.
    purpose: Literal["time", "memory", "work"]
    #: What pytest's own run measured, for a test that reads its figures.
    known: Measured
    #: Given to both sides of a pair of runs, which then take turns.
    pair_seed: int | None = None
    #: By the name of the measurement.
    manners: Mapping[str, Manner] = field(default_factory=dict)


@dataclass
class Overlap:
    #: Whether both sides' fixtures can be set up at once: not if they need one lock or port.
    is_possible: bool = True


@dataclass(frozen=True)
class FreshRunSource:
    """Gives the gate the fresh runs of one test."""

    nodeid: str
    known: Measured
    #: The pool of the revision (True) or of the work tree (False).
    pool: Callable[[bool], Pool | Spare | None]
    timeout_s: float
    #: What the test and its fixtures took in pytest's own process.
    took_s: float
    progress: Callable[[str], None]
    #: Answers in pytest's own process.
    here: Callable[[Request], Measured]
    overlap: Overlap

    def timed(self, index: int, manners: Mapping[str, Manner]) -> Measured:
        self.progress(f"timing: fresh run {index + 1}")
        request = Request(self.nodeid, "time", self.known, manners=manners)
        return self._run(False, request, index)

    def counted(self, revision: bool) -> Measured:
        self.progress("an instrumented fresh run")
        return self._run(revision, Request(self.nodeid, "work", self.known), 0)

    def of_revision(self) -> Measured:
        self.progress("measuring the revision")
        return self._run(True, Request(self.nodeid, "memory", self.known), 0)

    def _run(self, revision: bool, request: Request, index: int) -> Measured:
        pool = self.pool(revision)
        if pool is not None and not pool.is_shut_out:
            try:
                with pool.worker(self.nodeid, index) as worker:
                    reply = worker.ask(request, self.timeout_s)
                return unwrapped(reply)
            except ShutOut:
                if not isinstance(pool, Pool):
                    raise
                pool.shut_out()
        if revision:
            raise RunError(ONE_PROCESS)
        return self.here(request)

    def in_turns(self, index: int, manners: Mapping[str, Manner]) -> tuple[Measured, Measured]:
        self.progress(f"timing: pair {index + 1}")
        chance = random.Random()  # Its own, as the global one is the user's.
        request = Request(self.nodeid, "time", self.known, chance.getrandbits(16), manners)
        new, old = self._pair(request, index, chance)
        return sharing_a_process(new) if isinstance(self.pool(False), Spare) else new, old

    def _pair(
        self, request: Request, index: int, chance: random.Random
    ) -> tuple[Measured, Measured]:
        if self.overlap.is_possible:
            with suppress(RunError):
                return self._side_by_side(request, index, chance)
        sides = {old: self._alone(old, request, index) for old in chance.sample([False, True], 2)}
        self.overlap.is_possible = False
        return sides[False], sides[True]

    def _worker(self, revision: bool, index: int) -> AbstractContextManager[Connection]:
        pool = self.pool(revision)
        assert pool is not None
        return pool.worker(self.nodeid, index)

    def _side_by_side(
        self, request: Request, index: int, chance: random.Random
    ) -> tuple[Measured, Measured]:
        with ExitStack() as stack:
            sides = [stack.enter_context(self._worker(old, index)) for old in (False, True)]
            for side in sides:
                side.send(request)
            # Both set up their fixtures at once. From the test's first step on, only one runs.
            # One that takes too long is taken to be waiting for what the other holds.
            patience_s = min(self.timeout_s, _PATIENCE_S + 3 * self.took_s)
            replies = [side.receive(patience_s) for side in sides]
            while waiting := [n for n, reply in enumerate(replies) if reply == TURN]:
                for n in chance.sample(waiting, len(waiting)):
                    replies[n] = sides[n].ask(TURN, self.timeout_s)
        return unwrapped(replies[0]), unwrapped(replies[1])

    def _alone(self, revision: bool, request: Request, index: int) -> Measured:
        with self._worker(revision, index) as worker:
            reply = worker.ask(request, self.timeout_s)
            while reply == TURN:
                reply = worker.ask(TURN, self.timeout_s)
        return unwrapped(reply)


def unwrapped(reply: Measured | RunError) -> Measured:
    if isinstance(reply, RunError):
        raise reply
    return reply


def sharing_a_process(measured: Measured) -> dict[str, Measurement]:
    return {
        name: replace(each, run=each.run and replace(each.run, shares_process=True))
        for name, each in measured.items()
    }
