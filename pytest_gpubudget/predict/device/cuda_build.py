"""What a build of torch for CUDA says about itself, for code that checks its GPU's versions."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.system.patching import added

#: The first CUDA that knows all of the cards, and libraries that go with it.
_CUDA, _CUDNN, _NCCL = "12.8", 91002, (2, 27, 3)

IsTold = Callable[[FrameType], bool]


@contextmanager
def answering(is_told: IsTold, card: Callable[[], Card | None]) -> Iterator[None]:
    """In a build for CPUs. A frame that is not to be told gets the truth."""

    def either(answer: Callable[[], object], truth: Callable[[], object]) -> Callable[[], object]:
        def ask() -> object:
            is_asked = not torch.compiler.is_dynamo_compiling() and is_told(sys._getframe(1))
            return answer() if is_asked else truth()

        return ask

    def architectures() -> list[str]:
        return ["sm_{}{}".format(*each.capability) for each in filter(None, [card()])]

    answers: list[tuple[Any, str, Callable[[], object]]] = [
        (torch.backends.cuda, "is_built", lambda: True),
        (torch.backends.cuda, "is_flash_attention_available", lambda: True),
        (torch.backends.cudnn, "is_available", lambda: True),
        (torch.backends.cudnn, "version", lambda: _CUDNN),
        (torch.distributed, "is_nccl_available", lambda: True),
        (torch.cuda.nccl, "version", lambda: _NCCL),
        (torch.cuda, "get_arch_list", architectures),
    ]
    with ExitStack() as stack:
        for owner, name, answer in answers:
            if truth := getattr(owner, name, None):
                stack.enter_context(added(owner, name, either(answer, truth)))
        stack.enter_context(_with_a_version(is_told))
        yield


@contextmanager
def _with_a_version(is_told: IsTold) -> Iterator[None]:
    def answer(name: str) -> str | None:
        if name != "cuda":
            raise AttributeError(f"module 'torch.version' has no attribute {name!r}")
        return _CUDA if is_told(sys._getframe(1)) else None

    before = vars(torch.version).pop("cuda", None)
    try:
        with added(torch.version, "__getattr__", answer):
            yield
    finally:
        torch.version.cuda = before
