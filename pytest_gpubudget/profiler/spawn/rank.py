"""The inside of a rank that `profiler.spawn` started."""

import faulthandler
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import wraps
from pathlib import Path
from typing import Any, NoReturn

import cloudpickle
import torch
import torch.distributed as dist

from pytest_gpubudget.devices.backend import resolve_device
from pytest_gpubudget.measure.meter import Meter
from pytest_gpubudget.predict.device import stand_ins
from pytest_gpubudget.profiler.profiler import Profiler
from pytest_gpubudget.profiler.spawn import shipping
from pytest_gpubudget.profiler.spawn.job import Ending, Job
from pytest_gpubudget.runs.journal import Journal
from pytest_gpubudget.tracking import frames, internals
from pytest_gpubudget.tracking.reach import FixtureTensors, reachable

#: A rank that has ended stays while its last messages arrive. Then any that waits for it raises.
_LINGER_S = 5


class _Unmeasured(BaseException):
    pass


def stack_file(folder: Path, rank: int) -> Path:
    return folder / f"stack-{rank}"


def main(job: Job, rank: int, folder: Path, pipe: Any) -> NoReturn:
    if hasattr(faulthandler, "register"):  # It answers even from inside a collective.
        faulthandler.register(signal.SIGUSR1, stack_file(folder, rank).open("w"))
    sys.path[:] = job.path
    sys.meta_path[:0] = job.finders
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    Journal.follow_inherited()
    ending: Ending | str
    try:
        ending = _run(job, rank, folder)
    except _Unmeasured as read:
        ending = Ending(unmeasured=read.args[0])
    except BaseException as error:
        ending = f"Rank {rank} of {len(job.devices)} raised {_described(error)}"
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    pipe.send(ending)
    time.sleep(_LINGER_S)
    os._exit(0)


def _run(job: Job, rank: int, folder: Path) -> Ending:
    device, size = resolve_device(job.devices[rank]), len(job.devices)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store = internals.FileStore(str(folder / "store"), size)
    dist.init_process_group(job.backend, store=store, rank=rank, world_size=size)
    _let_it_be_started_again()
    with ExitStack() as stack:
        if job.redirected_to is not None:
            stack.enter_context(stand_ins.standing_in(job.redirected_to))
        held: list[object] = []
        meter = job.new_backend and Meter(
            job.new_backend(device),
            holdings=lambda: [FixtureTensors("the function", reachable(held), [])],
            **job.meter,
        )
        profiler = Profiler(device, meter=meter, unmeasured=None if meter else _unmeasured)
        own = {"profiler": profiler, "device": profiler.device}
        function, args = shipping.unpack(job.packed, own)
        held += [function, args]
        call = shipping.bound(function, args, own | {"rank": rank, "world_size": size})
        returned = profiler._run_as_a_rank(call, job.repeats)
    packed = None
    with suppress(Exception):
        packed = cloudpickle.dumps(returned)
    return Ending(meter.measurements if meter else (), packed)


def _let_it_be_started_again() -> None:
    """Training code that starts the process group itself finds it started."""
    start: Callable[..., None] = dist.init_process_group

    @wraps(start)
    def start_once(*args: Any, **kwargs: Any) -> None:
        if not dist.is_initialized():
            start(*args, **kwargs)

    dist.init_process_group = dist.distributed_c10d.init_process_group = start_once


def _unmeasured(figure: str) -> NoReturn:
    raise _Unmeasured(figure)


def _described(error: BaseException) -> str:
    stack = traceback.extract_tb(error.__traceback__)
    shown = traceback.format_list([f for f in stack if not f.filename.startswith(frames.OWN)])
    return f"{type(error).__name__}: {error}\n{''.join(shown)}".rstrip()
