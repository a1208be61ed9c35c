"""Checks of what users pass to the profiler."""

import inspect
import numbers
from collections.abc import Callable
from typing import Any

from pytest_gpubudget.model.errors import SettingError

__tracebackhide__ = True


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def check_name(name: object) -> None:
    if not (isinstance(name, str) and name):
        raise SettingError(f"name: expected a string that is not empty, got {name!r}")


def check_step(step: object) -> None:
    if not callable(step):
        raise SettingError(
            f"profiler(step) needs a function, got a {type(step).__name__}: pass step, not step()"
        )
    if (
        inspect.iscoroutinefunction(step)
        or inspect.isgeneratorfunction(step)
        or inspect.isasyncgenfunction(step)
    ):
        raise SettingError(
            "profiler(step) cannot run an async or generator function: use "
            "`for _ in profiler.steps(range(n))` or `with profiler.measure()` around it"
        )


def check_count(name: str, value: Any, least: int) -> None:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if value is not None and not (is_whole and value >= least):
        raise SettingError(f"{name}: expected a whole number of at least {least}, got {value!r}")


def built_step(step: Callable[[], object], builder: str) -> Callable[[], object]:
    """`step` is what the user's `builder` returned."""
    if not callable(step):
        raise SettingError(f"{builder} returned a {type(step).__name__}, not a function")
    return step
