"""What an earlier test built and a cache kept. A test that uses a part would have built it all."""

from __future__ import annotations

import functools
import gc
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from pytest_gpubudget.frames import is_users
from pytest_gpubudget.measure.tensors import reachable


def wholes() -> dict[int, list[list[weakref.ref[Any]]]]:
    """By the id of a storage: the outermost modules and the cached results that it is part of."""
    things = gc.get_objects()
    modules = [thing for thing in things if issubclass(type(thing), torch.nn.Module)]
    inner = {id(m) for module in modules for m in vars(module).get("_modules", {}).values()}
    caches = (thing for thing in things if type(thing) is functools._lru_cache_wrapper)
    roots = [module for module in modules if id(module) not in inner]
    found = defaultdict(list)
    for root in [*roots, *(result for cache in caches for result in _results(cache))]:
        with suppress(Exception):  # The heap has tensors of any kind, and half-made ones.
            blocks = reachable([root], with_gradients=False)
            whole = [weakref.ref(block.owner) for block in blocks]
            for block in blocks:
                found[id(block.owner)].append(whole)
    return found


def _results(cache: Any) -> Iterator[object]:
    """Of the user's functions. A cache with a limit shows its entries, and one without, a dict."""
    code = getattr(getattr(cache, "__wrapped__", None), "__code__", None)
    if code is None or not is_users(code.co_filename):
        return
    is_limited = cache.cache_info().maxsize is not None
    for part in gc.get_referents(cache):
        if type(part) is not dict:
            yield part
        elif part is not vars(cache):
            yield from [part] if is_limited else part.values()
