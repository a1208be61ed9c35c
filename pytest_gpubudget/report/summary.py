"""The table and the sentences that the terminal and the Markdown report share, as plain text."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

from pytest_gpubudget.model.units import counted, format_change, format_duration, format_size
from pytest_gpubudget.report import figures, gpu_time
from pytest_gpubudget.report.document import peak_of
from pytest_gpubudget.report.figures import Json as Json
from pytest_gpubudget.report.text import skipped_for_gpu_line

_HEADERS = ("test", "peak", "budget", "baseline", "change", "step time", "GPU step", "verdict")
_NOTHING = "-"
_WORST_FIRST = ("fail", "inconclusive", "no-baseline", "improved", "pass")


def table(document: Json) -> tuple[list[list[str]], list[str], list[str]]:
    """Its rows, its headers and their alignment. `GPU step` is left out if none is predicted."""
    rows, headers = list(_rows(document)), list(_HEADERS)
    column = headers.index("GPU step")
    if all(row[column] == _NOTHING for row in rows):
        for row in (headers, *rows):
            del row[column]
    return rows, headers, ["left", *["right"] * (len(headers) - 2), "left"]


def _rows(document: Json) -> Iterator[list[str]]:
    is_mixed = len(figures.cards_in(document)) > 1
    for test in document["tests"]:
        for measurement in test["measurements"]:
            yield _row(test, measurement, is_mixed)
        if not test["measurements"]:
            yield [test["nodeid"], *[_NOTHING] * 6, verdict_of(test, test["checks"])]


def step_s_of(measurement: Json, time: Json) -> float:
    """On the code's own threads: that of the check of time, unless it was taken on one."""
    runs = filter(None, (measurement["run"], *measurement["fresh_runs"]))
    is_narrowed = any(run["threads"] < (run.get("own_threads") or 0) for run in runs)
    return float((not is_narrowed and time.get("value")) or (measurement["step_ms"] or 0) / 1e3)


def _checks_of(test: Json, measurement: Json) -> list[Json]:
    return [c for c in test["checks"] if c["measurement"] in (None, measurement["name"])]


def _by_kind(checks: list[Json]) -> dict[str, Json]:
    return {check["kind"]: check for check in checks}


def _shows_tracking(test: Json, measurement: Json) -> bool:
    """Whether the step time that the table shows was taken under tracking."""
    time = _by_kind(_checks_of(test, measurement)).get("time", {})
    return bool(measurement["step_includes_tracking"]) and math.isclose(
        step_s_of(measurement, time), measurement["step_ms"] / 1e3
    )


def _row(test: Json, measurement: Json, names_card: bool) -> list[str]:
    checks = _checks_of(test, measurement)
    by_kind = _by_kind(checks)
    peak, metric = peak_of(test, measurement)
    memory, time = by_kind.get("memory", {}), by_kind.get("time", {})

    step = _NOTHING
    if measurement["step_ms"] is not None:
        step = format_duration(step_s_of(measurement, time))
        step += "*" * _shows_tracking(test, measurement)
        if time.get("reference"):
            step += f" ({_change(time)})"
    figure = size_or_dash(peak) + ("" if metric == "allocated" else f" {metric}")
    if names_card and peak and (card := figures.card_of(measurement)):
        figure += f" predicted for {card}"
    return [
        label_of(test, measurement["name"]),
        figure,
        size_or_dash(test["budget_bytes"]),
        size_or_dash(memory.get("reference")),
        _change(memory),
        step,
        _gpu_step(measurement, by_kind.get("gpu_time", {})),
        verdict_of(test, checks),
    ]


def _gpu_step(measurement: Json, check: Json) -> str:
    if (step_ms := measurement.get("gpu_step_ms")) is None:
        return _NOTHING
    change = f" ({_change(check)})" if check.get("reference") else ""
    return f"~{format_duration(step_ms / 1e3)}{change}"


def failures_first(tests: Iterable[Json]) -> list[Json]:
    def urgency(test: Json) -> int:
        verdicts = {check["verdict"] for check in test["checks"]}
        found = (n for n, verdict in enumerate(_WORST_FIRST) if verdict in verdicts)
        return -1 if test["outcome"] == "failed" else next(found, len(_WORST_FIRST))

    return sorted(tests, key=urgency)


def ran_to_its_end(test: Json) -> bool:
    """A test that raised has only the figures of its first steps, and no checks of them."""
    is_judged = any(c["measurement"] or c["kind"] != "budget" for c in test["checks"])
    return bool(test["measurements"]) and (is_judged or test["outcome"] in ("passed", "xpassed"))


def completed(document: Json) -> Iterator[tuple[Json, Json]]:
    tests = filter(ran_to_its_end, document["tests"])
    return ((test, measurement) for test in tests for measurement in test["measurements"])


def label_of(test: Json, name: str | None) -> str:
    return str(test["nodeid"]) + ("" if name in (None, "default") else f" [{name}]")


def size_or_dash(size_bytes: float | None) -> str:
    return _NOTHING if size_bytes is None else format_size(size_bytes)


def _change(check: Json) -> str:
    return _NOTHING if check.get("change") is None else format_change(check["change"])


def verdict_of(test: Json, checks: list[Json]) -> str:
    verdicts = {check["verdict"] for check in checks}
    worst = next((verdict for verdict in _WORST_FIRST if verdict in verdicts), "not checked")
    if test["outcome"] == "passed":
        return worst
    if test["outcome"] != "failed":
        return str(test["outcome"])
    kinds = dict.fromkeys(check["kind"] for check in checks if check["verdict"] == "fail")
    if kinds:
        return f"FAILED ({', '.join(kinds)})"
    # The row of a measurement that held, in a test that another of its measurements failed.
    if any(check["verdict"] == "fail" for check in test["checks"]):
        return worst
    return f"FAILED ({worst})" if worst in ("inconclusive", "no-baseline") else "FAILED"


def device_line(document: Json) -> str | None:
    environment = document["environment"]
    if not environment:
        return None
    is_measured = environment["source"] == "measured"
    name = environment["gpu"] if is_measured else environment["cpu"]
    cards = figures.cards_in(document) if "tests" in document else []
    predicted = " and ".join(card for card in cards if card)
    figure = "measured GPU memory" if is_measured else "CPU tensor bytes, not GPU memory"
    if predicted and None not in cards:
        figure = f"GPU memory predicted for {predicted}, not measured"
    elif predicted:
        sources = {m["memory"]["source"] for t in document["tests"] for m in t["measurements"]}
        figure = "measured GPU memory" if "measured" in sources else "CPU tensor bytes"
        figure += ", except where they say that they are predicted"
    device, torch = environment["device"], environment["torch"]
    against = f" The baseline is {ref}, run now." if (ref := environment.get("against")) else ""
    return f"Device: {device}, {name}, torch {torch}. Peaks are {figure}.{against}"


def headroom_lines(document: Json) -> Iterator[str]:
    """Of the peaks that are for the same device as the first test's."""
    environment = document["environment"]
    card = environment.get("gpu") if environment.get("source") == "predicted" else None
    by_test = (
        [peak_of(test, m)[0] or 0 for m in test["measurements"] if figures.card_of(m) == card]
        for test in document["tests"]
    )
    capacity = environment.get("gpu_memory_bytes") or environment.get("host_memory_bytes")
    if capacity and (peaks := [max(figures) for figures in by_test if any(figures)]):
        whose = "the card's" if environment["gpu"] else "the host's"
        room, label = capacity - max(peaks), f", predicted for {card}" if card else ""
        verdict = f"headroom {format_size(room)} ({room / capacity:.1%})"
        verdict = verdict if room >= 0 else f"no headroom: {format_size(-room)} over"
        largest = format_size(max(peaks))
        yield f"Largest peak: {largest} of {whose} {format_size(capacity)}, {verdict}{label}"
        if len(peaks) > 1:
            total = format_size(sum(peaks))
            yield f"Suite total: {total}{label}, a sum of peaks that are never held together"
    yield from figures.prediction_lines(document)
    yield from gpu_time.lines(document)


def _without_repeats(checks: Iterable[Json]) -> Iterable[Json]:
    """One cause may have stopped the checks of several kinds."""
    return {(c["measurement"], c["reason"] or id(c), c["value"]): c for c in checks}.values()


def remarks(
    document: Json, everything: bool = False, failures: bool = True
) -> Iterator[tuple[str, str]]:
    """A test's label and a message, for all that the table cannot say."""
    for test in document["tests"]:
        passed = test["outcome"] in ("passed", "xpassed")
        updates: dict[str, list[str]] = {}
        for check in _without_repeats(test["checks"]):
            label = label_of(test, check["measurement"])
            verdict, message = check["verdict"], check["message"].partition("\n")[0]
            if (
                document["mode"] == "update"
                and verdict == "pass"
                and check["kind"] not in ("budget", "leak")
            ):
                if passed:
                    updates.setdefault(label, []).append(message)
            elif verdict == "inconclusive":
                yield label, f"inconclusive: {message}"
            elif verdict == "fail" and not failures:
                continue
            elif (
                everything
                or verdict in ("fail", "improved")
                or (
                    document["mode"] in ("against", "compare")
                    and check["kind"] in ("memory", "time", "gpu_time")
                )
            ):
                yield label, message
        yield from ((label, "; ".join(messages)) for label, messages in updates.items())
        if test["reason"] and all(check["verdict"] != "fail" for check in test["checks"]):
            yield test["nodeid"], f"{test['outcome']}: {test['reason']}"
        if document["mode"] == "update" and not passed and test["outcome"] != "skipped":
            yield test["nodeid"], "no baseline was written, as the test did not pass"
        for measurement in test["measurements"]:
            label = label_of(test, measurement["name"])
            if (size := measurement.get("largest_batch")) is not None:
                card = figures.card_of(measurement)
                yield label, f"largest batch: {size}" + (f", predicted for {card}" if card else "")
            if step := (measurement.get("convergence") or {}).get("first_not_finite_step"):
                yield (
                    label,
                    f"warning: the loss was {measurement['losses'][step - 1]} in step {step}",
                )
            must_fit = (test["settings"] or {}).get("must_fit")  # Then a check says it.
            if not must_fit and (misfit := figures.misfit(measurement)):
                yield label, f"warning: {misfit}"
        yield from ((test["nodeid"], f"warning: {warning}") for warning in test["warnings"])


def count_lines(document: Json) -> Iterator[str]:
    """Accounts for all that was skipped, not measured or not compared."""
    summary, tests = document["summary"], document["tests"]
    if not tests:
        yield "Nothing was measured: no test ran that has the gpu_budget marker or a profiler."
        return
    outcomes = ", ".join(f"{count} {name}" for name, count in sorted(summary["outcomes"].items()))
    line = f"{counted(summary['tests'], 'test')}: {outcomes}."
    if unmeasured := summary["tests"] - summary["measured"]:
        line += f" Memory was not measured in {unmeasured}."
    if verdicts := [f"{n} {v}" for v in _WORST_FIRST if (n := summary["verdicts"].get(v))]:
        line += f" Checks: {', '.join(verdicts)}."
    yield line
    reasons: Counter[str] = Counter()
    for test in tests:
        missing = [c["message"] for c in test["checks"] if c["verdict"] == "no-baseline"]
        reasons.update(dict.fromkeys(missing + test["not_checked"], 1))
    for reason, count in reasons.items():
        yield f"{counted(count, 'test')}: {reason[0].lower()}{reason[1:]}."
    if skipped := summary.get("skipped_for_gpu"):
        yield skipped_for_gpu_line(skipped)
    if any(_shows_tracking(test, m) for test in tests for m in test["measurements"]):
        yield "* includes the cost of tracking memory."
    if cards := {
        m["gpu_time"]["gpu"] for t in tests for m in t["measurements"] if m.get("gpu_time")
    }:
        yield f"~ is predicted for {' and '.join(sorted(cards))}, not measured."
