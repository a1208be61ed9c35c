"""The reference step: fixed work, run between the user's steps, that shows the machine's pace.

A neighbour on the machine slows an interpreter more than a matrix product, so it has a part for
each kind of work. Stored times are relative to it: a change needs a new `pace.REFERENCE_VERSION`.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from time import perf_counter

import torch
from torch import add, layer_norm, mm, tanh

from pytest_gpubudget.stats.pace import MEMORY_ELEMENTS, PRODUCT_SHAPE
from pytest_gpubudget.system import clock
from pytest_gpubudget.tracking import internals

_ROUNDS = 2
#: Not timed. Wide vector units doze off, so the first product's time depends on how the step ended.
_WAKING_PRODUCTS = 2
#: The most that waking the threads may take.
_WAKING_S = 0.004
# Flat, since new containers would change when the garbage collector runs.
_TEXT = json.dumps({f"key {n}": n * 0.37 if n % 2 else f"value {n}" for n in range(150)})


def time_reference() -> dict[str, float]:
    """The CPU seconds of each part.

    The user's modes and autocast are off, and it uses no module, autograd or random number: so
    settings that slow the user's step leave it alone, and it leaves the user's code alone.
    The memory part empties the caches, so every step starts equally cold.

    The parts run twice. The cold round feels a neighbour's use of the shared cache, as a step
    does, but it also feels the step before it; the second round does neither.
    """
    with _undisturbed():
        parts = _parts()
        times = dict.fromkeys(parts, 0.0)
        for name, part in [*parts.items()] * _ROUNDS:
            for _ in range(_WAKING_PRODUCTS if name == "products" else 0):
                part()
            began = clock.cpu_time()
            part()
            times[name] += max(clock.cpu_time() - began, 1e-9) / _ROUNDS
        return times


def wake_threads(step_s: float) -> None:
    """A core that idled through the serial end of a step is slow for some milliseconds."""
    until = perf_counter() + min(_WAKING_S, step_s / 5)
    with _undisturbed():
        while torch.get_num_threads() > 1 and perf_counter() < until:
            _parts()["products"]()


def time_python() -> float:
    """The Python part alone, which needs no buffer and no thread."""
    began = clock.cpu_time()
    for _ in range(_ROUNDS):
        _python()
    return max(clock.cpu_time() - began, 1e-9) / _ROUNDS


def _python() -> None:
    json.dumps(json.loads(_TEXT))


@contextmanager
def _undisturbed() -> Iterator[None]:
    with (
        internals.DisableTorchFunction(),
        internals.DisableTorchDispatch(),
        internals.DisableAutocast(),
        torch.inference_mode(False),
    ):
        yield


@cache
def _parts() -> dict[str, Callable[[], object]]:
    # One page-aligned buffer: how operands lie to each other changes a kernel's speed.
    rows, inner = PRODUCT_SHAPE
    shapes = [(2, MEMORY_ELEMENTS), (rows, inner), (inner, rows), (rows, rows), (32, 32), (16, 32)]
    sizes = [height * width for height, width in shapes]
    with _undisturbed():
        buffer = torch.linspace(0, 1, sum(sizes) + 1024, dtype=torch.float32, device="cpu")
        pieces = buffer[-buffer.data_ptr() % 4096 // 4 :][: sum(sizes)].split(sizes)
        large, left, right, product, square, small = map(torch.Tensor.view, pieces, shapes)
        source, target = large

    def dispatch() -> None:
        hidden = small
        for _ in range(4):
            hidden = layer_norm(tanh(mm(hidden, square)) + hidden, (32,)).softmax(1)
            hidden = (hidden - hidden.mean(1, keepdim=True)).square().t().contiguous().t()

    return {
        "python": _python,
        "dispatch": dispatch,
        "products": lambda: mm(left, right, out=product),
        "memory": lambda: add(source, source, out=target),
    }
