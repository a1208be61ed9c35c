"""The speeds with which the time model gives the kernel times that were measured on a card."""

import statistics
from collections.abc import Iterator
from dataclasses import replace

from pytest_gpubudget.cli.selfcheck.runner import Record
from pytest_gpubudget.cli.selfcheck.workloads.kernels import LAUNCHES
from pytest_gpubudget.model import cards
from pytest_gpubudget.model.cards import Card, Speeds
from pytest_gpubudget.model.errors import SettingError
from pytest_gpubudget.predict.time import products, roofline
from pytest_gpubudget.predict.time.kernel import Kernel, Precision
from pytest_gpubudget.predict.time.launches import PAYLOAD

_PRODUCTS: dict[str, tuple[str, Precision]] = {
    "fp32": ("fp32", "fp32"),
    "tf32": ("tf32", "tf32"),
    "bf16": ("fp16", "half"),
    "fp16": ("fp16", "half"),
}
#: Smaller kernels are bound by the host, or run from the cache.
_LEAST_FLOPS, _LEAST_BYTES = 3e10, 2**26
_ROUNDS = 30


def card_from(described: Record, context: Record | None = None) -> Card:
    """The card of a campaign's environment, without speeds."""
    major, minor = described["capability"]
    context_bytes = (context or {}).get("cuDNN", {}).get("process_bytes")
    return Card(
        described["name"],
        described["memory_bytes"],
        (major, minor),
        described["multiprocessors"],
        context_bytes or Card.context_bytes,
        cache_bytes=described.get("cache_bytes", Card.cache_bytes),
    )


def data_sheet_of(card: Card) -> Card | None:
    """The known card of that name, unless this is only a slice of one."""
    try:
        known = cards.find(card.name)
    except SettingError:
        return None
    return known if known.multiprocessors == card.multiprocessors else None


def calibrated(card: Card, kernels: Record) -> Card | None:
    """None unless a kernel was timed for each figure that the card needs."""
    timed = [record for record in kernels.values() if record["plain"].get("wall_ms")]
    samples: dict[str, list[tuple[Kernel, float]]] = {}
    for figure, kernel, seconds in _samples(card, timed):
        samples.setdefault(figure, []).append((kernel, seconds))
    if not samples.keys() >= set(cards.needed_speeds(card)):
        return None
    # From slow tensor cores upwards, the search could stop where they count as a GeForce's.
    figures = {name: 1e4 if name in ("tf32", "fp16") else 100.0 for name in samples}
    for _ in range(_ROUNDS):
        speeds = Speeds(figures["fp32"], figures.get("tf32"), figures.get("fp16"))
        card = replace(card, gb_per_s=max(1, round(figures["bandwidth"])), speeds=speeds)
        for name, pairs in samples.items():
            ratios = (roofline.seconds(k, card, speeds, roofline.FITTED) / s for k, s in pairs)
            figures[name] = min(1e5, float(f"{figures[name] * statistics.median(ratios):.4g}"))
    return replace(card, speeds=_with_host(speeds, timed, data_sheet_of(card)))


def _samples(card: Card, timed: list[Record]) -> Iterator[tuple[str, Kernel, float]]:
    for record in timed:
        seconds, size_bytes = record["plain"]["wall_ms"] / 1e3, record["bytes"]
        if record["operator"] == "add" and size_bytes >= max(_LEAST_BYTES, 4 * card.cache_bytes):
            yield "bandwidth", Kernel("stream", size_bytes), seconds
        if record["operator"] != "mm" or record["flops"] < _LEAST_FLOPS:
            continue
        (rows, depth), (_, columns) = record["shapes"]
        figure, precision = _PRODUCTS[record["dtype"]]
        is_emulated = record["dtype"] == "bf16" and card.capability < (8, 0)
        if figure in cards.needed_speeds(card) and not is_emulated and depth % 8 == 0:
            yield figure, products.product(rows, columns, depth, 1, size_bytes, precision), seconds


def _with_host(speeds: Speeds, timed: list[Record], known: Card | None) -> Speeds:
    """One card shows nothing of the link to another, so that stays the data sheet's."""
    for record in sorted(timed, key=lambda record: record["bytes"]):
        wall_ms = record["plain"]["wall_ms"]
        if record["operator"] == "launch-training":
            speeds = replace(speeds, launch_us=round(wall_ms * 1e3 / LAUNCHES, 1))
        elif record["operator"] == "copy-to-card-pinned" and record["bytes"] >= _LEAST_BYTES:
            speeds = replace(speeds, bus=round(record["bytes"] / wall_ms / 1e6 / PAYLOAD, 1))
    return replace(speeds, link=known.speeds.link if known and known.speeds else None)
