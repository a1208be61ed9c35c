"""Matrix products, distances, and recurrent cells."""

import math

import torch
from torch import Tensor

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.predict.kernels.plan import (
    Given,
    Plan,
    Results,
    copies,
    rule,
    size,
    steady,
    wide,
)
from pytest_gpubudget.predict.kernels.reducing import staging
from pytest_gpubudget.tracking.internals import RELEASE
from pytest_gpubudget.tracking.modes import unseen

#: cuBLASLt's workspace. torch 2.9 to 2.11 keep it, earlier ones take it for each product, and later
#: ones lend it cuBLAS's.
_LT_BYTES = 2**20


@rule("mm", "addmm", "_addmm_activation", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot")
@rule("vdot", "_int_mm", "_scaled_mm")
@steady
def _product(given: Given, results: Results, card: Card) -> Plan:
    """cuBLAS takes a matrix that is row-major or column-major. Any other is copied."""
    names = ("mat1", "mat2", "batch1", "batch2", "mat")
    operands = [given[name] for name in names if name in given]
    if "beta" not in given:
        operands.insert(0, left := given["self"])
        if RELEASE >= (2, 13) and left.dim() == 3 and left.shape[2] == 1 and not left.is_complex():
            return Plan()  # A batch of outer products has a kernel in Triton.
    copied = [size(matrix) for matrix in operands if not suits_cublas(matrix)]
    if "vec" in given and not given["vec"].stride(0):
        copied += copies(given["vec"])
    plan = Plan(after=copied, uses_cublas=results[0].numel() > 0)
    if RELEASE >= (2, 12) or "mat1" not in given or not _is_a_bias(given["self"], given["mat2"]):
        return plan
    if RELEASE >= (2, 9):
        return plan._replace(lasting=("cuBLASLt", _LT_BYTES))
    return plan._replace(after=[*copied, _LT_BYTES])


def _is_a_bias(term: Tensor, right: Tensor) -> bool:
    """A product that adds one goes to cuBLASLt."""
    return term.dim() == 1 and min(right.shape) > 1


def suits_cublas(matrix: Tensor) -> bool:
    if matrix.is_contiguous() or matrix.dim() < 2:
        return True
    down, across = matrix.stride()[-2:]
    return (across == 1 and down >= matrix.size(-1)) or (down == 1 and across >= matrix.size(-2))


def _expanded(given: Given, result: Tensor) -> list[int]:
    batch = result.shape[:-2]
    return copies(*(given[name].expand(*batch, -1, -1) for name in ("x1", "x2")))


@rule("_cdist_forward")
def _cdist(given: Given, results: Results, card: Card) -> Plan:
    return Plan(before=_expanded(given, results[0]))


@rule("_cdist_backward")
def _cdist_backward(given: Given, results: Results, card: Card) -> Plan:
    """It writes out the gradient of every pair, and then sums them."""
    *batch, rows, others = given["cdist"].shape
    pairs = _summing(given["x1"], (math.prod(batch), others, rows), card)
    return Plan(before=_expanded(given, given["cdist"]), after=pairs)


@rule("_pdist_backward")
def _pdist_backward(given: Given, results: Results, card: Card) -> Plan:
    rows = len(given["self"])
    return Plan(after=_summing(given["self"], (1, max(rows - 1, 0), rows), card))


def _summing(points: Tensor, shape: tuple[int, int, int], card: Card) -> list[int]:
    with unseen():
        pairs = torch.empty(*shape, points.shape[-1], dtype=points.dtype, device="meta")
    return [size(pairs), *staging(pairs, 1, wide(pairs), card)]


@rule("_thnn_fused_lstm_cell_backward_impl", "_thnn_fused_gru_cell_backward")
def _cell_backward(given: Given, results: Results, card: Card) -> Plan:
    """A bias's gradient is that of the gates, summed over the batch."""
    gates = results[0]
    is_summed = given["has_bias"] and gates is not None
    return Plan(after=staging(gates, 0, wide(gates), card) if is_summed else ())
