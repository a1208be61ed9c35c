"""The Trace Event format, which Perfetto and chrome://tracing open. A process is one rank."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, get_args

from pytest_gpubudget.model.details import CATEGORIES, Span, Track
from pytest_gpubudget.model.units import MIB
from pytest_gpubudget.report import figures, gpu_time
from pytest_gpubudget.report.summary import Json, label_of
from pytest_gpubudget.report.text import one_line

Event = dict[str, Any]
_LANES = 1000


def render(document: Json) -> str:
    events: list[Event] = []
    processes = itertools.count(1)
    for test in document["tests"]:
        for measurement in test["measurements"]:
            label = one_line(label_of(test, measurement["name"]))
            ranks = measurement["distributed"]["ranks"] if measurement["distributed"] else []
            parts = {f"{label} (rank {rank['rank']})": rank for rank in ranks} or {
                label: measurement
            }
            # Each measurement begins at zero, and its ranks keep their distance.
            starts = [part["trace"]["began_unix_s"] for part in parts.values() if part["trace"]]
            for name, part in parts.items():
                offset_s = part["trace"]["began_unix_s"] - min(starts) if part["trace"] else 0
                pid = next(processes)
                events.append(
                    {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": name}}
                )
                events += (each | {"pid": pid} for each in _events(part, measurement, offset_s))
            if measurement["gpu_time"]:
                pid = next(processes)
                events += (each | {"pid": pid} for each in _predicted(label, measurement))
    return json.dumps({"displayTimeUnit": "ms", "traceEvents": events}) + "\n"


def _predicted(label: str, measurement: Json) -> Iterator[Event]:
    """A process of its own, as its clock is not the one that the steps ran by."""
    name = f"{label} (one step, {one_line(figures.kind_of(measurement))})"
    yield {"ph": "M", "name": "process_name", "args": {"name": name}}
    stretches = gpu_time.stretches(measurement)
    for tid, lane in enumerate(dict.fromkeys(each.lane for each in stretches), start=1):
        yield {"ph": "M", "tid": tid, "name": "thread_name", "args": {"name": lane}}
        for each in (each for each in stretches if each.lane == lane):
            start, end = round(each.start_s * 1e6), round(each.end_s * 1e6)
            times = {"ts": start, "dur": end - start}
            yield {"ph": "X", "tid": tid, "cat": "predicted", "name": one_line(each.name), **times}


def _events(part: Json, measurement: Json, offset_s: float) -> Iterator[Event]:
    def at(seconds: float) -> int:
        return round((offset_s + seconds) * 1e6)

    spans = [Span(*span) for span in part["trace"]["spans"]] if part["trace"] else []
    spans = spans or _end_to_end(measurement["times_s"])
    for number, track in enumerate(get_args(Track), start=1):
        for lane, chosen in enumerate(_lanes([span for span in spans if span.track == track])):
            tid = number * _LANES + lane
            yield {"ph": "M", "tid": tid, "name": "thread_name", "args": {"name": track}}
            for span in chosen:
                times = {"ts": at(span.start_s), "dur": at(span.end_s) - at(span.start_s)}
                yield {"ph": "X", "tid": tid, "cat": track, "name": one_line(span.name), **times}

    # The kind comes first in a counter's name, as Perfetto cuts out the middle.
    kind, steps = figures.kind_of(measurement), [span for span in spans if span.track == "steps"]
    done = 0
    for sample in part["series"] if steps and part["trace"] else ():
        if done >= len(steps):
            break
        first, last = steps[done], steps[min(sample["step"], len(steps)) - 1]
        counters = [
            (f"{kind}: MiB at the end of the step", last.end_s, {"live": sample["live_bytes"]})
        ]
        if sample["categories"]:
            sizes: dict[str, Any] = {name: sample["categories"].get(name, 0) for name in CATEGORIES}
            counters.append((f"{kind}: MiB at the peak of the step", first.start_s, sizes))
        for name, seconds, values in counters:
            in_mib = {key: size / MIB for key, size in values.items()}
            yield {"ph": "C", "name": one_line(name), "ts": at(seconds), "args": in_mib}
        done = sample["step"]


def _end_to_end(times_s: Sequence[float]) -> list[Span]:
    """For a report that has no trace."""
    edges = itertools.pairwise(itertools.accumulate(times_s, initial=0.0))
    return [Span("steps", f"step {n}", start, end) for n, (start, end) in enumerate(edges, 1)]


def _lanes(spans: Sequence[Span]) -> list[list[Span]]:
    """A viewer drops a span that overlaps another without lying inside it."""
    lanes: list[list[Span]] = []
    open_until: list[list[float]] = []
    for span in sorted(spans, key=lambda span: (span.start_s, -span.end_s)):
        for ends in open_until:
            while ends and ends[-1] <= span.start_s:
                ends.pop()
        fitting = (n for n, ends in enumerate(open_until) if not ends or span.end_s <= ends[-1])
        if (lane := next(fitting, len(lanes))) == len(lanes):
            lanes.append([])
            open_until.append([])
        lanes[lane].append(span)
        open_until[lane].append(span.end_s)
    return lanes
