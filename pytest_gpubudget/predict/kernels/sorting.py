"""Sorting, selecting, searching and sampling."""

import math
from collections.abc import Sequence

from torch import Tensor

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.predict.kernels import cub
from pytest_gpubudget.predict.kernels.plan import (
    Given,
    Plan,
    Results,
    beyond,
    copies,
    copying,
    largest,
    parts,
    rule,
    size,
)
from pytest_gpubudget.tracking.internals import RELEASE

#: A row up to this length is sorted by one thread block, in place.
_SHORT_ROW = 4096
#: Up to so many rows, from this length on, topk spreads a row over several thread blocks.
_SPREAD_FROM = ((20, 20000), (40, 10000), (80, 8000), (199, 5000), (799, 3000), (4000, 800))


def _rows(source: Tensor, dim: int) -> tuple[int, int]:
    """How many, and how long."""
    length = source.shape[dim] if source.dim() else 1
    return source.numel() // max(length, 1), length


def _sorting(rows: int, length: int, item_bytes: int) -> list[int]:
    count = rows * length
    if length <= _SHORT_ROW:
        return [8 * length] if count else []
    if rows == 1 or length >= 1_000_000:  # One row after the other.
        return [8 * length, cub.sort(length, item_bytes, 8, 8 * item_bytes)]
    if rows < 128:  # All at once, and then again by row.
        storage = cub.sort(count, item_bytes, 8, 8 * item_bytes)
        return [8 * count, 8 * count, count * item_bytes, storage]
    return [8 * count, cub.segmented_sort(count, item_bytes, 8)]


@rule("sort")
def _sort(given: Given, results: Results, card: Card) -> Plan:
    """Long rows that do not lie side by side in memory are sorted in a copy."""
    source, dim = given["self"], given["dim"]
    if not source.dim():
        return Plan()
    rows, length = _rows(source, dim)
    scratch = _sorting(rows, length, source.element_size())
    if length <= _SHORT_ROW:
        return Plan(after=scratch)
    if source.stride(dim) != 1:
        scratch = [size(source), size(source), 8 * source.numel(), *scratch]
    return Plan(
        after=scratch, not_derived="sorting long 16-bit rows" if source.element_size() < 4 else None
    )


def _selecting(rows: int, length: int, k: int, item_bytes: int, card: Card) -> Sequence[int]:
    """The counts of a radix selection. Then the k that were found are sorted."""
    counts = []
    if length >= next((least for most, least in _SPREAD_FROM if rows <= most), 400):
        per_thread = min(max(parts(rows * length, card.multiprocessors * 6 * 256), 4), 64)
        blocks = rows * parts(length, per_thread * 256)
        buffers = 2 if RELEASE >= (2, 7) else 1
        counts = [rows * item_bytes, buffers * 4 * rows, buffers * rows * max(item_bytes, 4)]
        counts += [blocks * 256 * 2, rows * 4 * (256 if RELEASE >= (2, 10) else 1)]
        counts += [4 * blocks, 4 * blocks, cub.SCAN_BY_KEY]
    if k <= _SHORT_ROW:
        return counts
    return largest(counts, [8 * rows * k, rows * k * item_bytes, *_sorting(rows, k, item_bytes)])


@rule("topk")
def _topk(given: Given, results: Results, card: Card) -> Plan:
    source, k = given["self"], given["k"] if given["sorted"] else 0
    selecting = _selecting(*_rows(source, given["dim"]), k, source.element_size(), card)
    return Plan(after=[*copies(source), *selecting])


rule("kthvalue")(copying("self"))


@rule("median", "nanmedian")
def _median(given: Given, results: Results, card: Card) -> Plan:
    """Of everything, it is read from a sorted copy."""
    source = given["self"]
    if "dim" in given:
        return Plan(before=copies(source))
    sorting = _sorting(1, source.numel(), source.element_size())
    return Plan(
        before=[*copies(source), size(source), 8 * source.numel()],
        after=beyond(results[0], sorting),
    )


@rule("mode")
def _mode(given: Given, results: Results, card: Card) -> Plan:
    source = given["self"]
    return Plan(after=copies(source.transpose(given["dim"], -1)))


@rule("searchsorted", "bucketize")
def _search(given: Given, results: Results, card: Card) -> Plan:
    tensors = (given.get(name) for name in ("self", "sorted_sequence", "boundaries", "sorter"))
    return Plan(after=copies(*(t for t in tensors if isinstance(t, Tensor))))


@rule("isin.Tensor_Tensor")
def _isin(given: Given, results: Results, card: Card) -> Plan:
    """A few elements are compared with all. Many are sorted, by way of their unique values."""
    count, tested = given["elements"].numel(), given["test_elements"].numel()
    if tested < int(10 * count**0.145):
        return Plan(after=[count * tested, count])
    return Plan(not_derived="isin of many values")


@rule("randperm")
def _randperm(given: Given, results: Results, card: Card) -> Plan:
    """It sorts by random keys, of enough bits that a tie has a chance of a tenth."""
    count, result = given["n"], results[0]
    bits = min(64, math.ceil(math.log2(count - (6 * count**2 + 1) / (12 * math.log(0.9)))))
    key_bytes = 4 if bits <= 32 else 8
    storage = cub.sort(count, key_bytes, result.element_size(), max(bits, 1))
    return Plan(after=[size(result), count * key_bytes, count * key_bytes, storage])


@rule("multinomial")
def _multinomial(given: Given, results: Results, card: Card) -> Plan:
    """With replacement it searches cumulative sums. Without, it takes the top of noisy weights."""
    source, draws = given["self"], given["num_samples"]
    rows, length = _rows(source, -1)
    if given["replacement"] and draws > 1:
        storage = [cub.scan(length, source.element_size())] if rows == 1 else []
        return Plan(after=[*[size(source)] * 3, *storage])
    checks = [source.element_size()] * (2 if RELEASE >= (2, 12) else 0) + [1, 1]
    if draws == 1:
        return Plan(after=[*checks, size(source)])
    selecting = _selecting(rows, length, draws, source.element_size(), card)
    return Plan(after=[*checks, size(source), rows * draws * source.element_size(), *selecting])
