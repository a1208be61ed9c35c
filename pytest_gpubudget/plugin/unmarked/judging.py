"""Judging an unmarked test: only what is new since its baseline, and repeats, can fail it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from pytest_gpubudget.gate.rules.leak import Rates
from pytest_gpubudget.gate.trial import Judgement, Trial
from pytest_gpubudget.model.checks import Check, Finding
from pytest_gpubudget.model.errors import RunError
from pytest_gpubudget.model.measurement import Measurement
from pytest_gpubudget.report.sentences import message

#: How often a test that has failed against its baseline is run again.
_FURTHER_RUNS = 2
#: After this many failures have stood, the session is red for a reason, and no more are run again.
_ENOUGH_FAILURES = 5
_NOT_REPEATED = "It did not repeat, so it depends on earlier tests or on chance"


def used_tensors(measurements: Sequence[Measurement]) -> bool:
    """On the device, and not only by having a fixture that holds some."""
    return any(
        each.work or peak > sum(each.memory.fixture_bytes.values())
        for each in measurements
        if (peak := each.memory.peak_allocated_bytes)
    )


class UnmarkedTrial(Trial):
    def check_leak(self, measurement: Measurement, old: Rates | None = None) -> None:
        """A kept graph fails a marked test at once. Here it is recorded, as any other leak is."""
        leak = measurement.leak
        if leak and self.settings.leaks == "new" and (old is None or old.get(leak.where)):
            measurement = replace(measurement, leak=replace(leak, nodes_per_step=0))
        super().check_leak(measurement, old)


class Confirmation:
    """Runs a test again before it fails. Run alone or first, it may have filled some cache."""

    def __init__(self) -> None:
        self._failures = 0

    def confirm(self, judgement: Judgement, judge_again: Callable[[], Judgement]) -> None:
        """Makes each failed comparison inconclusive that further runs do not bear out."""
        later: list[Judgement] = []
        doubtful = comparisons_that_failed(judgement)
        while doubtful and len(later) < _FURTHER_RUNS and self._failures < _ENOUGH_FAILURES:
            try:
                later.append(judge_again())
            except RunError:  # It cannot run twice, so its first run stands.
                break
            doubtful = [check for check in doubtful if _stands(check, later)]
        for check in comparisons_that_failed(judgement):
            if check not in doubtful:
                said = message(check, judgement.against).partition("\n")[0]
                finding = Finding("text", text=f"{said}. {_NOT_REPEATED}")
                judgement.checks[judgement.checks.index(check)] = check.as_noise(finding)
        self._failures += bool(doubtful)


def comparisons_that_failed(judgement: Judgement) -> list[Check]:
    return [c for c in judgement.checks if c.verdict == "fail" and c.kind != "budget"]


def _stands(check: Check, later: Sequence[Judgement]) -> bool:
    """Runs that are always below the baseline are spared something that it includes."""
    verdicts = {
        next((c.verdict for c in run.checks if c.kind == check.kind), "pass") for run in later
    }
    return len(verdicts) == 1 and verdicts != {"pass"}
