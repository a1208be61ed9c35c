"""What this process is: one rank of several, or a fresh run. Cheap to import."""

import os
from typing import NamedTuple

#: The process id of the pytest that is the rank. One that a test starts has the variables too.
OWNER_VARIABLE = "GPUBUDGET_RANK_PID"
#: The process that all of this machine's ranks descend from.
ROOT_VARIABLE = "GPUBUDGET_RANKS_ROOT"
#: In a fresh run, the process id of the pytest that asked for it.
SESSION_VARIABLE = "GPUBUDGET_SESSION_PID"
#: When ranks count as hung, unless the user says otherwise.
DEFAULT_TIMEOUT_S = 600.0


class World(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int


def world() -> World | None:
    """This pytest's place, if torchrun started several."""
    environ = os.environ
    if "TORCHELASTIC_RUN_ID" not in environ or "PYTEST_XDIST_WORKER" in environ:
        return None
    if environ.get(OWNER_VARIABLE, str(os.getpid())) != str(os.getpid()):
        return None
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    if not all(environ.get(name, "").isdecimal() for name in names):
        return None
    found = World(*(int(environ[name]) for name in names))
    return found if found.size > 1 else None


def local_place() -> tuple[int, int] | None:
    """This rank's number on its machine and the number of ranks there, also in a fresh run."""
    rank, size = (os.environ.get(name, "") for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else None


def root_pid() -> int | None:
    """Set in every process that runs a rank's steps, and in no other."""
    return int(os.environ[ROOT_VARIABLE]) if ROOT_VARIABLE in os.environ else None
