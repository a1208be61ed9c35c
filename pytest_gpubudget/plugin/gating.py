"""Measures each budgeted test in pytest's own process, and fails it if a check does."""

from __future__ import annotations

import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

from pytest_gpubudget.baselines.store import Store
from pytest_gpubudget.gate import revision
from pytest_gpubudget.gate.judge import Scope, judge
from pytest_gpubudget.gate.stored import StoredBaselines, key_for
from pytest_gpubudget.gate.trial import Judgement, NoRuns, RunSource, Trial
from pytest_gpubudget.model.checks import Against, Finding
from pytest_gpubudget.model.comparison import Comparison
from pytest_gpubudget.model.errors import BaselineError, RunError
from pytest_gpubudget.model.measurement import Measurement
from pytest_gpubudget.model.settings import Settings
from pytest_gpubudget.plugin import RECORD, marker, numbering, options
from pytest_gpubudget.plugin.failures import failure_of, strictness_of
from pytest_gpubudget.plugin.fresh.deferred import Deferred
from pytest_gpubudget.plugin.fresh.runs import FreshRuns
from pytest_gpubudget.plugin.health import Health
from pytest_gpubudget.plugin.observer import Observer
from pytest_gpubudget.plugin.progress import Progress
from pytest_gpubudget.plugin.sharing import Sharing
from pytest_gpubudget.plugin.stand_in import redirection
from pytest_gpubudget.plugin.unmarked.fallback import FAILED_A_CHECK
from pytest_gpubudget.plugin.unmarked.judging import (
    Confirmation,
    UnmarkedTrial,
    comparisons_that_failed,
    used_tensors,
)
from pytest_gpubudget.report import junit
from pytest_gpubudget.report.document import build_record
from pytest_gpubudget.runs.reruns import FreshRunSource, Request

if TYPE_CHECKING:
    import torch

    from pytest_gpubudget.measure.meter import Meter


_DRAWN = "nothing is compared, as Hypothesis draws other inputs in each run"


class _Later(Exception):
    """The verdict needs a fresh run, for which the test's fixtures have to be gone."""


@dataclass(frozen=True)
class Case:
    """All that judging needs of a test, which may have been torn down by then."""

    item: pytest.Item
    measurements: Sequence[Measurement]
    settings: Settings
    environment: Mapping[str, Any]
    warnings: Sequence[Finding]
    extra_info: object
    comparisons: Sequence[Comparison]

    @property
    def against(self) -> Against:
        return Against(self.environment["torch"], self.environment["against"])

    def trial(self, reruns: RunSource) -> Trial:
        kind = UnmarkedTrial if marker.is_unmarked(self.item) else Trial
        return kind(self.measurements, self.settings, reruns, self.against)


class Gating(Observer):
    """Judges each measured test, at once or when its fresh runs can be had."""

    def __init__(self, config: pytest.Config) -> None:
        super().__init__(config)
        self._config = config
        self._progress = Progress(config)
        self._revision = options.revision(config)
        self._timeout_s = options.timeout_s(config)
        from_controller = getattr(config, "workerinput", {})
        self._store = Store(options.baselines(config), from_controller.get("gpubudget_baselines"))
        self._proposes = from_controller.get(
            "gpubudget_proposes", options.candidates(config) is not None
        )
        self._sharing = Sharing(config)
        #: None where a test cannot be run again in this process alone.
        self.confirmation: Confirmation | None = Confirmation()
        self.fresh = self.fresh_runs()
        self._deferred = Deferred(config, self.fresh)
        self.fresh.left_out += [self._sharing, self._deferred]
        config.pluginmanager.register(self.fresh, FreshRuns.NAME)
        for plugin in (self._sharing, Health(config), self._deferred):
            config.pluginmanager.register(plugin)
        self._test_began = time.monotonic()
        #: A fresh run also sets up the shared fixtures that an earlier test has paid for.
        self._longest_setup_s = 0.0

    def fresh_runs(self) -> FreshRuns:
        return FreshRuns(self._config, self, self._revision)

    def get_device(self) -> torch.device:
        return options.device(self._config)

    def hold_cards(self, count: int) -> None:
        self._sharing.hold(count)

    def new_meter(self, item: pytest.Item) -> Meter:
        from pytest_gpubudget.devices import environment
        from pytest_gpubudget.measure.meter import Meter

        if self.further is not None:
            return super().new_meter(item)
        settings = marker.settings_for(item)
        backend, manners = self.backend_for(item, settings), None
        if settings.rerun and options.mode(self._config) == "check":
            described = environment.describe(backend.device, settings.gpu)
            manners = StoredBaselines(self._store, described, item.nodeid).manners()
        return Meter(
            backend,
            manners=manners,
            settings=settings,
            holdings=lambda: self.holdings.of(item),
            exact_host=settings.host_bytes is not None,
            with_reference=settings.rerun and bool(settings.slowdown) and self._revision is None,
            progress=self._progress.show,
        )

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        if marker.is_measured(item):
            self.holdings.before_setup(item)
        if self.further is None:
            self._deferred.forget(item)
            _forget_properties(item)
            item.stash[FAILED_A_CHECK] = False
        self._test_began = time.monotonic()
        yield
        self._longest_setup_s = max(self._longest_setup_s, time.monotonic() - self._test_began)

    @pytest.hookimpl(wrapper=True, specname="pytest_runtest_call")
    def pytest_runtest_call_with_progress(self, item: pytest.Item) -> Generator[None, None, None]:
        is_shown = self.further is None and marker.is_measured(item)
        with self._progress.running() if is_shown else nullcontext():
            yield

    def conclude(self, item: pytest.Item, meter: Meter, error: BaseException | None) -> str | None:
        if self.further is not None:
            return super().conclude(item, meter, error)
        failure = self.decide(self.case_of(item, meter), meter, error)
        item.stash[FAILED_A_CHECK] = error is None and failure is not None
        return failure

    def case_of(self, item: pytest.Item, meter: Meter, ranks: int = 1) -> Case:
        from pytest_gpubudget.devices import environment

        settings = marker.settings_for(item)
        described = environment.describe(meter.backend.device, settings.gpu, ranks)
        warnings = [*self.holdings.warnings, *redirection.of(self._config).warnings_for(item)]
        comparisons = self.profiler.comparisons if self.profiler else []
        # Both try out more than they report.
        if not (comparisons or any(m.largest_batch is not None for m in meter.measurements)):
            outside = meter.outside.warning(meter.measurements, settings.budget_bytes)
            warnings += [outside] if outside else []
        return Case(
            item,
            numbering.stamped(item, meter.measurements),
            settings,
            described | {"against": self._revision and self._revision.label},
            warnings,
            self.profiler.extra_info if self.profiler else {},
            comparisons,
        )

    def decide(self, case: Case, meter: Meter, error: BaseException | None) -> str | None:
        if error is not None:
            from pytest_gpubudget.runs.out_of_memory import out_of_memory

            judgement = Judgement(case.measurements, case.against)
            file, device, budget = case.item.path, meter.backend.device, case.settings.budget_bytes
            judgement.add(out_of_memory(error, str(file), device, meter.final_bytes, budget))
            return self.keep(case, judgement)
        if self._is_idle(case):
            return None
        trial = case.trial(NoRuns(_Later))
        try:
            self._judge(case, trial)
        except _Later:
            return self._defer(case, trial.judgement)
        if self._is_doubtful(case, trial.judgement):
            return self._defer(case, trial.judgement)
        return self.keep(case, trial.judgement)

    def _is_idle(self, case: Case) -> bool:
        """Whether it is an unmarked test with nothing to judge, now or in its baseline."""
        if not marker.is_unmarked(case.item) or used_tensors(case.measurements):
            return False
        with suppress(BaselineError):  # Judging reports it.
            key = key_for("memory", case.environment, case.item.nodeid)
            return self._revision is not None or not self._store.get(key)
        return False

    def _is_doubtful(self, case: Case, judgement: Judgement) -> bool:
        """Whether it has to be run again before it may fail."""
        is_compared = marker.is_unmarked(case.item) and not self._config.option.gpubudget_update
        return bool(is_compared and self.confirmation and comparisons_that_failed(judgement))

    def _defer(self, case: Case, so_far: Judgement) -> str | None:
        if self._is_doubtful(case, so_far):
            doubtful = comparisons_that_failed(so_far)
            so_far.checks = [check for check in so_far.checks if check not in doubtful]
        failure = self.keep(case, so_far)
        # As plain values, since the user's may be tensors.
        case = replace(case, extra_info=case.item.stash[RECORD]["extra_info"])
        finish = partial(self._finish, case, self.reruns_of(case), self._sharing.cards)
        self._deferred.add(case.item, finish, has_failed=failure is not None)
        return failure

    def _finish(self, case: Case, reruns: RunSource, cards: int, with_runs: bool) -> str | None:
        def without_runs(reason: str) -> str | None:
            return self.verdict(case, NoRuns(partial(RunError, reason)))

        if not with_runs:
            return without_runs("the session was cut short")
        with self._sharing.taken(case.item, cards) as problem, self._progress.running():
            return without_runs(problem) if problem else self.verdict(case, reruns)

    def verdict(self, case: Case, reruns: RunSource) -> str | None:
        judgement = self._judge(case, case.trial(reruns))
        if self.confirmation and self._is_doubtful(case, judgement):
            self.confirmation.confirm(judgement, partial(self._judge_again, case, reruns))
        return self.keep(case, judgement)

    def _judge_again(self, case: Case, reruns: RunSource) -> Judgement:
        """In this process, which has by now done whatever is done only once."""
        if isinstance(reruns, NoRuns):
            raise reruns.error()
        self._progress.show("running it again")
        measured = self.fresh.here(case.item, Request(case.item.nodeid, "memory", {}))
        again = replace(case, measurements=list(measured.values()))
        return self._judge(again, again.trial(reruns))

    def keep(self, case: Case, judgement: Judgement) -> str | None:
        """Leaves the test's record for its report. Returns why it fails, if it does."""
        item, settings = case.item, case.settings
        judgement.warnings += case.warnings
        predictions = filter(None, (m.memory.prediction for m in judgement.measurements))
        assumed = dict.fromkeys(note for each in predictions for note in each.assumed)
        judgement.warnings += [Finding("text", text=note) for note in assumed]
        used = max((len(m.memory.devices) for m in judgement.measurements), default=0)
        if used > settings.gpus:
            judgement.warnings.append(Finding("more_gpus", used=used))
        if marker.draws_its_inputs(item):
            judgement.not_checked.append(Finding("text", text=_DRAWN))
        item.stash[RECORD] = record = build_record(
            judgement,
            settings,
            case.environment,
            case.extra_info,
            case.comparisons,
            judgement.failed or self._config.option.gpubudget_level == "detailed",
        )
        file, line, _ = item.location
        record["location"] = None if line is None else [file, line + 1]
        _forget_properties(item)
        item.user_properties += junit.properties(record)
        return failure_of(judgement, self._config)

    def _judge(self, case: Case, trial: Trial) -> Judgement:
        config, environment = self._config, case.environment
        scope = Scope(
            ceiling=environment["source"] == "measured" or options.device_name(config) == "cpu",
            full_runs=config.option.gpubudget_full_runs,
            details=config.option.gpubudget_level == "detailed",
        )
        if self._revision is not None:
            return judge(trial, revision.check, scope)
        find = partial(self.renaming.former_id, self._store)
        stored = StoredBaselines(self._store, environment, case.item.nodeid, find)
        propose = partial(stored.propose, strictness_of(config)) if self._proposes else None
        reference = stored.update if config.option.gpubudget_update else stored.check
        return judge(trial, reference, scope, propose)

    def reruns_of(self, case: Case) -> RunSource:
        return FreshRunSource(
            case.item.nodeid,
            known={measurement.name: measurement for measurement in case.measurements},
            pool=self.fresh.pool,
            timeout_s=self.limit_s(),
            took_s=self._took_s(),
            progress=self._progress.show,
            here=partial(self.fresh.here, case.item),
            overlap=self.fresh.overlap,
        )

    def limit_s(self) -> float:
        """How long a fresh run of the current test may take."""
        return options.limit_s(self._timeout_s, self._took_s())

    def _took_s(self) -> float:
        return time.monotonic() - self._test_began + self._longest_setup_s


def _forget_properties(item: pytest.Item) -> None:
    item.user_properties[:] = [pair for pair in item.user_properties if not junit.is_ours(pair)]
