"""Messages among the pytest processes of one torchrun, apart from the user's process group."""

import os
import pickle
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from torch.distributed.rendezvous import rendezvous

from pytest_gpubudget.model.errors import RankError
from pytest_gpubudget.system.roles import World
from pytest_gpubudget.tracking.internals import PrefixStore, TCPStore

T = TypeVar("T")

#: The store refuses larger values.
_CHUNK_BYTES = 4 * 2**20
_FIRST_POLL_S, _LAST_POLL_S = 0.001, 0.1


class Exchange:
    def __init__(self, world: World) -> None:
        self.world = world
        #: The ranks that take part in the current test.
        self.members: Sequence[int] = range(world.size)
        #: Once set, the ranks are out of step for good, and nobody is waited for.
        self.broken: str | None = None
        self._test = self._round = 0
        with _as_rank_error():
            store, _, _ = next(rendezvous("env://"))
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            self._store = PrefixStore(f"gpubudget/{attempt}", store)

    def next_test(self) -> None:
        self._test, self._round, self.members = self._test + 1, 0, range(self.world.size)

    def gather(self, value: T) -> dict[int, T]:
        """Every member's value, by rank, once all have given theirs."""
        self._round += 1
        topic = f"{self._test}/{self._round}"
        self.post(f"{topic}/{self.world.rank}", value)
        pause_s = _FIRST_POLL_S
        while True:
            gone = [rank for rank in self.members if self.has(f"left/{rank}")]
            missing = [rank for rank in self.members if not self.has(f"{topic}/{rank}")]
            if not missing:
                return {rank: self.read(f"{topic}/{rank}") for rank in self.members}
            if early := set(gone) & set(missing):
                self.broken = f"Rank {min(early)} ended its session before the others"
            if self.broken is not None:
                raise RankError(self.broken)
            time.sleep(pause_s := min(2 * pause_s, _LAST_POLL_S))

    def meet(
        self, topic: str, value: T, timeout_s: float, unless_broken: bool = False
    ) -> dict[int, T]:
        """The values of those among all ranks that give one in time."""
        self.post(f"{topic}/{self.world.rank}", value)
        keys = {rank: f"{topic}/{rank}" for rank in range(self.world.size)}
        deadline = time.monotonic() + timeout_s
        while not all(map(self.has, keys.values())) and time.monotonic() < deadline:
            if unless_broken and self.broken is not None:
                break
            time.sleep(_LAST_POLL_S / 5)
        return {rank: self.read(key) for rank, key in keys.items() if self.has(key)}

    @contextmanager
    def meeting_place(self) -> Iterator[dict[str, str]]:
        """The variables for another world, whose store rank 0 serves as torchrun serves ours.

        A port that was only found to be free could be taken before that world has started.
        """
        with _as_rank_error():
            host = os.environ["MASTER_ADDR"]
            store = (
                None if self.world.rank else TCPStore(host, 0, None, True, wait_for_workers=False)
            )
        port = self.gather(None if store is None else store.port)[0]
        yield {"MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}

    def post(self, key: str, value: object) -> None:
        data = zlib.compress(pickle.dumps(value), 1)
        starts = range(0, len(data), _CHUNK_BYTES)
        store: Any = self._store
        with _as_rank_error():
            for number, start in enumerate(starts):
                store.set(f"{key}#{number}", data[start : start + _CHUNK_BYTES])
            store.set(key, str(len(starts)))

    def has(self, key: str) -> bool:
        with _as_rank_error():
            return bool(self._store.check([key]))

    def read(self, key: str) -> Any:
        with _as_rank_error():
            chunks = [self._store.get(f"{key}#{n}") for n in range(int(self._store.get(key)))]
        return pickle.loads(zlib.decompress(b"".join(chunks)))


@contextmanager
def _as_rank_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise RankError(f"torchrun's store cannot be reached: {cause}") from None
