"""Saving and loading under `fake=True`: weights are neither written nor read."""

from collections.abc import Iterator
from contextlib import contextmanager

from pytest_gpubudget.predict.fake.checkpoints import exports, safetensors_files, torch_files
from pytest_gpubudget.predict.fake.checkpoints.guard import Guard
from pytest_gpubudget.predict.fake.rebinding import Pair

__all__ = ["Guard", "without_data"]


@contextmanager
def without_data(guard: Guard) -> Iterator[list[Pair]]:
    """Gives the stand-ins for the functions that save and load."""
    stand_ins = [*torch_files.stand_ins(guard), *safetensors_files.stand_ins(guard)]
    with guard.watching() as for_files, torch_files.reading_shapes(), exports.refused() as refusals:
        yield [*stand_ins, *for_files, *refusals]
