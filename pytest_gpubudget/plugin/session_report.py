"""Collects the tests' records, then writes baselines and reports and prints the summary."""

import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from pytest_gpubudget.baselines.format import decode_entry
from pytest_gpubudget.baselines.store import Contents, Key, Store
from pytest_gpubudget.gate.stored import key_for
from pytest_gpubudget.model.baseline import Entry
from pytest_gpubudget.model.errors import NotWritten, ReportError
from pytest_gpubudget.model.units import counted
from pytest_gpubudget.plugin import github, options
from pytest_gpubudget.plugin.fresh.runs import FreshRuns
from pytest_gpubudget.plugin.reasons import reason_of
from pytest_gpubudget.plugin.renaming import Inventory
from pytest_gpubudget.report import document, formats, terminal
from pytest_gpubudget.report.text import not_checked_line, skipped_for_gpu_line
from pytest_gpubudget.system import git

#: How pytest-xdist reports the test that a worker died in.
_CRASH = "???"
_UNMEASURED = "not measured, and given the outcome of a run in a plain pytest"
_RAN = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)


@dataclass
class _Test:
    outcome: str = "interrupted"
    #: The first line of what made the test fail or be skipped.
    reason: str | None = None
    record: dict[str, Any] = field(default_factory=dict)
    finished: bool = False
    is_unmarked: bool = False

    @property
    def is_listed(self) -> bool:
        """An unmarked test is in the report only if there is a figure or a remark."""
        if not self.is_unmarked or self.record.get("not_checked"):
            return True
        peaks = (m["memory"]["peak_allocated_bytes"] for m in self.record.get("measurements", ()))
        return bool(self.record.get("checks") or (self.outcome != "skipped" and any(peaks)))

    def entry(self, nodeid: str) -> tuple[str, str, str | None, dict[str, Any]]:
        return nodeid, self.outcome, self.reason, self.record | {"unmarked": self.is_unmarked}


class SessionReport:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._reports = options.reports(config)
        self._tests: dict[str, _Test] = {}
        self._document: dict[str, Any] | None = None
        self._notes: list[str] = []
        self._errors: list[str] = []
        self._order: dict[str, int] = {}
        self._store = Store(options.baselines(config))
        self._contents: Contents | None = None
        self._run_plainly: set[str] = set()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """A worker may share no disk with this process, so it is sent the baselines."""
        if options.mode(self._config) in ("check", "update"):
            self._contents = self._store.contents() if self._contents is None else self._contents
            node.workerinput["gpubudget_baselines"] = self._contents
            node.workerinput["gpubudget_proposes"] = options.candidates(self._config) is not None

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._order = self._order or {nodeid: index for index, nodeid in enumerate(ids)}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        is_unmarked = hasattr(report, "gpubudget_unmarked")
        if hasattr(report, "gpubudget_plain") and not is_unmarked:
            self._run_plainly.add(report.nodeid)
        record = getattr(report, "gpubudget", {} if is_unmarked else None)
        # Nothing tells whether a test that crashed in its set-up has a budget.
        if record is None and report.nodeid not in self._tests and str(report.when) != _CRASH:
            return
        if report.when == "setup":  # Each attempt of a test that is rerun starts afresh.
            self._tests[report.nodeid] = _Test()
        test = self._tests.setdefault(report.nodeid, _Test())
        test.record = record or test.record
        test.is_unmarked = is_unmarked
        if why := getattr(report, "gpubudget_unmeasured", None):
            test.record = {"not_checked": [_UNMEASURED], "warnings": [f"it {why}"]}
        test.finished = report.when == "teardown"
        is_subtest = hasattr(report, "context")
        counts = not report.passed if report.when != "call" else report.failed or not is_subtest
        if counts and test.outcome != "failed":
            test.outcome = _outcome(report)
            test.reason = None if report.passed else reason_of(report)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        option = self._config.option
        if option.collectonly or option.setuponly or option.setupplan:
            return
        tests = sorted(self._tests.items(), key=lambda pair: self._order.get(pair[0], 0))
        self._document = document.build(
            [test.entry(nodeid) for nodeid, test in tests if test.is_listed],
            mode=options.mode(self._config),
            commit=git.head(self._config.rootpath) if self._reports else None,
        )
        if option.gpubudget_all and options.is_measuring(self._config):
            idle = (test.outcome == "passed" and not test.is_listed for _, test in tests)
            self._document["without_tensors"] = sum(idle)
        if option.gpubudget_update:
            self._update(is_whole=session.exitstatus in _RAN)
        if self._run_plainly:
            self._notes.append(
                f"{counted(len(self._run_plainly), 'test')} without a budget did not pass beside "
                "the predicted GPU, and got the outcome of a run in a plain pytest"
            )
        if fresh := self._config.pluginmanager.get_plugin(FreshRuns.NAME):
            self._errors += fresh.problems
        candidates = self._propose()
        for name, path in self._reports:
            try:
                formats.write(name, path, self._document)
                self._notes.append(f"Wrote the report {path}")
            except ReportError as error:
                self._errors.append(str(error))
        if options.on_github(self._config):
            try:
                github.write_summary(self._document, candidates)
            except ReportError as error:  # Nobody asked for it, so it fails nothing.
                self._notes.append(str(error))
        if option.gpubudget_strict and not _measured_anything(self._document):
            hint = "" if options.is_measuring(self._config) else " without --gpu-budget"
            self._errors.append(f"--gpu-budget-strict: nothing was measured{hint}")
        if self._errors and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _entries(self, *outcomes: str) -> dict[Key, Entry]:
        return {
            key_for(kind, test.record["environment"], nodeid): decode_entry(entry, kind, nodeid)
            for nodeid, test in self._tests.items()
            if test.finished and test.outcome in outcomes
            for kind, entry in test.record.get("baselines", {}).items()
        }

    def _propose(self) -> Path | None:
        """The folder of candidate baselines, if any were written."""
        folder = options.candidates(self._config)
        if folder is None or not (entries := self._entries("failed")):
            return None
        if errors := Store(folder).save(entries, like=self._store):
            self._errors += dict.fromkeys(map(str, errors))
            return None
        tests = counted(len({key.nodeid for key in entries}), "test")
        self._notes.append(
            f"Candidate baselines of {tests} are in {folder}: "
            f"to accept the changes, copy them over {self._store.root}"
        )
        return folder

    def _rescue(self, entries: Mapping[Key, Entry]) -> None:
        """Recording may have taken long, so what could not be written is kept elsewhere."""
        with suppress(OSError):
            folder = Path(tempfile.mkdtemp(prefix="gpubudget-baselines-"))
            if not Store(folder).save(entries, like=self._store):
                self._notes.append(
                    f"The new baselines are in {folder}: copy them over {self._store.root}"
                )
            else:
                shutil.rmtree(folder)

    def _update(self, is_whole: bool) -> None:
        store, entries = self._store, self._entries("passed", "xpassed")
        errors = store.save(entries)
        if any(isinstance(error, NotWritten) for error in errors):
            self._rescue(entries)
        if not errors and (saved := {key.nodeid for key, entry in entries.items() if entry}):
            self._notes.append(f"Baselines of {counted(len(saved), 'test')} are in {store.root}")
        is_pruning = self._config.option.gpubudget_prune
        inventory = is_pruning and self._config.pluginmanager.get_plugin(Inventory.NAME)
        if inventory and not is_whole:
            self._notes.append("Nothing was pruned, as the tests did not run")
        elif inventory:
            records = [test.record for test in self._tests.values()]
            environments = [record["environment"] for record in records if "environment" in record]

            def is_gone(key: Key) -> bool:
                # Another environment may collect other tests, such as its own parameters.
                here = {environment[f"{key.kind}_key"] for environment in environments}
                return bool(
                    inventory.module_is_gone(key.nodeid)
                    or (key.environment in here and inventory.test_is_gone(key.nodeid))
                )

            dropped, more_errors = store.prune(is_gone)
            errors += more_errors
            self._notes += [f"Pruned {nodeid}" for nodeid in dropped] or ["Nothing to prune"]
        self._errors += dict.fromkeys(map(str, errors))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._document is None:
            return
        if options.is_measuring(self._config):
            terminalreporter.write_sep("=", "GPU budgets")
            for line in terminal.render(self._document, verbose=self._config.option.verbose > 0):
                terminalreporter.write_line(line)
        elif self._tests:
            terminalreporter.write_line(not_checked_line(len(self._tests)))
            if skipped := self._document["summary"]["skipped_for_gpu"]:
                terminalreporter.write_line(skipped_for_gpu_line(skipped))
        for note in self._notes:
            terminalreporter.write_line(terminal.inert(note))
        if options.on_github(self._config):
            for command in github.commands(self._document, self._config):
                terminalreporter.write_line(command)
        for error in self._errors:
            terminalreporter.write_line(f"ERROR: {error}", red=True, bold=True)


def _measured_anything(report: dict[str, Any]) -> bool:
    kinds = {check["kind"] for test in report["tests"] for check in test["checks"]}
    return bool(report["summary"]["measured"]) or "time" in kinds


def _outcome(report: pytest.TestReport) -> str:
    if hasattr(report, "wasxfail"):
        return "xfailed" if report.skipped else "xpassed"
    return report.outcome
