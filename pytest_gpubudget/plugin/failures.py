"""From a test's checks, or from running out of memory, to the text of its failure."""

from __future__ import annotations

import os
import traceback
from typing import TYPE_CHECKING

import pytest

from pytest_gpubudget.diagnose.text import fitted
from pytest_gpubudget.errors import RankError
from pytest_gpubudget.gate.common import Judgement
from pytest_gpubudget.model import Check
from pytest_gpubudget.report.text import one_line
from pytest_gpubudget.settings import Settings
from pytest_gpubudget.verdict import memory

if TYPE_CHECKING:
    from pytest_gpubudget.measure.meter import Meter


def failure_of(judgement: Judgement, config: pytest.Config) -> str | None:
    is_named = len(judgement.measurements) > 1
    messages = [
        (f"[{one_line(check.measurement)}] " if is_named and check.measurement else "")
        + check.message
        + why
        for check in judgement.checks
        if (why := _why_it_fails(check, config)) is not None
    ]
    return fitted(messages) or None


def _why_it_fails(check: Check, config: pytest.Config) -> str | None:
    """What to add to its message; None if it does not fail the test."""
    option = config.option
    if check.verdict == "no-baseline":  # Against a revision, a new test is no omission.
        is_omission = option.gpubudget_strict and option.gpubudget_against is None
        return " (--gpu-budget-strict)" if is_omission else None
    if check.verdict == "inconclusive":
        if option.gpubudget_fail_inconclusive:
            return " (inconclusive; --gpu-budget-fail-inconclusive)"
        if option.gpubudget_strict and not check.is_noise:
            return " (inconclusive; --gpu-budget-strict)"
    return "" if check.verdict == "fail" else None


def out_of_memory(
    item: pytest.Item, meter: Meter, settings: Settings, error: BaseException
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
