"""Cached functions that set one of torch's settings, and so do it only on their first call."""

import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import FunctionType
from typing import Any

from pytest_gpubudget.tracking.frames import TORCH, is_users

_CACHED = type(lru_cache(abs))


@lru_cache(maxsize=1)
def _all(modules: int) -> list[Any]:
    """Searched for again whenever the number of modules has changed."""
    spaces = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    found = {each for space in spaces for each in list(space.values()) if type(each) is _CACHED}
    return [each for each in found if type(each.__wrapped__) is FunctionType]


def _called() -> Iterator[tuple[Any, str]]:
    for each in _all(len(sys.modules)):
        file = each.__wrapped__.__code__.co_filename
        if each.cache_info().currsize and not file.startswith(TORCH):
            yield each, file


def forget(words: str) -> None:
    """Lets those run again that are named for the setting, as transformers' `enable_tf32` is."""
    for each, _ in _called() if words else ():
        if re.search(words, each.__name__):
            each.cache_clear()


def may_have_set(words: str) -> bool:
    """Whether another of the user's may have. It may do more, which could not be done twice."""
    for each, file in _called() if words else ():
        if is_users(file) and not re.search(words, each.__name__):
            with suppress(OSError):
                if re.search(words, inspect.getsource(each)):
                    return True
    return False
