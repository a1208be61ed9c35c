"""pytest as a worker: how one is started, and how it runs single tests on request."""

from __future__ import annotations

import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from pytest_gpubudget.model.errors import NoSuchTest, RunError
from pytest_gpubudget.model.measurement import Measurement
from pytest_gpubudget.plugin import options
from pytest_gpubudget.plugin.fresh import again
from pytest_gpubudget.plugin.observer import Observer
from pytest_gpubudget.plugin.reasons import reason_of
from pytest_gpubudget.runs.channel import WORKER_VARIABLE
from pytest_gpubudget.runs.foreign_imports import foreign_import
from pytest_gpubudget.runs.pool import Launch
from pytest_gpubudget.runs.reruns import Request
from pytest_gpubudget.runs.server import Server

if TYPE_CHECKING:
    import torch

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
        self._not_collected: dict[str, str] = {}
        config.args, config.option.pyargs = self._plan["modules"], False

    def get_device(self) -> torch.device:
        from pytest_gpubudget.devices.backend import resolve_device

        return resolve_device(self._plan["device"])

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._not_collected[report.nodeid] = reason_of(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> NoReturn:
        items = {item.nodeid: item for item in session.items}

        def answer(request: Request) -> dict[str, Measurement] | RunError:
            if request.nodeid in items:
                return self._run(items[request.nodeid], request)
            for parent, cause in self._not_collected.items():
                if parent in ("", ".") or request.nodeid.startswith((f"{parent}::", f"{parent}/")):
                    return RunError.kind_for(cause)(
                        f"the test could not be collected there ({cause})"
                    )
            return NoSuchTest("a fresh process collected no test with this id")

        again.prepare()
        self._server.serve(answer, lambda: again.probe(self))

    def _run(self, item: pytest.Item, request: Request) -> dict[str, Measurement] | RunError:
        reply = again.run_again(item, self, request, self._server.wait_for_turn)
        is_first_look = request.purpose == "memory" and not isinstance(reply, RunError)
        if is_first_look and (problem := foreign_import(**self._plan["revision"])):
            return RunError(problem)
        return reply


def launch_of(config: pytest.Config) -> Launch:
    """Taken before any test has run, so that none of their changes reach a worker."""
    args = [str(arg) for arg in config.invocation_params.args]
    if config.pluginmanager.has_plugin("_cov"):
        args.insert(0, "--no-cov")
    path = [os.path.abspath(entry) for entry in sys.path]
    return Launch(args, config.invocation_params.dir, config.rootpath, _environ(), path)


def plain_launch(launch: Launch) -> Launch:
    """With the variables that the session's start has set."""
    return replace(launch, environ=_environ() | {options.PLAIN_VARIABLE: "1"}, may_fork=False)


def _environ() -> dict[str, str]:
    dropped = ("PYTEST_XDIST", "COV_CORE", "COVERAGE_PROCESS")
    return {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
