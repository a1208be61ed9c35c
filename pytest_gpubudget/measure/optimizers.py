"""Seeing the steps of training code that knows nothing of the profiler."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

Hook = Callable[[Optimizer], None]


@contextmanager
def around_each_step(before: Hook, after: Hook) -> Iterator[None]:
    handles = [
        register(torch.compiler.disable(lambda optimizer, *_, hook=hook: hook(optimizer)))
        for register, hook in (
            (register_optimizer_step_pre_hook, before),
            (register_optimizer_step_post_hook, after),
        )
    ]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


@contextmanager
def after_each_step(callback: Callable[[], None]) -> Iterator[None]:
    """Calls back after each `optimizer.step()`; once, if it steps other optimizers inside."""
    depth = 0

    def before(_: Optimizer) -> None:
        nonlocal depth
        depth += 1

    def after(_: Optimizer) -> None:
        nonlocal depth
        depth -= 1
        if depth <= 0:
            callback()

    with around_each_step(before, after):
        yield
