"""Giving torch's warnings the place that they would have without the redirection.

torch warns at its caller, which is now this package. So a filter that names a module, such as
`ignore::UserWarning:torch.nn.modules.conv` after `error`, would no longer match.
"""

import inspect
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import dropwhile, takewhile
from traceback import walk_stack
from types import FrameType
from typing import Any

from torch.overrides import handle_torch_function

from pytest_gpubudget.system.patching import patched
from pytest_gpubudget.tracking import frames
from pytest_gpubudget.tracking.internals import DeviceContext

__tracebackhide__ = True

_OURS = tuple(frames.OWN + folder for folder in ("predict", "tracking"))
_BETWEEN = (*_OURS, inspect.getfile(DeviceContext), frames.TORCH + "_ops.py")
#: It lets them through, for the user's filters to judge at the right place.
_FILTER = "always", None, Warning, re.compile(r"pytest_gpubudget\.(predict|tracking)\."), 0


@contextmanager
def at_their_callers() -> Iterator[None]:
    module: Any = warnings
    show, filters = module._showwarnmsg, module.filters

    def place(warning: warnings.WarningMessage) -> None:
        frame = _meant_by(warning) if warning.filename.startswith(_OURS) else None
        if frame is None:
            show(warning)
            return
        at, names = (frame.f_code.co_filename, frame.f_lineno), frame.f_globals
        registry = names.setdefault("__warningregistry__", {})
        name = names.get("__name__", "<string>")
        warnings.warn_explicit(warning.message, warning.category, *at, name, registry)

    filters.insert(0, _FILTER)
    try:
        with patched(warnings, "_showwarnmsg", place):
            yield
    finally:
        with suppress(ValueError):  # The test has reset them.
            filters.remove(_FILTER)


def _meant_by(warning: warnings.WarningMessage) -> FrameType | None:
    """As many frames beyond the redirection as the warning's `stacklevel` has led into it."""
    stack = [frame for frame, _ in walk_stack(sys._getframe(2))]
    at = warning.filename, warning.lineno
    inner = list(takewhile(lambda each: (each.f_code.co_filename, each.f_lineno) != at, stack))
    depth = len(list(takewhile(_is_between, reversed(inner))))
    outer = list(dropwhile(_is_between, stack[len(inner) :]))
    # A function in Python calls the mode, which calls it again.
    while outer and outer[0].f_code is handle_torch_function.__code__:
        outer = list(dropwhile(_is_between, outer[2:]))
    return next((frame for frame in outer[depth:] if not _is_between(frame)), None)


def _is_between(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_BETWEEN)
