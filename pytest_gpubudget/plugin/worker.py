"""pytest as a worker: it collects the suite once, then times single tests on request."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import pytest
from _pytest.runner import runtestprotocol

from pytest_gpubudget.errors import NoSuchTest, RunError
from pytest_gpubudget.model import Measurement
from pytest_gpubudget.plugin.observer import Observer
from pytest_gpubudget.plugin.reasons import reason_of
from pytest_gpubudget.runs.channel import WORKER_VARIABLE
from pytest_gpubudget.runs.imports import foreign_import
from pytest_gpubudget.runs.reruns import Request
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


def connect(config: pytest.Config) -> tuple[dict[str, Any], Server]:
    """The plan that this process was started with, and the line to the pytest that started it."""
    setup = json.loads(os.environ.pop(WORKER_VARIABLE))
    folder = Path(setup["folder"])
    plan = json.loads((folder / "plan.json").read_text())
    checkouts = [Path(plan["revision"]["checkout"]).parent] if plan["revision"] else []
    # pytest empties its base folder on first use, and the session's is in use.
    vars(config.option).update(_OVERRIDES, basetemp=str(folder / "tmp"))
    return plan, Server(setup["pipes"], [folder, *checkouts])


class Worker(Observer):
    def __init__(self, config: pytest.Config) -> None:
        super().__init__(config)
        self._plan, self._server = connect(config)
        self._request: Request | None = None
        self._measured: dict[str, Measurement] = {}
        self._reports: list[pytest.TestReport] = []
        self._not_collected: dict[str, str] = {}
        config.args, config.option.pyargs = self._plan["modules"], False

    def get_device(self) -> torch.device:
        from pytest_gpubudget.measure.backend import resolve_device

        return resolve_device(self._plan["device"])

    def new_meter(self, item: pytest.Item, has_profiler: bool) -> Meter:
        assert self._request is not None
        return self.meter_for(self._request, item, has_profiler, self._server.wait_for_turn)

    def conclude(self, item: pytest.Item, meter: Meter, error: BaseException | None) -> None:
        self._measured = {measurement.name: measurement for measurement in meter.measurements}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._not_collected[report.nodeid] = reason_of(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> NoReturn:
        # Imported before the forks, so that no run pays for it.
        from pytest_gpubudget import profiler  # noqa: F401
        from pytest_gpubudget.measure.meter import load_lazy_modules

        items = {item.nodeid: item for item in session.items}

        def answer(request: Request) -> dict[str, Measurement] | RunError:
            self._request = request
            if request.nodeid in items:
                return self._run(items[request.nodeid])
            for parent, cause in self._not_collected.items():
                if parent in ("", ".") or request.nodeid.startswith((f"{parent}::", f"{parent}/")):
                    return RunError(f"the test could not be collected there ({cause})")
            return NoSuchTest("a fresh process collected no test with this id")

        load_lazy_modules()
        self._server.serve(answer, self._probe)

    def _probe(self) -> None:
        import torch

        large_enough_for_threads = torch.ones(2**20, device=self.get_device(), requires_grad=True)
        large_enough_for_threads.sum().backward()

    def _run(self, item: pytest.Item) -> dict[str, Measurement] | RunError:
        from pytest_gpubudget.measure.cuda import release_memory

        self._measured = {}
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        if (device := self.get_device()).type == "cuda":
            with suppress(RuntimeError):  # The card is lost, as the test's report says.
                release_memory(device)
        for report in self._reports:
            if not report.passed:
                return RunError(
                    f"the test {report.outcome} in a fresh process ({reason_of(report)})"
                )
        is_first_look = self._request is not None and self._request.purpose == "memory"
        if is_first_look and (problem := foreign_import(**self._plan["revision"])):
            return RunError(problem)
        return self._measured

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        """Once, and unlogged, so that no plugin reruns or reports it."""
        self._reports = runtestprotocol(item, log=False, nextitem=None)
        return True
