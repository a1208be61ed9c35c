"""An unmarked test that does not pass under measurement gets its outcome from a plain pytest.

It was not written for a predicted GPU, for tracking or for our seeds, so the fault may be ours.
"""

import pytest

from pytest_gpubudget.plugin import marker
from pytest_gpubudget.plugin.fresh import held
from pytest_gpubudget.plugin.reasons import reason_of
from pytest_gpubudget.plugin.stand_in.bystanders import Bystanders
from pytest_gpubudget.plugin.stand_in.plain import Collected, TestName, key_of

#: Whether the test's own code has passed, and one of our checks has failed it.
FAILED_A_CHECK = pytest.StashKey[bool]()

_FOR_A_GPU = "it exists only where there is a GPU, and did not pass on the predicted one"

Reports = list[pytest.TestReport]


class Fallback(Bystanders):
    """Treats marked tests as `Bystanders` does. There are no others that are not measured."""

    def _is_in_doubt(self, item: pytest.Item, report: pytest.TestReport) -> bool:
        if not marker.is_unmarked(item):
            return super()._is_in_doubt(item, report)
        if report.skipped:  # It may be a test for machines without a GPU.
            is_whole = not hasattr(report, "wasxfail") and not hasattr(report, "context")
            return is_whole and self._redirection.was_told
        is_judged = report.when == "call" and item.stash.get(FAILED_A_CHECK, False)
        return report.failed and not is_judged

    def _settle(self) -> None:
        unmarked = [item for item in self._held if marker.is_unmarked(item)]
        seconds = sum(report.duration for item in unmarked for report in self._held[item])
        keys = self._plain_names(unmarked) if unmarked else {}
        wanted = list(dict.fromkeys(key for each in keys.values() for key in each))
        found = self._ask(wanted, seconds) if wanted else {}
        for item in unmarked:
            own = self._held.pop(item)
            if item in keys and found is not None and all(key in found for key in keys[item]):
                runs = [[self._loaded(item, each) for each in found[key]] for key in keys[item]]
                own = _outcome(own, runs) if runs else _skipped(item, own)
            held.release(item, own)
        super()._settle()

    def _plain_names(self, items: list[pytest.Item]) -> dict[pytest.Item, list[TestName]]:
        """Each test's counterparts in a plain pytest, as `[cpu]` may be that of `[cuda]`."""
        if not self._redirection.was_told:
            return {item: [key_of(item)] for item in items}
        plain: Collected | None = self._ask(None, 0)
        if plain is None:
            return {}
        here = {key_of(item) for item in items[0].session.items}
        only_there = [key for key in plain.tests if key not in here]
        names = {}
        for item in items:
            if (key := key_of(item)) in plain.tests:
                names[item] = [key]
            elif plain.others.get(key[0], "") is not None:  # None: it cannot be collected there.
                names[item] = [each for each in only_there if _is_twin(each, key)]
        return names


def _is_twin(one: TestName, other: TestName) -> bool:
    return one[:-1] == other[:-1] and one[-1].partition("[")[0] == other[-1].partition("[")[0]


def _outcome(own: Reports, runs: list[Reports]) -> Reports:
    """The reports to give, from those that were held back and those of each plain run."""
    failed = [run for run in runs if any(report.failed for report in run)]
    plain = (failed or runs)[0]
    if failed if own[0].failed else any(report.skipped for report in plain):
        return own
    if own[0].when == "teardown":
        plain = plain[-1:]
    elif own[0].when == "call":
        plain = [report for report in plain if report.when != "setup" or not report.passed]
    return _explained(plain, own[0])


def _skipped(item: pytest.Item, own: Reports) -> Reports:
    if not own[0].failed:
        return own
    _explained(own, own[0])
    for report in (report for report in own if report.failed):
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, f"Skipped: {_FOR_A_GPU}")
    return own


def _explained(reports: Reports, measured: pytest.TestReport) -> Reports:
    """With what became of the test under measurement, for the summary."""
    why = f"{measured.outcome} when measured ({reason_of(measured)})"
    reports[-1].gpubudget_unmeasured = why  # type: ignore[attr-defined]
    return reports
