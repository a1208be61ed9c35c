"""Telling whether an error means that memory ran out, and whose."""

import re
import traceback
from typing import Literal

import torch

from pytest_gpubudget.model.errors import RankError
from pytest_gpubudget.model.units import MIB, format_size

_HOST = re.compile(r"DefaultCPUAllocator|std::bad_alloc|HOST_ALLOCATION_FAILED|\bMemoryError")
_CARD = re.compile(r"(?i:cuda)\b.*\bout of memory|_ALLOC_FAILED|DEVICE_ALLOCATION_FAILED")
#: What libraries raise when they cannot allocate, but for other reasons too.
_VAGUE = re.compile(
    r"CU[A-Z]+_(STATUS_)?(NOT_INITIALIZED|INTERNAL_ERROR|EXECUTION_FAILED)"
    r"|unable to find an engine|valid cuDNN algorithm"
)
#: With less than this free, a library cannot load its kernels.
_FULL_BYTES = 256 * MIB


def what_ran_out(error: BaseException, device: torch.device) -> Literal["gpu", "host"] | None:
    """Also for an error that a compiler or a rank has wrapped in its own."""
    text = str(error)
    if isinstance(error, MemoryError):
        return "host"
    if not isinstance(error, RuntimeError | RankError):
        return None
    if _HOST.search(text):
        return "host"
    if isinstance(error, torch.OutOfMemoryError):
        return "gpu"
    if _CARD.search(text):
        return "host" if _was_pinning(error) else "gpu"
    if _VAGUE.search(text) and _is_full(device):
        return "gpu"
    return what_ran_out(error.__cause__, device) if error.__cause__ else None


def asked_for(error: BaseException) -> str:
    """The size of the allocation that failed, which torch tells only in words."""
    asked = re.search(r"to allocate ([\d.]+) (bytes|[KMGTPE]iB)", str(error), re.IGNORECASE)
    if asked is None:
        return "more"
    return format_size(float(asked[1])) if asked[2] == "bytes" else f"{asked[1]} {asked[2]}"


def _was_pinning(error: BaseException) -> bool:
    """CUDA has one error for the card's memory and for page-locked memory of the host."""
    lines = [frame.line or "" for frame in traceback.extract_tb(error.__traceback__)]
    return any("pin_memory" in text for text in (*lines[-1:], str(error)))


def _is_full(device: torch.device) -> bool:
    try:
        return device.type == "cuda" and torch.cuda.mem_get_info(device)[0] < _FULL_BYTES
    except RuntimeError:  # The card is lost, which is another failure.
        return False
