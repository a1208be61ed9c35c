"""The values that travel from a test to the report. A figure that is not known is None."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Source = Literal["measured", "predicted", "cpu"]
Metric = Literal["allocated", "reserved", "process"]
Kind = Literal["budget", "memory", "time"]
Verdict = Literal["pass", "fail", "improved", "inconclusive", "no-baseline"]


@dataclass(frozen=True)
class GpuStatus:
    """What NVML says about a card at one moment."""

    #: This process's memory on the card, as nvidia-smi shows it.
    process_bytes: int | None = None
    used_bytes: int | None = None
    total_bytes: int | None = None
    utilization_percent: int | None = None
    sm_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    #: Why the clocks are held down; empty when they are not.
    throttling: tuple[str, ...] | None = None
    #: Compute processes on the card that do not belong to this test run, and their memory.
    other_processes: int | None = None
    other_processes_bytes: int | None = None
    #: The reason for each field that is None, by field name.
    unavailable: dict[str, str] = field(default_factory=dict)
