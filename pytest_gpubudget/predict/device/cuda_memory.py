"""Stand-ins for `torch.cuda.memory`, which answer from the model of the allocator."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import product
from typing import Any

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.predict import tuning
from pytest_gpubudget.predict.allocator import Allocator, Owner, Watermark
from pytest_gpubudget.predict.tracer import Tracer

__tracebackhide__ = True

_BY_POOL = (
    *("allocation", "segment", "active", "inactive_split", "inactive_split_bytes"),
    *("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes"),
)
_KINDS = ("current", "peak", "allocated", "freed")
#: torch's usual keys, so that code which logs one runs. Those that the model lacks read zero.
_STATISTICS = (
    *map(".".join, product(_BY_POOL, ("all", "small_pool", "large_pool"), _KINDS)),
    *map(".".join, product(("oversize_allocations", "oversize_segments"), _KINDS)),
    *("max_split_size", "num_alloc_retries", "num_device_alloc", "num_device_free"),
    *("num_oom_rejections", "num_ooms", "num_sync_all_streams"),
)


class _MemPool(Owner):
    def __init__(self, *_: object, **__: object) -> None:
        """Whatever allocator it is given, torch's own is modelled."""

    @property
    def id(self) -> Owner:
        return self


def allocator() -> Allocator:
    """Outside a measured test nothing is followed, and the device looks empty."""
    if (tracer := Tracer.current) is None:
        return Allocator(tuning.Tuning())
    tracer.placement.see_asked()
    tracer.settle()
    return tracer.allocator


def _peaks() -> Watermark:
    allocator()
    return Tracer.current.requests.users_mark if Tracer.current else Watermark()


def _empty_cache() -> None:
    if Tracer.current is not None:
        Tracer.current.empty_cache()


def _tune(change: Callable[[tuning.Tuning], tuning.Tuning]) -> None:
    if Tracer.current is not None:
        Tracer.current.tune(change(Tracer.current.allocator.tuning))


@contextmanager  # torch.compile takes it for one.
def _using(pool: Owner, device: object = None) -> Iterator[None]:
    with Tracer.current.allocating_for(pool) if Tracer.current else nullcontext():
        yield


def _known_statistics() -> dict[str, int]:
    now, peaks = allocator(), _peaks()
    figures = {"num_alloc_retries": now.retries, "num_device_free": now.released}
    for name, current, peak in (
        *((name, now.allocated, peaks.allocated) for name in ("allocated", "active", "requested")),
        ("reserved", now.reserved, peaks.reserved),
    ):
        figures |= {f"{name}_bytes.all.current": current, f"{name}_bytes.all.peak": peak}
    return figures


def _statistics() -> dict[str, int]:
    return dict.fromkeys(sorted(_STATISTICS), 0) | _known_statistics()


def _nested_statistics() -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, figure in _statistics().items():
        *path, last = key.split(".")
        level = nested
        for name in path:
            level = level.setdefault(name, {})
        level[last] = figure
    return nested


def readings(card: Callable[[], Card]) -> dict[str, Callable[[], object]]:
    """The functions whose arguments make no difference."""

    def used() -> int:
        return card().context_bytes + allocator().reserved

    def free_and_total() -> tuple[int, int]:
        return max(0, card().memory_bytes - used()), card().memory_bytes

    return {
        **dict.fromkeys(
            ("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"),
            lambda: allocator().reset(_peaks()),
        ),
        **dict.fromkeys(("reset_accumulated_memory_stats", "_record_memory_history"), type(None)),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), free_and_total),
        "device_memory_used": used,
        "empty_cache": _empty_cache,
        "get_allocator_backend": lambda: (
            "native" if allocator().tuning.is_native else "cudaMallocAsync"
        ),
        "get_per_process_memory_fraction": lambda: allocator().tuning.share,
        "list_gpu_processes": lambda: f"Predicted for {card().name}: {used()} bytes are used",
        "max_memory_allocated": lambda: _peaks().allocated,
        "max_memory_reserved": lambda: _peaks().reserved,
        "memory_allocated": lambda: allocator().allocated,
        "memory_reserved": lambda: allocator().reserved,
        "memory_snapshot": list,
        "_snapshot": lambda: {"segments": [], "device_traces": [[]]},
        "memory_stats": _statistics,
        "memory_stats_as_nested_dict": _nested_statistics,
        "memory_summary": lambda: f"Predicted for {card().name}: {_known_statistics()}",
    }


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "MemPool": _MemPool,
    "use_mem_pool": _using,
    "set_per_process_memory_fraction": lambda fraction, device=None: _tune(
        lambda old: replace(old, share=fraction)
    ),
    "_set_allocator_settings": lambda text: _tune(lambda _: tuning.parse(text)),
}
