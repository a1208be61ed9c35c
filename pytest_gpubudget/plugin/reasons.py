"""One line on why pytest did not pass a test or could not collect it."""

from __future__ import annotations

import pytest


def reason_of(report: pytest.TestReport | pytest.CollectReport) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    if crash := getattr(report.longrepr, "reprcrash", None):
        return str(crash.message).strip().partition("\n")[0].removeprefix("Failed: ")
    lines = report.longreprtext.strip().splitlines() or [""]
    raised = [line[1:].strip() for line in lines if line.startswith("E ")]
    return raised[-1] if raised else lines[0]
