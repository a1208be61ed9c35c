"""The summary at the end of a pytest run."""

from collections.abc import Iterator

from tabulate import tabulate

from pytest_gpubudget.report import details, summary, unmarked
from pytest_gpubudget.report.summary import Json
from pytest_gpubudget.report.text import one_line

_LONGEST_LABEL = 100


def render(document: Json, verbose: bool) -> Iterator[str]:
    if device := summary.device_line(document):
        yield from (inert(device), "")
    listed = document if verbose else unmarked.shortlist(document)
    rows, headers, alignment = summary.table(listed)
    if shown := [[shown_label(row[0]), *map(inert, row[1:])] for row in rows]:
        table = tabulate(shown, headers, colalign=alignment, disable_numparse=True)
        yield from table.splitlines()
        if left_out := len(document["tests"]) - len(listed["tests"]):
            yield f"... and {left_out} smaller without a marker, which passed; pytest -v lists all"
        yield ""
    previous = None
    for label, message in summary.remarks(listed, everything=verbose):
        if label != previous:
            yield shown_label(label)
        previous = label
        yield f"  - {inert(message)}"
    if previous is not None:
        yield ""
    for block in details.blocks(document):
        yield shown_label(block.label)
        yield from (f"  {inert(sentence)}" for sentence in block.sentences)
        if rows := [[shown_label(row[0]), *row[1:]] for row in block.rows]:
            table = tabulate(rows, block.headers, disable_numparse=True)
            yield from (f"  {line}" for line in table.splitlines())
        yield ""
    yield from map(inert, summary.headroom_lines(document))
    if document["tests"] or not document.get("without_tensors"):
        yield from map(inert, summary.count_lines(document))
    yield from map(inert, unmarked.lines(document))


def failures(document: Json) -> Iterator[str]:
    """In full, as pytest shows them before the summary."""
    for test in document["tests"]:
        for check in test["checks"]:
            if check["verdict"] == "fail":
                yield f"FAILED {shown_label(summary.label_of(test, check['measurement']))}"
                yield from (
                    *(f"  {inert(line)}".rstrip() for line in check["message"].split("\n")),
                    "",
                )


def inert(text: str) -> str:
    """On one line, and with nothing that GitHub Actions would read as a command in a log."""
    text = one_line(text).replace("##[", "##\\[")
    return f".{text}" if text.lstrip().startswith("::") else text


def shown_label(text: str) -> str:
    text, half = inert(text), _LONGEST_LABEL // 2
    return text if len(text) <= _LONGEST_LABEL else f"{text[: half - 3]}...{text[-half:]}"
