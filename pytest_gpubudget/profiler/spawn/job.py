"""Starting the ranks of `profiler.spawn`, and hearing how they ended."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from pytest_gpubudget.devices.backend import Backend
from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.model.errors import RankError
from pytest_gpubudget.model.measurement import Measurement
from pytest_gpubudget.runs.bootstrap import RevisionFinder
from pytest_gpubudget.system.processes import Supervised, free_port
from pytest_gpubudget.tracking import frames

#: For importing torch, which is not counted against the ranks.
_START_S = 300
_LAUNCH = (
    "import sys; sys.path.insert(0, sys.argv[1]); import pytest_gpubudget; del sys.path[0]; "
    "from pytest_gpubudget.profiler.spawn.launcher import main; main(sys.argv[2])"
)


@dataclass(frozen=True)
class Job:
    #: From `shipping.pack`.
    packed: bytes
    devices: Sequence[str]
    backend: str
    timeout_s: float
    #: For `profiler(step)`, if the function returns a step.
    repeats: Mapping[str, Any]
    #: How to make a rank's meter; None only runs the function.
    new_backend: Callable[[torch.device], Backend] | None
    meter: Mapping[str, Any]
    redirected_to: Card | None
    path: Sequence[str] = field(default_factory=lambda: list(sys.path))
    #: On the revision's side, what makes imports find its code.
    finders: Sequence[Any] = field(
        default_factory=lambda: [
            RevisionFinder(*vars(f)["arguments"])
            for f in sys.meta_path
            if type(f).__name__ == RevisionFinder.__name__
        ]
    )


@dataclass(frozen=True)
class Ending:
    """How one rank's function ended."""

    measurements: Sequence[Measurement] = ()
    #: Pickled apart, so that a value which cannot be loaded spoils nothing else.
    returned: bytes | None = None
    #: The figure that it read, in a run that measures nothing.
    unmeasured: str | None = None


def run(job: Job) -> list[Ending]:
    """Raises RankError if a rank raises, dies or hangs. No process outlives the call."""
    __tracebackhide__ = True
    with closing(Supervised()) as child:
        (child.folder / "job").write_bytes(pickle.dumps(job))
        arguments = "-c", _LAUNCH, str(Path(frames.OWN).parent), str(child.folder)
        launcher = child.start(*arguments, env=_environ(len(job.devices)))
        with suppress(subprocess.TimeoutExpired):
            launcher.wait(job.timeout_s + _START_S)
        if not (result := child.folder / "result").exists():
            raise RankError(f"The ranks could not be started (status {launcher.returncode})")
        endings: list[Ending] | str = pickle.loads(result.read_bytes())
    if isinstance(endings, str):
        raise RankError(endings)
    return endings


def _environ(world_size: int) -> dict[str, str]:
    """As torchrun sets it, for code that starts a process group of its own."""
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return {
        "OMP_NUM_THREADS": "1",
        "PYTHONHASHSEED": "0",
        **(loopback if sys.platform != "win32" else {}),
        **os.environ,
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world_size)),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
