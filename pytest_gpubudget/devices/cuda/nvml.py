"""What the driver says about one card, through NVML.

A `Driver` never raises: a figure that the driver hides is None, with a reason for the user.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import fields
from statistics import fmean
from typing import Any, TypeAlias, TypeVar

import pynvml

from pytest_gpubudget.model.measurement import GpuStatus

_Handle: TypeAlias = Any
T = TypeVar("T")

_FIGURES = tuple(f.name for f in fields(GpuStatus) if f.name != "unavailable")
_NOT_AVAILABLE = 2**64 - 1

#: An idle card, clocks that someone set on purpose, the floor that a display needs, and the
#: board's and the chip's standing limits are not throttling.
_HARMLESS_BITS = 0x1 | 0x2 | 0x100 | 0x200 | 0x400
THROTTLING = {
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x10: "sync boost",
    0x20: "software thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}

_REASONS = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: (
        "NVIDIA's management library (libnvidia-ml) could not be loaded; "
        "a container needs 'utility' in NVIDIA_DRIVER_CAPABILITIES"
    ),
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "the NVIDIA driver and its management library have different versions; "
        "after a driver update, a reboot usually fixes this"
    ),
    pynvml.NVML_ERROR_NOT_SUPPORTED: "this GPU or its driver does not report it",
    pynvml.NVML_ERROR_NO_PERMISSION: "the driver does not give this user permission to read it",
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND: "the NVIDIA driver is too old to report it",
    pynvml.NVML_ERROR_GPU_IS_LOST: "the driver has lost contact with the GPU; check nvidia-smi",
}
_NOT_LISTED = (
    "the driver does not list this process on the GPU: a container may be hiding its "
    "process ID (try --pid=host), or it has not used the GPU yet"
)
_NO_PROCESS_MEMORY = (
    "the driver does not report memory per process, "
    "as is usual under WSL, on Windows and in some containers"
)


class _Unavailable(Exception):
    """A figure cannot be had. The message is for the user."""


class Driver:
    """The card, or the MIG slice of a card, that CUDA knows by this UUID.

    NVML's indices are not CUDA's, so the UUID is the only thing that identifies the card.
    """

    def __init__(self, uuid: str) -> None:
        self.uuid = uuid
        self._handle: _Handle = None
        self._why_no_handle = ""
        try:
            pynvml.nvmlInit()
            self._handle = _find(uuid)
        except Exception as error:
            self._why_no_handle = explain(error)

    def status(self, family: Collection[int] = ()) -> GpuStatus:
        """Read the card now.

        `family` holds the PIDs, besides this process's, that are not "other processes".
        The figures per process need this process to have a CUDA context on the card.
        On a MIG slice, memory and processes are the slice's and clocks are the card's.
        """
        if self._handle is None:
            return GpuStatus(unavailable=dict.fromkeys(_FIGURES, self._why_no_handle))

        figures: dict[str, Any] = {}
        unavailable: dict[str, str] = {}

        def read(names: Collection[str], query: Callable[..., Any], *args: Any) -> Any:
            try:
                return query(*args)
            except Exception as error:
                unavailable.update(dict.fromkeys(names, explain(error)))
                return None

        def figure(name: str, query: Callable[..., Any], *args: Any) -> None:
            figures[name] = read([name], query, *args)

        of_card = ("sm_clock_mhz", "memory_clock_mhz", "throttling")
        card = read(of_card, _whole_card, self._handle)
        if card is not None:
            figure("sm_clock_mhz", _clock_mhz, card, pynvml.NVML_CLOCK_SM)
            figure("memory_clock_mhz", _clock_mhz, card, pynvml.NVML_CLOCK_MEM)
            figure("throttling", _throttling, card)

        device = read([n for n in _FIGURES if n not in of_card], _own_part, self._handle)
        if device is not None:
            figure("used_bytes", _memory_bytes, device, "used")
            figure("total_bytes", _memory_bytes, device, "total")
            figure("utilization_percent", _utilization_percent, device)
            of_processes = ("process_bytes", "other_processes", "other_processes_bytes")
            processes = read(of_processes, _processes_with_own, device)
            if processes is not None:
                figure("process_bytes", _sum_bytes, [processes[os.getpid()]])
                others = read(of_processes[1:], _others, processes, family)
                if others is not None:
                    figures["other_processes"] = len(others)
                    figure("other_processes_bytes", _sum_bytes, others)

        return GpuStatus(**figures, unavailable=unavailable)

    def clocks(self) -> tuple[int, int | None, int | None]:
        """The bits that say what holds the clock down, the clock, and its highest setting."""
        card = self._asked(_whole_card, self._handle)
        return (
            self._asked(_clock_bits, card) or 0,
            self._asked(_clock_mhz, card, pynvml.NVML_CLOCK_SM),
            self._asked(pynvml.nvmlDeviceGetMaxClockInfo, card, pynvml.NVML_CLOCK_SM),
        )

    def busy(self) -> float | None:
        """The share of the driver's latest period in which any process's kernel ran."""
        percent = self._asked(_utilization_percent, self._asked(_own_part, self._handle))
        return None if percent is None else percent / 100

    def busy_with_others(self, family: Collection[int], since_unix_s: float) -> float | None:
        """The same for the processes outside `family`, since that time."""
        if (samples := self._asked(_samples, self._handle, since_unix_s)) is None:
            return None
        percents: dict[int, list[int]] = defaultdict(list)
        for sample in samples:
            if sample.pid not in {os.getpid(), *family}:
                percents[sample.pid].append(sample.smUtil)
        return min(1.0, sum(map(fmean, percents.values())) / 100)

    def process_count(self) -> int | None:
        """Under whatever ids the driver lists them."""
        processes = self._asked(_processes, self._asked(_own_part, self._handle))
        return len(processes) if processes else None

    def admits_one_process(self) -> bool:
        mode = self._asked(pynvml.nvmlDeviceGetComputeMode, self._handle)
        return bool(mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS)

    @staticmethod
    def _asked(query: Callable[..., T], handle: _Handle, *args: Any) -> T | None:
        with suppress(Exception):
            return None if handle is None else query(handle, *args)
        return None


def listed() -> list[tuple[str, str]]:
    """The UUID and the model of each card, by bus. Raises NVMLError."""
    pynvml.nvmlInit()
    try:
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [(pynvml.nvmlDeviceGetUUID(h), pynvml.nvmlDeviceGetName(h)) for h in handles]
    finally:
        pynvml.nvmlShutdown()


def explain(error: Exception) -> str:
    if isinstance(error, _Unavailable):
        return str(error)
    if isinstance(error, pynvml.NVMLError):
        return _REASONS.get(error.value) or f"NVML failed: {error}"
    return f"the nvidia-ml-py package failed: {type(error).__name__}: {error}"


def _call_newest(names: Collection[str], handle: _Handle) -> Any:
    """Call the first of these functions that both the binding and the driver have."""
    for name in names:
        if hasattr(pynvml, name):
            with suppress(pynvml.NVMLError_FunctionNotFound):
                return getattr(pynvml, name)(handle)
    raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)


# Finding the device


def _find(uuid: str) -> _Handle:
    bare = uuid[4:] if uuid.startswith(("GPU-", "MIG-")) else uuid
    failure: Exception | None = None
    for prefix in ("MIG-", "GPU-") if uuid.startswith("MIG-") else ("GPU-", "MIG-"):
        try:
            return pynvml.nvmlDeviceGetHandleByUUID(prefix + bare)
        except (pynvml.NVMLError_NotFound, pynvml.NVMLError_InvalidArgument):
            pass
        except pynvml.NVMLError as error:
            failure = failure or error
    raise failure or _Unavailable(f"the driver lists no GPU with the UUID {uuid!r}")


def _is_slice(handle: _Handle) -> bool:
    with suppress(pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound):
        return bool(pynvml.nvmlDeviceIsMigDeviceHandle(handle))
    return False


def _is_sliced(card: _Handle) -> bool:
    with suppress(pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound):
        current, _pending = pynvml.nvmlDeviceGetMigMode(card)
        return bool(current == pynvml.NVML_DEVICE_MIG_ENABLE)
    return False


def _whole_card(handle: _Handle) -> _Handle:
    if _is_slice(handle):
        return pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
    return handle


def _own_part(handle: _Handle) -> _Handle:
    """The device that this process's memory is on: never a card that is cut into slices.

    CUDA has two UUID queries, and for a slice only the newer gives the slice's own UUID.
    Given the card's, the slice has to be worked out.
    """
    if _is_slice(handle) or not _is_sliced(handle):
        return handle
    slices = _slices(handle)
    for clue in (_slices_running_this_process, _slices_named_visible, list):
        if len(found := clue(slices)) == 1:
            return found[0]
    raise _Unavailable(
        "the GPU is split with MIG and the slice in use could not be identified; "
        "set CUDA_VISIBLE_DEVICES to its MIG-... UUID (see nvidia-smi -L)"
    )


def _slices(card: _Handle) -> list[_Handle]:
    slices = []
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        with suppress(pynvml.NVMLError_NotFound, pynvml.NVMLError_NoPermission):
            slices.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index))
    return slices


def _slices_running_this_process(slices: list[_Handle]) -> list[_Handle]:
    found = []
    for handle in slices:
        with suppress(pynvml.NVMLError):
            if os.getpid() in _processes(handle):
                found.append(handle)
    return found


def _slices_named_visible(slices: list[_Handle]) -> list[_Handle]:
    """The slices that CUDA_VISIBLE_DEVICES names, in full or by the start of their UUID."""
    names = []
    for entry in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","):
        name = entry.strip()
        if name.startswith("MIG-"):
            # NVML translates the older form, MIG-GPU-<card>/<instance>/<instance>.
            with suppress(pynvml.NVMLError):
                name = pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByUUID(name))
            names.append(name)
    return [s for s in slices if pynvml.nvmlDeviceGetUUID(s).startswith(tuple(names))]


# Reading it


def _clock_mhz(card: _Handle, clock: int) -> int:
    mhz = int(pynvml.nvmlDeviceGetClockInfo(card, clock))
    if mhz == 0:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return mhz


def _clock_bits(card: _Handle) -> int:
    queries = (
        "nvmlDeviceGetCurrentClocksEventReasons",
        "nvmlDeviceGetCurrentClocksThrottleReasons",
    )
    return int(_call_newest(queries, card))


def _throttling(card: _Handle) -> tuple[str, ...]:
    mask = _clock_bits(card) & ~_HARMLESS_BITS
    bits = (1 << n for n in range(mask.bit_length()))
    return tuple(THROTTLING.get(bit, f"driver reason {bit:#x}") for bit in bits if mask & bit)


def _memory_bytes(device: _Handle, which: str) -> int:
    memory = pynvml.nvmlDeviceGetMemoryInfo(device)
    size = int(getattr(memory, which))
    if memory.total == 0 or size == _NOT_AVAILABLE:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return size


def _utilization_percent(device: _Handle) -> int:
    if _is_slice(device):
        raise _Unavailable("the driver does not report utilisation for a MIG slice")
    return int(pynvml.nvmlDeviceGetUtilizationRates(device).gpu)


def _samples(device: _Handle, since_unix_s: float) -> list[Any]:
    """Of the processes that ran a kernel."""
    with suppress(pynvml.NVMLError_NotFound):
        return list(pynvml.nvmlDeviceGetProcessUtilization(device, int(since_unix_s * 1e6)))
    return []


def _processes(device: _Handle) -> dict[int, int | None]:
    """Bytes by PID. A process with a context always holds memory, so 0 means hidden."""
    # On an old driver the unversioned name raises NVMLLibraryMismatchError, which is not an
    # NVMLError and which older bindings do not define.
    queries = ("nvmlDeviceGetComputeRunningProcesses_v3", "nvmlDeviceGetComputeRunningProcesses_v2")
    return {p.pid: p.usedGpuMemory or None for p in _call_newest(queries, device)}


def _processes_with_own(device: _Handle) -> dict[int, int | None]:
    """Without this process in the list, any entry could be it under another PID."""
    processes = _processes(device)
    if os.getpid() not in processes:
        raise _Unavailable(_NOT_LISTED)
    return processes


def _others(processes: dict[int, int | None], family: Collection[int]) -> list[int | None]:
    # Early 535 drivers write longer entries than the binding reads; the second then has PID 0.
    if 0 in processes:
        raise _Unavailable("the driver's list of processes has entries without a process ID")
    ours = {os.getpid(), *family}
    return [size for pid, size in processes.items() if pid not in ours]


def _sum_bytes(sizes: list[int | None]) -> int:
    known = [size for size in sizes if size is not None]
    if len(known) < len(sizes):
        raise _Unavailable(_NO_PROCESS_MEMORY)
    return sum(known)
