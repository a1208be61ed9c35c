"""Naming what keeps an object alive."""

import gc
import types
from collections import OrderedDict, deque
from typing import Any, NamedTuple

_DEPTH = 8
_CONTAINERS = (list, tuple, dict, set, frozenset, deque)


class LeakOwner(NamedTuple):
    text: str
    #: A deque or a cache with a limit, which will level off; or what only a test has.
    is_bounded: bool = False
    is_cycle: bool = False


def owner_of(path: list[Any]) -> LeakOwner:
    """`path` holds the object, and is the caller's only container that does.

    It goes up from there. Going down from the user's frames would mean reading their locals,
    which keeps those alive for longer.
    """
    while len(path) < _DEPTH and (parents := _parents(path[-1], path)):
        # A cell is more telling than, say, a tuple of arguments that is on its way somewhere.
        path.append(min(parents, key=lambda each: (type(each) is tuple, not _are_globals(each))))
        del parents
        parent = path[-1]
        if isinstance(parent, deque) and parent.maxlen is not None:
            return LeakOwner("a deque with a maxlen", is_bounded=True)
        if hasattr(type(parent), "cache_info"):
            is_bounded = parent.cache_info().maxsize is not None
            return LeakOwner(f"the cache of {parent.__name__}()", is_bounded)
        if _are_globals(parent):
            return LeakOwner(f"the global {parent.get('__name__')}.{_key_of(path[-2], parent)}")
        if isinstance(parent, types.CellType):
            return _variable(path)
        if _is_a_mocks(parent):
            return LeakOwner("a mock's record of its calls", is_bounded=True)
        if not isinstance(parent, _CONTAINERS):
            return _attribute(path)
    return _local(path)


def _are_globals(thing: object) -> bool:
    return type(thing) is dict and "__builtins__" in thing


def _is_a_mocks(thing: object) -> bool:
    """It is the test's own spy, and no part of the training."""
    return any(kind.__module__ in ("unittest.mock", "mock.mock") for kind in type(thing).__mro__)


def _parents(thing: object, path: list[Any]) -> list[Any]:
    taken = {id(path), *map(id, path)}
    parents = gc.get_referrers(thing)
    return [p for p in parents if id(p) not in taken and not isinstance(p, types.FrameType)]


def _local(path: list[Any]) -> LeakOwner:
    kinds = [type(thing).__name__ for thing in path if isinstance(thing, _CONTAINERS)]
    return LeakOwner(f"a local variable ({kinds[-1]})" if kinds else "a local variable")


def _key_of(value: object, mapping: dict[Any, Any]) -> object:
    return next((key for key, each in list(mapping.items()) if each is value), None)


def _variable(path: list[Any]) -> LeakOwner:
    found = []
    for closure in _parents(path[-1], path):
        for function in _parents(closure, path) if type(closure) is tuple else ():
            if isinstance(function, types.FunctionType) and function.__closure__ is closure:
                cells = [id(cell) for cell in closure or ()]
                name = function.__code__.co_freevars[cells.index(id(path[-1]))]
                is_hook = any(type(p) is OrderedDict for p in _parents(function, path))
                found.append((is_hook, name, function.__name__))
    if not found:
        return _local(path)
    is_hook, name, function_name = max(found)
    return LeakOwner(f"the variable {name} of {'the hook ' * is_hook}{function_name}()")


def _attribute(path: list[Any]) -> LeakOwner:
    owner = path[-1]
    text = owner.__name__ if isinstance(owner, type) else type(owner).__name__
    # The nearest name on the way down, which for a module's buffer is in `_buffers`.
    tables = [getattr(owner, "__dict__", {}), *(t for t in path[::-1] if isinstance(t, dict))]
    names = (_key_of(thing, table) for table in tables for thing in path[-2::-1])
    if name := next((n for n in names if isinstance(n, str) and n != "_buffers"), None):
        text += f".{name}"
    del tables, names
    own, level = set(), [owner]
    for _ in range(3):
        level = [
            x for x in gc.get_referents(*level) if not isinstance(x, type | types.FunctionType)
        ]
        own |= set(map(id, level))
    del level
    parents = [id(parent) for parent in gc.get_referrers(owner) if parent is not path]
    if id(owner) in own and own.issuperset(parents) and not _is_alone(owner):
        return LeakOwner(f"{text}, in a reference cycle", is_cycle=True)
    return LeakOwner(text)


def _is_alone(owner: object) -> bool:
    """A cycle that a local variable holds looks like garbage. Garbage comes anew in each step."""
    kind = type(owner)
    return sum(type(thing) is kind for thing in gc.get_objects()) < 3
