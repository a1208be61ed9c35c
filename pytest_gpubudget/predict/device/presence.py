"""What code is told when it asks whether there is a GPU."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.predict.device import cuda_build
from pytest_gpubudget.system import roles
from pytest_gpubudget.system.patching import Shared, added
from pytest_gpubudget.tracking import frames, internals

__tracebackhide__ = True

#: These would load compiled CUDA code. Told the truth, they load the same operators for the CPU.
_LOADING_CUDA_CODE = tuple(
    os.path.join("bitsandbytes", file) for file in ("__init__.py", "cuda_specs.py")
)

#: Called with the frame that asks, before it gets its answer.
Listener = Callable[[FrameType], None]


def is_shown() -> bool:
    """Whether code is told of the predicted GPU."""
    return len(_SHOWN.holders) > 0  # torch 2.10 cannot compile `bool` of a list.


def shown_card() -> Card | None:
    return _SHOWN.holders[-1] if _SHOWN.holders else None


def showing(card: Card) -> AbstractContextManager[None]:
    return _SHOWN.held(card)


def listening(listener: Listener | None = None) -> AbstractContextManager[None]:
    return _LISTENING.held(listener)


def is_asked_from_outside() -> bool:
    """Whether a stand-in was called by other code than torch's, and is not being traced."""
    is_traced = torch.compiler.is_dynamo_compiling()
    return not is_traced and not frames.caller((frames.OWN,)).startswith(frames.TORCH)


def _answering(answer: Callable[[], Any], truth: Callable[..., Any]) -> Callable[..., Any]:
    """torch itself is told the truth, so that it never reaches for CUDA."""

    def either(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            file = (frame := sys._getframe(1)).f_code.co_filename
            is_inside = file.startswith(_INSIDE) and file != _OFFLOADING
            if is_inside or file.endswith(_LOADING_CUDA_CODE):
                return truth(*args, **kwargs)
            for listener in filter(None, _LISTENING.holders):
                listener(frame)
        return answer() if is_shown() else truth(*args, **kwargs)

    return either


def _cards() -> int:
    """On a rank, those of its machine."""
    return (roles.local_place() or (0, 1))[1]


@contextmanager
def _replaced() -> Iterator[None]:
    show_dynamo_the_real_functions()
    accelerator = getattr(torch, "accelerator", None)
    with ExitStack() as stack:
        for module, name, answer in (
            *((module, "is_available", lambda: True) for module in (torch.cuda, accelerator)),
            *((module, "device_count", _cards) for module in (torch.cuda, accelerator)),
            (accelerator, "current_accelerator", lambda: _CUDA),
        ):
            if hasattr(module, name):
                stack.enter_context(added(module, name, _answering(answer, getattr(module, name))))
        if not torch.backends.cuda.is_built():
            stack.enter_context(cuda_build.answering(_is_told_of_the_build, shown_card))
        yield


def _is_told_of_the_build(asking: FrameType) -> bool:
    """A library chooses its binaries by that, so it is told only where it asks for a GPU too."""
    file = asking.f_code.co_filename
    if not is_shown() or file.startswith(_INSIDE) or file.endswith(_LOADING_CUDA_CODE):
        return False
    return frames.is_users(file) or {"cuda", "is_available"} <= {*asking.f_code.co_names}


def show_dynamo_the_real_functions() -> None:
    """It makes its tables of torch's functions once, and would keep the stand-ins in them."""

    internals.get_torch_obj_rule_map()
    internals.get_handlers()


_CUDA = torch.device("cuda")
_INSIDE = (frames.TORCH, frames.OWN)
#: It asks only to pin what it takes off the card.
_OFFLOADING = torch.autograd.graph.__file__
_LISTENING: Shared[Listener | None] = Shared(_replaced)
_SHOWN: Shared[Card] = Shared(listening)
