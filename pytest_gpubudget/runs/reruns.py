"""Asking the pools for the fresh runs of one test."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

from pytest_gpubudget.errors import RunError
from pytest_gpubudget.model import Measurement
from pytest_gpubudget.runs.channel import TURN
from pytest_gpubudget.runs.pool import Pool

ONE_PROCESS = "the GPU is in exclusive-process mode, and admits no process beside pytest's own"


def is_shut_out(error: RunError) -> bool:
    """By CUDA's own words. The card's mode does not tell, as MPS lets others in."""
    return "busy or unavailable" in str(error)


@dataclass(frozen=True)
class Request:
    nodeid: str
    #: "time" tracks nothing, "memory" measures as pytest does, and "work" is instrumented.
    purpose: Literal["time", "memory", "work"]
    #: What pytest's own run measured, for a test that reads its figures.
    known: Mapping[str, Measurement]
    #: Given to both sides of a pair of runs, which then take turns.
    pair_seed: int | None = None
    #: The measurements that wait for a GPU after each step.
    step_by_step: Sequence[str] = ()


@dataclass(frozen=True)
class Reruns:
    nodeid: str
    known: Mapping[str, Measurement]
    #: The pool of the revision (True) or of the work tree (False).
    pool: Callable[[bool], Pool]
    timeout_s: float
    progress: Callable[[str], None]
    #: Answers in pytest's own process.
    here: Callable[[Request], Mapping[str, Measurement]]

    def timed(self, index: int, step_by_step: Sequence[str]) -> Mapping[str, Measurement]:
        self.progress(f"timing: fresh run {index + 1}")
        request = Request(self.nodeid, "time", self.known, step_by_step=step_by_step)
        return self._run(False, request, index)

    def counted(self, revision: bool) -> Mapping[str, Measurement]:
        self.progress("an instrumented fresh run")
        return self._run(revision, Request(self.nodeid, "work", self.known), 0)

    def of_revision(self) -> Mapping[str, Measurement]:
        self.progress("measuring the revision")
        return self._run(True, Request(self.nodeid, "memory", self.known), 0)

    def _run(self, revision: bool, request: Request, index: int) -> Mapping[str, Measurement]:
        pool = self.pool(revision)
        if not pool.is_shut_out:
            try:
                with pool.worker(self.nodeid, index) as worker:
                    reply = worker.ask(request, self.timeout_s)
                return _unwrapped(reply)
            except RunError as error:
                if not is_shut_out(error):
                    raise
                pool.shut_out()
        if revision:
            raise RunError(ONE_PROCESS)
        return self.here(request)

    def in_turns(self, index: int) -> tuple[Mapping[str, Measurement], Mapping[str, Measurement]]:
        self.progress(f"timing: pair {index + 1}")
        chance = random.Random()  # Its own, as the global one is the user's.
        request = Request(self.nodeid, "time", self.known, pair_seed=chance.getrandbits(16))
        with ExitStack() as stack:
            pools = [self.pool(old) for old in (False, True)]
            sides = [stack.enter_context(pool.worker(self.nodeid, index)) for pool in pools]
            for side in sides:
                side.send(request)
            # Both set up their fixtures at once. From the test's body on, only one runs.
            replies = [side.receive(self.timeout_s) for side in sides]
            while waiting := [n for n, reply in enumerate(replies) if reply == TURN]:
                for n in chance.sample(waiting, len(waiting)):
                    replies[n] = sides[n].ask(TURN, self.timeout_s)
        return _unwrapped(replies[0]), _unwrapped(replies[1])


def _unwrapped(reply: Mapping[str, Measurement] | RunError) -> Mapping[str, Measurement]:
    if isinstance(reply, RunError):
        raise reply
    return reply
