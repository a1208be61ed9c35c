"""Telling a test that no longer exists from one that this run merely did not select."""

from __future__ import annotations

import os
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from pytest_gpubudget.plugin import marker
from pytest_gpubudget.plugin.rooting import id_of


class Inventory:
    NAME = "gpubudget-inventory"

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        #: The children of each module and class that was collected whole.
        self._children: dict[str, set[str]] = {}
        #: Their measured tests, whether or not they are selected.
        self.measured: set[str] = set()
        self._roots: list[Path] | None = None

    # Innermost, to see the children before --last-failed filters them.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if report.passed and isinstance(collector, pytest.Module | pytest.Class):
            self._children[id_of(collector)] = set(map(id_of, report.result))
            items = (child for child in report.result if isinstance(child, pytest.Item))
            self.measured.update(map(id_of, filter(marker.is_measured, items)))
        return report

    def pytest_collection_finish(self) -> None:
        output = getattr(self._config, "workeroutput", None)
        if output is not None and self._config.option.gpubudget_prune:
            output[self.NAME] = self._children

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._children.update(getattr(node, "workeroutput", {}).get(self.NAME, {}))

    def has_collected(self, module: str) -> bool:
        return module in self._children

    def module_is_gone(self, nodeid: str) -> bool:
        module = nodeid.partition("::")[0]
        if module in self._children or (self._config.rootpath / module).exists():
            return False
        # It may have been recorded under another root directory, above or below this one.
        return not any((folder / module).exists() for folder in self._possible_roots())

    def _possible_roots(self) -> list[Path]:
        if self._roots is None:
            starts = {self._config.rootpath, self._config.invocation_params.dir}
            self._roots = [above for start in starts for above in start.parents]
            for start in starts:
                for folder, inside, files in os.walk(start):
                    self._roots.append(Path(folder))
                    inside[:] = [] if "pyvenv.cfg" in files else [n for n in inside if n[0] != "."]
        return self._roots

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
