"""Seeing the steps of training code that knows nothing of the profiler."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)


@contextmanager
def after_each_step(callback: Callable[[], None]) -> Iterator[None]:
    """Calls back after each `optimizer.step()`; once, if it steps other optimizers inside."""
    depth = 0

    def before(*_: object) -> None:
        nonlocal depth
        depth += 1

    def after(*_: object) -> None:
        nonlocal depth
        depth -= 1
        if depth <= 0:
            callback()

    handles = [
        register_optimizer_step_pre_hook(torch.compiler.disable(before)),
        register_optimizer_step_post_hook(torch.compiler.disable(after)),
    ]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()
