"""The timing gate on two gloo ranks, and the bytes they send against the kernel's own count.

python benchmarks/ranks.py    # about 16 minutes, on Linux
"""

import argparse
import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path

from harness import checks_of, run_gate

TESTS = """
import os, time, psutil, pytest, torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

def build(kind, rank, world_size):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512))
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        fully_shard(model, mesh=init_device_mesh("cpu", (world_size,)))
    optimizer, batch = torch.optim.Adam(model.parameters(), lr=1e-6), torch.randn(256, 512)
    pause_s = float(os.environ.get("PAUSE_MS", 0)) / 1e3 * rank

    def step():
        if pause_s:
            time.sleep(pause_s)
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step

kinds = pytest.mark.parametrize("kind", ["ddp", "fsdp"])

@kinds
@pytest.mark.gpu_budget(gpu=None, work=None, growth=None)
def test_time(profiler, kind):
    profiler.spawn(lambda rank, world_size: build(kind, rank, world_size))

@kinds
@pytest.mark.gpu_budget(gpu=None, rerun=False)
def test_bytes(profiler, kind):
    def train(rank, world_size, profiler):
        step = build(kind, rank, world_size)
        step(), step(), dist.barrier()
        before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        for _ in profiler.steps(range(50)):
            step()
        dist.barrier()
        return (psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before) / 50

    result = profiler.spawn(train)
    profiler.extra_info["ratio"] = result.distributed.bytes_sent / result.returned[0]
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        (suite := Path(folder)).joinpath("test_it.py").write_text(TESTS)
        for test in run_gate(suite, suite, "--gpu-budget", "-k", "bytes")["tests"]:
            print(f"{test['nodeid']}: reported ÷ loopback bytes {test['extra_info']['ratio']:.3f}")
        verdicts = {"unchanged": Counter(), "slowed": Counter()}
        for _ in range(rounds):
            shutil.rmtree(suite / "baselines", ignore_errors=True)
            recorded = run_gate(suite, suite, "--update-baselines", "-k", "time")
            step_ms = max(test["measurements"][0]["step_ms"] for test in recorded["tests"])
            for case in (*["unchanged"] * 4, "slowed"):
                pause_ms = step_ms / 2 if case == "slowed" else 0
                report = run_gate(suite, suite, "--gpu-budget", "-k", "time", PAUSE_MS=pause_ms)
                for check in checks_of(report, "time"):
                    verdicts[case][check["verdict"]] += 1
                    print(f"{case}, {check['nodeid']}: {check['message'].splitlines()[0]}")
        for case, counts in verdicts.items():
            print(case, dict(counts))


if __name__ == "__main__":
    main()
