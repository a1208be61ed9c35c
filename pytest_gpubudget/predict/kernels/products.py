"""Matrix products and distances."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pytest_gpubudget.cards import Card
from pytest_gpubudget.predict.kernels.plan import Given, Plan, copies, rule, size


@rule("mm", "addmm", "_addmm_activation", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot")
@rule("vdot", "_int_mm", "_scaled_mm")
def _product(given: Given, results: Sequence[Any], card: Card) -> Plan:
    """cuBLAS takes a matrix that is row-major or column-major. Any other is copied."""
    names = ("mat1", "mat2", "batch1", "batch2", "mat")
    operands = [given[name] for name in names if name in given]
    if "beta" not in given:
        operands.insert(0, given["self"])
    copied = [size(matrix) for matrix in operands if not _suits_cublas(matrix)]
    return Plan(after=copied, uses_cublas=results[0].numel() > 0)


def _suits_cublas(matrix: Tensor) -> bool:
    if matrix.dim() < 2 or matrix.is_contiguous():
        return True
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
    return (across == 1 and down >= columns) or (down == 1 and across >= rows)


def _expanded(given: Given, result: Tensor) -> list[int]:
    batch = result.shape[:-2]
    return copies(*(given[name].expand(*batch, -1, -1) for name in ("x1", "x2")))


@rule("_cdist_forward")
def _cdist(given: Given, results: Sequence[Any], card: Card) -> Plan:
    return Plan(before=_expanded(given, results[0]))


@rule("_cdist_backward")
def _cdist_backward(given: Given, results: Sequence[Any], card: Card) -> Plan:
    """It writes out the gradient of every pair, and then sums them."""
    pairs = size(given["cdist"]) * given["x1"].shape[-1]
    return Plan(before=_expanded(given, given["cdist"]), after=[pairs])


@rule("_pdist_backward")
def _pdist_backward(given: Given, results: Sequence[Any], card: Card) -> Plan:
    return Plan(after=[max(len(given["self"]) - 1, 0) * size(given["self"])])
