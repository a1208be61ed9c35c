"""Times of kernels and steps: in a plain loop, by torch's profiler, and by the plugin."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import torch

from pytest_gpubudget.cli.selfcheck.peaks import compiler_cache
from pytest_gpubudget.cli.selfcheck.runner import Job, Record, Runner, why_missing
from pytest_gpubudget.cli.selfcheck.workloads import Step
from pytest_gpubudget.cli.selfcheck.workloads.kernels import KERNELS
from pytest_gpubudget.cli.selfcheck.workloads.loops import LOOPS
from pytest_gpubudget.cli.selfcheck.workloads.trainings import TRAININGS
from pytest_gpubudget.measure.collectives import covered
from pytest_gpubudget.profiler.profiler import Profiler

Builder = Callable[[torch.device], Step]
STEPS: dict[str, Builder] = {**LOOPS, **TRAININGS}
#: How far the plugin's step may be from the plain loop's, where the card sets the pace.
TOLERANCE = 0.15
_BLOCK_S = 0.025
_BLOCKS = 5


def of_kernels(runner: Runner, device: torch.device, _: Record, names: Sequence[str]) -> Record:
    records: Record = {
        name: KERNELS[name].describe() | {"plain": {}, "profiled": {}} for name in names
    }
    _take(runner, device, records, {"plain": _plain}, {"profiled": _profiled})
    return records


def of_steps(runner: Runner, device: torch.device, _: Record, names: Sequence[str]) -> Record:
    records: Record = {name: {"plain": {}, "plugin": {}, "profiled": {}} for name in names}
    _take(runner, device, records, {"plain": _plain, "plugin": _by_plugin}, {"profiled": _profiled})
    return {name: record | judge(name, record) for name, record in records.items()}


def judge(name: str, record: Record) -> Record:
    """The host's own speed varies too much for a verdict on a step that it holds up."""
    plain, plugin = record["plain"], record["plugin"]
    if why_missing(plain):
        return {"verdict": "error" if "error" in plain else "not run", "plugin_error": None}
    if why_missing(plugin):
        return {"verdict": "fail" if "error" in plugin else "not run", "plugin_error": None}
    error = plugin["step_ms"] / plain["wall_ms"] - 1
    is_steady = max(plain["blocks_ms"]) < (1 + TOLERANCE) * min(plain["blocks_ms"])
    waits_for_card = plain["wall_ms"] > max(1, 2 * plain["host_ms"]) and plain["waiting"] > 0.1
    if not (is_steady and (waits_for_card or name == "overlapped")):
        return {"verdict": "shown", "plugin_error": error}
    return {"verdict": "pass" if abs(error) <= TOLERANCE else "fail", "plugin_error": error}


def block_ms(step: Step, device: torch.device, calls: int) -> float:
    """A call's share of a loop that waits for the card only at its end."""
    return _block(step, device, calls)[0]


def _block(step: Step, device: torch.device, calls: int) -> tuple[float, float]:
    """Milliseconds a call, and the share of them that the last wait took."""
    _synchronize(device)
    began = time.perf_counter()
    for _ in range(calls):
        step()
    launched = time.perf_counter()
    _synchronize(device)
    ended = time.perf_counter()
    return (ended - began) * 1e3 / calls, (ended - launched) / (ended - began)


def warmed(build: Builder, device: torch.device) -> Step:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    step = build(device)
    block_ms(step, device, 3)
    return step


def _take(
    runner: Runner,
    device: torch.device,
    records: Record,
    *passes: dict[str, Callable[[Step, torch.device], Record]],
) -> None:
    """Each pass has a process of its own, as torch's profiler leaves launches slower for good."""
    for sides in passes:
        jobs = [
            Job(
                record[side],
                partial(_time, timer, name, device),
                100 if name.startswith("compiled") else 30,
                compiler_cache(runner, name),
            )
            for name, record in records.items()
            for side, timer in sides.items()
        ]
        runner.in_turn(jobs)


def _time(timer: Callable[[Step, torch.device], Record], name: str, device: torch.device) -> Record:
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return timer(warmed(KERNELS.get(name) or STEPS[name], device), device)


def _plain(step: Step, device: torch.device) -> Record:
    calls = max(2, round(_BLOCK_S * 1e3 / block_ms(step, device, 2)))
    if 2 < calls < 25:  # A block's first launch and last wait overlap with nothing.
        calls *= 3
    blocks_ms, waits = zip(*(_block(step, device, calls) for _ in range(_BLOCKS)), strict=True)
    launches_ms = []
    for _ in range(_BLOCKS):
        began = time.perf_counter()
        step()
        launches_ms.append((time.perf_counter() - began) * 1e3)
        _synchronize(device)
    return {
        "wall_ms": statistics.median(blocks_ms),
        "host_ms": statistics.median(launches_ms),
        "waiting": min(waits),
        "blocks_ms": blocks_ms,
        "calls_a_block": calls,
    }


def _by_plugin(step: Step, device: torch.device) -> Record:
    result = Profiler(device)(step)
    if result.step_ms is None:
        raise ValueError("the plugin gave no step time")
    status = {key: getattr(result.gpu, key, None) for key in ("sm_clock_mhz", "throttling")}
    return {"step_ms": result.step_ms} | status


def _profiled(step: Step, device: torch.device, calls: int = 3) -> Record:
    if device.type != "cuda":
        return {"busy_ms": None, "unavailable": "there is no card"}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        block_ms(step, device, calls)
    kernels = [
        event
        for event in profile.events() or ()
        if event.device_type.name == "CUDA" and not getattr(event, "is_user_annotation", False)
    ]
    if not kernels:
        return {"busy_ms": None, "unavailable": "torch's profiler saw no kernel"}
    by_name: Counter[str] = Counter()
    for event in kernels:
        name = event.name.removeprefix("void ").replace("at::native::", "")
        by_name[name.replace("(anonymous namespace)::", "")[:80]] += event.time_range.elapsed_us()
    busy_us = covered([(event.time_range.start, event.time_range.end) for event in kernels])
    return {
        "busy_ms": busy_us / 1e3 / calls,
        "kernels": len(kernels) / calls,
        "longest_ms": {name: us / 1e3 / calls for name, us in by_name.most_common(5)},
    }


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
