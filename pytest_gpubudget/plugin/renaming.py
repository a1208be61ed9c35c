"""Which tests no longer exist, and whose baselines a renamed or moved test takes over."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

from pytest_gpubudget.baselines.store import Key, Store
from pytest_gpubudget.plugin import marker, rooting
from pytest_gpubudget.plugin.rooting import id_of


class Renaming:
    def __init__(self, config: pytest.Config, inventory: Inventory) -> None:
        self._root, self._inventory = config.rootpath, inventory
        #: By a test's id: the one that pytest gave it, if that differs and was its alone.
        self._pytests_ids: dict[str, str] = {}
        #: By environment: the tests that have baselines, and those of them that are gone.
        self._stored: dict[str, tuple[set[str], list[str]]] = {}

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        counts = Counter(item.nodeid for item in items)
        for item in items:
            if (own := rooting.id_of(item)) != item.nodeid and marker.is_measured(item):
                self._pytests_ids |= {own: item.nodeid} if counts[item.nodeid] == 1 else {}
                rooting.set_id(item, own)

    def former_id(self, store: Store, key: Key) -> str | None:
        """Of a test that has no baseline, if only one can be meant."""
        stored, orphans = self._stored.get(key.environment) or self._read(store, key)
        if (pytests := self._pytests_ids.get(key.nodeid)) in stored:
            return pytests
        new = (self._inventory.measured | {key.nodeid}) - stored
        modules = {_module(nodeid) for nodeid in stored}

        def has_moved(old: str, new: str) -> bool:
            return _name(old) == _name(new)

        def is_renamed(old: str, new: str) -> bool:
            is_both = _module(new) not in modules and not (self._root / _module(old)).exists()
            return _parameters(old) == _parameters(new) and (
                _module(old) == _module(new) or is_both
            )

        for matches in (has_moved, is_renamed):
            found = [old for old in orphans if matches(old, key.nodeid)]
            if found:
                is_alone = len(found) == 1 and sum(matches(found[0], each) for each in new) == 1
                return found[0] if is_alone else None
            taken = {(old, each) for old in orphans for each in new if matches(old, each)}
            orphans = sorted(set(orphans) - {old for old, _ in taken})
            new -= {each for _, each in taken}
        return None

    def _read(self, store: Store, key: Key) -> tuple[set[str], list[str]]:
        entries = store.entries(key.kind, key.environment)
        claimed = {getattr(b, "formerly", None) for e in entries.values() for b in e.values()}
        orphans = [nodeid for nodeid in entries if nodeid not in claimed and self._is_gone(nodeid)]
        return self._stored.setdefault(key.environment, (set(entries), orphans))

    def _is_gone(self, nodeid: str) -> bool:
        """Not if it is merely left out here, as by a condition."""
        if not (self._root / _module(nodeid)).exists():
            return True
        module, *names = nodeid.partition("[")[0].split("::")
        if not self._inventory.has_collected(module):
            names = names[:1]  # A class may inherit its tests.
        elif not self._inventory.test_is_gone(nodeid):
            return False
        with suppress(OSError):
            words = set(re.findall(r"\w+", (self._root / module).read_text(errors="replace")))
            return not words.issuperset(names)
        return False


def _module(nodeid: str) -> str:
    return nodeid.partition("::")[0]


def _parameters(nodeid: str) -> str:
    return nodeid.partition("::")[2].partition("[")[2]


def _name(nodeid: str) -> tuple[str, str]:
    return nodeid.partition("::")[2].partition("[")[0].rpartition("::")[2], _parameters(nodeid)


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
