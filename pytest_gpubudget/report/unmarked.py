"""What a summary says of the tests that `--gpu-budget-all` has measured without a marker."""

import math
from collections.abc import Iterator

from pytest_gpubudget.model.units import MIB, counted, format_size
from pytest_gpubudget.report.document import peak_of
from pytest_gpubudget.report.figures import Json

_LISTED, _SUGGESTED = 10, 3
#: A first budget is the peak and this share of it, rounded up to two digits.
_ROOM = 0.05


def shortlist(document: Json) -> Json:
    """The report without those that are neither among the largest nor have anything to tell."""
    quiet = sorted(filter(_is_quiet, document["tests"]), key=_peak, reverse=True)
    left_out = {test["nodeid"] for test in quiet[_LISTED:]}
    return {**document, "tests": [t for t in document["tests"] if t["nodeid"] not in left_out]}


def lines(document: Json) -> Iterator[str]:
    if idle := document.get("without_tensors"):
        yield f"{counted(idle, 'test')} used no tensor on the device, and stored nothing."
    if on_host := sum(bool(_on_host(test)) for test in document["tests"]):
        tests = counted(on_host, "test")
        yield f"In {tests} that put nothing on the GPU, all tensors count as if they were there."
    largest: dict[str, int] = {}  # By function, as that is what a marker is put on.
    for test in sorted(document["tests"], key=_peak, reverse=True):
        is_open = test.get("unmarked") and not test["budget_bytes"] and test["outcome"] == "passed"
        # A marked test counts only its model, of what is on the host.
        if is_open and _peak(test) and _on_host(test) != "tensors":
            largest.setdefault(test["nodeid"].partition("[")[0], _peak(test))
    for name, peak in list(largest.items())[:_SUGGESTED]:
        marker = f"@pytest.mark.gpu_budget(mb={first_budget_mb(peak)})"
        yield f"A first budget for {name}, which peaks at {format_size(peak)}: {marker}"


def first_budget_mb(peak_bytes: int) -> int:
    least = math.ceil(peak_bytes * (1 + _ROOM) / MIB)
    unit: int = 10 ** max(0, len(str(least)) - 2)
    return math.ceil(least / unit) * unit


def _peak(test: Json) -> int:
    return max((peak_of(test, each)[0] or 0 for each in test["measurements"]), default=0)


def _on_host(test: Json) -> str | None:
    predictions = (each["memory"].get("prediction") or {} for each in test["measurements"])
    return next((each.get("on_host") for each in predictions), None)


def _is_quiet(test: Json) -> bool:
    if not (test.get("unmarked") and test["outcome"] == "passed" and test["measurements"]):
        return False
    leaks = any(check["reason"] == "leaks" for check in test["checks"])
    return not leaks and all(c["verdict"] in ("pass", "no-baseline") for c in test["checks"])
