"""Replacing a function under every name that modules have imported it by."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

#: A function or a class, and what stands in for it.
Pair = tuple[object, object]


@contextmanager
def rebound(pairs: Sequence[Pair]) -> Iterator[None]:
    """Modules that are imported inside the block get the originals back too."""
    _rebind({id(original): stand_in for original, stand_in in pairs})
    try:
        yield
    finally:
        _rebind({id(stand_in): original for original, stand_in in pairs})


def _rebind(replacements: dict[int, object]) -> None:
    for module in list(sys.modules.values()):
        # Asking a lazy module for its names in the usual way would import it.
        is_module = issubclass(type(module), ModuleType)
        names = object.__getattribute__(module, "__dict__") if is_module else {}
        if not replacements.keys().isdisjoint(map(id, list(names.values()))):
            names.update(
                {k: replacements[id(v)] for k, v in names.items() if id(v) in replacements}
            )
