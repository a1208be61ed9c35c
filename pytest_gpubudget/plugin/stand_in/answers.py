"""Where code keeps the answer to "is there a GPU?", so that one test's is not the next one's."""

import dis
import sys
from collections.abc import Callable
from types import FrameType

_STORE_GLOBAL = dis.opmap["STORE_GLOBAL"]


class Answers:
    def __init__(self) -> None:
        self._clearing: set[Callable[[], object]] = set()

    def note(self, asking: FrameType, is_true: bool) -> bool:
        """Whether the answer may be kept where it cannot be forgotten: in a module's variable."""
        from pytest_gpubudget.tracking import frames

        is_kept = False
        frame: FrameType | None = asking
        while frame and not (module := frame.f_globals.get("__name__", "")).startswith("pluggy"):
            code = frame.f_code
            if clear := getattr(frame.f_globals.get(code.co_name), "cache_clear", None):
                self._clearing.add(clear)
            if is_true and (module, code.co_name) == ("accelerate.state", "__init__"):
                self._clearing.add(_reset_accelerate)
            is_kept |= code.co_name == "<module>" or (
                frames.is_users(code.co_filename) and _STORE_GLOBAL in code.co_code[::2]
            )
            frame = frame.f_back
        return is_kept

    def forget(self) -> None:
        while self._clearing:
            self._clearing.pop()()


def _reset_accelerate() -> None:
    """It chooses a device once for the process."""
    sys.modules["accelerate.state"].AcceleratorState._reset_state(reset_partial_state=True)
