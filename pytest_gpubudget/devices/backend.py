"""What the profiler needs from a device, and the choice of one."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Protocol

import torch

from pytest_gpubudget.devices.cpu import CpuBackend
from pytest_gpubudget.devices.cuda.backend import CardMemory, CudaBackend
from pytest_gpubudget.devices.predicted import PredictedBackend
from pytest_gpubudget.devices.stopwatch import Stopwatch
from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.model.errors import SettingError
from pytest_gpubudget.model.measurement import GpuStatus, Memory, Peaks
from pytest_gpubudget.tracking.reach import FixtureTensors
from pytest_gpubudget.tracking.tracker import Tracker


class Backend(Protocol):
    """A device, as a meter needs it: its peaks, its clock and its state."""

    device: torch.device

    @property
    def slows_steps(self) -> bool:
        """Whether tracking memory makes a step take longer."""

    @property
    def others(self) -> Sequence[CardMemory]:
        """The other cards that the process may use. `tracking` and `reset_peaks` cover them."""

    @property
    def tracker(self) -> Tracker | None:
        """What follows the operators, if tracking does."""

    @property
    def restarts(self) -> int:
        """Goes up when the peaks so far have turned out to be void."""

    def tracking(self, holdings: Sequence[FixtureTensors]) -> AbstractContextManager[None]:
        """Counts `holdings` and all that is allocated from here on, and nothing else."""

    def pause(self) -> AbstractContextManager[None]:
        """Stops tracking for a while, if tracking slows the steps."""

    def peaks(self) -> Peaks:
        """The highest figures since `reset_peaks`."""

    def reset_peaks(self) -> None: ...

    def live_bytes(self) -> int: ...

    def earlier_bytes(self) -> int:
        """The part of `live_bytes` that was there all along, but counts only since it was used."""

    def collected_bytes(self) -> int:
        """What only the garbage collector has freed so far."""

    def live_allocations(self) -> int | None: ...

    def release(self) -> None:
        """Gives back garbage, caches and workspaces, as before a test."""

    def describe(self, peaks: Peaks) -> Memory:
        """The peaks, with their source and the reason for each that is missing."""

    def overhead_s(self) -> float:
        """An upper estimate of the time that tracking has added so far."""

    def synchronize(self) -> None:
        """Waits until the device has done all that it was asked to."""

    def stopwatch(self, with_reference: bool, block: int) -> Stopwatch:
        """A device that works behind the host is waited for after `block` steps."""

    def status(self) -> GpuStatus | None: ...


def backend_for(
    device: torch.device, card: Card | None = None, counts_the_host: bool = False
) -> Backend:
    """Without a GPU, it predicts for `card` if there is one."""
    if device.type == "cuda":
        return CudaBackend(device)
    return CpuBackend() if card is None else PredictedBackend(card, counts_the_host)


def maker_of(backend: Backend) -> Callable[[torch.device], Backend]:
    """Makes a back end of the same kind, in another process."""
    if isinstance(backend, CpuBackend) and backend.is_instrumented:
        return CpuBackend
    return partial(backend_for, card=getattr(backend, "card", None))


def resolve_device(name: str) -> torch.device:
    """The device for `auto`, `cpu`, `cuda` or `cuda:N`. It does not create a CUDA context."""
    match = re.fullmatch(r"auto|cpu|cuda(?::([0-9]+))?", name.strip().lower())
    if match is None:
        raise SettingError(f"expected auto, cpu, cuda or cuda:N, got {name!r}")
    if match[0] == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if match[0] == "auto":
        return torch.device("cuda", 0) if count else torch.device("cpu")
    index = int(match[1] or 0)
    if index < count:
        return torch.device("cuda", index)
    if count:
        cause = f"torch sees only cuda:0{f' to cuda:{count - 1}' if count > 1 else ''}"
    elif torch.backends.cuda.is_built():
        cause = "torch sees no GPU (check the driver and CUDA_VISIBLE_DEVICES)"
    else:
        cause = f"torch {torch.__version__} was built without CUDA"
    raise SettingError(f"{match[0]} is not available: {cause}")
