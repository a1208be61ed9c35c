"""Who is reading a value: the user's code, which is refused, or a library, which has to go on."""

import os
import sys
import sysconfig
import traceback
from functools import cache
from types import FrameType
from typing import NamedTuple, NoReturn

from pytest_gpubudget.model.errors import CannotPredict
from pytest_gpubudget.predict.device.redirector import Redirector
from pytest_gpubudget.tracking import frames

__tracebackhide__ = True

#: These only carry out what their caller asks, so a decision in them is the caller's.
_TORCHS_PLUMBING = tuple(
    frames.TORCH + name
    for name in ("_", "overrides.py", "functional.py", f"utils{os.sep}_", f"nn{os.sep}functional")
)
_HELPERS = {"numpy", "_pytest", "testing", "unittest", "hypothesis"}
_STDLIB = sysconfig.get_path("stdlib") + os.sep


class Reader(NamedTuple):
    frame: FrameType

    @property
    def is_users(self) -> bool:
        """A test, or the script that is run, is the user's wherever it is installed."""
        file = self.frame.f_code.co_filename
        is_test = os.path.basename(file).startswith(("test_", "conftest.py"))
        return (
            frames.is_users(file) or is_test or self.frame.f_globals.get("__name__") == "__main__"
        )

    @property
    def is_in_a_model(self) -> bool:
        """In a module's forward pass, also where checkpointing repeats that."""
        return any(
            frame.f_code.co_name == "forward"
            and frame.f_code.co_varnames[:1] in (("self",), ("ctx",))
            for frame, _ in traceback.walk_stack(self.frame)
        )

    @property
    def may_go_by_assumptions(self) -> bool:
        """A library may, and so may a model, which routes its tokens by them."""
        return not self.is_users or self.is_in_a_model

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.frame.f_code.co_filename)}:{self.frame.f_lineno}"


def find() -> Reader:
    frame = sys._getframe(1)
    while frame.f_back is not None and _only_passes_on(frame.f_code.co_filename):
        frame = frame.f_back
    return Reader(frame)


@cache
def _only_passes_on(file: str) -> bool:
    if file.startswith((frames.OWN, *_TORCHS_PLUMBING, "<frozen")):
        return True
    _, separator, installed = file.rpartition("-packages" + os.sep)
    if not separator:
        return file.startswith(_STDLIB)
    *folders, base = installed.split(os.sep)
    return not _HELPERS.isdisjoint(folders) or base.startswith("testing")


def refuse(what: str, line: str | None = None) -> NoReturn:
    line = line or frames.users_line()
    raise CannotPredict(f"fake=True gives tensors no values, but {what} needs them, at {line}")


def name(assumption: str) -> None:
    """Has the prediction say that it rests on this."""
    if Redirector.current is not None:
        Redirector.current.residence.doubt(assumption)
