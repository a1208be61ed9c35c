"""Describing a virtual machine, running processes on it, and changing it while they run."""

from __future__ import annotations

import ctypes
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any
from uuid import uuid4

import psutil

from . import state
from .compiling import CUDA_LIBRARY, PACKAGE, cuda_library, nvml_library

MIB = 2**20
VARIABLE = "VIRTUAL_GPU"
#: As a PID: whichever process is asking.
SELF = -1
#: As a size: what the driver writes when it does not know.
NOT_AVAILABLE = 2**64 - 1

#: The knobs that are not a card's.
_MACHINE_KNOBS = ("pid_offset", "driver_too_old", "spin", "errors")


@dataclass(frozen=True)
class Gpu:
    """A card, or one of its MIG slices. By default an idle H100."""

    #: As NVML spells it, with "GPU-" or "MIG-".
    uuid: str = field(default_factory=lambda: f"GPU-{uuid4()}")
    name: str = "NVIDIA H100 80GB HBM3"
    capability: tuple[int, int] = (9, 0)
    multiprocessors: int = 132
    total_bytes: int = 81008 * MIB
    #: In use besides what the live contexts hold.
    used_bytes: int = 0
    context_bytes: int = 520 * MIB
    #: How long a kernel takes at the maximum clock.
    kernel_us: int = 10
    #: How long a collective takes, besides the time for its bytes.
    collective_us: int = 100
    sm_clock_mhz: int = 1980
    max_sm_clock_mhz: int = 1980
    memory_clock_mhz: int = 2619
    #: NVML's clock event reasons. They slow nothing by themselves; `sm_clock_mhz` does.
    throttle_bits: int = 0
    #: Exclusive-process compute mode.
    exclusive: bool = False
    #: This torch was not compiled for the card.
    no_kernel_image: bool = False

    # The rest is seen only by NVML.
    #: Added to what the live contexts cause.
    utilization_percent: int = 0
    #: Bytes by PID, listed before the live contexts.
    processes: Mapping[int, int] = field(default_factory=dict)
    #: NVML's error code by the call's name in nvml.c; "*" is every call on this device.
    errors: Mapping[str, int] = field(default_factory=dict)
    #: A card with slices is in MIG mode.
    slices: Sequence[Gpu] = ()
    #: A second name that finds the device.
    alias: str = ""


@dataclass(frozen=True)
class Context:
    pid: int
    #: All that it holds on the card, its own size included.
    used_bytes: int
    #: How many it has launched.
    kernels: int


class Machine:
    """Cards are numbered as NVML numbers them, whatever CUDA_VISIBLE_DEVICES says."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._state = state.attach(path)
        self._neighbours: list[subprocess.Popen[str]] = []

    @classmethod
    def create(cls, directory: Path, cards: int | Sequence[Gpu] = 1, **knobs: Any) -> Machine:
        """A new machine, in a folder of its own under `directory`. `knobs` are as for `set`."""
        path = Path(tempfile.mkdtemp(prefix="virtual-gpu-", dir=directory)).resolve() / "state"
        state.create(path)
        machine = cls(path)
        whole = [Gpu() for _ in range(cards)] if isinstance(cards, int) else cards
        devices = [(gpu, -1) for gpu in whole]
        devices += [(part, number) for number, gpu in enumerate(whole) for part in gpu.slices]
        machine._state.card_count = len(devices)
        for number, (gpu, parent) in enumerate(devices):
            machine._state.cards[number].parent = parent
            machine.set(number, **{name: getattr(gpu, name) for name in _CARD_KNOBS})
        machine.set(**{"spin": True, **knobs})
        return machine

    def set(self, card: int | None = None, **knobs: Any) -> None:
        """Change fields of `Gpu` on one card or on all, or the machine's own knobs. Those are:

        pid_offset      added to the PIDs that NVML lists, as a container sees the host's
        driver_too_old  the CUDA runtime refuses the driver, while NVML works
        spin            a wait for the card burns CPU time, as CUDA's does by default
        errors          as for a card, but for all of NVML, "Init" and "Shutdown" included
        """
        cards = self._cards() if card is None else [self._cards()[card]]
        for name, value in knobs.items():
            if name in _MACHINE_KNOBS and card is None:
                _write(self._state, name, value)
            elif name in _CARD_KNOBS:
                for each in cards:
                    _write(each, name, value)
            else:
                raise TypeError(f"{name!r} is not a knob{'' if card is None else ' of a card'}")

    def environment(self, *, cuda: bool = True, driver: int = 580) -> dict[str, str]:
        """The variables to add for a new process to run on this machine.

        Without `cuda` it gets NVML alone, which needs no CUDA build of torch. `driver` is NVML's
        release: those before 535 lack the "event reasons" call, those before 510 the newest
        process list, and those before 470 MIG and any process list. 535 writes longer entries.
        """
        libraries = [nvml_library(driver), *([cuda_library()] if cuda else [])]
        importable = self.path.with_name("python")
        if not importable.exists():
            importable.mkdir()
            (importable / PACKAGE.name).symlink_to(PACKAGE)
        variables = {
            VARIABLE: str(self.path),
            **_prepended("LD_LIBRARY_PATH", *(library.parent for library in libraries)),
            **_prepended("PYTHONPATH", importable),
        }
        return variables | (_prepended("LD_PRELOAD", cuda_library()) if cuda else {})

    @property
    def uuids(self) -> list[str]:
        return [card.uuid.decode() for card in self._cards()]

    def contexts(self, card: int = 0) -> list[Context]:
        """Those that are alive now."""
        return [
            Context(tenant.pid, tenant.bytes, tenant.kernels)
            for tenant in self._state.tenants
            if tenant.pid and tenant.card == card and _is_alive(tenant.pid)
        ]

    def most_contexts(self, card: int = 0) -> int:
        """The most that have been alive at once, those of neighbours included."""
        return self._cards()[card].most_contexts

    def forget_most_contexts(self) -> None:
        for number, card in enumerate(self._cards()):
            card.most_contexts = len(self.contexts(number))

    def neighbour(
        self, mib: int = 0, *, busy: bool = False, card: int = 0
    ) -> subprocess.Popen[str]:
        """Start a process that holds a context and `mib` more, and perhaps keeps the card busy.

        It lasts until `close`, until it is killed, or until this process ends.
        """
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", PACKAGE / "neighbour.py", str(mib * MIB), str(int(busy))],
            env=os.environ | self.environment() | {"CUDA_VISIBLE_DEVICES": str(card)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._neighbours.append(process)
        if (answer := process.stdout.readline().strip()) != "ready":
            raise RuntimeError(f"the neighbour did not start: {answer}")
        return process

    def close(self) -> None:
        """Stop the neighbours. The machine can still be used."""
        while self._neighbours:
            with self._neighbours.pop() as process:
                process.kill()

    def __enter__(self) -> Machine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _cards(self) -> list[state.Card]:
        return self._state.cards[: self._state.card_count]


_CARD_KNOBS = tuple(each.name for each in fields(Gpu) if each.name != "slices")


def current() -> Machine:
    """The machine that this process runs on."""
    return Machine(Path(os.environ[VARIABLE]))


def device_assert() -> None:
    """Launch a kernel whose assertion fails. From its end on, this process's CUDA calls fail."""
    ctypes.CDLL(CUDA_LIBRARY).virtual_gpu_device_assert()


def _write(target: ctypes.Structure, name: str, value: Any) -> None:
    if name == "capability":
        target.major, target.minor = value
    elif name == "processes":
        target.processes = type(target.processes)(*value.items())
    elif name == "errors":
        target.errors = type(target.errors)(*((call.encode(), n) for call, n in value.items()))
    else:
        setattr(target, name, value.encode() if isinstance(value, str) else value)


def _prepended(variable: str, *paths: Path) -> dict[str, str]:
    parts = [*map(str, paths), *os.environ.get(variable, "").split(os.pathsep)]
    return {variable: os.pathsep.join(dict.fromkeys(filter(None, parts)))}


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
