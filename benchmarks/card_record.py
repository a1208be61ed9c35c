"""Records steps on a real card, in plain torch: peaks, times, and each operator's kernels.

    python benchmarks/card_record.py SET FILE.json.gz [SECONDS]    # about five minutes

SET is a key of card_steps.SETS, or names with commas between them. Needs timm and transformers.
Steps are built and warmed side by side, and timed with the card to themselves.
"""

import bisect
import fcntl
import gzip
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from pathlib import Path

import card_steps
import torch
from torch.utils._python_dispatch import TorchDispatchMode

WARMING_AT_ONCE = 6


def described(value):
    if isinstance(value, torch.Tensor):
        facts = {"shape": value.shape, "stride": value.stride(), "dtype": str(value.dtype)[6:]}
        return facts if value.is_cuda else facts | {"host": True}
    if isinstance(value, list | tuple):
        return [described(each) for each in value]
    if isinstance(value, float):  # Such as a learning rate's correction, which changes no kernel.
        return float(bool(value))
    if isinstance(value, torch.dtype | torch.memory_format | torch.device | torch.layout):
        return str(value)
    return value if value is None or isinstance(value, int | str) else type(value).__name__


class Operators(TorchDispatchMode):
    """Equal calls share a record, and its number labels them in a profile."""

    def __init__(self):
        super().__init__()
        self.records, self.weighs = {}, True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        call = {"name": str(func), "args": described(args)}
        call["kwargs"] = {name: described(value) for name, value in kwargs.items()}
        record = self.records.setdefault(json.dumps(call), call | {"number": len(self.records)})
        if self.weighs and "results" not in record:
            torch.cuda.reset_peak_memory_stats()
            result = func(*args, **kwargs)
            requested = torch.cuda.memory_stats_as_nested_dict()["requested_bytes"]["all"]
            record["scratch_bytes"] = requested["peak"] - requested["current"]
            record["results"] = described(result)
            return result
        with torch.profiler.record_function(f"#{record['number']}"):
            return func(*args, **kwargs)


def events_of(profile):
    """By category. "card" has the kernels and copies, under shorter names."""
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        profile.export_chrome_trace(file.name)
        trace = json.loads(Path(file.name).read_text())["traceEvents"]
    events = defaultdict(list)
    for event in trace:
        events[event.get("cat")].append(event)
    for event in events["kernel"] + events["gpu_memcpy"] + events["gpu_memset"]:
        name = event["name"].removeprefix("void ").replace("(anonymous namespace)::", "")
        events["card"].append(event | {"name": name.replace("at::native::", "")[:100]})
    return events


def kernels_by_call(profile):
    """For each record's number: the microseconds of each call, by kernel."""
    events = events_of(profile)
    calls = sorted((e["ts"], e["name"]) for e in events["user_annotation"] if e["name"][0] == "#")
    launches = events["cuda_runtime"] + events["cuda_driver"]
    launched = {event["args"].get("correlation"): event["ts"] for event in launches}
    spent = [defaultdict(list) for _ in calls]
    for event in events["card"]:
        if (at := launched.get(event["args"].get("correlation"))) is not None:
            call = bisect.bisect(calls, (at, "$")) - 1
            spent[call][event["name"]].append(event["dur"])
    found = defaultdict(list)
    for (_, label), kernels in zip(calls, spent, strict=True):
        found[int(label[1:])].append(kernels)
    return found


def with_kernels(operators, profile):
    calls = kernels_by_call(profile)
    for record in operators.records.values():
        if own := calls.get(record.pop("number")):
            own.sort(key=lambda kernels: sum(map(sum, kernels.values())))
            usual = own[len(own) // 2].items()
            kernels = [(name, len(each), round(sum(each), 1)) for name, each in usual]
            yield record | {"calls": len(own), "kernels": kernels}


@contextmanager
def card(folder, how):
    with Path(folder, "lock").open("a") as lock:
        fcntl.flock(lock, how)
        try:
            yield
        finally:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()


def timed(step):
    began = time.perf_counter()
    step()
    launched = time.perf_counter()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) * 1e3, (launched - began) * 1e3


def record(name, folder, room):
    operators, profiling = Operators(), torch.profiler.profile
    torch.cuda.init()
    with card(folder, fcntl.LOCK_SH), room:
        step = card_steps.build(name)
        step()
        step()
        found = {"allocated_bytes": torch.cuda.max_memory_allocated()}
        with operators:
            step()
        torch.cuda.empty_cache()
    if name.startswith(("image", "language")):  # A profiler leaves launches slower for good.
        with card(folder, fcntl.LOCK_EX):
            wall_ms, host_ms = zip(*[timed(step) for _ in range(4)][1:], strict=True)
        found |= {"wall_ms": statistics.median(wall_ms), "host_ms": statistics.median(host_ms)}
    with card(folder, fcntl.LOCK_SH), profiling():
        torch.ones(1, device="cuda")
    operators.weighs = False
    with card(folder, fcntl.LOCK_EX):
        step()
        with profiling() as profile, operators:
            timed(step)
    return found | {"operators": list(with_kernels(operators, profile))}


def attempt(name, folder, room):
    torch.set_num_threads(1)
    try:
        return name, record(name, folder, room)
    except Exception as error:
        return name, {"error": f"{type(error).__name__}: {error}"[:300]}


def save(steps, output, *libraries):
    versions = {module.__name__: module.__version__ for module in (torch, *libraries)}
    versions |= {"cudnn": torch.backends.cudnn.version()}
    saved = {"card": torch.cuda.get_device_name(), "versions": versions, "steps": steps}
    Path(output).write_bytes(gzip.compress(json.dumps(saved, separators=(",", ":")).encode()))


def main(cases, output, seconds=1800):
    import timm
    import transformers

    names, steps = card_steps.SETS.get(cases) or cases.split(","), {}
    deadline = time.monotonic() + float(seconds)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "timm", "transformers.modeling_utils"])
    with (
        tempfile.TemporaryDirectory() as folder,
        context.Manager() as manager,
        context.Pool(max(1, os.cpu_count() - 4), maxtasksperchild=1) as pool,
    ):
        room = manager.Semaphore(WARMING_AT_ONCE)
        jobs = [pool.apply_async(attempt, (name, folder, room)) for name in names]
        for job in jobs:
            job.wait(max(0, deadline - time.monotonic()))
            steps.update([job.get()] if job.ready() else [])
    save(steps, output, timm, transformers)
    outcomes = Counter(step.get("error", "recorded") for step in steps.values())
    print(f"Of {len(names)} steps: {dict(outcomes)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
