"""Measures each budgeted test in pytest's own process, and fails it if a check does."""

from __future__ import annotations

import os
import time
import traceback
from collections.abc import Generator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

from pytest_gpubudget.baselines.store import Store
from pytest_gpubudget.diagnose.text import fitted
from pytest_gpubudget.errors import RankError
from pytest_gpubudget.gate import common, revision, stored
from pytest_gpubudget.gate.common import Judgement, Trial
from pytest_gpubudget.gate.explaining import explain
from pytest_gpubudget.model import Check, Measurement
from pytest_gpubudget.plugin import RECORD, launching, marker, options, redirection
from pytest_gpubudget.plugin.health import Health
from pytest_gpubudget.plugin.observer import Observer
from pytest_gpubudget.plugin.progress import Progress
from pytest_gpubudget.plugin.sharing import Sharing
from pytest_gpubudget.report import junit
from pytest_gpubudget.report.document import build_record
from pytest_gpubudget.report.text import one_line
from pytest_gpubudget.runs.reruns import Request, Reruns
from pytest_gpubudget.runs.sides import Sides
from pytest_gpubudget.settings import Settings
from pytest_gpubudget.verdict import memory, timing
from pytest_gpubudget.verdict.against import Against

if TYPE_CHECKING:
    import torch

    from pytest_gpubudget.measure.meter import Meter


class Judge(Observer):
    def __init__(self, config: pytest.Config) -> None:
        super().__init__(config)
        self._config = config
        self._progress = Progress(config)
        self._launch = launching.of(config)
        self._revision = options.revision(config)
        self._timeout_s = options.timeout_s(config)
        from_controller = getattr(config, "workerinput", {})
        self._store = Store(options.baselines(config), from_controller.get("gpubudget_baselines"))
        self._proposes = from_controller.get(
            "gpubudget_proposes", options.candidates(config) is not None
        )
        self._sharing = Sharing(config)
        config.pluginmanager.register(self._sharing)
        config.pluginmanager.register(Health(config))
        self._sides: Sides | None = None
        self._session_began = self._test_began = time.monotonic()

    def get_device(self) -> torch.device:
        return options.device(self._config)

    def hold_cards(self, count: int) -> None:
        self._sharing.hold(count)

    def new_meter(self, item: pytest.Item, has_profiler: bool) -> Meter:
        from pytest_gpubudget.measure.meter import Meter

        settings = marker.settings_for(item, has_profiler)
        return Meter(
            self.backend_for(item, settings),
            settings=settings,
            holdings=lambda: self.holdings.of(item),
            exact_host=settings.host_bytes is not None,
            with_reference=settings.rerun and bool(settings.slowdown) and self._revision is None,
            progress=self._progress.show,
        )

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._launch = replace(
            self._launch,
            modules=list(dict.fromkeys(item.path for item in session.items)),
            # A worker imports torch too, which this process may not have done yet.
            start_timeout_s=max(30, self._limit_s(since=self._session_began)),
        )

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        if marker.is_measured(item):
            self.holdings.before_setup(item)
            # Those of an earlier attempt.
            item.user_properties[:] = [p for p in item.user_properties if not junit.is_ours(p)]
        self._test_began = time.monotonic()
        yield

    @pytest.hookimpl(wrapper=True, specname="pytest_runtest_call")
    def pytest_runtest_call_with_progress(self, item: pytest.Item) -> Generator[None, None, None]:
        with self._progress.running() if self.meter or marker.is_marked(item) else nullcontext():
            yield

    def conclude(self, item: pytest.Item, meter: Meter, error: BaseException | None) -> str | None:
        settings = self.settings_of(item)
        environment = self.describe(meter, settings)
        return self.decide(item, meter, meter.measurements, settings, environment, error)

    def settings_of(self, item: pytest.Item) -> Settings:
        return marker.settings_for(item, has_profiler=self.profiler is not None)

    def describe(self, meter: Meter, settings: Settings, ranks: int = 1) -> dict[str, Any]:
        from pytest_gpubudget import environment

        described = environment.describe(meter.backend.device, settings.gpu, ranks)
        return described | {"against": self._revision and self._revision.label}

    def decide(
        self,
        item: pytest.Item,
        meter: Meter,
        measurements: Sequence[Measurement],
        settings: Settings,
        environment: Mapping[str, Any],
        error: BaseException | None,
    ) -> str | None:
        judgement = Judgement(measurements)
        if error is None:
            judgement = self._judge(item, measurements, settings, environment)
        else:
            judgement.add(self._out_of_memory(item, meter, settings, error))
        self.keep(item, judgement, settings, environment)
        return self._failure(judgement.checks, named=len(measurements) > 1)

    def keep(
        self,
        item: pytest.Item,
        judgement: Judgement,
        settings: Settings,
        environment: Mapping[str, Any],
    ) -> None:
        judgement.warnings += self.holdings.warnings
        judgement.warnings += redirection.of(self._config).warnings_for(item)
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
            environment,
            self.profiler.extra_info if self.profiler else {},
            self.profiler.comparisons if self.profiler else [],
            self._is_detailed(judgement),
        )
        file, line, _ = item.location
        record["location"] = None if line is None else [file, line + 1]
        item.user_properties += junit.properties(record)

    def _judge(
        self,
        item: pytest.Item,
        measurements: Sequence[Measurement],
        settings: Settings,
        environment: Mapping[str, Any],
    ) -> Judgement:
        option, on_gpu = self._config.option, environment["source"] == "measured"
        against = Against(environment["torch"], environment["against"])
        trial = Trial(measurements, settings, self.reruns_of(item, measurements, settings), against)
        # A CPU that stands in for a missing GPU says nothing about a ceiling on time.
        trial.check_ceiling(on_gpu or options.device_name(self._config) == "cpu")
        if self._revision is not None:
            revision.check(trial)
        elif option.gpubudget_update:
            stored.update(trial, self._store, environment, item.nodeid)
        else:
            stored.check(trial, self._store, environment, item.nodeid)
        explain(trial)
        if self._proposes and self._failure(trial.judgement.checks, named=False):
            stored.propose(trial, self._store, environment, item.nodeid)
        if option.gpubudget_full_runs and trial.slowdown is not None:
            trial.take_runs(lambda samples: len(samples.fresh) < timing.RUNS)
        if self._is_detailed(trial.judgement) and on_gpu:
            trial.judgement.measurements = trial.instrumented(trial.judgement.measurements)
        trial.keep_runs()
        return trial.judgement

    def reruns_of(
        self, item: pytest.Item, measurements: Sequence[Measurement], settings: Settings
    ) -> common.Reruns:
        return Reruns(
            item.nodeid,
            known={measurement.name: measurement for measurement in measurements},
            pool=lambda of_revision: self.sides().pool(of_revision),
            timeout_s=self._limit_s(since=self._test_began),
            progress=self._progress.show,
            here=partial(self._run_here, item),
        )

    def _run_here(self, item: pytest.Item, request: Request) -> dict[str, Measurement]:
        from pytest_gpubudget.plugin.again import run_again

        return run_again(item, self, request)

    def _is_detailed(self, judgement: Judgement) -> bool:
        return judgement.failed or self._config.option.gpubudget_level == "detailed"

    def sides(self) -> Sides:
        """Called before each fresh run, which needs the card's memory."""
        from pytest_gpubudget.measure.cuda import release_memory

        if (device := self.get_device()).type == "cuda":
            release_memory(device)
        if self._sides is None:
            self._sides = Sides(replace(self._launch, device=str(device)), self._revision)
            self._config.add_cleanup(self._sides.close)
        return self._sides

    def _limit_s(self, since: float) -> float:
        """How long a fresh process may take for what this one began at `since`."""
        return options.limit_s(self._timeout_s, time.monotonic() - since)

    def _out_of_memory(
        self, item: pytest.Item, meter: Meter, settings: Settings, error: BaseException
    ) -> Check | None:
        from pytest_gpubudget.measure.exhaustion import what_ran_out

        if (whose := what_ran_out(error, meter.backend.device)) is None:
            return None
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.filename == str(item.path)] or frames
        text = f"{error}\nAt {os.path.basename(own[-1].filename)}:{own[-1].lineno}: {own[-1].line}"
        # The frames hold the tensors that filled the device.
        traceback.clear_frames(error.__traceback__)
        if whose == "host":
            return memory.check_host_out_of_memory(text, meter.backend.device.type == "cuda")
        # Ranks hold their memory in processes of their own.
        held_bytes = None if isinstance(error, RankError) else meter.final_bytes
        return memory.check_out_of_memory(text, held_bytes, settings)

    def _failure(self, checks: list[Check], named: bool) -> str | None:
        messages = [
            (f"[{one_line(check.measurement)}] " if named and check.measurement else "")
            + check.message
            + why
            for check in checks
            if (why := self._why_it_fails(check)) is not None
        ]
        return fitted(messages) or None

    def _why_it_fails(self, check: Check) -> str | None:
        """What to add to its message; None if it does not fail the test."""
        option = self._config.option
        if check.verdict == "no-baseline":  # Against a revision, a new test is no omission.
            is_omission = option.gpubudget_strict and self._revision is None
            return " (--gpu-budget-strict)" if is_omission else None
        if check.verdict == "inconclusive":
            if option.gpubudget_fail_inconclusive:
                return " (inconclusive; --gpu-budget-fail-inconclusive)"
            if option.gpubudget_strict and not check.is_noise:
                return " (inconclusive; --gpu-budget-strict)"
        return "" if check.verdict == "fail" else None
