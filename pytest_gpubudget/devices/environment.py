"""Where the figures were taken, and which baselines therefore apply."""

import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch

from pytest_gpubudget import __version__
from pytest_gpubudget.model.baseline import KINDS
from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.predict.device import presence

_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "CUBLAS_WORKSPACE_CONFIG")


def describe(device: torch.device, predicted: Card | None = None, ranks: int = 1) -> dict[str, Any]:
    """The report's `environment`. The keys hold no host name, frequency or torch version."""
    described = _describe(device, predicted)
    if ranks > 1:  # The same test has other figures with another number of them.
        described |= {
            f"{kind}_key": f"{described[f'{kind}_key'][:88]}-{ranks}-ranks" for kind in KINDS
        }
    return described | {"ranks": ranks}


def _describe(device: torch.device, predicted: Card | None) -> dict[str, Any]:
    cpu, cores = _cpu_model(), usable_cores()
    hardware = f"{platform.system()} {cpu} {cores} cores"
    card = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    if presence.is_shown():  # It costs time in every step.
        hardware += " redirected"
    described = {
        "device": str(device),
        "source": "measured" if card else "cpu",
        "gpu": card.name if card else None,
        "gpu_memory_bytes": card.total_memory if card else None,
        "cpu": cpu,
        "cores": cores,
        "host_memory_bytes": psutil.virtual_memory().total,
        "memory_key": _slug(card.name) if card else "cpu",
        "time_key": _slug(f"{card.name} {hardware}" if card else hardware),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "python": platform.python_version(),
        "gpubudget": __version__,
        "allocator": {
            name: os.environ[name] for name in _ALLOCATOR_VARIABLES if name in os.environ
        },
    }
    if card or predicted is None:
        return described
    return described | {
        "source": "predicted",
        "gpu": predicted.name,
        "gpu_memory_bytes": predicted.memory_bytes,
        "memory_key": _slug(f"predicted {predicted.name}"),
    }


@cache
def _cpu_model() -> str:
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        facts = dict(re.findall(r"^(.+?)\s*: (.*)$", lines, re.MULTILINE))
        # Virtual machines give several generations the same name, so the numbers are needed.
        numbers = [facts[key] for key in ("cpu family", "model", "CPU part") if key in facts]
        name = facts.get("model name", platform.machine()).partition("@")[0].strip()
        return f"{name} ({'/'.join(numbers)})" if numbers else name
    if sys.platform == "darwin":
        with suppress(OSError, subprocess.CalledProcessError):
            command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(command, text=True).strip()
    return platform.processor() or platform.machine()


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _slug(text: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", re.sub(r"\((r|tm)\)", "", text.lower())))[:100]
