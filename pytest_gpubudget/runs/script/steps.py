"""In the script's process: telling where one pass of its training loop ends."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch.optim.optimizer import Optimizer

from pytest_gpubudget.tracking.optimizers import after_each_step, around_each_step


class _Pace:
    """Where optimizers take turns, as in a GAN, one of them sets the pace for all.

    That is the first to step. Another takes over once that one is gone, or has missed a turn.
    """

    def __init__(self) -> None:
        self._leader: Callable[[], Optimizer | None] = lambda: None
        self._since: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def is_set_by(self, optimizer: Optimizer) -> bool:
        leader = self._leader()
        if leader is None or leader is optimizer or optimizer in self._since:
            self._leader = weakref.ref(optimizer)
            self._since.clear()
            return True
        self._since.add(optimizer)
        return False


@contextmanager
def after_each_pass(callback: Callable[[], None]) -> Iterator[None]:
    """Calls back after each `step()` of the optimizer that sets the pace."""
    pace, stepped = _Pace(), list[Optimizer]()

    def after_the_outermost() -> None:
        ends_a_pass = pace.is_set_by(stepped[-1])
        stepped.clear()
        if ends_a_pass:
            callback()

    with around_each_step(lambda _: None, stepped.append), after_each_step(after_the_outermost):
        yield
