"""From a test's checks, or from running out of memory, to the text of its failure."""

from __future__ import annotations

import os
import traceback
from typing import TYPE_CHECKING

import pytest

from pytest_gpubudget.gate.trial import Judgement
from pytest_gpubudget.model.checks import Check, Finding, Strictness
from pytest_gpubudget.model.errors import RankError
from pytest_gpubudget.model.settings import Settings
from pytest_gpubudget.report.causes import fitted
from pytest_gpubudget.report.sentences import message
from pytest_gpubudget.report.text import one_line

if TYPE_CHECKING:
    from pytest_gpubudget.measure.meter import Meter


def strictness_of(config: pytest.Config) -> Strictness:
    option = config.option
    # Against a revision, a new test is no omission.
    no_baseline = option.gpubudget_strict and option.gpubudget_against is None
    return Strictness(no_baseline, option.gpubudget_strict, option.gpubudget_fail_inconclusive)


def failure_of(judgement: Judgement, config: pytest.Config) -> str | None:
    is_named, strictness = len(judgement.measurements) > 1, strictness_of(config)
    option = "--gpu-budget-fail-inconclusive" if strictness.inconclusive else "--gpu-budget-strict"
    why = {"no-baseline": " (--gpu-budget-strict)", "inconclusive": f" (inconclusive; {option})"}
    messages = [
        (f"[{one_line(check.measurement)}] " if is_named and check.measurement else "")
        + message(check, judgement.against)
        + why.get(check.verdict, "")
        for check in filter(strictness.fails, judgement.checks)
    ]
    return fitted(messages) or None


def out_of_memory(
    item: pytest.Item, meter: Meter, settings: Settings, error: BaseException
) -> Check | None:
    from pytest_gpubudget.devices.exhaustion import asked_for, what_ran_out

    if (whose := what_ran_out(error, meter.backend.device)) is None:
        return None
    frames = traceback.extract_tb(error.__traceback__)
    at = ([frame for frame in frames if frame.filename == str(item.path)] or frames)[-1]
    file, asked = os.path.basename(at.filename), asked_for(error)
    notes = (Finding("raised", error=str(error), file=file, number=at.lineno, source=at.line),)
    # The frames hold the tensors that filled the device.
    traceback.clear_frames(error.__traceback__)
    if whose == "host":
        finding = Finding("host_ran_out", asked=asked, on_cpu=meter.backend.device.type != "cuda")
        return Check("budget", "fail", finding, notes=notes)
    # Ranks hold their memory in processes of their own.
    held = None if isinstance(error, RankError) else meter.final_bytes
    finding = Finding("gpu_ran_out", asked=asked, held=held)
    return Check("budget", "fail", finding, reference=settings.budget_bytes, notes=notes)
