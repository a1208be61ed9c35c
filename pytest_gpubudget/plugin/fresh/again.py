"""A further run of a test, in whichever process this is. No plugin reports it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

from pytest_gpubudget.model.errors import RunError
from pytest_gpubudget.model.measurement import Measurement
from pytest_gpubudget.plugin.fresh import held
from pytest_gpubudget.plugin.observer import Further, Observer
from pytest_gpubudget.plugin.reasons import reason_of
from pytest_gpubudget.runs.reruns import Request
from pytest_gpubudget.system.patching import patched

_REPORTING = (
    *("pytest_runtest_logreport", "pytest_exception_interact"),
    *("pytest_runtest_logstart", "pytest_runtest_logfinish"),
)


class _Once:
    def __init__(self) -> None:
        self.reports: list[pytest.TestReport] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        self.reports = runtestprotocol(item, log=False, nextitem=None)
        return True


def run_again(
    item: pytest.Item,
    observer: Observer,
    request: Request,
    wait_for_turn: Callable[[], None] = lambda: None,
    without: Iterable[object] = (),
) -> dict[str, Measurement] | RunError:
    """With all its fixtures set up and torn down, and without these plugins around it."""
    from pytest_gpubudget.devices.cuda.backend import make_room

    plugins, once, further = item.config.pluginmanager, _Once(), Further(request, wait_for_turn)
    with ExitStack() as stack:
        plugins.register(once)
        stack.callback(plugins.unregister, once)
        stack.enter_context(patched(observer, "further", further))
        stack.enter_context(patched(item.config.option, "runxfail", True))
        stack.enter_context(_left_as_it_is(item))
        stack.enter_context(held.intercepting(item, dict.fromkeys(_REPORTING, _ignore), True))
        protocol = plugins.subset_hook_caller("pytest_runtest_protocol", without)
        protocol(item=item, nextitem=None)
    if (device := observer.get_device()).type == "cuda":
        with suppress(RuntimeError):  # The card is lost, as the test's report says.
            make_room(device)
    for report in once.reports:
        if not report.passed:
            cause = reason_of(report)
            return RunError.kind_for(cause)(f"the test {report.outcome} when run again ({cause})")
    return {measurement.name: measurement for measurement in further.measurements}


def probe(observer: Observer) -> None:
    """A little of all that could hang or fail in a forked process."""
    import torch

    large_enough_for_threads = torch.ones(2**20, device=observer.get_device(), requires_grad=True)
    large_enough_for_threads.sum().backward()


def prepare() -> None:
    """Imports what every run needs, so that no fork pays for it."""
    from pytest_gpubudget.profiler import profiler  # noqa: F401
    from pytest_gpubudget.tracking.internals import load_compiler

    load_compiler()


def _ignore(**arguments: Any) -> None:
    pass


@contextmanager
def _left_as_it_is(item: pytest.Item) -> Iterator[None]:
    stash = pytest.Stash()
    stash._storage.update(item.stash._storage)
    with (
        patched(item, "stash", stash),
        patched(item, "user_properties", []),
        patched(item, "_report_sections", []),
    ):
        yield
