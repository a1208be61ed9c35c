"""Python imports this before a measured script, which is otherwise started as it always is."""

import os
import sys
from contextlib import suppress
from importlib import import_module

_HERE = os.path.dirname(__file__)
_ROOT = os.path.normpath(os.path.join(_HERE, *[os.pardir] * 4))


def _start() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    own = sys.modules.pop(__name__)
    with suppress(ModuleNotFoundError):  # The environment may have one too.
        import_module(__name__)
    sys.modules.setdefault(__name__, own)
    sys.path.insert(0, _ROOT)  # The command's own copy, even if that is not installed.
    try:
        import_module("pytest_gpubudget")
    finally:
        sys.path.remove(_ROOT)
    import_module("pytest_gpubudget.runs.script.waiting").wait_for_torch()


if __name__ == "sitecustomize":
    _start()
