"""In the script's process: ending it after its last step, and showing its crash as its own."""

import os
import sys
import threading
import time
from contextlib import suppress
from types import TracebackType
from typing import NoReturn

from pytest_gpubudget.tracking import frames

#: How long the script's other threads get, once the one that was stopped has ended.
_GRACE_S = 10


def stop() -> NoReturn:
    """As `sys.exit()` would, so that the script cleans up. No thread can keep it waiting."""
    stopped = threading.current_thread()

    def leave_after_the_grace() -> None:
        stopped.join()
        time.sleep(_GRACE_S)
        if any(thread.is_alive() and not thread.daemon for thread in threading.enumerate()):
            leave()

    threading.Thread(target=leave_after_the_grace, name="gpubudget-ending", daemon=True).start()
    raise SystemExit


def leave() -> NoReturn:
    """At once, for a script that `stop` has not ended."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
    os._exit(0)


def hide_own_frames() -> None:
    """From the traceback of a crash, which passes through them in any failed operator."""
    show = sys.excepthook

    def show_without(kind: type[BaseException], error: BaseException, _: object) -> None:
        seen: set[int] = set()
        each: BaseException | None = error
        while each is not None and id(each) not in seen:
            seen.add(id(each))
            each.__traceback__ = _without_own_frames(each.__traceback__)
            each = each.__cause__ or each.__context__
        show(kind, error, error.__traceback__)

    sys.excepthook = show_without


def _without_own_frames(entry: TracebackType | None) -> TracebackType | None:
    entries = []
    while entry is not None:
        if not entry.tb_frame.f_code.co_filename.startswith(frames.OWN):
            entries.append(entry)
        entry = entry.tb_next
    for each in reversed(entries):
        entry = TracebackType(entry, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return entry
