"""Keeping torch.compile off, and knowing where it would have been on."""

import sys
import traceback
from contextlib import AbstractContextManager, nullcontext
from types import FrameType

import torch

from pytest_gpubudget.predict.fake.storages import Storages
from pytest_gpubudget.tracking.compiled import is_the_wrapper


def eagerly() -> AbstractContextManager[object]:
    """Compiled kernels would read the memory, and code that cannot compile once never does."""
    stance = getattr(torch.compiler, "set_stance", None)
    return stance("force_eager") if stance else nullcontext()


def stands_in_for_compiled_code(frame: FrameType | None = None) -> bool:
    """Whether a frame, or else the caller, runs eagerly only because its tensors have no data."""
    stack = traceback.walk_stack(frame or sys._getframe()) if Storages.current is not None else ()
    return any(is_the_wrapper(each) for each, _ in stack)
