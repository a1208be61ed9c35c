"""Stand-ins for CUDA's profilers, sensors and plan caches, which compute nothing of a training."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch

from pytest_gpubudget.predict.device.redirector import cannot_stand_in

__tracebackhide__ = True

#: By their module.
_READING_ZERO = (
    (torch.cuda, "utilization memory_usage temperature power_draw clock_rate check_error _sleep"),
    (torch.cuda.nvtx, "range_push range_pop range_start range_end mark"),
    (torch.cuda.profiler, "start stop"),
)


def _zero(*_: object, **__: object) -> int:
    return 0


class _Runtime:
    cudaProfilerStart = cudaProfilerStop = _zero

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else cannot_stand_in(name)


class _PlanCache:
    size, max_size, clear = 0, 4096, _zero

    def __getitem__(self, device: object) -> "_PlanCache":
        return self


def replacements() -> Iterator[tuple[Any, str, Any]]:
    """Each is an owner, a name, and what to put there."""
    for module, names in _READING_ZERO:
        yield from ((module, name, _zero) for name in names.split())
    yield torch.cuda, "cudart", _Runtime
    yield torch.autograd.profiler, "emit_nvtx", lambda *_, **__: nullcontext()
    yield torch.backends.cuda, "cufft_plan_cache", _PlanCache()
    yield torch.backends.cuda, "preferred_linalg_library", _zero
