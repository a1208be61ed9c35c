"""Telling the work of a test's only step from its set-up and its assertions."""

import ast
import linecache
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

from pytest_gpubudget.tracking.frames import nodes_of
from pytest_gpubudget.tracking.internals import get_sequence_nr
from pytest_gpubudget.tracking.ledger import CallSite, Line


class LoneStep:
    """It begins when a model is first used, and leaves out what the test asserts from then on."""

    def __init__(self, begin_again: Callable[[], None]) -> None:
        self._begin_again: Callable[[], None] | None = begin_again
        #: The autograd nodes so far. A model need not be a module.
        self._nodes = get_sequence_nr()
        self._assertions = Assertions()

    def includes(self, site: CallSite, phase: str) -> bool:
        is_in_a_model = site.module is not None or phase != "forward"
        if self._begin_again is not None and (is_in_a_model or get_sequence_nr() > self._nodes):
            begin_again, self._begin_again = self._begin_again, None
            begin_again()
        if is_in_a_model or site.line is None or self._begin_again is not None:
            return True
        return site.line not in self._assertions


class Assertions:
    """The lines at which the user's code asserts something."""

    def __init__(self) -> None:
        self._by_file: dict[str, frozenset[int]] = {}

    def __contains__(self, line: Line) -> bool:
        file, number = line
        if file not in self._by_file:
            self._by_file[file] = _assertions("".join(linecache.getlines(file)))
        return number in self._by_file[file]


@lru_cache(maxsize=64)
def _assertions(source: str) -> frozenset[int]:
    """The lines of `assert` statements, and of calls such as `assert_close` and `assertEqual`."""
    found: Iterable[Any] = filter(_is_an_assertion, nodes_of(source))
    return frozenset(n for each in found for n in range(each.lineno, each.end_lineno + 1))


def _is_an_assertion(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        name: str = getattr(node.func, "attr", "") or getattr(node.func, "id", "")
        return name.startswith("assert")
    return isinstance(node, ast.Assert)
