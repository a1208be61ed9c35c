"""The summary at the end of a pytest run."""

from __future__ import annotations

from collections.abc import Iterator

from tabulate import tabulate

from pytest_gpubudget.report import details, summary
from pytest_gpubudget.report.summary import Json
from pytest_gpubudget.report.text import one_line

_LONGEST_LABEL = 100


def render(document: Json, verbose: bool) -> Iterator[str]:
    if device := summary.device_line(document):
        yield from (device, "")
    if rows := [[_label(row[0]), *row[1:]] for row in summary.rows(document)]:
        table = tabulate(rows, summary.HEADERS, colalign=summary.ALIGNMENT, disable_numparse=True)
        yield from (*table.splitlines(), "")
    previous = None
    for label, message in summary.remarks(document, everything=verbose):
        if label != previous:
            yield _label(label)
        previous = label
        yield f"  - {one_line(message)}"
    if previous is not None:
        yield ""
    for block in details.blocks(document):
        yield _label(block.label)
        yield from (f"  {one_line(sentence)}" for sentence in block.sentences)
        if rows := [[_label(row[0]), *row[1:]] for row in block.rows]:
            table = tabulate(rows, block.headers, disable_numparse=True)
            yield from (f"  {line}" for line in table.splitlines())
        yield ""
    yield from summary.headroom_lines(document)
    yield from summary.count_lines(document)


def _label(text: str) -> str:
    text, half = one_line(text), _LONGEST_LABEL // 2
    if text.lstrip().startswith("::"):  # GitHub Actions would read the line as a command.
        text = f".{text}"
    return text if len(text) <= _LONGEST_LABEL else f"{text[: half - 3]}...{text[-half:]}"
