"""From a test's checks to the text of its failure."""

import pytest

from pytest_gpubudget.gate.trial import Judgement
from pytest_gpubudget.model.checks import Strictness
from pytest_gpubudget.report.causes import fitted
from pytest_gpubudget.report.sentences import message
from pytest_gpubudget.report.text import one_line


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
