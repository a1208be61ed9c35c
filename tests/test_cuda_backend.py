"""The CUDA back end's bookkeeping, against a simulated allocator. test_cuda.py needs a GPU."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from nvml_standin import SELF, Gpu, build, environment

from pytest_gpubudget.measure import cuda
from pytest_gpubudget.measure.meter import Meter
from pytest_gpubudget.measure.tensors import Block, Holding
from pytest_gpubudget.model import GpuStatus
from pytest_gpubudget.settings import Settings
from pytest_gpubudget.verdict import memory

MIB = 2**20
DEVICE = torch.device("cuda", 0)
UUID = "11111111-2222-3333-4444-555555555555"


class Allocator:
    """A segment for each block; a freed one stays reserved until the cache is emptied."""

    def __init__(self, patch):
        self.blocks, self.cached, self.peaks = {}, 0, (0, 0)
        self.workspace, self.pool, self.events = None, (0, 0), []
        for name, function in {
            "init": lambda: None,
            "is_initialized": lambda: True,
            "is_current_stream_capturing": lambda: False,
            "get_allocator_backend": lambda: "native",
            "get_device_properties": lambda device: SimpleNamespace(uuid=UUID),
            "synchronize": lambda device: self.events.append("sync"),
            "empty_cache": lambda: setattr(self, "cached", 0),
            "memory_snapshot": self.snapshot,
            "memory_stats_as_nested_dict": self.stats,
        }.items():
            patch.setattr(torch.cuda, name, function)
        patch.setattr(torch._C, "_cuda_resetPeakMemoryStats", self.reset, raising=False)
        patch.setattr(torch._C, "_cuda_clearCublasWorkspaces", self.clear, raising=False)

    def current(self):
        return sum(self.blocks.values()), sum(self.blocks.values()) + self.cached

    def allocate(self, mib):
        address = max(self.blocks, default=0) + 1
        self.blocks[address] = mib * MIB
        self.peaks = tuple(map(max, self.peaks, self.current()))
        return Block(SimpleNamespace(data_ptr=lambda: address), mib * MIB - 100, DEVICE)

    def free(self, block):
        self.cached += self.blocks.pop(block.owner.data_ptr())

    def multiply(self):
        self.workspace = self.workspace or self.allocate(8)

    def clear(self):
        if self.workspace:
            self.free(self.workspace)
        self.workspace = None

    def reset(self, device):
        self.peaks = self.current()

    def stats(self, device):
        return {
            name: {"all": {"current": current, "peak": peak}}
            for name, current, peak in zip(
                ("allocated_bytes", "reserved_bytes"), self.current(), self.peaks, strict=True
            )
        }

    def snapshot(self):
        return [
            {"device": 0, "total_size": size, "segment_pool_id": self.pool}
            | {"blocks": [{"address": address, "size": size}]}
            for address, size in self.blocks.items()
        ]


@pytest.fixture
def gpu(monkeypatch):
    status = GpuStatus(unavailable={"process_bytes": "hidden by the container"})
    monkeypatch.setattr(cuda, "_card", lambda uuid: SimpleNamespace(status=lambda family: status))
    return Allocator(monkeypatch)


def measure(body, holdings=()):
    meter = Meter(cuda.CudaBackend(DEVICE), holdings=lambda: holdings)
    with meter.whole_test():
        body()
    return meter.measurements[0]


def peaks(body, holdings=()):
    found = measure(body, holdings).memory
    return found.peak_allocated_bytes / MIB, found.peak_reserved_bytes / MIB


def test_a_leak_is_found_from_the_allocators_figures_alone(gpu):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    found = measure(lambda: [(gpu.allocate(2), optimizer.step()) for _ in range(12)])
    assert (found.leak.where, found.leak.bytes_per_step) == ("device", 2 * MIB)
    assert found.composition is found.profile is found.memory.fragmentation is None


def test_fixtures_count_and_what_other_tests_left_does_not(gpu):
    gpu.free(gpu.allocate(500))
    gpu.allocate(100)
    model = gpu.allocate(30)
    holdings = [Holding("model", [model], []), Holding("trainer", [model], [])]
    assert peaks(lambda: (gpu.free(gpu.allocate(20)), gpu.allocate(10)), holdings) == (50, 60)


def test_the_peak_survives_a_reset(gpu):
    def body():
        gpu.free(gpu.allocate(64))
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(0)
        assert gpu.peaks == (0, 0)
        gpu.allocate(1)

    assert peaks(body) == (64, 64)
    assert torch._C._cuda_resetPeakMemoryStats == gpu.reset


def test_every_test_pays_for_the_cublas_workspace(gpu):
    assert [peaks(gpu.multiply) for _ in range(2)] == [(8, 8), (8, 8)]


def test_workspaces_are_left_alone_under_a_live_graph(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", type("Graph", (), {}))
    _graph, gpu.pool = torch.cuda.CUDAGraph(), (1, 0)
    gpu.multiply()
    check = memory.check_budget(measure(lambda: gpu.allocate(1)), Settings(budget_bytes=2 * MIB))
    assert gpu.workspace is not None
    assert check.verdict == "inconclusive" and "CUDA graph" in check.message


@pytest.mark.parametrize(("own", "verdict"), [(8, "inconclusive"), (12, "fail")])
def test_what_an_earlier_test_added_cannot_fail_this_one(gpu, own, verdict):
    measured = measure(lambda: gpu.allocate(own), [Holding("model", [], [gpu.allocate(5)])])
    assert memory.check_budget(measured, Settings(budget_bytes=10 * MIB)).verdict == verdict


def test_a_step_lies_between_two_synchronisations(gpu):
    measure(lambda: gpu.events.append("step"))
    assert gpu.events[-3:] == ["sync", "step", "sync"]


def test_a_test_that_used_no_gpu_has_no_figure(gpu):
    gpu.allocate(100)
    found = measure(lambda: None).memory
    assert found.peak_allocated_bytes is None
    assert found.unavailable["allocated"] == "no tensor was seen on cuda:0"


PROCESS_METRIC = """
import json, os, pytest, test_cuda_backend as it
from nvml_standin import NOT_AVAILABLE, SELF, Gpu, scenario
gpu = it.Allocator(pytest.MonkeyPatch())
for processes in ({SELF: 440 * it.MIB}, {SELF: NOT_AVAILABLE}, {1: it.MIB}):
    os.environ.update(scenario(Gpu("GPU-" + it.UUID, processes=processes)))
    def body():
        gpu.free(gpu.allocate(100))
        it.torch.cuda.empty_cache()
        gpu.allocate(40)
    check = it.memory.check_budget(it.measure(body), it.Settings(450 * it.MIB, metric="process"))
    print(json.dumps([check.verdict, check.message]))
"""


def test_the_process_metric_through_the_real_binding(tmp_path):
    environ = os.environ | environment(build(tmp_path), Gpu(f"GPU-{UUID}", processes={SELF: 1}))
    command = [sys.executable, "-c", PROCESS_METRIC]
    output = subprocess.check_output(command, env=environ, cwd=os.path.dirname(__file__))
    visible, wsl, container = map(json.loads, output.splitlines())
    assert visible[0] == "fail" and "500.0 MiB > 450.0 MiB" in visible[1]
    assert wsl[0] == "inconclusive" and "cannot be checked" in wsl[1] and "WSL" in wsl[1]
    assert container[0] == "inconclusive" and "container" in container[1]


def test_one_process_on_two_cards_reports_each_and_is_held_to_the_worst(gpu, monkeypatch):
    cards = [gpu, Allocator(monkeypatch), Allocator(monkeypatch)]
    synchronised = set()
    for name, function in {
        "device_count": lambda: 3,
        "memory_stats_as_nested_dict": lambda device: cards[device.index].stats(device),
        "reset_peak_memory_stats": lambda device: cards[device.index].reset(device),
        "synchronize": lambda device: synchronised.add(device.index),
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    cards[1].allocate(500)
    found = measure(lambda: (cards[0].allocate(10), cards[1].free(cards[1].allocate(30))))
    sizes = {name: each.peak_allocated_bytes / MIB for name, each in found.memory.devices.items()}
    assert sizes == {"cuda:0": 10, "cuda:1": 30}
    assert synchronised == {0, 1}  # Waiting for the third would create a context on it.
    check = memory.check_budget(found, Settings(budget_bytes=20 * MIB))
    assert check.verdict == "fail" and "30.0 MiB > 20.0 MiB" in check.message
    assert "on cuda:1" in check.message
