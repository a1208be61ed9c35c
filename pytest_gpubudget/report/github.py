"""The job summary and the annotations of GitHub Actions, within its limits."""

from collections.abc import Callable, Iterator

from pytest_gpubudget.model.units import counted
from pytest_gpubudget.report.formats import markdown
from pytest_gpubudget.report.summary import Json, failures_first
from pytest_gpubudget.report.text import one_line

#: GitHub drops a larger summary whole, shows ten annotations of each level, and cuts long ones.
SUMMARY_BYTES = 2**20
_ANNOTATIONS, _MESSAGE, _TITLE = 10, 4000, 250

#: From a test and the culprit of a check, if it has one: a path in the repository, and a line.
Locate = Callable[[Json, str | None], tuple[str, int] | None]


def summary(document: Json, room_bytes: int, note: str | None = None) -> bytes:
    """With failures first. Tests are left out from the end until it fits."""
    tests = failures_first(document["tests"])
    count = len(tests)
    while True:
        blocks = [markdown.render({**document, "tests": tests}, shown=count), note]
        if count < len(tests):
            left_out = counted(len(tests) - count, "test")
            blocks.append(f"{left_out} did not fit in this summary; --gpu-budget-report has all.")
        data = "".join(f"\n{block}\n" for block in blocks if block).encode(
            errors="backslashreplace"
        )
        if len(data) <= room_bytes or not count:
            return data if len(data) <= room_bytes else b""
        count = min(count - 1, int(0.9 * count * room_bytes / len(data)) if room_bytes > 0 else 0)


def commands(document: Json, locate: Locate) -> Iterator[str]:
    """An error for each failed test, and a warning for each with an inconclusive check."""
    errors, warnings = [], []
    for test in document["tests"]:
        failed = [check for check in test["checks"] if check["verdict"] == "fail"]
        doubts = [
            check["message"] for check in test["checks"] if check["verdict"] == "inconclusive"
        ]
        if test["outcome"] == "failed":
            culprit = next((check["line"] for check in failed if check["line"]), None)
            text = "\n\n".join(check["message"] for check in failed) or test["reason"] or "Failed"
            errors.append((test, culprit, text))
        elif doubts:
            warnings.append((test, None, "Inconclusive: " + "\n\n".join(doubts)))
    for level, found in (("error", errors), ("warning", warnings)):
        shown = found if len(found) <= _ANNOTATIONS else found[: _ANNOTATIONS - 1]
        for test, culprit, text in shown:
            yield _command(level, text, test["nodeid"], locate(test, culprit))
        if rest := len(found) - len(shown):
            yield _command(level, f"{rest} more: see the job summary", "GPU budgets", None)


def _command(level: str, text: str, title: str, place: tuple[str, int] | None) -> str:
    where = f"file={_property(place[0])},line={place[1]}," if place else ""
    message = "\n".join(map(one_line, text.split("\n")))[:_MESSAGE]
    return f"::{level} {where}title={_property(one_line(title)[:_TITLE])}::{_data(message)}"


def _data(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")
