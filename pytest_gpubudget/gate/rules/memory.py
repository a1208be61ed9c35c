"""A peak against its baseline. One that includes garbage moves with the collector's timing."""

import dataclasses
import itertools
import statistics
from functools import partial
from typing import get_args

from msgspec.structs import replace

from pytest_gpubudget.gate.rules import batches, budgets
from pytest_gpubudget.model.baseline import GarbageBaseline, MemoryBaseline
from pytest_gpubudget.model.checks import Against, Check, Finding, verdict_of_change
from pytest_gpubudget.model.measurement import Measurement, Memory, Metric
from pytest_gpubudget.model.settings import Settings
from pytest_gpubudget.model.thresholds import THRESHOLDS

#: Less garbage than this share of the peak is not stored.
_LEAST_GARBAGE = 0.005


def check(
    measurement: Measurement, settings: Settings, baseline: MemoryBaseline | None, against: Against
) -> Check | None:
    """Under other rules of prediction than the baseline's: None if those could explain it."""
    found = _check(measurement, settings, baseline, against)
    if (
        not (found and baseline and has_other_rules(measurement, baseline))
        or found.verdict == "pass"
    ):
        return found
    note = _size_of_the_model(measurement, baseline)
    if found.verdict != "fail" or note is None or note.facts["ratio"] < THRESHOLDS.much_larger:
        return None
    return dataclasses.replace(found, notes=(*found.notes, note))


def has_other_rules(measurement: Measurement, baseline: MemoryBaseline) -> bool:
    prediction = measurement.memory.prediction
    return prediction is not None and prediction.rules != (baseline.rules or 1)


def has_other_steps(measurement: Measurement, baseline: MemoryBaseline) -> bool:
    """In a baseline without `counts_earlier`, each optimizer's turn was a step."""
    return measurement.in_turns and not baseline.counts_earlier


def _size_of_the_model(measurement: Measurement, old: MemoryBaseline) -> Finding | None:
    """Rules decide what is saved and for how long, but hardly how large the model is."""
    now, then = (
        each.composition.categories.get("parameters", 0) if each.composition else 0
        for each in (measurement, old)
    )
    if then:
        return Finding("more_parameters", ratio=now / then)
    if measurement.work and old.work and (flops := old.work.counts["flops"].median):
        return Finding("more_flops", ratio=measurement.work.counts["flops"].median / flops)
    return None


def _check(
    measurement: Measurement, settings: Settings, baseline: MemoryBaseline | None, against: Against
) -> Check | None:
    memory = measurement.memory
    if settings.growth is None or (baseline is None and memory.peak_allocated_bytes is None):
        return None
    result = partial(Check, "memory", measurement=measurement.name)
    if baseline is None:
        return result("no-baseline", Finding("no_memory_baseline", others=None))
    metric = _shared_metric(memory, baseline, settings)
    if is_shuffled := batches.have_a_chance_order(measurement, baseline):
        metric = "allocated"  # What is reserved beyond that depends on their order.
    peak, old = memory.peak(metric), baseline.peak(metric)
    if peak is None or old is None:
        return result("inconclusive", Finding("uncompared", why=memory.why_no(metric)))
    unseen = _unseen_by(baseline, memory, metric) if peak > old else 0
    peak = max(old, peak - unseen) if unseen else peak
    share, threshold = peak / old - 1, max(settings.growth.of(old), 1)
    result = partial(result, value=peak, reference=old, change=share, interval=(share, share))
    verdict = verdict_of_change(old, peak, settings.growth)
    is_chance = verdict != "pass" and _garbage_explains(
        measurement, peak - old, baseline.garbage, threshold
    )
    figures = Finding(
        "peaks",
        kind=budgets.kind_of(memory, metric),
        torch=baseline.torch,
        unseen=unseen and memory.earlier_bytes,
        ratio=against.revision and peak / old,
        is_chance=is_chance,
    )
    if verdict == "fail" and not is_chance:
        if excuse := _excuse(measurement, baseline, peak - old - threshold):
            return result("inconclusive", Finding(excuse, figures=figures), is_noise=True)
        notes = [Finding("all_on_the_host")] if memory.on_host else []
        notes.append(Finding("growth_fails", size=threshold))
        failed = result("fail", Finding("grew", figures=figures), notes=tuple(notes))
        return budgets.with_circumstances(failed, memory, peak - old - threshold + 1)
    if missed := memory.incomplete or memory.elsewhere:
        return result("inconclusive", Finding("uncompared", why=missed))
    judges_reserve = metric == "allocated" and not (is_shuffled or memory.on_host)
    if judges_reserve and (failed_in_reserve := _check_reserve(measurement, baseline)):
        return failed_in_reserve
    if verdict == "improved" and not is_chance:
        return result("improved", Finding("shrank", figures=figures))
    return result("pass", Finding("same_memory", figures=figures))


def _excuse(measurement: Measurement, old: MemoryBaseline, excess_bytes: float) -> str | None:
    """What may have put the peak that far past the threshold by chance."""
    if measurement.memory.on_host and not old.counts_the_host:
        return "peak_of_the_host"
    if batches.added_bytes(measurement, old) > excess_bytes:
        return "peak_of_other_batches"
    now, then = measurement.composition, old.composition
    if now and then and then.has_threads and (now.raced_bytes or 0) > excess_bytes:
        return "peak_of_threads"
    return "peak_of_a_search" if measurement.memory.searched_bytes > excess_bytes else None


def _check_reserve(measurement: Measurement, baseline: MemoryBaseline) -> Check | None:
    """A failure, if much more is reserved beside the tensors, which can make a card run out too."""
    memory, then = measurement.memory, baseline.peak_reserved_bytes
    # What the collector, another stream or a thread holds up decides by chance what is free.
    is_chance = bool(baseline.garbage or (memory.source == "measured" and memory.worst))
    is_chance = is_chance or bool(memory.searched_bytes)  # So do the winners of cuDNN's searches.
    is_chance = is_chance or bool(measurement.composition and measurement.composition.raced_bytes)
    is_unlike = memory.inherited_bytes or _unseen_by(baseline, memory, "reserved")
    if not (then and (now := memory.peak_reserved_bytes)) or is_chance or is_unlike:
        return None
    more_tensors = max(0, (memory.peak_allocated_bytes or 0) - baseline.peak_allocated_bytes)
    if now - then - more_tensors < (threshold := THRESHOLDS.fragmentation.of(then)):
        return None
    notes = (
        *(Finding("reserved_by", at=at, line=at.line) for at in memory.reserved_by),
        Finding("defragment"),
        Finding("growth_fails", size=threshold),
    )
    finding = Finding("fragmented", kind=budgets.kind_of(memory, "reserved"))
    share = now / then - 1
    return Check(
        "memory", "fail", finding, measurement.name, now, then, share, (share, share), notes=notes
    )


def update(
    measurement: Measurement, settings: Settings, old: MemoryBaseline | None, torch: str
) -> tuple[MemoryBaseline | None, Check | None]:
    """The baseline to store, which is `old` unless a figure really changed."""
    memory = measurement.memory
    result = partial(Check, "memory", measurement=measurement.name)
    if memory.peak_allocated_bytes is None:
        return old, None
    if why := memory.incomplete or (memory.inherited_bytes and Finding("grown_fixture")):
        return old, result("inconclusive", Finding("memory_unrecorded", why=why))
    new = baseline_of(measurement, settings, torch)
    if old is not None and (
        all(_same(old.peak(m), new.peak(m), settings) for m in get_args(Metric))
        or (old.garbage and _only_garbage_moved(measurement, old))
    ):
        counts = {"counts_earlier": new.counts_earlier, "counts_the_host": new.counts_the_host}
        new = replace(old, garbage=old.garbage or new.garbage, **counts)
    metric = _shared_metric(memory, old or new, settings)
    before, after = old.peak(metric) if old else None, new.peak(metric) or 0
    reason = "memory_new" if not before else "memory_kept" if after == before else "memory_moved"
    finding = Finding(reason, gpu=memory.prediction and memory.prediction.gpu)
    share = after / before - 1 if before else None
    return new, result("pass", finding, value=after, reference=before, change=share)


def _only_garbage_moved(measurement: Measurement, old: MemoryBaseline) -> bool:
    then = old.peak_allocated_bytes
    moved = (measurement.memory.peak_allocated_bytes or 0) - then
    return _garbage_explains(measurement, moved, old.garbage, THRESHOLDS.unchanged * then)


def baseline_of(measurement: Measurement, settings: Settings, torch: str) -> MemoryBaseline:
    memory = measurement.memory
    rules = memory.prediction.rules if memory.prediction else 1
    return MemoryBaseline(
        memory.peak_allocated_bytes or 0,
        torch,
        memory.peak_reserved_bytes,
        # It includes the CUDA context, which differs between drivers: only on request.
        memory.peak_process_bytes if settings.metric == "process" else None,
        counts_earlier=memory.earlier_bytes is not None,
        counts_the_host=memory.on_host is not None,
        rules=rules if rules > 1 else None,
        garbage=_garbage_of(measurement),
    )


def _unseen_by(baseline: MemoryBaseline, memory: Memory, metric: Metric) -> int:
    """The most that tensors from before the test add to the peak, if the baseline lacks them."""
    if baseline.counts_earlier or not memory.earlier_bytes:
        return 0
    peak, allocated = memory.peak_reserved_bytes or 0, memory.peak_allocated_bytes or 0
    # With them come their segments, which may hold all that is reserved and not allocated.
    return memory.earlier_bytes + (0 if metric == "allocated" else peak - allocated)


def _same(old: int | None, new: int | None, settings: Settings) -> bool:
    if old is None or new is None:
        return old == new
    return abs(new - old) <= min(THRESHOLDS.unchanged * old, settings.margin("memory").of(old) / 2)


def _shared_metric(memory: Memory, baseline: MemoryBaseline, settings: Settings) -> Metric:
    """The test's metric where both sides have it, else allocated bytes."""
    known = memory.peak(settings.metric) is not None and baseline.peak(settings.metric) is not None
    return settings.metric if known else "allocated"


def _garbage_of(measurement: Measurement) -> GarbageBaseline | None:
    memory = measurement.memory
    if memory.collected_bytes <= _LEAST_GARBAGE * (memory.peak_allocated_bytes or 0):
        return None
    live = [sample.live_bytes for sample in measurement.series]
    rises = [after - before for before, after in itertools.pairwise(live) if after > before]
    # The collector may come just before or after a step's garbage, and that of the set-up.
    slack = 2 * round(statistics.median(rises or [0])) + memory.collected_early_bytes
    return GarbageBaseline(memory.collected_bytes, _floor(measurement) + slack)


def _garbage_explains(
    measurement: Measurement, change_bytes: int, old: GarbageBaseline | None, threshold: float
) -> bool:
    """A cycle that the baseline did not have explains no growth."""
    if change_bytes < 0:
        return -change_bytes - measurement.memory.collected_bytes < threshold
    if old is None:
        return False
    unexplained = max(change_bytes - old.collected_bytes, _floor(measurement) - old.floor_bytes)
    return unexplained < threshold


def _floor(measurement: Measurement) -> int:
    """The peak without what has piled up between the steps."""
    live = [sample.live_bytes for sample in measurement.series] or [0]
    return max(1, (measurement.memory.peak_allocated_bytes or 0) - (max(live) - min(live)))
