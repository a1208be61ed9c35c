"""Memory against its budget and against its baseline."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial

from pytest_gpubudget.model import Check, Measurement, Memory, MemoryBaseline, Metric, Verdict
from pytest_gpubudget.settings import DEFAULT_GROWTH, Settings
from pytest_gpubudget.units import format_excess, format_size
from pytest_gpubudget.verdict import cycles
from pytest_gpubudget.verdict.against import Against

#: An update leaves a figure alone when it moved by less than this share.
UNCHANGED = 0.005

_METRICS: tuple[Metric, ...] = ("allocated", "reserved", "process")


def check_budget(measurement: Measurement, settings: Settings) -> Check | None:
    budget, memory = settings.budget_bytes, measurement.memory
    if budget is None:
        return None
    peak = memory.peak(settings.metric)
    check = partial(Check, "budget", measurement=measurement.name, value=peak, reference=budget)
    if peak is None:
        reason = memory.unavailable[settings.metric]
        subject = "" if settings.metric == "allocated" else f' on metric="{settings.metric}"'
        return check("inconclusive", f"The budget{subject} cannot be checked: {reason}")

    limit = budget + settings.tolerance.of(budget)
    label = _label(memory, settings.metric)
    if (prediction := memory.prediction) is not None:
        least, most = peak - prediction.below_bytes, peak + prediction.above_bytes
        if least <= limit < most:
            return check(
                "inconclusive",
                f"The budget of {format_size(budget)} cannot be checked: by cuDNN's workspaces, "
                f"the peak lies between {format_size(least)} and {format_size(most)}, {label}",
            )
    if peak > limit:
        message = (
            f"GPU budget exceeded: {format_size(peak)} > {format_size(budget)} "
            f"({format_excess(peak, budget)}), {label}"
        )
        if limit > budget:
            message += f"\nThe tolerance allows up to {format_size(limit)}."
        return check(*_failure(memory, message, peak - limit))
    if unseen := memory.incomplete or memory.elsewhere:
        return check("inconclusive", f"The budget cannot be checked: {unseen}")
    within = "within the budget of" if peak <= budget else "within the tolerance over"
    return check("pass", f"{format_size(peak)} is {within} {format_size(budget)}, {label}")


def check_fit(measurement: Measurement, settings: Settings) -> Check | None:
    """Only a failure is a check. On the default card, the summary warns instead."""
    memory, prediction = measurement.memory, measurement.memory.prediction
    if not settings.must_fit or prediction is None or prediction.fits is not False:
        return None
    size = (memory.peak_reserved_bytes or memory.peak_allocated_bytes or 0) + (
        prediction.context_bytes
    )
    room = prediction.gpu_memory_bytes
    check = partial(Check, "budget", measurement=measurement.name, value=size, reference=room)
    why = f"of {format_size(room)}" if size > room else "and the allocator's settings allow less"
    message = (
        f"It does not fit the {prediction.gpu}: predicted to need {format_size(size)} {why}, "
        "CUDA context included"
    )
    if size > room >= size - prediction.below_bytes:
        return check("inconclusive", f"{message}, but cuDNN's workspaces could explain it")
    return check(*_failure(memory, message, max(1, size - room)))


def check_host(measurement: Measurement, settings: Settings) -> Check | None:
    budget, growth = settings.host_bytes, measurement.host.growth_bytes
    if budget is None:
        return None
    check = partial(Check, "budget", measurement=measurement.name, value=growth, reference=budget)
    if growth is None:
        return check("inconclusive", "host_mb cannot be checked: resident memory is not readable")
    if growth > budget:
        return check(
            "fail",
            f"Host memory budget (host_mb) exceeded: {format_size(growth)} > "
            f"{format_size(budget)} ({format_excess(growth, budget)}), growth of resident memory",
        )
    return check("pass", f"Host memory grew by {format_size(growth)} of {format_size(budget)}")


def check_growth(
    measurement: Measurement, settings: Settings, baseline: MemoryBaseline | None, against: Against
) -> Check | None:
    memory = measurement.memory
    if settings.growth is None or (baseline is None and memory.peak_allocated_bytes is None):
        return None
    check = partial(Check, "memory", measurement=measurement.name)
    if baseline is None:
        return check("no-baseline", "No memory baseline: record one with --update-baselines")
    metric = _shared_metric(memory, baseline, settings)
    peak, old = memory.peak(metric), baseline.peak(metric)
    if peak is None or old is None:
        return check("inconclusive", f"Memory cannot be compared: {memory.unavailable[metric]}")

    unseen = _unseen_by(baseline, memory, metric) if peak > old else 0
    peak = max(old, peak - unseen) if unseen else peak
    change = peak / old - 1
    check = partial(check, value=peak, reference=old, change=change, interval=(change, change))
    figures = (
        f"{format_size(old)} → {format_size(peak)} ({format_excess(peak, old)}), "
        f"{_label(memory, metric)}{against.version_note(baseline.torch)}"
    )
    if unseen:
        figures += (
            f"; without {format_size(memory.earlier_bytes or 0)} from before the test, which the "
            "baseline lacks until it is recorded again"
        )
    if against.revision:
        figures += f"; ×{peak / old:.3f}, which is exact"
    threshold = max(settings.growth.of(old), 1)
    is_chance = cycles.could_explain(measurement, peak - old, baseline.garbage, threshold)
    if is_chance and abs(peak - old) >= threshold:
        figures += "; the garbage collector freed a reference cycle at other moments"
    if peak - old >= threshold and not is_chance:
        message = (
            f"Memory grew against {against.name}: {figures}\n"
            f"Growth fails from {format_size(threshold)}.{against.to_accept}"
        )
        return check(*_failure(memory, message, peak - old - threshold + 1))
    if missed := memory.incomplete or memory.elsewhere:
        return check("inconclusive", f"Memory cannot be compared: {missed}")
    if old - peak >= threshold and not is_chance:
        return check("improved", f"Memory improved: {figures}.{against.to_keep}")
    return check("pass", f"Memory matches {against.name}: {figures}")


def update(
    measurement: Measurement, settings: Settings, old: MemoryBaseline | None, torch: str
) -> tuple[MemoryBaseline | None, Check | None]:
    """The baseline to store, which is `old` unless a figure really changed."""
    memory = measurement.memory
    check = partial(Check, "memory", measurement=measurement.name)
    if memory.peak_allocated_bytes is None:
        return old, None
    if memory.incomplete:
        return old, check("inconclusive", f"No memory baseline recorded: {memory.incomplete}")
    if memory.inherited_bytes:
        reason = "an earlier test grew a shared fixture; update this test on its own"
        return old, check("inconclusive", f"No memory baseline recorded: {reason}")
    new = baseline_of(measurement, settings, torch)
    if old is not None and (
        all(_same(old.peak(m), new.peak(m), settings) for m in _METRICS)
        or (old.garbage and _only_garbage_moved(measurement, old))
    ):
        new = replace(old, counts_earlier=new.counts_earlier, garbage=old.garbage or new.garbage)
    metric = _shared_metric(memory, old or new, settings)
    before, after = old.peak(metric) if old else None, new.peak(metric) or 0
    if before is None:
        message = f"memory none → {format_size(after)}"
    elif after == before:
        message = f"memory unchanged at {format_size(after)}"
    else:
        message = (
            f"memory {format_size(before)} → {format_size(after)} ({format_excess(after, before)})"
        )
    change = after / before - 1 if before else None
    message += _predicted_for(memory)
    return new, check("pass", message, value=after, reference=before, change=change)


def _only_garbage_moved(measurement: Measurement, old: MemoryBaseline) -> bool:
    then = old.peak_allocated_bytes or 0
    change = (measurement.memory.peak_allocated_bytes or 0) - then
    return cycles.could_explain(measurement, change, old.garbage, UNCHANGED * then)


def baseline_of(measurement: Measurement, settings: Settings, torch: str) -> MemoryBaseline:
    memory = measurement.memory
    # Process memory includes the CUDA context, which differs between drivers: only on request.
    process = memory.peak_process_bytes if settings.metric == "process" else None
    peaks = memory.peak_allocated_bytes, memory.peak_reserved_bytes, process
    rules = memory.prediction.rules if memory.prediction else 1
    return MemoryBaseline(
        *peaks,
        torch,
        counts_earlier=memory.earlier_bytes is not None,
        rules=rules if rules > 1 else None,
        garbage=cycles.baseline_of(measurement),
    )


def _unseen_by(baseline: MemoryBaseline, memory: Memory, metric: Metric) -> int:
    """The most that tensors from before the test add to the peak, if the baseline lacks them."""
    if baseline.counts_earlier or not memory.earlier_bytes:
        return 0
    peak, allocated = memory.peak_reserved_bytes or 0, memory.peak_allocated_bytes or 0
    # With them come their segments, which may hold all that is reserved and not allocated.
    return memory.earlier_bytes + (0 if metric == "allocated" else peak - allocated)


def check_out_of_memory(error: str, held_bytes: int | None, settings: Settings) -> Check:
    """The failed budget of a test that the GPU had no room for, from the error's message."""
    message = f"GPU budget exceeded: out of memory. The test asked for {_asked_for(error)}"
    if held_bytes is not None:
        message += f" while it held {format_size(held_bytes)}"
    if settings.budget_bytes is not None:
        message += f"; its budget is {format_size(settings.budget_bytes)}"
    return Check("budget", "fail", f"{message}.\n{error}", reference=settings.budget_bytes)


def check_host_out_of_memory(error: str, on_gpu: bool) -> Check:
    message = f"The host ran out of memory, not a GPU. The test asked for {_asked_for(error)}."
    if not on_gpu:
        message += " To predict a training that is too large for this machine, mark it fake=True."
    return Check("budget", "fail", f"{message}\n{error}")


def _asked_for(error: str) -> str:
    asked = re.search(r"to allocate ([\d.]+) (bytes|[KMGTPE]iB)", error, re.IGNORECASE)
    if asked is None:
        return "more"
    return format_size(float(asked[1])) if asked[2] == "bytes" else f"{asked[1]} {asked[2]}"


def _same(old: int | None, new: int | None, settings: Settings) -> bool:
    if old is None or new is None:
        return old == new
    threshold = min(UNCHANGED * old, (settings.growth or DEFAULT_GROWTH).of(old) / 2)
    return abs(new - old) <= threshold


def _shared_metric(memory: Memory, baseline: MemoryBaseline, settings: Settings) -> Metric:
    """The test's metric where both sides have it, else allocated bytes."""
    known = memory.peak(settings.metric) is not None and baseline.peak(settings.metric) is not None
    return settings.metric if known else "allocated"


def _label(memory: Memory, metric: Metric) -> str:
    where = f", on {memory.worst}" if memory.worst else ""
    if memory.source == "cpu":
        return f"CPU tensor bytes{where}"
    return f"{metric} GPU memory{_predicted_for(memory) or ', measured'}{where}"


def _predicted_for(memory: Memory) -> str:
    return f", predicted for {memory.prediction.gpu}" if memory.prediction else ""


def _failure(memory: Memory, message: str, excess_bytes: float) -> tuple[Verdict, str]:
    if memory.inherited_bytes >= excess_bytes:
        return "inconclusive", (
            f"{message}\nEarlier tests added {format_size(memory.inherited_bytes)} to shared "
            "fixtures, which could explain it: run this test on its own."
        )
    if memory.window_steps > 1 and memory.peak_step is not None:
        message += f"\nThe peak fell in step {memory.peak_step} of {memory.window_steps}."
    earlier = {"tensors that it used": memory.earlier_bytes} if memory.earlier_bytes else {}
    if holders := memory.fixture_bytes | earlier:
        largest = sorted(holders.items(), key=lambda pair: -pair[1])[:5]
        held = ", ".join(f"{name} {format_size(size)}" for name, size in largest)
        message += f"\nHeld before the test began: {held}."
    if memory.prediction and memory.prediction.not_derived:
        names = ", ".join(memory.prediction.not_derived)
        message += f"\nNot derived, so the real peak may differ: {names}."
    return "fail", message
