"""What would be on the card if a test had moved the model that it is running."""

import sys
import weakref
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import Parameter

from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.frames import AUTHORS

_MODULE_CALL = internals.wrapped_call_impl.__code__
#: Marks a call among its locals, as a frame can be neither kept nor weakly referred to.
_SEEN = "_gpubudget_seen"


class UnmovedModels:
    """A model is a module with weights. A transform has none, and may belong on the host."""

    def __init__(self) -> None:
        #: By id, as a module need not be hashable.
        self._seen: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    def in_use(self) -> list[Tensor] | None:
        """Once each: the running model's own tensors, and a call's arguments. None outside one.

        Call it with torch functions disabled.
        """
        for call in reversed(_module_calls()):
            if _SEEN in call:
                return []
            model, own = call["self"], []
            if id(model) not in self._seen:
                weights = list(nn.Module.parameters(model))
                if not any(type(each) is Parameter and each.is_cpu for each in weights):
                    continue
                self._seen[id(model)] = model
                own = [*weights, *nn.Module.buffers(model)]
            call[_SEEN] = True
            passed = internals.tree_leaves((call["args"], call["kwargs"]))
            return own + [each for each in passed if isinstance(each, Tensor)]
        return None


def _module_calls() -> list[dict[str, Any]]:
    """The arguments of each, innermost first."""
    calls = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and AUTHORS[frame.f_code.co_filename] != "pytest":
        if frame.f_code is _MODULE_CALL:
            calls.append(frame.f_locals)
        frame = frame.f_back
    return calls
