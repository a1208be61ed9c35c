"""Running a test again in pytest's own process, on a GPU that admits no other."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy
import pytest
import torch

from pytest_gpubudget.errors import RunError
from pytest_gpubudget.model import Measurement
from pytest_gpubudget.patching import patched
from pytest_gpubudget.plugin.observer import Observer
from pytest_gpubudget.runs.reruns import Request


def run_again(item: Any, observer: Observer, request: Request) -> dict[str, Measurement]:
    """With new fixtures of its own and the same shared ones. No plugin hears of it."""
    if not isinstance(item, pytest.Function):
        raise RunError("the GPU admits one process, and only a test function can be run again")
    meter = observer.meter_for(request, item, has_profiler=observer.profiler is not None)
    state = item.session._setupstate
    with (
        _as_before_its_setup(item),
        _same_random_numbers(observer.get_device()),
        patched(observer, "meter", meter),
        patched(observer, "profiler", None),
    ):
        try:
            try:
                state.setup(item)
                with meter.whole_test():
                    item.runtest()
                for kept in getattr(item, "_excinfo", None) or ():  # unittest does not raise.
                    raise kept.value
            finally:
                state.teardown_exact(item.parent)  # type: ignore[arg-type]
        except (Exception, pytest.fail.Exception, pytest.skip.Exception) as error:
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            raise RunError(
                f"the GPU admits one process, and the test failed when run again in it ({cause})"
            ) from None
    return {
        each.name: replace(each, run=each.run and replace(each.run, shares_process=True))
        for each in meter.measurements
    }


@contextmanager
def _as_before_its_setup(item: Any) -> Iterator[None]:
    """Hides the test's own fixtures from pytest, which still has to tear them down."""
    attributes, stack = dict(vars(item)), item.session._setupstate.stack
    with ExitStack() as hidden:
        for fixture in item._request._fixture_defs.values():
            if fixture.scope == "function" and hasattr(fixture, "_finalizers"):
                hidden.enter_context(patched(fixture, "cached_result", None))
                hidden.enter_context(patched(fixture, "_finalizers", []))
        finalizers = stack.pop(item)
        item._initrequest()
        item.stash = pytest.Stash()  # Fixtures such as tmp_path use up what they find in it.
        item.stash._storage.update(attributes["stash"]._storage)
        try:
            yield
        finally:
            stack[item] = finalizers
            vars(item).clear()
            vars(item).update(attributes)


@contextmanager
def _same_random_numbers(device: torch.device) -> Iterator[None]:
    """Later tests draw what they would have drawn."""
    python, arrays = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng([device]):
            yield
    finally:
        random.setstate(python)
        numpy.random.set_state(arrays)
