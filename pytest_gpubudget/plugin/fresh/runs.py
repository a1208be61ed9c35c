"""Where a session's fresh runs are made, and putting back what they changed.

First choice is a copy of pytest's process. Else a new pytest is started, unless that would run
the project's session hooks inside its own session. The last resort is pytest's own process.
"""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from pytest_gpubudget.model.measurement import Measurement
from pytest_gpubudget.plugin import marker, options
from pytest_gpubudget.plugin.fresh import again, worker
from pytest_gpubudget.plugin.observer import Observer
from pytest_gpubudget.runs.journal import Journal
from pytest_gpubudget.runs.pool import Launch, Pool, Sides
from pytest_gpubudget.runs.reruns import Overlap, Request, sharing_a_process, unwrapped
from pytest_gpubudget.runs.server import Server
from pytest_gpubudget.runs.spare import Spare
from pytest_gpubudget.system import descriptors, processes
from pytest_gpubudget.system.git import Revision

if TYPE_CHECKING:
    from pytest_gpubudget.runs.company import Company

_SESSION_HOOKS = ("pytest_sessionstart", "pytest_sessionfinish", "pytest_unconfigure")


class FreshRuns:
    NAME = "gpubudget-fresh-runs"

    def __init__(
        self, config: pytest.Config, observer: Observer, revision: Revision | None
    ) -> None:
        #: The plugins that are for pytest's own run of a test alone.
        self.left_out: list[object] = []
        #: What could not be put back.
        self.problems: list[str] = []
        self.overlap = Overlap()
        self._config, self._observer, self._revision = config, observer, revision
        self._launch = worker.launch_of(config)
        self._began, self._began_ns = time.monotonic(), time.time_ns()
        self._journal: Journal | None = None
        self._sides: Sides | None = None
        self._spare: Spare | None = None
        self._company: Company | None = None
        config.add_cleanup(self.close)
        if hasattr(config, "workerinput") and config.option.basetemp and sys.platform != "win32":
            from pytest_gpubudget.runs import company

            folder = Path(config.option.basetemp).resolve().parent / "gpubudget-journal"
            self._company, self._journal = company.Company(folder), self._journal_in(folder)

    def _journal_in(self, folder: Path) -> Journal:
        project = {self._config.rootpath, self._config.invocation_params.dir}
        return Journal(str(folder), [str(path.resolve()) for path in project], self._began_ns)

    def journal(self) -> Journal:
        if self._journal is None:
            folder = Path(tempfile.mkdtemp(prefix="gpubudget-")).resolve()
            self._journal = self._journal_in(folder)
        return self._journal

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        took_s = time.monotonic() - self._began
        self._launch = replace(
            self._launch,
            modules=list(dict.fromkeys(item.path for item in session.items)),
            # A worker imports torch too, which this process may not have done yet.
            start_timeout_s=max(30, options.limit_s(options.timeout_s(self._config), took_s)),
        )

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        if self._wants_a_spare(session):
            again.prepare()
            if processes.prepare_to_fork():
                self.journal()
                with suppress(OSError):  # There is no memory for it.
                    self._spare = Spare(lambda *given: self._serve(session, *given))
        return (yield)

    def _wants_a_spare(self, session: pytest.Session) -> bool:
        option = self._config.option
        if option.collectonly or option.setuponly or option.setupplan:
            return False
        # Two new processes are more alike than a new one and a copy.
        if self._revision is not None and not self._has_session_hooks():
            return False
        return any(map(_may_run_again, session.items)) and self._observer.get_device().type == "cpu"

    def _has_session_hooks(self) -> bool:
        conftests = self._config.pluginmanager._conftest_plugins
        return any(hasattr(module, hook) for module in conftests for hook in _SESSION_HOOKS)

    def _serve(self, session: pytest.Session, server: Server, folder: Path) -> NoReturn:
        """In the copy."""
        plugins, items = self._config.pluginmanager, {item.nodeid: item for item in session.items}
        for name in ("_cov", "pdbinvoke", "pdbtrace"):
            if plugins.has_plugin(name):
                plugins.unregister(name=name)
        if (coverage := sys.modules.get("coverage")) and (running := coverage.Coverage.current()):
            running.stop()
        if factory := getattr(self._config, "_tmp_path_factory", None):
            factory._given_basetemp, factory._basetemp = folder / "tmp", None
        os.environ.update(self.journal().as_variable())

        def answer(request: Request) -> object:
            with self.journal().recording():
                descriptors.open_anew(keep=folder / "log")
                item, turn = items[request.nodeid], server.wait_for_turn
                return again.run_again(item, self._observer, request, turn, self.left_out)

        server.serve(answer, lambda: again.probe(self._observer))

    def can_run_between_tests(self) -> bool:
        """New processes are started once, at the end, and other workers' tests use the files."""
        is_alone = self._revision is None and not hasattr(self._config, "workerinput")
        return is_alone and self._spare is not None and self._spare.is_usable()

    def sides(self) -> Sides:
        """Called before each fresh run, which needs the card's memory."""
        from pytest_gpubudget.devices.cuda.backend import make_room

        if (device := self._observer.get_device()).type == "cuda":
            make_room(device)
        if self._sides is None:
            environ = {**self._launch.environ, **self.journal().as_variable()}
            launch: Launch = replace(self._launch, device=str(device), environ=environ)
            self._sides = Sides(launch, self._revision)
        return self._sides

    def pool(self, of_revision: bool) -> Pool | Spare | None:
        """None if only pytest's own process will do."""
        if not of_revision and self._spare is not None and self._spare.is_usable():
            return self._spare
        if self._revision is None and self._has_session_hooks():
            return None
        return self.sides().pool(of_revision)

    def here(self, item: pytest.Item, request: Request) -> dict[str, Measurement]:
        with self.journal().recording():
            reply = again.run_again(item, self._observer, request, without=self.left_out)
        return sharing_a_process(unwrapped(reply))

    def end_testing(self) -> None:
        if self._company is not None:
            self._company.end_testing()

    @contextmanager
    def undone_afterwards(self, is_needed: bool) -> Iterator[None]:
        with ExitStack() as stack:
            if is_needed:
                if self._company is None:
                    stack.callback(self._restore)
                else:
                    stack.enter_context(self._company.after_all_tests(if_last=self._restore))
                stack.callback(self._close_sides)
                self.journal().begin()
            yield

    def _restore(self) -> None:
        self.problems += self.journal().restore()

    def _close_sides(self) -> None:
        if self._sides is not None:
            self._sides.close()

    def close(self) -> None:
        self.end_testing()
        self._close_sides()
        if self._spare is not None:
            self._spare.close()
        if self._journal is not None:
            self._journal.remove_if_empty()
        if (output := getattr(self._config, "workeroutput", None)) is not None:
            output[self.NAME] = self.problems

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self.problems += getattr(node, "workeroutput", {}).get(self.NAME, [])


def _may_run_again(item: pytest.Item) -> bool:
    with suppress(pytest.fail.Exception):  # The test's own set-up reports a bad marker.
        return marker.is_measured(item) and marker.settings_for(item).rerun
    return False
