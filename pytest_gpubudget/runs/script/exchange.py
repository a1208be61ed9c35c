"""What the command and the script's process tell each other, through files in a private folder."""

import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pytest_gpubudget.model.checks import Check
from pytest_gpubudget.model.measurement import Measurement
from pytest_gpubudget.model.settings import Settings

#: --fake would take a bare pickle for a real checkpoint, and refuse to replace it.
_HEADER = b"gpubudget\n"


@dataclass(frozen=True)
class Plan:
    """How the script is to be measured."""

    settings: Settings
    #: The optimizer step after which it is ended; None lets it run to its own end.
    steps: int | None
    #: Whether a real GPU is used if there is one. Otherwise it is always predicted.
    may_use_a_gpu: bool
    #: Of how many ranks it is the first, on the fake process group; None starts no group.
    ranks: int | None = None


@dataclass(frozen=True)
class Progress:
    """How far it has come. This is all that is left of a process that is killed."""

    steps: int = 0
    peak_bytes: int | None = None
    #: The card that the peak is predicted for.
    card: str | None = None


@dataclass(frozen=True)
class Outcome:
    """What was measured until the script ended, was stopped or raised."""

    measurement: Measurement | None = None
    environment: Mapping[str, Any] = field(default_factory=dict)
    steps: int = 0
    was_stopped: bool = False
    #: The first line of the exception that ended it.
    error: str | None = None
    out_of_memory: Check | None = None
    #: Why it could not be measured, or not to its end.
    obstacle: str | None = None


Message = TypeVar("Message", Plan, Progress, Outcome)


def write(folder: Path, message: Plan | Progress | Outcome) -> None:
    """In place of the last one of its kind. A reader never sees a part of it."""
    path = folder / type(message).__name__
    path.with_suffix(".new").write_bytes(_HEADER + pickle.dumps(message))
    os.replace(path.with_suffix(".new"), path)


def read(folder: Path, kind: type[Message]) -> Message | None:
    try:
        message: Message = pickle.loads((folder / kind.__name__).read_bytes()[len(_HEADER) :])
    except FileNotFoundError:
        return None
    return message
