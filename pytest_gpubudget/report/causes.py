"""The sentences and tables about causes that take more than a template."""

from collections.abc import Mapping, Sequence
from typing import Any

from pytest_gpubudget.diagnose.advice import Advice
from pytest_gpubudget.model.baseline import CompositionBaseline
from pytest_gpubudget.model.details import CATEGORIES, Composition, Leak, Tensors
from pytest_gpubudget.model.measurement import LineCount
from pytest_gpubudget.model.units import format_duration, format_size

MOST_LINES = 40
_SOURCE_WIDTH = 60
COUNTERS = {
    "operators": "operators",
    "flops": "FLOPs",
    "bytes": "bytes moved",
    "syncs": "host syncs",
    "gpu_syncs": "waits for the GPU",
    "bus_bytes": "bytes copied between host and device",
    "cache_flushes": "calls of empty_cache()",
    "segments": "segments freed and allocated again",
    "plain_flops": "FLOPs off the tensor cores",
    "host_flops": "FLOPs on the host",
    "transposes": "layout transposes",
    "graph_breaks": "graph breaks",
    "recompiles": "recompiles",
}
_REASONS = {
    "tensor_cores": "arithmetic on the tensor cores",
    "plain_cores": "matmuls off the tensor cores",
    "left_tensor_cores": "its matmuls left the tensor cores",
    "unaligned": "matmuls with a side that is no multiple of 8",
    "memory": "passes over memory",
    "transposes": "cuDNN transposes to channels-last and back",
    "autotuning": "cudnn.benchmark searches again for each new shape",
    "bus": "copies between host and device",
    "link": "communication between cards",
    "launches": "the card waits for the host to launch its kernels",
    "syncs": "the host waits for the card, which then runs dry",
    "segments": "the allocator frees its segments, and requests them again",
}


def composition(now: Composition, old: CompositionBaseline | None) -> str:
    rows = ["", f"{f'At the peak ({now.phase})':<24}" + f"{'now':>12}{'baseline':>12}" * bool(old)]
    for name in CATEGORIES:
        size, before = now.categories[name], old.categories.get(name, 0) if old else 0
        if size or before:
            row = f"  {name:<22}{format_size(size):>12}"
            if old is not None:
                change = ("+" if size > before else "-") + format_size(abs(size - before))
                row += f"{format_size(before):>12}{change if size != before else '':>13}"
            rows.append(row.rstrip())
    return "\n".join(rows)


def tensors(size: float, tensors: Tensors, has_others: bool, is_growth: bool, line: str) -> str:
    what = str(tensors.category)
    if tensors.shape is not None:
        what += f" {tensors.shape} {tensors.dtype}"
    what += f" × {tensors.count}" * (tensors.count > 1) + " and others" * has_others
    where = (line, shortened(tensors.source or "")) if line else ("made out of sight",)
    described = "  ".join(filter(None, (*where, tensors.module, what)))
    return f"  {'+' * is_growth + format_size(size):>12}  {described}"


def time_in(part: str, seconds: float, is_growth: bool, name: str = "", **at: Any) -> str:
    if ends := at.get("between"):
        sides = [
            f"{side} {line}" for side, line in zip(("after", "before"), ends, strict=True) if line
        ]
        name = f"{' and '.join(sides)}, where no operator runs"
    name = name or f"{at['line']}  {shortened(at['source'])}{'  (only waits)' * at['waits']}"
    return f"  {part:<9}{'+' * is_growth + format_duration(seconds):>10}  {name}"


def leaks(leak: Leak, gpu: str | None) -> str:
    parts = []
    if leak.bytes_per_step:
        predicted = f", predicted for {gpu}" if gpu else ""
        parts.append(f"{format_size(leak.bytes_per_step)} a step on the {leak.where}{predicted}")
    if leak.nodes_per_step:
        parts.append(f"an autograd graph is kept ({leak.nodes_per_step:g} nodes a step)")
    return f"Memory leaks: {'; '.join(parts) or 'more tensors in each step'}"


def counter(name: str, old: float, new: float, is_mean: bool) -> str:
    ends = f"{_counted(name, old)} → {_counted(name, new)}"
    return f"{COUNTERS[name]} {ends}" + " on average" * is_mean


def _counted(name: str, amount: float) -> str:
    return format_size(amount) if name.endswith("bytes") else f"{amount:,.1f}".removesuffix(".0")


def line_count(name: str, at: LineCount, old: float, line: str) -> str:
    change = f"{COUNTERS[name]} {_counted(name, old)} → {_counted(name, at.amount)} a step"
    return f"  {change}, {line}  {shortened(at.source)}"


def reserved_by(at: LineCount, line: str) -> str:
    return f"  {format_size(at.amount):>12}  reserved for {line}  {shortened(at.source)}"


def gpu_line(line: str, source: str, why: str, **facts: Any) -> str:
    return time_in(name=f"{line}  {shortened(source)}  ({_REASONS[why]})", **facts)


def misfit(gpu: str, size: int, room: int) -> str:
    why = f"of {format_size(room)}" if size > room else "and the allocator's settings allow less"
    need = f"predicted to need {format_size(size)} {why}"
    return f"does not fit the {gpu}: {need}, CUDA context included"


def advice(advice: Advice, subject: str) -> str:
    items = [item for item in advice.items if item.subject == subject]
    lines = [f"  {advised(vars(item))}" for item in items]
    if len(items) > 1 and subject != "gpu_time":
        total = _amount(advice.total_bytes * (subject == "memory"), advice.total_s)
        lines.append(f"  all together: {total}")
    return "\n".join(["Try", *lines]) if lines else ""


def advised(item: Mapping[str, Any]) -> str:
    """One piece of advice, with what it would save."""
    card = f", predicted for {item['gpu']}" if item.get("gpu") else ""
    return f"{item['text']} ({_amount(item['saving_bytes'], item['saving_s'])}{card})"


def _amount(size_bytes: int | None, seconds: float | None) -> str:
    return f"about -{format_size(size_bytes) if size_bytes else format_duration(seconds or 0)}"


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
