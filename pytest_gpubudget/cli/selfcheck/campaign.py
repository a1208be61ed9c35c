"""The parts in their order, the time that each may take, and the file that they fill."""

import json
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pytest_gpubudget.cli.selfcheck import calibration, checks, gate, machine, peaks, times
from pytest_gpubudget.cli.selfcheck.runner import Job, Record, Runner, anonymous, why_missing
from pytest_gpubudget.cli.selfcheck.workloads.kernels import KERNELS
from pytest_gpubudget.cli.selfcheck.workloads.trainings import TRAININGS
from pytest_gpubudget.model import cards
from pytest_gpubudget.model.errors import RunError, SettingError
from pytest_gpubudget.report import document

SCHEMA = 2


class Part(NamedTuple):
    #: In the saved file.
    key: str
    run: Callable[[Runner, torch.device, Record, Sequence[str]], object]
    #: The share of the whole time that the parts before it have to leave for it.
    kept: float


#: One after the other, so that nothing runs beside what is timed.
PARTS = {
    "checks": Part("readings", checks.run, 0.05),
    "peaks": Part("peaks", peaks.run, 0.2),
    "kernels": Part("kernels", times.of_kernels, 0.07),
    "steps": Part("steps", times.of_steps, 0.18),
    "gate": Part("gate", gate.run, 0.28),
}


def select(device: torch.device, only: Sequence[str]) -> dict[str, list[str]]:
    """The names of the cases to run, by part."""
    cases = {
        "checks": checks.names_for(device),
        "peaks": list(TRAININGS),
        "kernels": list(KERNELS),
        "steps": list(times.STEPS),
        "gate": list(gate.RUNS),
    }
    wanted = set()
    for given in only or (PARTS if device.type == "cuda" else ["checks"]):
        part, _, pattern = given.partition(":")
        if part not in cases:
            raise SettingError(f"--only: {part!r} is not one of {', '.join(cases)}")
        if not (found := {(part, n) for n in cases[part] if fnmatchcase(n, pattern or "*")}):
            raise SettingError(f"--only: {pattern!r} matches none of {', '.join(cases[part])}")
        wanted |= found
    chosen = {part: [n for n in names if (part, n) in wanted] for part, names in cases.items()}
    return {part: names for part, names in chosen.items() if names}


def run(device: torch.device, only: Sequence[str], limit_s: float) -> Iterator[tuple[str, Record]]:
    """Yields each part's name as it ends, with all that is known so far.

    This process creates no CUDA context, which would disturb the others' readings.
    """
    chosen, began = select(device, only), time.monotonic()
    # Unlike profiler.device, it is sent to other processes.
    device = torch.device(str(device))
    with tempfile.TemporaryDirectory(prefix="gpubudget-", ignore_cleanup_errors=True) as folder:
        runner, environment = _start(Path(folder), device)
        saved: Record = {
            "schema": SCHEMA,
            "date": document.now(),
            "environment": environment,
            "predicted_for": environment["card"]["name"],
            "only": list(only),
            "unfinished": list(chosen),
            "durations_s": {},
        }
        if device.type == "cuda" and chosen.keys() & {"checks", "kernels"}:
            runner.deadline, saved["context"] = began + limit_s, {}
            runner.in_turn([Job(saved["context"], partial(machine.context, device), 30)])
        saved["durations_s"]["start"] = time.monotonic() - began
        yield "start", saved
        for name, cases in chosen.items():
            saved["unfinished"].remove(name)
            runner.deadline = began + limit_s * (
                1 - sum(PARTS[n].kept for n in saved["unfinished"])
            )
            part_began = time.monotonic()
            saved[PARTS[name].key] = PARTS[name].run(runner, device, environment, cases)
            saved["durations_s"][name] = time.monotonic() - part_began
            if name == "kernels" and device.type == "cuda":
                card = calibration.card_from(environment["card"], saved["context"])
                found = calibration.calibrated(card, saved["kernels"])
                saved["calibration"] = found and cards.definition_of(found)
            yield name, saved


def _start(folder: Path, device: torch.device) -> tuple[Runner, Record]:
    """Forks its processes, unless CUDA does not work in a fork."""
    for may_fork in (True, False):
        runner = Runner(folder, math.inf, may_fork)
        job = Job({}, partial(machine.describe, device))
        runner.in_turn([job])
        if not why_missing(job.record):
            del job.record["took_s"]
            return runner, job.record | {"forks": may_fork}
    raise RunError(f"{device} cannot be used: {why_missing(job.record)}")


def render(saved: Record) -> str:
    """JSON with one line for each case, five digits of each time, and no private names."""
    return _render(_shareable(saved), levels=2) + "\n"


def _render(value: Any, levels: int) -> str:
    if not levels or not isinstance(value, dict) or not value:
        return json.dumps(value, separators=(",", ":"), allow_nan=False)
    lines = (f"{json.dumps(key)}: {_render(item, levels - 1)}" for key, item in value.items())
    return "{\n  " + ",\n".join(lines).replace("\n", "\n  ") + "\n}"


def _shareable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shareable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_shareable(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.5g}") if math.isfinite(value) else str(value)
    return anonymous(value) if isinstance(value, str) else value
