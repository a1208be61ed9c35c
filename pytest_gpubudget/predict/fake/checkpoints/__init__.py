"""Saving and loading under `fake=True`: weights are neither written nor read."""

from collections.abc import Iterator
from contextlib import contextmanager

from pytest_gpubudget.predict.fake.checkpoints import safetensors_files, torch_files
from pytest_gpubudget.predict.fake.checkpoints.guard import Guard
from pytest_gpubudget.predict.fake.rebinding import rebound

__all__ = ["Guard", "without_data"]


@contextmanager
def without_data(guard: Guard) -> Iterator[None]:
    stand_ins = [*torch_files.stand_ins(guard), *safetensors_files.stand_ins(guard)]
    with guard.watching(), rebound(stand_ins), torch_files.reading_shapes():
        yield
