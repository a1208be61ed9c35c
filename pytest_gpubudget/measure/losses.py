"""Reading the number that a step returns."""

import ctypes
import numbers
from contextlib import nullcontext
from functools import cache
from typing import TypeGuard

import torch

from pytest_gpubudget.stats.sampling import BLOCK
from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.modes import unseen

_WIDEST_BYTES = 8


class Losses:
    """Collects what steps return. A GPU's is read once the card has been waited for anyway."""

    def __init__(self) -> None:
        self.values: list[float] = []
        self._unread: list[object] = []

    def add(self, returned: object, is_done: bool) -> None:
        """`is_done` says that the device has finished the step."""
        if not is_done and _is_plain_on_a_gpu(returned):
            self._unread.append(_copied(returned, slot=len(self._unread)))
        else:
            self._unread.append(as_loss(returned))
        if is_done:
            self.read()

    def read(self) -> None:
        """Call it when the device is idle, after a block of steps at the latest."""
        self.values += [loss for each in self._unread if (loss := as_loss(each)) is not None]
        self._unread.clear()


def as_loss(returned: object) -> float | None:
    """A step's return value as a number, if it is a scalar."""
    if isinstance(returned, torch.Tensor):
        if not _is_scalar(returned):
            return None
        with internals.DisableTorchDispatch() if type(returned) is torch.Tensor else nullcontext():
            return float(returned.item())  # Unseen by the counters: it is not the user's work.
    is_number = isinstance(returned, numbers.Real) and not isinstance(returned, bool)
    return float(returned) if is_number else None  # type: ignore[arg-type]


def _is_scalar(tensor: torch.Tensor) -> bool:
    return tensor.numel() == 1 and not (tensor.is_meta or tensor.is_complex())


def _is_plain_on_a_gpu(value: object) -> TypeGuard[torch.Tensor]:
    if type(value) is not torch.Tensor:
        return False
    return value.is_cuda and value.layout is torch.strided and _is_scalar(value)


def _copied(loss: torch.Tensor, slot: int) -> torch.Tensor:
    with unseen():
        target = _page_locked()[slot].view(loss.dtype)[:1]
        return target.copy_(loss.detach().reshape(1), non_blocking=True)


@cache
def _page_locked() -> torch.Tensor:
    """Keeping the losses on the card would add to its peak."""
    with torch.inference_mode(False):
        slots = torch.empty(BLOCK, _WIDEST_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
    # Freeing it calls CUDA, which aborts the process if a kernel has failed. So it is never freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(slots))
    return slots
