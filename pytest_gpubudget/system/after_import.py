"""Acting once a library has been imported, without importing it any earlier than its user does."""

import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_PACKAGE = __name__.partition(".")[0]


class _Finder:
    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name, self._action = name, action
        self._is_asking = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec = find_spec(name)
        finally:
            self._is_asking = False
        if spec is not None and (loader := spec.loader) is not None:
            execute = loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and not _is_importing_this_package():
                    self._action()

            loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


def _is_importing_this_package() -> bool:
    """The action would meet modules that are half made."""
    own = (module for name, module in list(sys.modules.items()) if name.startswith(_PACKAGE))
    return any(getattr(module.__spec__, "_initializing", False) for module in own)


def _watch(name: str, action: Callable[[], object]) -> _Finder:
    sys.meta_path.insert(0, finder := _Finder(name, action))
    if name in sys.modules:
        action()
    return finder


@contextmanager
def watching(name: str, action: Callable[[], object]) -> Iterator[None]:
    """Calls `action` once the module is imported, unless it is this package that imports it."""
    finder = _watch(name, action)
    try:
        yield
    finally:
        with suppress(ValueError):
            sys.meta_path.remove(finder)


@dataclass(frozen=True)
class WhenUnpickled:
    """Starts `watching` in the process that unpickles it. `action` is `module:function`."""

    name: str
    action: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _watch_for_good, (self.name, self.action)


def _watch_for_good(name: str, action: str) -> None:
    _watch(name, lambda: pkgutil.resolve_name(action)())
