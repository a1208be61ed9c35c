"""What the campaign ran on. Both functions start CUDA, so they are jobs."""

from collections.abc import Callable
from dataclasses import asdict

import pynvml
import torch

from pytest_gpubudget.cli.selfcheck.checks import card_of
from pytest_gpubudget.cli.selfcheck.runner import Record
from pytest_gpubudget.devices import environment
from pytest_gpubudget.profiler.profiler import Profiler


def describe(device: torch.device) -> Record:
    described = environment.describe(device) | {"card": asdict(card_of(device))}
    described |= dict.fromkeys(("cudnn", "driver", "is_exclusive", "power_limit_w"))
    if device.type != "cuda":
        return described | {"unavailable": "there is no card"}
    torch.zeros(1, device=device)
    uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}"

    def handle() -> object:
        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetHandleByUUID(uuid)

    def driver() -> object:
        pynvml.nvmlInit()
        return pynvml.nvmlSystemGetDriverVersion()

    queries: dict[str, Callable[[], object]] = {
        "cudnn": torch.backends.cudnn.version,
        "driver": driver,
        "is_exclusive": lambda: pynvml.nvmlDeviceGetComputeMode(handle()) != 0,
        "power_limit_w": lambda: pynvml.nvmlDeviceGetEnforcedPowerLimit(handle()) / 1000,
    }
    for name, read in queries.items():
        try:
            described[name] = read()
        except Exception as error:
            described["unavailable"] = f"{name}: {error}"
    return described | {"allocator_backend": torch.cuda.get_allocator_backend()}


def context(device: torch.device) -> Record:
    """Memory outside torch's allocator, as libraries load. `card_bytes` counts every process."""
    torch.cuda.set_device(device)
    x = torch.ones(8, 8, 64, 64, device=device, requires_grad=True)
    stages = {
        "first kernel": lambda: x + 1,
        "cuBLAS": lambda: (x @ x).sum().backward(),
        "cuDNN": lambda: torch.conv2d(x, x[:, :, :3, :3]).sum().backward(),
    }
    found: Record = {}
    for name, stage in stages.items():
        try:
            gpu = Profiler(device)(stage, steps=1, warmup=0).gpu
        except RuntimeError as error:
            found[name] = {"error": str(error)}
            break
        assert gpu is not None
        (free, total), reserved = torch.cuda.mem_get_info(), torch.cuda.memory_reserved()
        found[name] = {
            "card_bytes": total - free - reserved,
            "process_bytes": gpu.process_bytes and gpu.process_bytes - reserved,
            "unavailable": gpu.unavailable,
        }
    return found
