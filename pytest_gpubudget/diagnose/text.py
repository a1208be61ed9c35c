"""Keeping a failure short."""

from __future__ import annotations

from collections.abc import Sequence

MOST_LINES = 40
_SOURCE_WIDTH = 60


def shortened(source: str) -> str:
    return source if len(source) <= _SOURCE_WIDTH else f"{source[: _SOURCE_WIDTH - 3]}..."


def fitted(messages: Sequence[str]) -> str:
    """One failure from several messages. The longest give up their last lines first."""
    if (whole := "\n\n".join(messages)).count("\n") < MOST_LINES:
        return whole
    kept = [[line for line in message.split("\n") if line] for message in messages]
    while sum(map(len, kept)) >= MOST_LINES:
        max(reversed(kept), key=len).pop()
    lines = [line for message in kept for line in message]
    return "\n".join([*lines, "(Shortened. --gpu-budget-report=report.json has all of it.)"])
