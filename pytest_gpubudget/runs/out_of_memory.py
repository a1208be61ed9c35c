"""The failed check for a test or a script that has run out of memory."""

import os
import traceback

import torch

from pytest_gpubudget.devices.exhaustion import asked_for, what_ran_out
from pytest_gpubudget.model.checks import Check, Finding
from pytest_gpubudget.model.errors import RankError


def out_of_memory(
    error: BaseException,
    file: str,
    device: torch.device,
    held_bytes: int | None,
    budget_bytes: int | None,
) -> Check | None:
    """None for any other error. It names the last line that ran in `file`."""
    if (whose := what_ran_out(error, device)) is None:
        return None
    frames = traceback.extract_tb(error.__traceback__)
    at = ([frame for frame in frames if frame.filename == file] or frames)[-1]
    name, asked = os.path.basename(at.filename), asked_for(error)
    notes = (Finding("raised", error=str(error), file=name, number=at.lineno, source=at.line),)
    # The frames hold the tensors that filled the device.
    traceback.clear_frames(error.__traceback__)
    if whose == "host":
        finding = Finding("host_ran_out", asked=asked, on_cpu=device.type != "cuda")
        return Check("budget", "fail", finding, notes=notes)
    # Ranks hold their memory in processes of their own.
    held = None if isinstance(error, RankError) else held_bytes
    finding = Finding("gpu_ran_out", asked=asked, held=held)
    return Check("budget", "fail", finding, reference=budget_bytes, notes=notes)
