"""The HTML report: one page, without scripts or anything to fetch."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from pytest_gpubudget.model.details import CATEGORIES
from pytest_gpubudget.model.units import MIB, format_change, format_duration, format_size
from pytest_gpubudget.report import charts, details, figures, gpu_time, pages, ranks, summary
from pytest_gpubudget.report.causes import advised
from pytest_gpubudget.report.document import peak_of
from pytest_gpubudget.report.summary import Json
from pytest_gpubudget.report.text import not_checked_line

#: With no more tests than this, those that passed are unfolded too.
_FEW = 5


class Bar(NamedTuple):
    label: str
    percent: float
    text: str
    style: str = ""
    #: Where the budget lies.
    mark: float | None = None


def render(document: Json) -> str:
    tests = summary.failures_first(document["tests"])
    counts = list(summary.count_lines(document))
    return pages.render(
        "report.html",
        date=document["date"],
        commit=document["commit"],
        device=summary.device_line(document),
        counts=[not_checked_line(len(tests))] if document["mode"] == "off" else counts,
        headroom=list(summary.headroom_lines(document)),
        tests=[_test(document, test, is_open=len(tests) <= _FEW) for test in tests],
    )


def _test(document: Json, test: Json, is_open: bool) -> dict[str, Any]:
    alone = {**document, "tests": [test]}
    failures = [check["message"] for check in test["checks"] if check["verdict"] == "fail"]
    info = test["extra_info"]
    pairs = info.items() if isinstance(info, dict) else [("extra_info", info)]
    verdict = summary.verdict_of(test, test["checks"])
    return {
        "nodeid": test["nodeid"],
        "verdict": verdict,
        "style": "fail" if test["outcome"] == "failed" else verdict.replace(" ", "-"),
        "is_open": is_open or test["outcome"] == "failed",
        "failures": failures,
        "remarks": [text for _, text in summary.remarks(alone, failures=False)],
        "notes": [
            (k, v if isinstance(v, str) else json.dumps(v, ensure_ascii=False)) for k, v in pairs
        ],
        "comparisons": [details.comparison_block(test, each) for each in test["comparisons"]],
        "measurements": [_measurement(test, each) for each in test["measurements"]],
    }


def _measurement(test: Json, measurement: Json) -> dict[str, Any]:
    checks = {c["kind"]: c for c in test["checks"] if c["measurement"] == measurement["name"]}
    time, profile = checks.get("time", {}), measurement["profile"]
    layers = list(details.layers(measurement))
    return {
        "name": None if measurement["name"] == "default" else measurement["name"],
        "kind": figures.kind_of(measurement),
        "budget": _budget(test, measurement),
        "step": format_duration(s) if (s := summary.step_s_of(measurement, time)) else "-",
        "change": f"({format_change(time['change'])})" if time.get("change") is not None else "",
        "timeline": _timeline(test, measurement),
        "budget_label": test["budget_bytes"]
        and f"budget {format_size(test['budget_bytes'])}"
        + ("" if test["metric"] == "allocated" else f", on {test['metric']} memory"),
        "against": _pair(checks.get("memory", {}), format_size),
        "timing": _pair(time, format_duration) or list(_step_alone(measurement)),
        "timing_note": time.get("message", "").partition("\n")[0],
        "gpu_step": measurement["gpu_step_ms"]
        and format_duration(measurement["gpu_step_ms"] / 1e3),
        "gpu_note": gpu_time.sentence(measurement),
        "gpu_timing": _pair(checks.get("gpu_time", {}), format_duration),
        "gpu_lanes": gpu_time.lanes(measurement),
        "phases": list(_shares(profile["phases_s"])) if profile else [],
        "sections": [
            [name, str(tally["count"]), format_duration(tally["mean_s"])]
            for name, tally in measurement["sections"].items()
        ],
        "layers": (details.layer_headers(measurement), layers),
        "ranks": ranks.table(measurement),
        "rank_sentences": list(ranks.sentences(measurement)),
        "advice": list(map(advised, measurement["advice"]["items"])),
    }


def _budget(test: Json, measurement: Json) -> Bar | None:
    (peak, metric), budget = peak_of(test, measurement), test["budget_bytes"]
    if peak is None:
        return None
    label = format_size(peak) + ("" if metric == "allocated" else f" {metric}")
    if not budget or metric != test["metric"]:
        return Bar(label, 0, "no budget" if not budget else "budget not checked")
    room, scale = budget - peak, max(peak, budget)
    text = f"{format_size(room)} of headroom ({room / budget:.0%})"
    text = text if room >= 0 else f"{format_size(-room)} over"
    label += f" of {format_size(budget)}"
    return Bar(label, 100 * peak / scale, text, "over" if room < 0 else "", 100 * budget / scale)


def _timeline(test: Json, measurement: Json) -> charts.Chart | None:
    if not any(each["peak_bytes"] or each["live_bytes"] for each in measurement["series"]):
        return None
    samples, budget = measurement["series"], test["budget_bytes"]
    layers: dict[str, list[float]] = {
        "at the end of the step": [s["live_bytes"] / MIB for s in samples]
    }
    if all(sample["categories"] for sample in samples):
        layers = {
            name: [s["categories"].get(name, 0) / MIB for s in samples] for name in CATEGORIES
        }
    used = {name: sizes for name, sizes in layers.items() if any(sizes)} or layers
    return charts.stacked([s["step"] for s in samples], used, budget and budget / MIB, "MiB")


def _pair(check: Json, shown: Any) -> list[Bar]:
    old, new = check.get("reference"), check.get("value")
    if not (old and new):
        return []
    style = "over" if check["verdict"] == "fail" else ""
    return [
        Bar("baseline", 100 * old / max(old, new), shown(old), "old"),
        Bar("now", 100 * new / max(old, new), shown(new), style),
    ]


def _step_alone(measurement: Json) -> Iterator[Bar]:
    if measurement["step_ms"] is not None:
        note = ", with tracking" if measurement["step_includes_tracking"] else ""
        yield Bar("now", 100, format_duration(measurement["step_ms"] / 1e3) + note)


def _shares(seconds: Json) -> Iterator[Bar]:
    total = sum(seconds.values())
    for name, part in seconds.items():
        if part > 0:
            yield Bar(name, 100 * part / total, f"{part / total:.0%}")
