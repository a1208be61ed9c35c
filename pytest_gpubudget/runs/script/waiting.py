"""In the script's process: waiting for it to import torch, so that its variables come first."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.machinery import PathFinder

from pytest_gpubudget.system import after_import

#: The folder that the command and the script's process share.
FOLDER_VARIABLE = "GPUBUDGET_SCRIPT"
#: What the user's PYTHONPATH was, if there was one.
PATH_VARIABLE = "GPUBUDGET_PYTHONPATH"

_WAITING = ExitStack()


def wait_for_torch() -> None:
    """Also puts the environment back, so that the script's children start as they always do."""
    folder = os.environ.pop(FOLDER_VARIABLE)
    del os.environ["PYTHONPATH"]
    if PATH_VARIABLE in os.environ:
        os.environ["PYTHONPATH"] = os.environ.pop(PATH_VARIABLE)
    begin = partial(_begin, folder, os.getpid(), list(sys.path))
    _WAITING.enter_context(after_import.watching("torch", begin))


def _begin(folder: str, pid: int, path: list[str]) -> None:
    _WAITING.close()
    if os.getpid() == pid:
        with _importing_from(path):
            from pytest_gpubudget.runs.script.watcher import Watcher

        with _torch_counts_as_imported():
            Watcher(folder).begin()


@contextmanager
def _torch_counts_as_imported() -> Iterator[None]:
    """Its import still holds its lock here, for which a thread that we start would wait forever."""
    lock = sys.modules["importlib._bootstrap"]._get_module_lock("torch")
    lock.release()
    try:
        yield
    finally:
        lock.acquire()


@contextmanager
def _importing_from(path: list[str]) -> Iterator[None]:
    """Beside a script with a `statistics.py`, say, each side gets the module that it means."""
    scripts, before = sys.path, set(sys.modules)
    sys.path = path
    try:
        yield
    finally:
        sys.path = scripts
    own = [entry for entry in scripts if entry not in path]
    for name in set(sys.modules) - before:
        if name.isidentifier() and (found := PathFinder.find_spec(name, own)) and found.origin:
            del sys.modules[name]
