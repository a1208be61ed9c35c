"""Records whole steps on a real card, in plain torch: peaks, times, kernels and waits.

    python benchmarks/card_timing.py changes|operators|NAME;NAME… FILE.json.gz [SECONDS]

No dispatch mode looks on, as in card_record.py, so compiled code and CUDA graphs run as they are.
A wave of processes warms up side by side. Then each has card and host to itself.
"""

import gc
import multiprocessing
import os
import statistics
import sys
import time
from collections import Counter, defaultdict

import card_changes
import card_operators
import card_steps
import torch
from card_record import events_of, save, timed

WAVE, WAIT_S = 12, 120


def peaks(step):
    for _ in range(3):
        step()
    memory = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    return dict(zip(("allocated_bytes", "reserved_bytes"), memory, strict=True))


def times(step):
    """Of a step that begins with an idle card, and of one in a loop that does not wait."""
    count = max(2, min(15, round(60 / timed(step)[0])))
    wall_ms, host_ms = zip(*[timed(step) for _ in range(count)], strict=True)
    loop_ms = timed(lambda: [step() for _ in range(count)])[0] / count
    return {
        "wall_ms": round(statistics.median(wall_ms), 4),
        "host_ms": round(statistics.median(host_ms), 4),
        "loop_ms": round(loop_ms, 4),
    }


def profiled(step):
    step()
    torch.cuda.synchronize()
    with torch.profiler.profile() as profile:
        with torch.profiler.record_function("#step"):
            step()
        torch.cuda.synchronize()
    events, spent = events_of(profile), defaultdict(list)
    own = next(event for event in events["user_annotation"] if event["name"] == "#step")
    waits = sum(
        "Synchronize" in event["name"] and own["ts"] <= event["ts"] <= own["ts"] + own["dur"]
        for event in events["cuda_runtime"]
    )
    for event in events["card"]:
        spent[event["name"]].append(event["dur"])
    kernels = [(name, len(each), round(sum(each), 1)) for name, each in spent.items()]
    return {"waits": waits, "operators": [{"calls": 1, "kernels": kernels}]}


def record(names, together, turn, results):
    """A lone step is kept between the readings. Of many, each is built again."""
    os.environ.update(card_changes.environ(names[0]))
    torch.set_num_threads(4)
    found, kept = {name: {} for name in names}, {}

    def read(reading):
        for name in (name for name in names if "error" not in found[name]):
            try:
                if name not in kept:
                    kept.clear()
                    gc.collect(0)
                    torch._C._cuda_clearCublasWorkspaces()
                    if reading is peaks:
                        torch.cuda.empty_cache()
                        torch.cuda.reset_peak_memory_stats()
                    kept[name] = card_steps.build(name)
                    if reading is times:
                        kept[name]()
                found[name] |= reading(kept[name])
            except Exception as error:
                found[name] = {"error": f"{type(error).__name__}: {error}"[:300]}

    torch.cuda.init()
    read(peaks)
    together.wait(WAIT_S)
    with turn:
        read(times)
        results.update(found)  # In case time runs out.
    together.wait(WAIT_S)
    with torch.profiler.profile():  # It is slow to start, and leaves launches slower for good.
        torch.zeros(1, device="cuda")
    together.wait(WAIT_S)
    with turn:
        read(profiled)
        results.update(found)


def waves(cases):
    if cases == "operators":
        sizes, calls = card_operators.SIZES, card_operators.CALLS
        names = [f"operator/{size}/{call}" for size in sizes for call in calls]
        return [[names[first::WAVE] for first in range(WAVE)]]
    names = [f"change/{case}" for case in card_changes.CASES]
    names = names if cases == "changes" else cases.split(";")
    # Those that compile take longest, so they share the last wave. The others mix large and small.
    slow = [[name] for name in names if "compile" in name or "flex" in name]
    rest = [[name] for name in names if [name] not in slow]
    count = -(-len(rest) // WAVE)
    return filter(None, [*(rest[first::count] for first in range(count)), slow])


def main(cases, output, seconds=1800):
    deadline, context = time.monotonic() + float(seconds), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torchvision", "card_steps"])
    with context.Manager() as manager:
        results = manager.dict()
        for wave in waves(cases):
            shared = manager.Barrier(len(wave)), manager.Lock(), results
            workers = [context.Process(target=record, args=(names, *shared)) for names in wave]
            for worker in workers:
                worker.start()
            for worker in workers:
                worker.join(max(0, deadline - time.monotonic()))
                worker.kill()
            print(f"{len(results)} recorded, {deadline - time.monotonic():.0f} s left", flush=True)
            if time.monotonic() > deadline:
                break
        steps = dict(sorted(results.items()))
    save(steps, output)
    print(dict(Counter(step.get("error", "recorded") for step in steps.values())))


if __name__ == "__main__":
    main(*sys.argv[1:])
