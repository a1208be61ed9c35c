"""Comparisons, and the figures of `--gpu-budget-level=detailed`, as tables and sentences."""

from collections.abc import Iterator
from typing import NamedTuple

from pytest_gpubudget.model.units import MIB, counted, format_duration, format_size
from pytest_gpubudget.report import gpu_time, ranks
from pytest_gpubudget.report.causes import advised
from pytest_gpubudget.report.figures import card_of
from pytest_gpubudget.report.summary import Json, label_of

_LAYERS_SHOWN = 8


class Section(NamedTuple):
    """A table with its sentences. The first column is the user's text."""

    label: str
    sentences: list[str]
    headers: tuple[str, ...]
    rows: list[list[str]]


def blocks(document: Json) -> Iterator[Section]:
    for test in document["tests"]:
        for comparison in test.get("comparisons", ()):
            yield comparison_block(test, comparison)
        for measurement in test["measurements"]:
            label = label_of(test, measurement["name"])
            if (table := ranks.table(measurement))[1]:
                advice = _advice(measurement, on_ranks=True)
                yield Section(label, [*ranks.sentences(measurement), *advice], *table)
            if not test["is_detailed"]:
                continue
            headers = layer_headers(measurement)
            has_failed, rows = test["outcome"] == "failed", list(layers(measurement))
            # A failure has said the rest itself.
            if rows or not has_failed:
                yield Section(label, list(_sentences(measurement, has_failed)), headers, rows)


def comparison_block(test: Json, comparison: Json) -> Section:
    def ratio(value: float | None, interval: list[float] | None = None) -> str:
        ends = f" ({interval[0]:.2f}–{interval[1]:.2f})" if interval else ""
        return "-" if value is None else f"×{value:.2f}{ends}"

    rows = [
        [
            each["name"],
            format_duration(each["step_ms"] / 1e3),
            format_size(each["peak_mb"] * MIB) if each["peak_mb"] else "-",
            ratio(each["speed"], each["speed_interval"]),
            ratio(each["memory"]),
            ratio(each["efficiency"], each["efficiency_interval"]),
        ]
        for each in comparison["variants"]
    ]
    best = ", ".join(
        f"{title.replace('_', ' ')} {comparison[title]}"
        for title in ("fastest", "leanest", "most_stable")
        if comparison[title]
    )
    card = card_of(test["measurements"][0])
    peak = f"peak, predicted for {card}" if card else "peak"
    headers = ("variant", "step time", peak, "speed", "memory", "efficiency")
    return Section(test["nodeid"], [f"Against {comparison['baseline']}: {best}"], headers, rows)


def _sentences(measurement: Json, has_failed: bool) -> Iterator[str]:
    if steps := measurement["statistics"]:
        names = ("mean", "median", "min", "max", "deviation", "p95")
        times = ((name, steps[f"{name}_s"]) for name in names)
        yield "Step: " + ", ".join(f"{n} {format_duration(s)}" for n, s in times if s is not None)
        rates = ((name, steps[f"{name}_per_s"]) for name in ("steps", "items", "parameters"))
        yield "A second: " + ", ".join(f"{rate:,.1f} {name}" for name, rate in rates if rate)
    if predicted := gpu_time.sentence(measurement):
        yield predicted
    if profile := measurement["profile"]:
        total = sum(profile["phases_s"].values())
        shares = (f"{name} {s / total:.0%}" for name, s in profile["phases_s"].items())
        yield f"Phases, under instrumentation: {', '.join(shares)}"
    if sections := measurement["sections"]:
        slowest = sections[name := measurement["slowest_section"]]
        yield f"Slowest section: {name}, {slowest['count']} × {format_duration(slowest['mean_s'])}"
    used = measurement["utilisation"]
    if shares_used := [
        f"{name} {percent:.0f}%" for name, percent in used.items() if percent is not None
    ]:
        yield f"Utilisation: {', '.join(shares_used).replace('io_wait', 'I/O wait')}"
    card = f", predicted for {card_of(measurement)}" if card_of(measurement) else ""
    if composition := measurement["composition"]:
        parts = (
            f"{n} {format_size(size)}" for n, size in composition["categories"].items() if size
        )
        yield f"Peak ({composition['phase']}{card}): {', '.join(parts)}"
        for tensors in [each for each in composition["tensors"] if each["stack"]][:3]:
            stack = " ← ".join(tensors["stack"])
            yield f"{format_size(tensors['size_bytes'])} of {tensors['category']} from {stack}"
    if pattern := measurement["pattern"]:
        yield (
            f"Memory is {pattern['kind']}: stability {pattern['stability']:.2f}, "
            f"{counted(pattern['spikes'], 'spike')}, {counted(pattern['swings'], 'swing')}"
        )
    if (memory := measurement["memory"])["efficiency"] is not None:
        figures = [f"efficiency {memory['efficiency']:.0%}"]
        if memory["fragmentation"] is not None:
            figures.append(f"fragmentation {memory['fragmentation']:.0%}")
        if memory["allocator_retries"] is not None:
            figures.append(f"retries {memory['allocator_retries']}")
        yield f"Allocator{card}: {', '.join(figures)}"
    if not has_failed:  # A failure has its own.
        yield from _advice(measurement, on_ranks=False)


def _advice(measurement: Json, on_ranks: bool) -> Iterator[str]:
    for item in measurement["advice"]["items"]:
        if (item["kind"] in ("straggler", "communication")) == on_ranks:
            yield f"Try: {advised(item)}"


def layer_headers(measurement: Json) -> tuple[str, ...]:
    card = card_of(measurement)
    peak = f"at the peak, predicted for {card}" if card else "at the peak"
    return "layer", "forward", "backward", peak, "bottleneck"


def layers(measurement: Json) -> Iterator[list[str]]:
    def shown(tally: Json | None) -> str:
        if tally is None:
            return "-"
        return f"{format_duration(tally['mean_s'])} ± {format_duration(tally['deviation_s'] or 0)}"

    def seconds(layer: Json) -> float:
        return float(sum(layer[part]["total_s"] for part in ("forward", "backward") if layer[part]))

    slow = {each["layer"]: each for each in measurement["bottlenecks"]}
    found_layers = measurement["profile"]["layers"] if measurement["profile"] else []
    for layer in sorted(found_layers, key=seconds, reverse=True)[:_LAYERS_SHOWN]:
        found = slow.get(layer["name"])
        yield [
            *(layer["name"], shown(layer["forward"]), shown(layer["backward"])),
            format_size(layer["memory_bytes"]),
            f"{found['severity']}, at most {found['most_gain']:.0%} to gain" if found else "",
        ]
