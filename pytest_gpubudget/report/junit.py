"""The properties of a test in JUnit XML."""

from collections.abc import Iterator

from pytest_gpubudget.model.units import MIB
from pytest_gpubudget.report import figures
from pytest_gpubudget.report.figures import Json
from pytest_gpubudget.report.text import one_line

_PREFIX = "gpubudget."


def properties(record: Json) -> Iterator[tuple[str, object]]:
    if record["budget_bytes"] is not None:
        yield f"{_PREFIX}budget_mb", record["budget_bytes"] / MIB
    for measurement in record["measurements"]:
        name = measurement["name"]
        prefix = _PREFIX + ("" if name == "default" else f"{one_line(name)}.")
        yield f"{prefix}source", one_line(figures.kind_of(measurement))
        yield from ((prefix + figure.key, figure.value) for figure in figures.of(measurement))
        for check in record["checks"]:
            if check["measurement"] in (None, name):
                yield f"{prefix}check.{check['kind']}", check["verdict"]


def is_ours(pair: tuple[str, object]) -> bool:
    return str(pair[0]).startswith(_PREFIX)
