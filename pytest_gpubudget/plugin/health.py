"""A GPU that cannot be measured on: from the start, or since a kernel failed."""

import sys
from collections.abc import Generator
from contextlib import suppress

import pytest

from pytest_gpubudget.plugin import marker, options


class Health:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._lost: str | None = None

    def pytest_sessionstart(self) -> None:
        if self._config.pluginmanager.has_plugin(
            "dsession"
        ):  # xdist's controller collects nothing.
            options.refuse_an_unusable_gpu(self._config)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Not before, as a test module may choose the card when it is imported."""
        is_idle = self._config.option.collectonly or hasattr(self._config, "workerinput")
        if not is_idle and any(map(_needs_the_device, session.items)):
            options.refuse_an_unusable_gpu(self._config)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if self._lost is not None and _needs_the_device(item):
            pytest.fail(self._lost, pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        try:
            yield
        finally:
            if self._lost is None and (error := _lasting_error()):
                self._lost = (
                    f"Not measured: the GPU has been unusable since {item.nodeid} ({error}). "
                    "CUDA does not recover from that within a process: fix or deselect that test."
                )


def _needs_the_device(item: pytest.Item) -> bool:
    if marker.is_measured(item):
        with suppress(pytest.fail.Exception):  # The test's own set-up reports a bad marker.
            return not marker.settings_for(item).fake
    return False


def _lasting_error() -> str | None:
    """A device-side assert or a bad address fails every later call."""
    if (torch := sys.modules.get("torch")) is None:
        return None
    from pytest_gpubudget.tracking.internals import has_started_cuda

    if not has_started_cuda():
        return None
    from pytest_gpubudget.devices.cuda.queue import has_context, is_capturing

    try:
        for device in (torch.device("cuda", n) for n in range(torch.cuda.device_count())):
            if has_context(device) and not is_capturing(device):
                torch.cuda.synchronize(device)
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None
