"""Choosing a library's branch, where its condition has no value.

The choice is made from the caller's bytecode. A branch that only raises or warns is avoided.
Otherwise the one that does more is taken: a shortcut, an early return and a `break` all do less,
and need less memory.
"""

import dis
from collections import Counter
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

from pytest_gpubudget.predict.fake.reading import readers

__tracebackhide__ = True

#: A `while` loop that only a value could end is refused after so many rounds.
_MOST_ROUNDS = 10_000
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_RAISES = ("RAISE_VARARGS", "RERAISE")
_ENDS = (*_RAISES, "RETURN_VALUE", "RETURN_CONST")
_WORK = ("CALL", "BINARY_", "INPLACE_", "STORE_SUBSCR")
#: Between a condition and its jump, these change nothing.
_NEUTRAL = {"TO_BOOL", "EXTENDED_ARG", "COPY", "NOP", "CALL"}
_COMPLAINTS = ("warn", "error", "exit")
_ROUNDS: Counter[tuple[int, int]] = Counter()


class _Choice(NamedTuple):
    #: What the condition has to be; None if the code does not tell.
    answer: bool | None
    #: The other branch only raises or warns, so no memory depends on the choice.
    is_a_check: bool = False
    may_loop_forever: bool = False


def decide(what: str, guess: bool) -> bool:
    """The answer to a condition on `what`. The user's own code gets none."""
    reader = readers.find()
    if reader.is_users:
        readers.refuse(what)
    frame = reader.frame
    choice = _choose(frame.f_code, frame.f_lasti)
    if choice.may_loop_forever:
        _ROUNDS[key := (id(frame), frame.f_lasti)] += 1
        if _ROUNDS[key] > _MOST_ROUNDS:
            _ROUNDS.clear()
            readers.refuse(f"the loop at {reader.place}")
    if not choice.is_a_check:
        readers.name(f"the branch at {reader.place}, taken without values")
    return guess if choice.answer is None else choice.answer


@lru_cache(maxsize=1024)
def _choose(code: CodeType, offset: int) -> _Choice:
    flow = _Flow(code)
    at = max(index for index, each in enumerate(flow.steps) if each.offset <= offset)
    loops = at in flow.reached(flow.after(at), stop=at, in_for_loops=False)
    is_negated = False
    for index in range(at, len(flow.steps)):
        operation = flow.steps[index].opname
        if "JUMP" in operation and ("IF_TRUE" in operation or "IF_FALSE" in operation):
            onward, away = (flow.reached([start], stop=index) for start in flow.after(index))
            ranks = flow.rank(onward, away, index), flow.rank(away, onward, index)
            if ranks[0] == ranks[1]:
                break
            jumps = ranks[1] > ranks[0]
            return _Choice((jumps == ("IF_TRUE" in operation)) != is_negated, min(ranks) < 0, loops)
        if operation == "UNARY_NOT" or (operation == "CONTAINS_OP" and flow.steps[index].arg):
            is_negated = not is_negated
        elif index > at and (operation not in _NEUTRAL or _is_another_call(flow, index)):
            break
    return _Choice(None, may_loop_forever=loops)


def _is_another_call(flow: "_Flow", index: int) -> bool:
    """Python 3.11 makes a call in two steps, and may be at either."""
    return flow.steps[index].opname == "CALL" and flow.steps[index - 1].opname != "PRECALL"


class _Flow:
    """A function's instructions, and which can follow which."""

    def __init__(self, code: CodeType) -> None:
        self.steps = list(dis.get_instructions(code))
        self._indices = {step.offset: index for index, step in enumerate(self.steps)}

    def after(self, index: int) -> list[int]:
        """The next one first, and then the one that it may jump to."""
        step = self.steps[index]
        if step.opname in _ENDS:
            return []
        if step.opcode not in _JUMPS:
            return [index + 1]
        is_certain = step.opname.startswith("JUMP") and "_IF_" not in step.opname
        return (
            [self._indices[step.argval]] if is_certain else [index + 1, self._indices[step.argval]]
        )

    def reached(self, starts: list[int], stop: int, in_for_loops: bool = True) -> set[int]:
        """All that can run from there, up to the next time at `stop`."""
        found: set[int] = set()
        waiting = list(starts)
        while waiting:
            if (index := waiting.pop()) not in found and index < len(self.steps):
                found.add(index)
                if index != stop and (in_for_loops or self.steps[index].opname != "FOR_ITER"):
                    waiting += self.after(index)
        return found

    def rank(self, branch: set[int], other: set[int], condition: int) -> int:
        """How much only this branch does; below zero if it only raises or warns."""
        ends = {self.steps[index].opname for index in branch} & set(_ENDS)
        if ends <= set(_RAISES) and condition not in branch:
            return -2
        own = [self.steps[index] for index in branch - other]
        names = [str(step.argval) for step in own if step.opname.startswith("LOAD_")]
        work = sum(step.opname.startswith(_WORK) for step in own)
        stores = any(step.opname.startswith(("STORE_", "RETURN_")) for step in own)
        return -1 if not stores and any(name.startswith(_COMPLAINTS) for name in names) else work
