"""Making this process rank 0 of many for a while, on torch's fake process group."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist

from pytest_gpubudget.predict.device import dtensors
from pytest_gpubudget.predict.device.distributed import Arguments, changing
from pytest_gpubudget.predict.device.fake_collectives import Observer, carried_out_alone
from pytest_gpubudget.system.patching import added, patched
from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.collectives import CARDS_IN_A_MACHINE

__tracebackhide__ = True

#: Where torch.distributed keeps what it knows of its groups.
_TABLES = ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "tags_to_pg", "pg_to_tag")
#: accelerate finds its place among the ranks once for the process, and keeps it in these.
_ACCELERATE_STATES = ("PartialState", "AcceleratorState", "GradientState")


@contextmanager
def as_rank_0(size: int, observer: Observer) -> Iterator[None]:
    """The block finds a started group of `size` ranks. `observer` is handed each collective.

    A group that the process has already is set aside, and everything is put back afterwards.
    """
    with ExitStack() as stack:
        stack.enter_context(_as_from_torchrun(size))
        stack.enter_context(_without_other_groups())
        stack.enter_context(_without_accelerates_state())
        stack.enter_context(_with_fake_groups(size))
        stack.enter_context(_saving_alone())
        for owner, name, value in dtensors.planning_unseen():
            stack.enter_context(added(owner, name, value))
        # Each work is done when its call returns.
        stack.enter_context(added(dist.Work, "is_completed", lambda work: True))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.enter_context(carried_out_alone(observer))
        yield


@contextmanager
def _as_from_torchrun(size: int) -> Iterator[None]:
    """What the rank itself sets is undone too, as it would have ended with its process."""
    before = dict(os.environ)
    on_a_machine = size if size % CARDS_IN_A_MACHINE else CARDS_IN_A_MACHINE
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(size))
    os.environ.update(LOCAL_WORLD_SIZE=str(on_a_machine), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _without_other_groups() -> Iterator[None]:
    names = dict(internals.find("pg_names"))
    fresh: dict[str, object] = {name: {} for name in _TABLES}
    fresh |= {"world": internals.World(), "group_count": 0}
    with ExitStack() as stack:
        for name, value in (fresh | dict.fromkeys(("backend", "default_pg_init_method"))).items():
            stack.enter_context(internals.replaced(name, value))
        stack.enter_context(patched(sys, "excepthook", sys.excepthook))  # A group sets its own.
        _forget_groups()
        try:
            yield
        finally:
            _forget_groups()
            for group, name in names.items():
                internals.register_process_group(name, group)


def _forget_groups() -> None:
    """DTensor's plans hold meshes, which would pass for a later world's of the same shape."""
    internals.unregister_all_process_groups()
    if clear := internals.find("clear_sharding_prop_cache"):
        clear()
    else:
        internals.find(
            "op_dispatcher"
        ).sharding_propagator.propagate_op_sharding.cache.cache_clear()
    internals.gen_transform_infos.cache_clear()


@contextmanager
def _without_accelerates_state() -> Iterator[None]:
    def states() -> list[dict[str, Any]]:
        module = sys.modules.get("accelerate.state")
        return [getattr(module, name)._shared_state for name in _ACCELERATE_STATES if module]

    before = [(state, dict(state)) for state in states()]
    for state in states():
        state.clear()
    try:
        yield
    finally:
        for state in states():
            state.clear()
        for state, held in before:
            state.update(held)


@contextmanager
def _with_fake_groups(size: int) -> Iterator[None]:
    """Code that starts the group itself finds it started, and each further group is fake too."""
    internals.find("FakeStore")  # Its module registers the back end.
    start, is_over = dist.init_process_group, False

    @wraps(start)
    def start_once(*args: Any, **kwargs: Any) -> None:
        if is_over:  # A module that was imported meanwhile has kept this function.
            dist.init_process_group(*args, **kwargs)
        elif not dist.is_initialized():
            start("fake", store=internals.HashStore(), rank=0, world_size=size)

    def make_it_fake(arguments: Arguments) -> None:
        arguments.update(backend=dist.Backend("fake"), backend_options=None, device_id=None)

    make_group = changing(internals.find("new_process_group_helper"), make_it_fake)
    with ExitStack() as stack:
        stack.enter_context(internals.replaced("new_process_group_helper", make_group))
        for module in _modules_with(start):
            stack.enter_context(added(module, start.__name__, start_once))
        try:
            start_once()
            yield
        finally:
            is_over = True
            if dist.is_initialized():
                dist.destroy_process_group()


@contextmanager
def _saving_alone() -> Iterator[None]:
    """torch.distributed.checkpoint would miss the other ranks' shards, and give them its work."""
    start, check = internals.DistWrapper.__init__, internals.find("validate_global_plan")
    start_alone = changing(start, lambda arguments: arguments.update(use_dist=False))

    def check_nothing(plans: Any, metadata: Any) -> Any:
        return check(plans, replace(metadata, state_dict_metadata={}))

    with (
        added(internals.DistWrapper, "__init__", start_alone),
        internals.replaced("validate_global_plan", check_nothing),
    ):
        yield


def _modules_with(function: Callable[..., Any]) -> list[object]:
    """Those that have imported it by its name, with or without a wrapper."""
    name, inner = function.__name__, inspect.unwrap(function)
    return [
        module
        for module in list(sys.modules.values())
        if inspect.ismodule(module) and inspect.unwrap(vars(module).get(name, len)) is inner
    ]
