"""Telling a test that no longer exists from one that this run merely did not select."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest


class Inventory:
    NAME = "gpubudget-inventory"

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        #: The children of each module and class that was collected whole.
        self._children: dict[str, set[str]] = {}

    # Innermost, to see the children before --last-failed filters them.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if report.passed and isinstance(collector, pytest.Module | pytest.Class):
            self._children[collector.nodeid] = {child.nodeid for child in report.result}
        return report

    def pytest_collection_finish(self) -> None:
        if (output := getattr(self._config, "workeroutput", None)) is not None:
            output[self.NAME] = self._children

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._children.update(getattr(node, "workeroutput", {}).get(self.NAME, {}))

    def module_is_gone(self, nodeid: str) -> bool:
        module = nodeid.partition("::")[0]
        return module not in self._children and not (self._config.rootpath / module).exists()

    def test_is_gone(self, nodeid: str) -> bool:
        parent = nodeid.partition("::")[0]
        while parent in self._children:
            children = self._children[parent]
            if nodeid in children:
                return False
            below = next((child for child in children if nodeid.startswith(f"{child}::")), None)
            if below is None:
                return True
            parent = below
        return False
