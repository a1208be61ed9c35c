"""One rank under `fake=True`: against real ranks on the virtual GPU, and what it costs at 70 B.

    .venv-cuda/bin/python benchmarks/sharding.py peaks [--ranks 4] [--kernel-us 10]
    python benchmarks/sharding.py cost [--steps N]    # It needs transformers.

The truth is the largest `torch.cuda.max_memory_allocated()` of ranks that run torch's CUDA build
over NCCL, while the plugin measures nothing. With kernels of 10 µs the card waits for the host, and
with 2000 the host runs ahead, as in training at size. Each part takes several minutes.
"""

import argparse
import json
import resource
import shutil
import sys
import tempfile
from pathlib import Path

from harness import ROOT, run_gate, run_pytest
from tabulate import tabulate

MIB = 2**20
TOLERANCE = 0.01
LIMITS = {"seconds": 60, "host, MiB": 2048, "disk, MiB": 10}


def peaks(folder, ranks, kernel_us):
    sys.path.insert(0, str(ROOT / "tests"))
    from virtual_gpu import Machine

    shutil.copy(ROOT / "benchmarks/sharding_suite.py", folder / "test_it.py")
    report = run_gate(folder, folder, "--gpu-budget", "-k", "predicted", RANKS=ranks)
    assert report["status"] == 0, [test["reason"] for test in report["tests"]]
    machine = Machine.create(folder, ranks, kernel_us=kernel_us, spin=False)
    status, _ = run_pytest(folder, "-k", "real", RANKS=ranks, **machine.environment())
    machine.close()
    assert status == 0
    truths = dict(map(json.loads, (folder / "real.jsonl").read_text().splitlines()))
    rows = []
    for test in report["tests"]:
        case, memory = test["nodeid"].partition("[")[2][:-1], test["measurements"][0]["memory"]
        allocated, reserved = map(max, zip(*truths[case], strict=True))
        predicted = memory["peak_allocated_bytes"]
        errors = predicted / allocated - 1, memory["peak_reserved_bytes"] / reserved - 1
        rows.append((case, predicted / MIB, allocated / MIB, *errors))
    headers = (f"{ranks} ranks", "predicted, MiB", "virtual GPU", "error", "error, reserved")
    print(tabulate(rows, headers, "github", floatfmt=("", ".1f", ".1f", "+.2%", "+.1%")))
    return all(abs(row[3]) <= TOLERANCE for row in rows)


def cost(folder, steps):
    shutil.copy(ROOT / "benchmarks/sharding_70b.py", folder / "test_it.py")
    rows = []
    for shard in ("fully_shard", "fully_sharded_data_parallel"):
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        chosen = f"test_it.py::test_it[{shard}]"
        report = run_gate(folder, folder, "--gpu-budget", chosen, STEPS=steps)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        (test,) = report["tests"]
        assert report["status"] == 0, test["reason"]
        (measurement,) = test["measurements"]
        rows.append(
            {
                "70 B on 64 H100s": shard,
                "seconds": report["seconds"],
                "CPU seconds": sum(after[:2]) - sum(before[:2]),
                "host, MiB": test["extra_info"]["host_bytes"] / MIB,
                "disk, MiB": 512 * (after.ru_oublock - before.ru_oublock) / MIB,
                "peak, MiB": measurement["memory"]["peak_allocated_bytes"] / MIB,
                "step, ms": measurement["gpu_step_ms"],
                "collectives, ms": measurement["gpu_time"]["link_s"] * 1e3,
            }
        )
    print(tabulate(rows, "keys", "github", floatfmt=".1f"))
    return all(row[name] < limit for row in rows for name, limit in LIMITS.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("peaks", "cost"))
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--kernel-us", type=int, default=10)
    parser.add_argument("--steps", type=int, default=0, help="default: until the peak levels off")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if options.part == "peaks":
            is_met = peaks(Path(name), options.ranks, options.kernel_us)
        else:
            is_met = cost(Path(name), options.steps)
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
