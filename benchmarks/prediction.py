"""Predicted GPU memory against real figures, and what predicting costs.

    python benchmarks/prediction.py [DATA]    # about five minutes

DATA holds cuda-traces/ and published-peaks/; it is ../shared/data unless given. The cases need
transformers and diffusers.
"""

import gzip
import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from harness import ROOT, run_gate
from tabulate import tabulate

from pytest_gpubudget.devices.predicted import ERROR_RANGE
from pytest_gpubudget.predict.allocator import Allocator, Block
from pytest_gpubudget.predict.tuning import Tuning

MIB = 2**20


def replay(trace):
    """The peaks from the trace's allocations and frees alone, after its recorded start."""
    allocator, live = Allocator(Tuning()), {}
    for segment in trace["start_segments"]:
        live |= restore(allocator, segment)
    mark = allocator.watermark()
    for action, address, size, stream in trace["events"]:
        if action == "alloc":
            live[address] = allocator.allocate(size, stream)
        elif action == "free_completed":
            allocator.free(live.pop(address))
    return mark


def restore(allocator, segment):
    """Gives the allocator a segment that it had before the trace began. Returns its used blocks."""
    pool = allocator._pools[segment["segment_type"] == "small", segment["stream"]]
    rest, blocks = Block(segment["address"], segment["total_size"], pool), []
    allocator.reserved += rest.size
    allocator.allocated += rest.size
    for size, is_used in segment["blocks"]:
        blocks.append((rest, is_used))
        rest = allocator._split(rest, size) if size < rest.size else None
    for block, is_used in blocks:
        if not is_used:
            allocator.free(block)
    return {block.address: block for block, is_used in blocks if is_used}


def traces(data):
    rows = []
    for path in sorted(data.glob("cuda-traces/*.json.gz")):
        trace = json.loads(gzip.decompress(path.read_bytes()))
        reserved, real = replay(trace).reserved, trace["peak_reserved"]
        rows.append((path.name.partition(".")[0], real, reserved, reserved == real))
    print(tabulate(rows, ("trace", "real reserved", "replayed", "exact"), intfmt=","), end="\n\n")
    return bool(rows) and all(row[-1] for row in rows)


def run(suite, selection, *args, **environ):
    report = run_gate(suite, suite, "--gpu-budget", "-k", selection, *args, **environ)
    assert report["status"] == 0, [test["reason"] for test in report["tests"]]
    return {test["nodeid"].partition("[")[2][:-1]: test for test in report["tests"]}


def memory(test):
    return test["measurements"][0]["memory"]


def published(suite, data):
    environ = {"PYTHONPATH": data / "published-peaks", "PYTHONDONTWRITEBYTECODE": 1}
    predicted = run(suite, "test_published", OMP_NUM_THREADS=1, **environ)
    again = run(suite, "test_published", OMP_NUM_THREADS=4, **environ)
    peers = run(suite, "test_peers", **environ)
    rows, errors, in_range = [], [], True
    for name, test in predicted.items():
        for metric, real in test["extra_info"].items():
            peak, prediction = memory(test)[f"peak_{metric}_bytes"], memory(test)["prediction"]
            others = (
                memory(peers[name])["peak_allocated_bytes"],
                peers[name]["extra_info"]["peak"],
            )
            errors.append([figure / real - 1 for figure in (peak, *others)])
            rows.append((name, metric, prediction["gpu"], real, peak, *errors[-1]))
            if prediction["error_range"]:
                in_range &= ERROR_RANGE[0] <= errors[-1][0] <= ERROR_RANGE[1]
    columns = [[abs(error) for error in column] for column in zip(*errors, strict=True)]
    rows += [(f.__name__, *[None] * 4, *map(f, columns)) for f in (statistics.median, max)]
    headers = ("case", "peak", "card", "real", "predicted", "error", "plain CPU", "MemTracker")
    print(tabulate(rows, headers, intfmt=",", floatfmt="+.3%"), end="\n\n")
    is_same = all(memory(again[name]) == memory(test) for name, test in predicted.items())
    print(f"The same to the byte in a second run, with four threads for one: {is_same}")
    print(f"Within the error range that results state: {in_range}\n")
    is_close = statistics.median(columns[0]) <= 0.005 and max(columns[0]) <= 0.1
    return is_close and is_same and in_range


def cost(suite, turns=3):
    """Medians of fresh processes that take turns, as the machine's speed changes."""
    figures = {name: [] for name in ("7b-1", "7b-10", "mlp-200", "mlp-2000")}
    for name in [*figures] * turns:
        test = run(suite, f"test_cost and {name}]", OMP_NUM_THREADS=1)[name]
        seconds, host_bytes = (test["extra_info"][key] for key in ("seconds", "host_bytes"))
        figures[name].append(
            (seconds, host_bytes / MIB, memory(test)["peak_allocated_bytes"] / MIB)
        )
    rows = [(n, *map(statistics.median, zip(*f, strict=True))) for n, f in figures.items()]
    headers = ("model and steps", "seconds", "host MiB beyond imports", "predicted MiB")
    print(tabulate(rows, headers, floatfmt=",.1f"))
    is_linear = all(rows[n + 1][1] <= 10 * rows[n][1] for n in (0, 2))
    return is_linear and rows[0][1] < 30 and rows[1][2] < 1024


def main():
    data = Path(sys.argv[1] if len(sys.argv) > 1 else ROOT.parent / "shared/data").resolve()
    with tempfile.TemporaryDirectory() as folder:
        suite = Path(folder)
        shutil.copy(ROOT / "benchmarks/prediction_suite.py", suite / "test_suite.py")
        results = [traces(data), published(suite, data), cost(suite)]
    sys.exit(0 if all(results) else "A target was missed")


if __name__ == "__main__":
    main()
