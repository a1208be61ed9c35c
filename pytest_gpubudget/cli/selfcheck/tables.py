"""A campaign in the terminal. The saved file has the rest."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from tabulate import tabulate

from pytest_gpubudget.cli.selfcheck.runner import Record, why_missing
from pytest_gpubudget.model.units import MIB
from pytest_gpubudget.report import summary

Rows = Iterator[Sequence[object]]


def of_part(part: str, saved: Record) -> str:
    if part == "start":
        return f"{summary.device_line(saved)} Predictions are for {saved['predicted_for']}."
    rows = {"checks": _checks, "peaks": _peaks, "kernels": _kernels, "steps": _steps, "gate": _gate}
    headers, *body = rows[part](saved)
    table = tabulate(body, [str(header) for header in headers], disable_numparse=True)
    text = f"{part} ({saved['durations_s'][part]:.0f} s)\n{table}"
    return (
        f"{text}\n\n{_calibration(saved)}" if part == "kernels" and "calibration" in saved else text
    )


def _calibration(saved: Record) -> str:
    if (line := saved["calibration"]) is None:
        return "The card was not calibrated, as not all of its large kernels were timed."
    return (
        "To predict for this card and this host as they were measured, put into pytest.ini:\n\n"
        f"[pytest]\ngpubudget_gpu = {line.partition(':')[0]}\ngpubudget_cards =\n    {line}"
    )


def verdicts(saved: Record) -> Iterator[tuple[str, str]]:
    """Each case and its verdict. Only `fail` is the plugin's fault."""
    for reading in saved.get("readings", ()):
        yield reading["name"], reading["verdict"]
    for part in ("peaks", "steps"):
        for name, record in saved.get(part, {}).items():
            yield f"{part}:{name}", record["verdict"]
    for name, record in saved.get("kernels", {}).items():
        plain = record["plain"]
        verdict = "error" if "error" in plain else "not run" if "not_run" in plain else "shown"
        yield f"kernels:{name}", verdict
    for found in saved.get("gate", {}).get("findings", ()):
        yield f"gate:{found['run']} {found['measurement'] or ''}".strip(), found["verdict"]


def last_line(saved: Record) -> str:
    counts = Counter(verdict for _, verdict in verdicts(saved))
    tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    if failed := [name for name, verdict in verdicts(saved) if verdict == "fail"]:
        return f"The plugin disagreed in {'; '.join(failed)} ({tally})."
    return f"{'Nothing disagreed' if counts['pass'] else 'Nothing was compared'} ({tally})."


def _checks(saved: Record) -> Rows:
    yield "reading", "expected", "measured", "predicted", "unit", "verdict", ""
    for r in saved["readings"]:
        figures = (_number(r[key]) for key in ("expected", "measured", "predicted"))
        yield r["name"], *figures, r["unit"], r["verdict"], (r["error"] or r["hidden"] or "")[:80]


def _peaks(saved: Record) -> Rows:
    yield "allocated MiB", "torch", "plugin", "verdict", "predicted", "off by", ""
    for name, r in saved["peaks"].items():
        truth, plugin, predicted = (
            _number(r[side].get("allocated_bytes"), MIB)
            for side in ("truth", "plugin", "predicted")
        )
        is_partial = r["predicted"].get("not_derived") or r["predicted"].get("incomplete")
        note = _why([r["predicted"], r["torch"], r["plugin"]])
        note = note or ("the prediction calls itself incomplete" if is_partial else "")
        yield name, truth, plugin, r["verdict"], predicted, _change(r["prediction_error"]), note


def _kernels(saved: Record) -> Rows:
    """Of each operator and dtype, the case that got the most done in its time."""
    yield "best of each kernel", "wall µs", "busy µs", "TFLOP/s", "GB/s", ""
    best: dict[tuple[str, str], tuple[float, str]] = {}
    for name, r in saved["kernels"].items():
        if wall_ms := r["plain"].get("wall_ms"):
            kind, rate = (r["operator"], r["dtype"]), (r["flops"] or r["bytes"]) / wall_ms
            best[kind] = max(best.get(kind, (rate, name)), (rate, name))
    shown = {name for _, name in best.values()}
    for name, r in saved["kernels"].items():
        if name in shown or why_missing(r["plain"]):
            wall_ms, busy_ms = r["plain"].get("wall_ms"), r["profiled"].get("busy_ms")
            rates = [(r["flops"], 1e9), (r["bytes"], 1e6)]
            speeds = (_number(work / wall_ms if work and wall_ms else None, u) for work, u in rates)
            yield name, _number(wall_ms, 1e-3), _number(busy_ms, 1e-3), *speeds, _why([r["plain"]])


def _steps(saved: Record) -> Rows:
    yield "ms a step", "wall", "host", "busy", "plugin", "off by", "verdict", "predicted", ""
    for name, r in saved["steps"].items():
        sides = r["plain"], r["plugin"], r["profiled"]
        figures = {key: figure for side in sides for key, figure in side.items()}
        times = (_number(figures.get(f"{key}_ms")) for key in ("wall", "host", "busy", "step"))
        predicted = saved.get("peaks", {}).get(name, {}).get("predicted", {}).get("step_ms")
        yield (
            name,
            *times,
            _change(r["plugin_error"]),
            r["verdict"],
            _number(predicted),
            _why(sides),
        )


def _gate(saved: Record) -> Rows:
    yield "run", "measurement", "the gate said", "change", "in a plain loop", "verdict", ""
    for f in saved["gate"]["findings"]:
        changes = (_change(f.get(key)) for key in ("change", "plain_change"))
        note = _why([saved["gate"]["runs"][f["run"]]])
        yield f["run"], f["measurement"], f["said"], *changes, f["verdict"], note


def _why(records: Iterable[Record]) -> str:
    return next(filter(None, map(why_missing, records)), "")[:80]


def _number(value: float | None, unit: float = 1) -> str:
    return "-" if value is None else f"{value / unit:,.2f}".removesuffix(".00")


def _change(share: float | None) -> str:
    return "-" if share is None else f"{share:+.1%}"
