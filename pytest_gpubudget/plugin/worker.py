"""pytest as a worker: it collects the suite once, then times single tests on request."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import pytest
from _pytest.runner import runtestprotocol

from pytest_gpubudget.errors import RunError
from pytest_gpubudget.model import Measurement, Run
from pytest_gpubudget.plugin.observer import Observer
from pytest_gpubudget.runs.channel import WORKER_VARIABLE
from pytest_gpubudget.runs.server import Server

if TYPE_CHECKING:
    import torch

    from pytest_gpubudget.measure.meter import Meter

# A worker gets the session's arguments, and must not spread out, stop for input, or touch the
# session's files. It never finishes its session, so what is written then needs no entry here.
_OVERRIDES = {
    "numprocesses": 0,
    "dist": "no",
    "tx": [],
    "distload": False,
    "usepdb": False,
    "trace": False,
    "log_file": os.devnull,
    "report_log": None,
    "htmlpath": None,
    "cacheclear": False,
    "maxfail": 0,
}


class Worker(Observer):
    def __init__(self, config: pytest.Config) -> None:
        super().__init__()
        setup = json.loads(os.environ.pop(WORKER_VARIABLE))
        folder = Path(setup["folder"])
        self._server = Server(setup["pipes"], folder)
        self._device_name: str = setup["device"]
        self._known: dict[str, Measurement] = {}
        self._runs: dict[str, Run] = {}
        self._reports: list[pytest.TestReport] = []
        # pytest empties its base folder on first use, and the session's is in use.
        vars(config.option).update(_OVERRIDES, basetemp=str(folder / "tmp"))

    def get_device(self) -> torch.device:
        import torch

        return torch.device(self._device_name)

    def new_meter(self, item: pytest.Item) -> Meter:
        from pytest_gpubudget.measure.backend import backend_for
        from pytest_gpubudget.measure.meter import Meter

        return Meter(backend_for(self.get_device()), known=self._known)

    def conclude(self, item: pytest.Item, meter: Meter, error: BaseException | None) -> None:
        self._runs = {m.name: m.run for m in meter.measurements if m.run is not None}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> NoReturn:
        from pytest_gpubudget.measure.meter import load_lazy_modules

        items = {item.nodeid: item for item in session.items}

        def answer(request: tuple[str, dict[str, Measurement]]) -> dict[str, Run] | RunError:
            nodeid, self._known = request
            if nodeid not in items:
                return RunError("a fresh process collected no test with this id")
            return self._run(items[nodeid])

        load_lazy_modules()
        self._server.serve(answer, self._probe)

    def _probe(self) -> None:
        import torch

        large_enough_for_threads = torch.ones(2**20, device=self.get_device(), requires_grad=True)
        large_enough_for_threads.sum().backward()

    def _run(self, item: pytest.Item) -> dict[str, Run] | RunError:
        from pytest_gpubudget.measure.cuda import release_memory

        self._runs = {}
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        if (device := self.get_device()).type == "cuda":
            release_memory(device)
        for report in self._reports:
            if not report.passed:
                crash = getattr(report.longrepr, "reprcrash", None)
                cause = (crash.message if crash else report.longreprtext).strip().partition("\n")[0]
                return RunError(f"the test {report.outcome} in a fresh process ({cause[:200]})")
        return self._runs

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        """Once, and unlogged, so that no plugin reruns or reports it."""
        self._reports = runtestprotocol(item, log=False, nextitem=None)
        return True
