"""Stand-ins for process groups, DDP and `DataParallel`. On a rank, gloo does NCCL's work."""

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from typing import Any

import torch
import torch.distributed as dist

from pytest_gpubudget.predict.device import presence, sharding, sync_batch_norm
from pytest_gpubudget.predict.device.redirector import CALL, Redirector, cannot_stand_in, check_card
from pytest_gpubudget.system import roles
from pytest_gpubudget.system.patching import added, patched
from pytest_gpubudget.tracking import internals

__tracebackhide__ = True

Arguments = dict[str, Any]


@contextmanager
def standing_in() -> Iterator[None]:
    with ExitStack() as stack:

        def change(owner: Any, name: str, how: Callable[[Arguments], None]) -> None:
            stack.enter_context(added(owner, name, changing(getattr(owner, name), how)))

        @cache
        def change_sharding() -> None:
            """It is slow to import, and of no use without a process group."""
            for owner, name, value in list(sharding.replacements()):
                stack.enter_context(added(owner, name, value))
            stack.enter_context(sync_batch_norm.standing_in())

        def start_group(arguments: Arguments) -> None:
            change_sharding()
            _without_nccl(arguments)

        stack.enter_context(_moving_inputs())
        if dist.is_available():
            change(dist, "init_process_group", start_group)
            change(dist, "new_group", _without_nccl)
            change(dist, "barrier", _without_cards)
            stack.enter_context(_placing_buckets())
            if roles.local_place() is not None or dist.is_initialized():
                change_sharding()
        yield


def changing(function: Callable[..., Any], change: Callable[[Arguments], None]) -> Any:
    """`function`, with its arguments first passed by name to `change`, which may edit them."""
    signature = inspect.signature(function)

    @wraps(function)
    def changed(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        change(call.arguments)
        return function(*call.args, **call.kwargs)

    return changed


def _without_nccl(arguments: Arguments) -> None:
    if "nccl" in str(arguments.get("backend")).lower():
        if roles.local_place() is None and arguments.get("world_size", 1) != 1:
            raise cannot_stand_in("NCCL on several ranks, outside profiler.spawn and torchrun")
        arguments["backend"] = "gloo"
        arguments.pop("pg_options", None)
    _without_cards(arguments)


def _without_cards(arguments: Arguments) -> None:
    cards = [arguments.pop(name, None) for name in ("device_id", "output_device")]
    for card in (*cards, *(arguments.pop("device_ids", None) or ())):
        check_card(card)


@contextmanager
def _moving_inputs() -> Iterator[None]:
    """DDP with `device_ids` moves each input to its card. `DataParallel` moves the model too."""
    one, many = torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel
    start_one, start_many = one.__init__, changing(many.__init__, _without_cards)
    move = internals.find("to_kwargs")

    def name_the_card(wrapper: Any) -> None:
        wrapper.device_ids, wrapper.output_device = [Redirector.cuda.index], Redirector.cuda.index

    @wraps(start_one)
    def start_with_the_model(self: Any, *args: Any, **kwargs: Any) -> None:
        start_one(self, *args, **kwargs)
        if presence.is_shown() and type(self).scatter is one.scatter:  # Its own would need CUDA.
            name_the_card(self)
            self.src_device_obj = Redirector.cuda
            self.module.to(Redirector.cuda)

    @wraps(start_many)
    def start_as_on_the_cpu(
        self: Any, module: Any, device_ids: Any = None, *a: Any, **k: Any
    ) -> None:
        start_many(self, module, device_ids, *a, **k)
        if device_ids:
            name_the_card(self)

    def move_there(args: Any, kwargs: Any, *_: object) -> Any:
        return move(args, kwargs, Redirector.cuda, False)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.device_ids and (args or kwargs):
            (args,), (kwargs,) = move_there(args, kwargs)
        return self.module(*args, **kwargs)

    with (
        # Beside a real GPU, it would scatter to that.
        added(*internals.place("get_available_device_type"), type(None)),
        added(one, "__init__", start_with_the_model),
        added(one, "forward", forward),
        added(many, "__init__", start_as_on_the_cpu),
        added(*internals.place("to_kwargs"), move_there),
    ):
        yield


@contextmanager
def _placing_buckets() -> Iterator[None]:
    """DDP makes its buckets in C++, beside the weights. No torch function says where that is."""
    start, rebuild = internals.Reducer.__init__, internals.find("rebuild_buckets")
    #: By the id of a reducer, which takes no attributes: a weight of its model.
    weights: dict[int, weakref.ref[torch.Tensor]] = {}

    def start_beside(reducer: Any, params: list[torch.Tensor], *args: Any, **kwargs: Any) -> None:
        weights[id(reducer)] = weakref.ref(params[0])
        with patched(CALL, "args", (params[0],)):
            start(reducer, params, *args, **kwargs)

    def rebuild_beside(reducer: Any) -> Any:
        weight = weights.get(id(reducer))
        with patched(CALL, "args", (weight and weight(),)):
            return rebuild(reducer)

    with (
        added(internals.Reducer, "__init__", start_beside),
        added(*internals.place("rebuild_buckets"), rebuild_beside),
    ):
        yield
