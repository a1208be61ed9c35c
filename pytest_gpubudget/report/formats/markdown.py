"""The Markdown report."""

import json
import re
from collections.abc import Iterable, Sequence

from tabulate import tabulate

from pytest_gpubudget.model.units import format_duration
from pytest_gpubudget.report import details, summary
from pytest_gpubudget.report.summary import Json
from pytest_gpubudget.report.text import not_checked_line, one_line


def render(document: Json, shown: int | None = None) -> str:
    """With `shown`, only that many tests are listed, though all are counted."""
    blocks = ["# GPU budgets", f"Date: {document['date'] or 'unknown'}"]
    totals = (*summary.headroom_lines(document), *summary.count_lines(document))
    if document["mode"] == "off":
        blocks.append(not_checked_line(len(document["tests"])))
    if device := summary.device_line(document):
        blocks.append(_text(device))
    document = {**document, "tests": document["tests"][:shown]}
    if document["tests"]:
        rows, *columns = summary.table(document)
        cells = ([_code(row[0]), *map(_text, row[1:])] for row in rows)
        blocks.append(_table(cells, *columns))
    blocks += map(_text, totals)
    remarks = [
        f"- {_code(label)}: {_text(message)}" for label, message in summary.remarks(document)
    ]
    if remarks:
        blocks += ["## Details", "\n".join(remarks)]
    for test in document["tests"]:
        causes = [c["message"] for c in test["checks"] if c["verdict"] == "fail" and c["line"]]
        blocks += [f"## Why {_code(test['nodeid'])} failed", *map(_block, causes)] if causes else []
    for block in details.blocks(document):
        blocks.append(f"## {_code(block.label)}")
        blocks.append("\n".join(f"- {_text(sentence)}" for sentence in block.sentences))
        if block.rows:
            cells = ([_code(row[0]), *map(_text, row[1:])] for row in block.rows)
            headers = tuple(map(_text, block.headers))
            blocks.append(_table(cells, headers, ["left"] * len(headers)))
    if measured := [test for test in document["tests"] if test["measurements"]]:
        training = (
            [_code(test["nodeid"]), format_duration(test["training_time_s"]), _info(test)]
            for test in measured
        )
        headers = ("test", "total training time", "extra info")
        blocks += ["## Training", _table(training, headers, ("left", "right", "left"))]
    return "\n\n".join(blocks) + "\n"


def _table(rows: Iterable[list[str]], headers: Sequence[str], alignment: Sequence[str]) -> str:
    # In a table, GitHub turns \| into | before it reads anything else, code spans included.
    cells = [[cell.replace("|", r"\|") for cell in row] for row in rows]
    return tabulate(cells, headers, tablefmt="pipe", colalign=alignment, disable_numparse=True)


def _info(test: Json) -> str:
    info = test["extra_info"]
    pairs = info.items() if isinstance(info, dict) else [("extra_info", info)]
    return ", ".join(
        _code(
            f"{key}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        )
        for key, value in pairs
    )


def _code(text: str) -> str:
    """A code span, in which nothing is markup, a link or a mention."""
    text = one_line(text)
    longest = max((len(run) for run in re.findall("`+", text)), default=0)
    fence, padding = "`" * (longest + 1), " " if longest else ""
    return f"{fence}{padding}{text}{padding}{fence}"


def _block(text: str) -> str:
    """Indented, so that no line of it can end it."""
    return "\n".join(f"    {one_line(line)}".rstrip() for line in text.split("\n"))


def _text(text: str) -> str:
    escaped = re.sub(r"([\\`*_\[\]~$!#@])", r"\\\1", one_line(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
