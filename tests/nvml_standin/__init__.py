"""Builds a stand-in libnvidia-ml.so.1, so that the real pynvml can run without a GPU.

    library = build(tmp_path)
    gpu = Gpu("GPU-" + uuid, processes={SELF: 500 * MIB})
    subprocess.run([...], env={**os.environ, **environment(library, gpu)})

The loader reads LD_LIBRARY_PATH when a process starts, hence the subprocess. The scenario is
read at every call, so that process may change it: `os.environ.update(scenario(...))`.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pytest

MIB = 2**20
LIBRARY_NAME = "libnvidia-ml.so.1"
#: As a PID: whichever process is asking.
SELF = -1
#: As a size: what the driver writes when it does not know.
NOT_AVAILABLE = 2**64 - 1


@dataclass(frozen=True)
class Gpu:
    """A card, or one of its MIG slices."""

    #: As NVML spells it, with "GPU-" or "MIG-".
    uuid: str
    total_bytes: int = 16384 * MIB
    used_bytes: int = 1024 * MIB
    utilization_percent: int = 50
    sm_clock_mhz: int = 1400
    memory_clock_mhz: int = 5000
    throttle_bits: int = 0
    #: Bytes by PID.
    processes: Mapping[int, int] = field(default_factory=dict)
    #: NVML's error code by the call's name in nvml.c; "*" is every call on this device.
    errors: Mapping[str, int] = field(default_factory=dict)
    #: A card with slices is in MIG mode.
    slices: Sequence[Gpu] = ()
    #: A second name that finds the device.
    alias: str = "-"


def build(directory: Path, driver: int = 570) -> Path:
    """Compile the library into `directory` and return that. Skips the test if it cannot.

    Drivers before 535 lack the "event reasons" call, those before 510 the newest process
    list, and those before 470 MIG and any process list. 535 writes longer process entries.
    """
    if sys.platform != "linux":
        pytest.skip("the stand-in for libnvidia-ml works only on Linux")
    if shutil.which("cc") is None:
        pytest.skip("the stand-in for libnvidia-ml needs a C compiler (cc)")
    directory.mkdir(parents=True, exist_ok=True)
    source = Path(__file__).with_name("nvml.c")
    flags = ["-shared", "-fPIC", "-Wall", "-Wextra", f"-DDRIVER={driver}"]
    subprocess.run(["cc", *flags, "-o", directory / LIBRARY_NAME, source], check=True)
    return directory


def scenario(*cards: Gpu, errors: Mapping[str, int] | None = None) -> dict[str, str]:
    """The variable that describes a machine. `errors` apply everywhere, "Init" included."""
    devices = [(card, -1) for card in cards]
    devices += [(part, number) for number, card in enumerate(cards) for part in card.slices]
    lines = [f"fail -1 {call} {code}" for call, code in (errors or {}).items()]
    for number, (gpu, parent) in enumerate(devices):
        lines.append(
            f"device {gpu.uuid} {gpu.alias} {parent} {int(bool(gpu.slices))} "
            f"{gpu.total_bytes} {gpu.used_bytes} {gpu.utilization_percent} "
            f"{gpu.sm_clock_mhz} {gpu.memory_clock_mhz} {gpu.throttle_bits}"
        )
        lines += [f"process {number} {pid} {size}" for pid, size in gpu.processes.items()]
        lines += [f"fail {number} {call} {code}" for call, code in gpu.errors.items()]
    return {"NVML_STANDIN": "\n".join(lines)}


def environment(
    library: Path, *cards: Gpu, errors: Mapping[str, int] | None = None
) -> dict[str, str]:
    """The variables to add for a new process to see these cards."""
    search = filter(None, [str(library), os.environ.get("LD_LIBRARY_PATH")])
    return {"LD_LIBRARY_PATH": os.pathsep.join(search), **scenario(*cards, errors=errors)}
