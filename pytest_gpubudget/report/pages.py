"""The templates of the HTML pages. All that goes into one is escaped."""

from functools import cache
from typing import Any

import jinja2

from pytest_gpubudget.report import charts
from pytest_gpubudget.report.text import one_line


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__.rpartition(".")[0]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_printable,
    )
    environment.globals["frame"] = charts
    return environment


def _printable(value: object) -> object:
    return "\n".join(map(one_line, value.split("\n"))) if type(value) is str else value
