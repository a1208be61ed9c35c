"""One side's part in a pair of runs that take turns."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch

from pytest_gpubudget.model.measurement import Measurement
from pytest_gpubudget.stats.sampling import BLOCK, MAX_STEPS

#: A turn is as short as this allows, since the machine's pace changes within milliseconds.
_TURN_S = 0.002
#: The most seconds and turns on each side, where the test leaves the number of steps open.
_RUN_S, _TURNS = 0.4, 60


@dataclass(frozen=True)
class Turns:
    """Paces one side of a pair. Both derive the same rhythm from pytest's own measurement."""

    #: Blocks until it is this side's turn.
    wait: Callable[[], None]
    #: Picks the core that both sides share.
    seed: int

    def is_over(self, known: Measurement | None, index: int) -> bool:
        """Before this step. Those of the warm-up, below zero, need no turn."""
        return index >= 0 and index % _steps_a_turn(known) == 0

    def steps(self, known: Measurement | None) -> int:
        count = min(_RUN_S / _step_s(known), _TURNS * _steps_a_turn(known), MAX_STEPS)
        return BLOCK * max(1, round(count / BLOCK))

    @contextmanager
    def on_the_shared_core(self) -> Iterator[None]:
        """Cores differ in pace. Several threads need them all, and then share them anyway."""
        if torch.get_num_threads() > 1 or not hasattr(os, "sched_setaffinity"):
            yield
            return
        cores = sorted(os.sched_getaffinity(0))
        with suppress(OSError):
            os.sched_setaffinity(0, {cores[self.seed % len(cores)]})
        try:
            yield
        finally:
            with suppress(OSError):
                os.sched_setaffinity(0, cores)


def _steps_a_turn(known: Measurement | None) -> int:
    block = known.run.block if known is not None and known.run is not None else 1
    return block * max(1, round(_TURN_S / _step_s(known) / block))


def _step_s(known: Measurement | None) -> float:
    return known.run.cost_s if known is not None and known.run is not None else _RUN_S
