"""Collects the tests' records, then writes baselines and reports and prints the summary."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import pytest

from pytest_gpubudget.baselines.format import decode_entry
from pytest_gpubudget.baselines.store import Key, Store
from pytest_gpubudget.files import write_atomically
from pytest_gpubudget.gate.stored import key_for
from pytest_gpubudget.plugin import options
from pytest_gpubudget.plugin.prune import Inventory
from pytest_gpubudget.plugin.reasons import reason_of
from pytest_gpubudget.report import document, markdown, terminal
from pytest_gpubudget.report.text import not_checked_line, one_line, skipped_for_gpu_line
from pytest_gpubudget.units import counted

_RENDERERS = {"json": document.render, "md": markdown.render}


@dataclass
class _Test:
    outcome: str = "interrupted"
    #: The first line of what made the test fail or be skipped.
    reason: str | None = None
    record: dict[str, Any] = field(default_factory=dict)
    finished: bool = False


class Results:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._reports = options.reports(config)
        self._tests: dict[str, _Test] = {}
        self._document: dict[str, Any] | None = None
        self._notes: list[str] = []
        self._errors: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        record = getattr(report, "gpubudget", None)
        if record is None and report.nodeid not in self._tests:
            return
        if report.when == "setup":  # Each attempt of a test that is rerun starts afresh.
            self._tests[report.nodeid] = _Test()
        test = self._tests.setdefault(report.nodeid, _Test())
        test.record = record or test.record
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
        self._document = document.build(
            [(nodeid, t.outcome, t.reason, t.record) for nodeid, t in self._tests.items()],
            mode=options.mode(self._config),
        )
        if option.gpubudget_update:
            self._update()
        for name, path in self._reports:
            try:
                text = _RENDERERS[name](self._document)
                write_atomically(path, text.encode(errors="backslashreplace"))
                self._notes.append(f"Wrote the report {path}")
            except OSError as error:
                self._errors.append(f"Cannot write the report {path}: {error.strerror}")
        if option.gpubudget_strict and not _measured_anything(self._document):
            hint = "" if options.is_measuring(self._config) else " without --gpu-budget"
            self._errors.append(f"--gpu-budget-strict: nothing was measured{hint}")
        if self._errors and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _update(self) -> None:
        store = Store(options.baselines(self._config))
        entries = {
            key_for(kind, test.record["environment"], nodeid): decode_entry(entry, kind, nodeid)
            for nodeid, test in self._tests.items()
            if test.finished and test.outcome in ("passed", "xpassed")
            for kind, entry in test.record.get("baselines", {}).items()
        }
        errors = store.save(entries)
        if not errors and (saved := {key.nodeid for key, entry in entries.items() if entry}):
            self._notes.append(f"Baselines of {counted(len(saved), 'test')} are in {store.root}")
        if inventory := self._config.pluginmanager.get_plugin(Inventory.NAME):
            records = [test.record for test in self._tests.values()]
            environments = [record["environment"] for record in records if "environment" in record]

            def is_gone(key: Key) -> bool:
                # Another environment may collect other tests, such as its own parameters.
                here = {environment[f"{key.kind}_key"] for environment in environments}
                is_here = not here or key.environment in here
                return bool(
                    inventory.module_is_gone(key.nodeid)
                    or (is_here and inventory.test_is_gone(key.nodeid))
                )

            dropped, more_errors = store.prune(is_gone)
            errors += more_errors
            self._notes += [f"Pruned {one_line(nodeid)}" for nodeid in dropped] or [
                "Nothing to prune"
            ]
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
            terminalreporter.write_line(note)
        for error in self._errors:
            terminalreporter.write_line(f"ERROR: {error}", red=True, bold=True)


def _measured_anything(report: dict[str, Any]) -> bool:
    kinds = {check["kind"] for test in report["tests"] for check in test["checks"]}
    return bool(report["summary"]["measured"]) or "time" in kinds


def _outcome(report: pytest.TestReport) -> str:
    if hasattr(report, "wasxfail"):
        return "xfailed" if report.skipped else "xpassed"
    return report.outcome
