"""Giving each pytest-xdist worker another GPU as its cuda:0, before CUDA starts."""

import os
from collections.abc import Mapping, MutableMapping, Sequence

import pynvml

from pytest_gpubudget.devices.cuda import nvml

_VISIBLE = "CUDA_VISIBLE_DEVICES"
#: Set once a worker has its card, so that the processes that it starts keep it.
_DONE = "GPUBUDGET_SPREAD"


def spread(environ: MutableMapping[str, str] = os.environ) -> None:
    worker = environ.get("PYTEST_XDIST_WORKER", "").removeprefix("gw")
    if worker.isdigit() and _DONE not in environ and len(cards := _cards()) > 1:
        environ[_DONE] = "1"
        if (order := order_for(int(worker), cards, environ)) is not None:
            environ[_VISIBLE] = ",".join(order)


def order_for(
    worker: int, cards: Sequence[tuple[str, str]], environ: Mapping[str, str]
) -> list[str] | None:
    """The visible cards, rotated, so that `.cuda()` follows and all of them stay visible.

    `cards` are UUIDs and models, by bus. Only those like the first take part, as another model
    has other baselines than a serial run would use.
    """
    given = environ.get(_VISIBLE, ",".join(map(str, range(len(cards)))))
    entries = [entry.strip() for entry in given.split(",")]
    # CUDA puts the fastest first, so its numbers are the bus's only among equals.
    is_by_bus = environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({m for _, m in cards}) == 1

    def model_of(entry: str) -> str | None:
        if entry.isdecimal():
            return cards[int(entry)][1] if is_by_bus and int(entry) < len(cards) else None
        return next((model for uuid, model in cards if entry and uuid.startswith(entry)), None)

    models = [model_of(entry) for entry in entries]
    if None in models:
        return None
    alike = [entry for entry, model in zip(entries, models, strict=True) if model == models[0]]
    turn = worker % len(alike)
    return [*alike[turn:], *alike[:turn], *(entry for entry in entries if entry not in alike)]


def _cards() -> list[tuple[str, str]]:
    try:
        return nvml.listed()
    except pynvml.NVMLError:
        return []
