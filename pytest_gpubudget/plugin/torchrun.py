"""Under `torchrun -m pytest`, every rank judges the figures of all, by rank 0's baselines."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

from pytest_gpubudget.baselines.store import Store
from pytest_gpubudget.gate.trial import Judgement, NoRuns, RunSource
from pytest_gpubudget.measure.merging import Part, merge
from pytest_gpubudget.model.errors import RankError, RunError
from pytest_gpubudget.model.settings import Settings
from pytest_gpubudget.plugin import marker
from pytest_gpubudget.plugin.fresh.runs import FreshRuns
from pytest_gpubudget.plugin.gating import Case, Gating
from pytest_gpubudget.plugin.observer import Observer
from pytest_gpubudget.plugin.reasons import reason_of
from pytest_gpubudget.runs.torchrun.exchange import Exchange
from pytest_gpubudget.runs.torchrun.reruns import RankRunSource
from pytest_gpubudget.runs.torchrun.watchdog import Watchdog
from pytest_gpubudget.system import roles
from pytest_gpubudget.system.git import Revision
from pytest_gpubudget.system.patching import patched

if TYPE_CHECKING:
    from pytest_gpubudget.measure.meter import Meter

#: How long a rank that has failed waits for the others, which may be waiting for it.
_GRACE_S = 20


@dataclass(frozen=True)
class _Ending:
    """How the test's body ended on one rank. With neither field, it was skipped."""

    figures: tuple[Part, Settings, Mapping[str, Any]] | None = None
    failure: str | None = None


class _RankRuns(FreshRuns):
    """The ranks of a machine share the journal of the first, which puts the files back."""

    def __init__(
        self,
        config: pytest.Config,
        observer: Observer,
        revision: Revision | None,
        meet: Callable[[str, Any], dict[int, Any]],
    ) -> None:
        super().__init__(config, observer, revision)
        self._meet = meet

    def _wants_a_spare(self, session: pytest.Session) -> bool:
        return False

    @contextmanager
    def undone_afterwards(self, is_needed: bool) -> Iterator[None]:
        own, node = self.journal(), os.environ.get("GROUP_RANK")
        journals = self._meet("tested", (node, own)).values()
        shared = next((journal for where, journal in journals if where == node), own)
        with patched(self, "_journal", shared), super().undone_afterwards(is_needed=shared == own):
            if is_needed:
                shared.begin()
            yield
            self._meet("settled", None)


class RankGating(Gating):
    def __init__(self, config: pytest.Config, world: roles.World) -> None:
        if getattr(config.option, "tx", None):
            raise pytest.UsageError("pytest-xdist cannot be used under torchrun: leave out -n")
        super().__init__(config)
        self.confirmation = None
        self._rank_timeout_s = self._timeout_s or roles.DEFAULT_TIMEOUT_S
        try:
            self._exchange = Exchange(world)
            contents = self._exchange.gather(None if world.rank else self._store.contents())[0]
        except RankError as error:
            raise pytest.UsageError(str(error)) from None
        self._store = Store(self._store.root, contents)
        self._watchdog = Watchdog(self._exchange, self._rank_timeout_s)
        config.add_cleanup(self._watchdog.close)
        self._own = Part(world.rank, "", ())
        self._is_expected = self._is_judged = False

    def fresh_runs(self) -> FreshRuns:
        return _RankRuns(self._config, self, self._revision, self._meet)

    @pytest.hookimpl(wrapper=True, specname="pytest_runtest_setup")
    def pytest_runtest_setup_in_step(self, item: pytest.Item) -> Generator[None, None, None]:
        self._is_judged = marker.is_measured(item)
        if not self._is_judged:
            return (yield)
        self._exchange.next_test()
        problem = None
        try:
            tests = self._exchange.gather(item.nodeid)
            if len(set(tests.values())) > 1:
                problem = self._exchange.broken = _out_of_order(tests)
        except RankError as error:
            problem = str(error)
        self._is_expected = problem is None
        with self._watchdog.watching():
            yield
        if problem is not None:
            pytest.fail(problem, pytrace=False)
        return None

    @pytest.hookimpl(wrapper=True, specname="pytest_runtest_call")
    def pytest_runtest_call_watched(self) -> Generator[None, None, None]:
        yield from self._watched()

    @pytest.hookimpl(wrapper=True, specname="pytest_runtest_teardown")
    def pytest_runtest_teardown_watched(self) -> Generator[None, None, None]:
        yield from self._watched()

    def _watched(self) -> Generator[None, None, None]:
        if not self._is_judged:
            return (yield)
        with self._watchdog.watching():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._is_expected and report.when == "setup" and not report.passed:
            with suppress(RankError):
                self._endings(None if report.skipped else reason_of(report))
        if self._exchange.broken is not None:
            item.session.shouldfail = "the ranks are out of step"
        return report

    def _endings(self, failure: str | None, figures: Any = None) -> dict[int, _Ending]:
        self._is_expected = False
        if failure is not None:
            failure = f"Rank {self._own.rank} of {self._exchange.world.size} failed: {failure}"
            self._watchdog.expect_the_others(_GRACE_S, failure)
        try:
            return self._exchange.gather(_Ending(figures, failure))
        finally:
            self._watchdog.pause()

    def conclude(self, item: pytest.Item, meter: Meter, error: BaseException | None) -> str | None:
        world = self._exchange.world
        case = self.case_of(item, meter, world.size)
        device = str(meter.backend.device)
        if world.local_size < world.size:
            device = f"node {os.environ.get('GROUP_RANK', '?')} {device}"
        self._own = Part(world.rank, device, meter.measurements)
        try:
            if error is None:
                endings = self._endings(None, (self._own, case.settings, case.environment))
            elif isinstance(error, pytest.skip.Exception):
                self._endings(None)
                return None
            else:
                endings = self._endings(f"{type(error).__name__}: {error}")
            if error is not None and self._exchange.broken is None:
                return self.decide(case, meter, error)
            failures = [ending.failure for ending in endings.values() if ending.failure]
            if failure := self._exchange.broken or next(iter(failures), None):
                raise RankError(failure)
            figures = {rank: each.figures for rank, each in endings.items() if each.figures}
            self._exchange.members = list(figures)
            _, settings, environment = next(iter(figures.values()))
            if len(figures) < world.size:  # A fresh world would wait for those that skipped.
                settings = replace(settings, rerun=False)
            merged = merge([part for part, _, _ in figures.values()], settings.metric)
            whole = replace(case, measurements=merged, settings=settings, environment=environment)
            return self.decide(whole, meter, None)
        except RankError as stopped:
            is_own = self._watchdog.has_given_the_cause
            self.keep(case, Judgement(meter.measurements, case.against))
            if error is None or isinstance(error, RankError) or is_own:
                return str(stopped)
            return f"{stopped}\nRank {world.rank} itself raised {type(error).__name__}: {error}"

    def reruns_of(self, case: Case) -> RunSource:
        return RankRunSource(
            copy.copy(self._exchange),  # It stays at this test.
            case.item.nodeid,
            self._own,
            case.settings.metric,
            launch=lambda of_revision: self.fresh.sides().launch(of_revision),
            timeout_s=self.limit_s(),
        )

    def verdict(self, case: Case, reruns: RunSource) -> str | None:
        if (broken := self._exchange.broken) is not None:
            reruns = NoRuns(partial(RunError, broken))
        try:
            return super().verdict(case, reruns)
        except RankError as stopped:
            self._exchange.broken = str(stopped)
            self.keep(case, Judgement(case.measurements, case.against))
            return str(stopped)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        yield
        statuses = self._meet("left", int(session.exitstatus))
        session.exitstatus = session.exitstatus or max(statuses.values(), default=0)

    def pytest_unconfigure(self) -> None:
        """torchrun stops all ranks when one exits with a failure, so none goes before the rest."""
        self._meet("gone", 0)

    def _meet(self, topic: str, value: Any) -> dict[int, Any]:
        with suppress(RankError):
            return self._exchange.meet(topic, value, self._rank_timeout_s, unless_broken=True)
        return {}


def _out_of_order(tests: dict[int, str]) -> str:
    ranks = "".join(f"\n  rank {rank}: {nodeid}" for rank, nodeid in tests.items())
    return f"The ranks are at different tests; give all the same order and seed:{ranks}"
