"""The format that github-action-benchmark reads with `tool: customSmallerIsBetter`."""

import json

from pytest_gpubudget.report import figures
from pytest_gpubudget.report.summary import Json, completed, label_of
from pytest_gpubudget.report.text import one_line


def render(document: Json) -> str:
    entries = []
    for test, measurement in completed(document):
        label = one_line(label_of(test, measurement["name"]))
        deviation_s = (measurement["statistics"] or {}).get("deviation_s")
        for figure in figures.of(measurement):
            entry = {"name": f"{label}: {figure.title}", "unit": figure.unit, "value": figure.value}
            if figure.key.endswith("step_ms") and deviation_s is not None:
                entry["range"] = f"± {deviation_s * 1e3:.3g}"
            entries.append(entry)
    return json.dumps(entries, indent=2) + "\n"
