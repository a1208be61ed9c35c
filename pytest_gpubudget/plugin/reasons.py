"""One line on why pytest did not pass a test or could not collect it."""

import inspect
import re
import sys
from contextlib import suppress

import pytest

_GPU = re.compile(r"cuda|\bgpus?\b|_gpu|gpu_(?!budget)|nvidia|accelerator", re.IGNORECASE)


def reason_of(report: pytest.TestReport | pytest.CollectReport) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    if crash := getattr(report.longrepr, "reprcrash", None):
        return str(crash.message).strip().partition("\n")[0].removeprefix("Failed: ")
    lines = (
        report.longrepr if isinstance(report.longrepr, str) else report.longreprtext
    ).strip().splitlines() or [""]
    raised = [line[1:].strip() for line in lines if line.startswith("E ")]
    return raised[-1] if raised else lines[0]


def wants_a_gpu(item: pytest.Item, report: pytest.TestReport) -> bool:
    """Whether a test was skipped for want of a GPU, by its reason or by its condition."""
    if hasattr(report, "wasxfail") or item.config.option.gpubudget_redirect:
        return False
    if "torch" in sys.modules:
        from pytest_gpubudget.predict.device import presence

        if presence.is_shown() or sys.modules["torch"].cuda.is_available():
            return False
    text = reason_of(report).replace("--gpu-budget", "")
    if any(mark.args and mark.args[0] for mark in item.iter_markers("skipif")):
        with suppress(OSError, TypeError, AttributeError):
            decorators = inspect.getsource(item.function).partition("def ")[0]  # type: ignore[attr-defined]
            text += "".join(re.findall(r"skipif\((?s:.*?)reason", decorators))
    return _GPU.search(text) is not None
