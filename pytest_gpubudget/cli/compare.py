"""`gpubudget compare`: one saved report against another. The result is a report too."""

from typing import Any

from pytest_gpubudget.gate.judge import Scope, judge
from pytest_gpubudget.gate.reports import EarlierReport
from pytest_gpubudget.gate.trial import NoRuns, Trial
from pytest_gpubudget.model.checks import Against, Strictness
from pytest_gpubudget.model.errors import RunError
from pytest_gpubudget.report import document, loading
from pytest_gpubudget.report.sentences import sentence
from pytest_gpubudget.report.summary import Json, ran_to_its_end

_NO_RUNS = NoRuns(lambda: RunError("a saved report cannot be run again"))


def compare(old: Json, new: Json, name: str, strictness: Strictness) -> dict[str, Any]:
    """`name` is what messages call the old report."""
    before = {test["nodeid"]: test["measurements"] for test in old["tests"] if ran_to_its_end(test)}
    now, tests = new["environment"], []
    for test in new["tests"]:
        if ran_to_its_end(test):
            measurements = list(map(loading.measurement_of, test["measurements"]))
            earlier = {m["name"]: loading.measurement_of(m) for m in before.get(test["nodeid"], ())}
            against = Against(now["torch"], name)
            trial = Trial(measurements, loading.settings_of(test), _NO_RUNS, against)
            reference = EarlierReport(earlier, old["environment"], now).check
            judged = judge(trial, reference, Scope(budgets=False))
            found, unchecked = (
                judged.checks,
                [sentence(each, against) for each in judged.not_checked],
            )
            budgets = [check for check in test["checks"] if check["kind"] == "budget"]
            has_failed = any(map(strictness.fails, [*map(loading.check_of, budgets), *found]))
            failed = "xfailed" if test["outcome"] == "xfailed" else "failed"
            checks = [*budgets, *(document.worded(check, against) for check in found)]
            outcome = failed if has_failed else "passed"
            test = test | {"checks": checks, "outcome": outcome, "reason": None}
            test["not_checked"] = list(dict.fromkeys([*test["not_checked"], *unchecked]))
        tests.append(test)
    own = {"mode": "compare", "environment": now and now | {"against": None}, "tests": tests}
    return {**new, **own, "summary": document.summarise(tests)}
