"""Which of the user's modules a test would import by itself, and what their sources say."""

import ast
import linecache
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from importlib.util import resolve_name
from itertools import accumulate

from pytest_gpubudget.tracking.frames import is_users, nodes_of

#: A source file, and the package that it is in.
Module = tuple[str, str]


def files(modules: Iterable[object]) -> set[Module]:
    spaces = (getattr(module, "__dict__", {}) for module in modules)
    found = ((space.get("__file__"), space.get("__package__") or "") for space in spaces)
    return {(file, package) for file, package in found if isinstance(file, str)}


def users(modules: Iterable[object]) -> set[Module]:
    return {each for each in files(modules) if is_users(each[0])}


def imported_by(roots: Iterable[object]) -> set[Module]:
    """These and all that they import, even inside a function, of what has been imported so far."""
    found, new = set[Module](), users(roots)
    while new:
        found |= new
        new = users(sys.modules.get(name) for each in new for name in _imports(*each)) - found
    return found


def mention(modules: Iterable[Module], words: str) -> bool:
    return any(_mentions(file, words) for file, _ in modules)


def set_at_the_top(modules: Iterable[Module], words: str) -> bool:
    """A library mentions much that it does not do on import, so only such a statement counts."""
    return mention(modules, rf"(?m)^(torch|cudnn|os)\.[^\n#]*({words})")


@lru_cache(maxsize=32)
def libraries_behind(words: str, modules: int) -> str:
    """A pattern for the names of those that make a setting on import, or import one that does.

    They are searched for again whenever the number of modules has changed.
    """
    libraries = defaultdict[str, list[Module]](list)
    for name, module in list(sys.modules.items()):
        if (top := name.partition(".")[0]) != "torch" and top not in sys.stdlib_module_names:
            libraries[top] += (each for each in files([module]) if not is_users(each[0]))
    found, new = set[str](), {n for n, own in libraries.items() if set_at_the_top(own, words)}
    while new:
        found |= new
        importing = rf"(?m)^(import|from) ({'|'.join(sorted(new))})\b"
        new = {name for name, own in libraries.items() if mention(own, importing)} - found
    return rf"\b({'|'.join(sorted(found))})\b"


@cache
def _mentions(file: str, words: str) -> bool:
    return re.search(words, _source(file)) is not None


def _source(file: str) -> str:
    return "".join(linecache.getlines(file)) if file.endswith(".py") else ""


@cache
def _imports(file: str, package: str) -> frozenset[str]:
    """With the packages that they are in."""
    nodes = nodes_of(_source(file))
    names = [package, *(name for node in nodes for name in _names(node, package))]
    return frozenset(part for name in names for part in accumulate(name.split("."), "{}.{}".format))


def _names(node: ast.AST, package: str) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (each.name for each in node.names)
    elif isinstance(node, ast.ImportFrom) and node.level <= package.count(".") + bool(package):
        module = resolve_name("." * node.level + (node.module or ""), package)
        yield from (f"{module}.{each.name}" for each in node.names)
