"""Measures each budgeted test in pytest's own process, and fails it if a check does."""

from __future__ import annotations

import os
import sys
import time
import traceback
from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from pytest_gpubudget.baselines.store import Store
from pytest_gpubudget.gate import FreshRun, Gate, Judgement
from pytest_gpubudget.model import Check, Run
from pytest_gpubudget.plugin import RECORD, marker, options
from pytest_gpubudget.plugin.holdings import Holdings
from pytest_gpubudget.plugin.observer import Observer
from pytest_gpubudget.plugin.progress import Progress
from pytest_gpubudget.report.document import build_record
from pytest_gpubudget.report.text import one_line
from pytest_gpubudget.runs.pool import Launch, Pool
from pytest_gpubudget.settings import Settings
from pytest_gpubudget.verdict import memory, timing

if TYPE_CHECKING:
    import torch

    from pytest_gpubudget.measure.meter import Meter


class Judge(Observer):
    def __init__(self, config: pytest.Config) -> None:
        super().__init__()
        self._config = config
        self._holdings = Holdings()
        self._progress = Progress(config)
        self._launch = _launch(config)
        self._gate: Gate | None = None
        self._pool: Pool | None = None
        self._test_began = 0.0
        config.pluginmanager.register(self._holdings)

    def get_device(self) -> torch.device:
        return options.device(self._config)

    def new_meter(self, item: pytest.Item) -> Meter:
        from pytest_gpubudget.measure.backend import backend_for
        from pytest_gpubudget.measure.meter import Meter

        return Meter(
            backend_for(self.get_device()),
            holdings=lambda: self._holdings.of(item),
            exact_host=marker.settings_for(item).host_bytes is not None,
            progress=self._progress.show,
        )

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        if marker.is_marked(item) or marker.uses_profiler(item):
            self._holdings.before_setup(item)
        self._test_began = time.monotonic()
        self._progress.start()
        yield

    def conclude(self, item: pytest.Item, meter: Meter, error: BaseException | None) -> str | None:
        settings = marker.settings_for(item, has_profiler=self.profiler is not None)
        gate = self._get_gate()
        judgement = Judgement()
        try:
            if error is None:
                judgement = gate.judge(
                    item.nodeid, meter.measurements, settings, self._fresh_runs(item, meter)
                )
            elif _is_out_of_memory(error):
                judgement.add(self._out_of_memory(item, meter, settings, error))
        finally:
            self._progress.clear()
        item.stash[RECORD] = build_record(
            meter.measurements,
            judgement,
            settings,
            gate.environment,
            self.profiler.extra_info if self.profiler else {},
            self._holdings.warnings,
        )
        return self._failure(judgement.checks, named=len(meter.measurements) > 1)

    def _get_gate(self) -> Gate:
        from pytest_gpubudget import environment

        if self._gate is None:
            device = self.get_device()
            self._gate = Gate(
                Store(options.baselines(self._config)),
                environment.describe(device),
                updating=self._config.option.gpubudget_update,
                step_ms_applies=device.type != "cpu" or options.device_name(self._config) == "cpu",
            )
        return self._gate

    def _fresh_runs(self, item: pytest.Item, meter: Meter) -> FreshRun:
        from pytest_gpubudget.measure.cuda import release_memory

        timeout_s = 120 + 10 * (time.monotonic() - self._test_began)
        request = item.nodeid, {measurement.name: measurement for measurement in meter.measurements}
        device = meter.backend.device

        def run(index: int) -> dict[str, Run]:
            self._progress.show(f"timing: fresh run {index + 1} of up to {timing.RUNS}")
            if index == 0 and device.type == "cuda":
                release_memory(device)
            self._pool = self._pool or Pool(self._launch, str(device))
            runs: dict[str, Run] = self._pool.run(request, index, timeout_s)
            return runs

        return run

    def _out_of_memory(
        self, item: pytest.Item, meter: Meter, settings: Settings, error: BaseException
    ) -> Check:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.filename == str(item.path)] or frames
        where = f"\nAt {os.path.basename(own[-1].filename)}:{own[-1].lineno}: {own[-1].line}"
        # The frames hold the tensors that filled the device.
        traceback.clear_frames(error.__traceback__)
        return memory.check_out_of_memory(f"{error}{where}", meter.bytes_at_error, settings)

    def _failure(self, checks: list[Check], named: bool) -> str | None:
        option = self._config.option
        failing = {"fail": ""}
        if option.gpubudget_strict:
            failing["no-baseline"] = " (--gpu-budget-strict)"
        if option.gpubudget_fail_inconclusive:
            failing["inconclusive"] = " (inconclusive; --gpu-budget-fail-inconclusive)"
        messages = [
            (f"[{one_line(check.measurement)}] " if named and check.measurement else "")
            + check.message
            + failing[check.verdict]
            for check in checks
            if check.verdict in failing
        ]
        return "\n\n".join(messages) or None

    def pytest_sessionfinish(self) -> None:
        if self._pool is not None:
            self._pool.close()


def _is_out_of_memory(error: BaseException) -> bool:
    import torch

    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    )


def _launch(config: pytest.Config) -> Launch:
    """Taken before any test has run, so that none of their changes reach a worker."""
    args = [str(arg) for arg in config.invocation_params.args]
    if config.pluginmanager.has_plugin("_cov"):
        args.insert(0, "--no-cov")
    environ = {
        k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_XDIST", "COV_CORE"))
    }
    return Launch(args, config.invocation_params.dir, environ, [str(entry) for entry in sys.path])
