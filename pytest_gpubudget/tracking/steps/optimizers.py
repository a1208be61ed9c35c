"""Seeing the steps of training code that knows nothing of the profiler."""

import gc
import weakref
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.steps.updates import Loops

Hook = Callable[[Optimizer], None]
_HOOKS: list[tuple[Hook, Hook]] = []


@contextmanager
def around_each_step(before: Hook, after: Hook) -> Iterator[None]:
    handles = [
        register(torch.compiler.disable(lambda optimizer, *_, hook=hook: hook(optimizer)))
        for register, hook in (
            (register_optimizer_step_pre_hook, before),
            (register_optimizer_step_post_hook, after),
        )
    ]
    _HOOKS.append((before, after))
    try:
        yield
    finally:
        _HOOKS.remove((before, after))
        for handle in handles:
            handle.remove()


def tell_again(optimizer: Callable[[], Optimizer | None], is_after: bool) -> None:
    """Of a step that a CUDA graph replays, for which torch calls no hook."""
    if (own := optimizer()) is not None:
        for hooks in _HOOKS[:]:
            hooks[is_after](own)


class _Pace:
    """Where optimizers take turns, as in a GAN, one of them sets the pace for all.

    That is the first to step. Another takes over once that one is gone, or has missed a turn.
    """

    def __init__(self) -> None:
        self._leader: Callable[[], object] = lambda: None
        self._since: weakref.WeakSet[object] = weakref.WeakSet()

    def is_set_by(self, optimizer: object) -> bool:
        leader = self._leader()
        if leader is None or leader is optimizer or optimizer in self._since:
            self._leader = weakref.ref(optimizer)
            self._since.clear()
            return True
        self._since.add(optimizer)
        return False


@contextmanager
def after_each_pass(callback: Callable[[], None]) -> Iterator[Loops]:
    """Calls back after each `step()` of the optimizer that sets the pace, and not of one in it.

    Until one of torch's steps, a loop that updates its weights in another way counts as one.
    """
    pace, depth = _Pace(), 0

    def see(optimizer: object) -> None:
        if depth <= 0 and pace.is_set_by(optimizer):
            callback()

    def before(_: Optimizer) -> None:
        nonlocal depth
        depth += 1
        loops.stop()

    def after(optimizer: Optimizer) -> None:
        nonlocal depth
        depth -= 1
        see(optimizer)

    loops = Loops(see)
    with around_each_step(before, after), loops.watching():
        try:
            yield loops
        finally:
            loops.stop()


class Accumulation:
    """The optimizers that have not stepped, while gradients go on being added up for them."""

    def __init__(self, stepped: Container[int]) -> None:
        self._stepped = stepped
        kinds = _with_subclasses(Optimizer)
        found = (each for each in gc.get_referrers(*kinds) if type(each) in kinds)
        self._waiting: dict[weakref.ref[Optimizer], Any] = {
            weakref.ref(each): None for each in found if id(each) not in stepped
        }

    def goes_on(self) -> bool:
        """To be asked after each call. One that no call adds to is left out from then on."""
        waiting: dict[weakref.ref[Optimizer], Any] = {}
        for reference, before in self._waiting.items():
            optimizer = reference()
            if optimizer is not None and id(optimizer) not in self._stepped:
                now = _gradients(optimizer)
                waiting |= {reference: now} if now and now != before else {}
        self._waiting = waiting
        return bool(waiting)


def _with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_with_subclasses, kind.__subclasses__()))


def _gradients(optimizer: Optimizer) -> Any:
    weights = [w for group in vars(optimizer).get("param_groups", ()) for w in group["params"]]
    with internals.DisableTorchFunction():
        gradients = [w.grad for w in weights if w.grad is not None]
        return [(internals.cdata_of(each), internals.version_of(each)) for each in gradients]
