"""Measures each budgeted test in pytest's own process, and fails it if a check does."""

from __future__ import annotations

import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

from pytest_gpubudget.baselines.store import Store
from pytest_gpubudget.comparison import Comparison
from pytest_gpubudget.errors import RunError
from pytest_gpubudget.gate import common, revision, stored
from pytest_gpubudget.gate.common import Judgement, NoReruns, Trial
from pytest_gpubudget.gate.explaining import explain
from pytest_gpubudget.model import Measurement
from pytest_gpubudget.plugin import RECORD, marker, options, redirection
from pytest_gpubudget.plugin.deferred import Deferred
from pytest_gpubudget.plugin.failures import failure_of, out_of_memory
from pytest_gpubudget.plugin.fresh import FreshRuns
from pytest_gpubudget.plugin.health import Health
from pytest_gpubudget.plugin.observer import Observer
from pytest_gpubudget.plugin.progress import Progress
from pytest_gpubudget.plugin.sharing import Sharing
from pytest_gpubudget.report import junit
from pytest_gpubudget.report.document import build_record
from pytest_gpubudget.runs.reruns import Reruns
from pytest_gpubudget.settings import Settings
from pytest_gpubudget.verdict import timing
from pytest_gpubudget.verdict.against import Against

if TYPE_CHECKING:
    import torch

    from pytest_gpubudget.measure.meter import Meter


class _Later(Exception):
    """The verdict needs a fresh run, for which the test's fixtures have to be gone."""


@dataclass(frozen=True)
class Case:
    """All that judging needs of a test, which may have been torn down by then."""

    item: pytest.Item
    measurements: Sequence[Measurement]
    settings: Settings
    environment: Mapping[str, Any]
    warnings: Sequence[str]
    extra_info: object
    comparisons: Sequence[Comparison]


class Judge(Observer):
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

    def new_meter(self, item: pytest.Item, has_profiler: bool) -> Meter:
        from pytest_gpubudget import environment
        from pytest_gpubudget.measure.meter import Meter

        if self.further is not None:
            return super().new_meter(item, has_profiler)
        settings = marker.settings_for(item, has_profiler)
        backend, manners = self.backend_for(item, settings), None
        if settings.rerun and options.mode(self._config) == "check":
            described = environment.describe(backend.device, settings.gpu)
            manners = stored.manners(self._store, described, item.nodeid)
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
        self._test_began = time.monotonic()
        yield
        self._longest_setup_s = max(self._longest_setup_s, time.monotonic() - self._test_began)

    @pytest.hookimpl(wrapper=True, specname="pytest_runtest_call")
    def pytest_runtest_call_with_progress(self, item: pytest.Item) -> Generator[None, None, None]:
        is_shown = self.further is None and (self.meter or marker.is_marked(item))
        with self._progress.running() if is_shown else nullcontext():
            yield

    def conclude(self, item: pytest.Item, meter: Meter, error: BaseException | None) -> str | None:
        if self.further is not None:
            return super().conclude(item, meter, error)
        return self.decide(self.case_of(item, meter), meter, error)

    def case_of(self, item: pytest.Item, meter: Meter, ranks: int = 1) -> Case:
        from pytest_gpubudget import environment

        settings = marker.settings_for(item, has_profiler=self.profiler is not None)
        described = environment.describe(meter.backend.device, settings.gpu, ranks)
        warnings = [*self.holdings.warnings, *redirection.of(self._config).warnings_for(item)]
        comparisons = self.profiler.comparisons if self.profiler else []
        # Both try out more than they report.
        if not (comparisons or any(m.largest_batch is not None for m in meter.measurements)):
            outside = meter.outside.warning(meter.measurements, settings.budget_bytes)
            warnings += [outside] if outside else []
        return Case(
            item,
            meter.measurements,
            settings,
            described | {"against": self._revision and self._revision.label},
            warnings,
            self.profiler.extra_info if self.profiler else {},
            comparisons,
        )

    def decide(self, case: Case, meter: Meter, error: BaseException | None) -> str | None:
        if error is not None:
            judgement = Judgement(case.measurements)
            judgement.add(out_of_memory(case.item, meter, case.settings, error))
            return self.keep(case, judgement)
        trial = self._trial(case, NoReruns(_Later))
        try:
            self._judge(case, trial)
        except _Later:
            failure = self.keep(case, trial.judgement)
            # As plain values, since the user's may be tensors.
            case = replace(case, extra_info=case.item.stash[RECORD]["extra_info"])
            finish = partial(self._finish, case, self.reruns_of(case), self._sharing.cards)
            self._deferred.add(case.item, finish, has_failed=failure is not None)
            return failure
        return self.keep(case, trial.judgement)

    def _finish(self, case: Case, reruns: common.Reruns, cards: int, with_runs: bool) -> str | None:
        def without_runs(reason: str) -> str | None:
            return self.verdict(case, NoReruns(partial(RunError, reason)))

        if not with_runs:
            return without_runs("the session was cut short")
        with self._sharing.taken(case.item, cards) as problem, self._progress.running():
            return without_runs(problem) if problem else self.verdict(case, reruns)

    def verdict(self, case: Case, reruns: common.Reruns) -> str | None:
        self._judge(case, trial := self._trial(case, reruns))
        return self.keep(case, trial.judgement)

    def keep(self, case: Case, judgement: Judgement) -> str | None:
        """Leaves the test's record for its report. Returns why it fails, if it does."""
        item, settings = case.item, case.settings
        judgement.warnings += case.warnings
        predictions = filter(None, (m.memory.prediction for m in judgement.measurements))
        judgement.warnings += dict.fromkeys(note for each in predictions for note in each.assumed)
        if (used := max((len(m.memory.devices) for m in judgement.measurements), default=0)) > (
            settings.gpus
        ):
            judgement.warnings.append(
                f"it used {used} GPUs; mark it gpus={used}, so that no other test measures on them"
            )
        item.stash[RECORD] = record = build_record(
            judgement,
            settings,
            case.environment,
            case.extra_info,
            case.comparisons,
            self._is_detailed(judgement),
        )
        file, line, _ = item.location
        record["location"] = None if line is None else [file, line + 1]
        _forget_properties(item)
        item.user_properties += junit.properties(record)
        return failure_of(judgement, self._config)

    def _trial(self, case: Case, reruns: common.Reruns) -> Trial:
        against = Against(case.environment["torch"], case.environment["against"])
        return Trial(case.measurements, case.settings, reruns, against)

    def _judge(self, case: Case, trial: Trial) -> None:
        option, environment, nodeid = self._config.option, case.environment, case.item.nodeid
        on_gpu = environment["source"] == "measured"
        # A CPU that stands in for a missing GPU says nothing about a ceiling on time.
        trial.check_ceiling(on_gpu or options.device_name(self._config) == "cpu")
        if self._revision is not None:
            revision.check(trial)
        else:
            self._by_baselines(trial, environment, nodeid)
        explain(trial)
        if self._proposes and failure_of(trial.judgement, self._config):
            stored.propose(trial, self._store, environment, nodeid)
        if option.gpubudget_full_runs and trial.slowdown is not None:
            is_compared = any(c.kind == "time" and c.reference for c in trial.judgement.checks)
            if not (is_compared or option.gpubudget_update):
                trial.choose_threads({})
            trial.take_runs(lambda samples: len(samples.fresh) < timing.RUNS)
        if self._is_detailed(trial.judgement) and on_gpu:
            trial.judgement.measurements = trial.instrumented(trial.judgement.measurements)
        trial.keep_runs()

    def _by_baselines(self, trial: Trial, environment: Mapping[str, Any], nodeid: str) -> None:
        find = partial(self.renaming.former_id, self._store)
        former = stored.former_id(trial, self._store, environment, nodeid, find)
        if self._config.option.gpubudget_update:
            stored.update(trial, self._store, environment, nodeid, former)
        else:
            stored.check(trial, self._store, environment, former or nodeid)
            if former is not None:
                trial.judgement.warnings.append(
                    f"it was compared with the baseline of {former}, as it seems to have been "
                    "renamed or moved: --update-baselines records it under its own name"
                )

    def reruns_of(self, case: Case) -> common.Reruns:
        return Reruns(
            case.item.nodeid,
            known={measurement.name: measurement for measurement in case.measurements},
            pool=self.fresh.pool,
            timeout_s=self.limit_s(),
            took_s=self._took_s(),
            progress=self._progress.show,
            here=partial(self.fresh.here, case.item),
            overlap=self.fresh.overlap,
        )

    def _is_detailed(self, judgement: Judgement) -> bool:
        return judgement.failed or self._config.option.gpubudget_level == "detailed"

    def limit_s(self) -> float:
        """How long a fresh run of the current test may take."""
        return options.limit_s(self._timeout_s, self._took_s())

    def _took_s(self) -> float:
        return time.monotonic() - self._test_began + self._longest_setup_s


def _forget_properties(item: pytest.Item) -> None:
    item.user_properties[:] = [pair for pair in item.user_properties if not junit.is_ours(pair)]
