"""Putting torch's modes on and off without disturbing those of the user."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode


@contextmanager
def pushed(mode: TorchDispatchMode) -> Iterator[None]:
    """Like `with mode`, without its process-wide flags, which are not safe across threads."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


@contextmanager
def function_mode(kind: type[TorchFunctionMode]) -> Iterator[None]:
    """Has one mode of this kind on. Modes that were entered since, and are still on, stay on."""
    if any(isinstance(mode, kind) for mode in function_modes()):
        yield
        return
    own = kind()
    torch._C._push_on_torch_function_stack(own)
    try:
        yield
    finally:
        for mode in [torch._C._pop_torch_function_stack() for _ in function_modes()][::-1]:
            if mode is not own:
                torch._C._push_on_torch_function_stack(mode)


def function_modes() -> list[TorchFunctionMode]:
    """Innermost last."""
    count = torch._C._len_torch_function_stack()
    return [torch._C._get_function_stack_at(index) for index in range(count)]


def hide_from_dynamo(kind: type[TorchFunctionMode]) -> None:
    """Compiled code may inline the mode, but must not take its handler for code to compile."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(kind.__torch_function__.__code__)
