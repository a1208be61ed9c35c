"""The JSON that pytest-benchmark saves. A round is a step; the other figures are `extra_info`."""

import json
import statistics
from collections.abc import Sequence
from typing import Any

from pytest_gpubudget.report import figures
from pytest_gpubudget.report.summary import Json, completed, label_of
from pytest_gpubudget.report.text import one_line

#: Of pytest-benchmark, whose format this is.
_VERSION = "5.1.0"


def render(document: Json) -> str:
    environment = document["environment"]
    saved = {
        "machine_info": {
            "node": environment.get("time_key"),
            "python_version": environment.get("python"),
            "cpu": {"brand_raw": environment.get("cpu"), "count": environment.get("cores")},
            "gpubudget": environment,
        },
        "commit_info": {"id": document["commit"] or "unversioned", "dirty": False},
        "benchmarks": [_benchmark(test, m) for test, m in completed(document) if m["times_s"]],
        "datetime": document["date"],
        "version": _VERSION,
    }
    return json.dumps(saved, indent=2) + "\n"


def _benchmark(test: Json, measurement: Json) -> dict[str, Any]:
    label = one_line(label_of(test, measurement["name"]))
    _, bracket, parameter = one_line(test["nodeid"]).partition("[")
    notes = test["extra_info"] if isinstance(test["extra_info"], dict) else {}
    return {
        "group": None,
        "name": label.partition("::")[2] or label,
        "fullname": label,
        "params": None,
        "param": parameter.removesuffix("]") if bracket else None,
        "extra_info": {
            **notes,
            "source": figures.kind_of(measurement),
            **{figure.key: figure.value for figure in figures.of(measurement)},
        },
        "options": {"timer": "perf_counter"},
        "stats": _stats(measurement["times_s"]),
    }


def _stats(times_s: Sequence[float]) -> dict[str, Any]:
    mean, several = statistics.fmean(times_s), len(times_s) > 1
    deviation = statistics.stdev(times_s) if several else 0.0
    q1, median, q3 = statistics.quantiles(times_s, method="inclusive") if several else [mean] * 3
    usual = [t for t in times_s if q1 - 1.5 * (q3 - q1) <= t <= q3 + 1.5 * (q3 - q1)] or times_s
    far = sum(abs(t - mean) > deviation for t in times_s)
    return {
        "min": min(times_s),
        "max": max(times_s),
        "mean": mean,
        "stddev": deviation,
        "rounds": len(times_s),
        "median": median,
        "iqr": q3 - q1,
        "q1": q1,
        "q3": q3,
        "iqr_outliers": len(times_s) - len(usual),
        "stddev_outliers": far,
        "outliers": f"{far};{len(times_s) - len(usual)}",
        "ld15iqr": min(usual),
        "hd15iqr": max(usual),
        "ops": 1 / mean,
        "total": sum(times_s),
        "data": list(times_s),
        "iterations": 1,
    }
