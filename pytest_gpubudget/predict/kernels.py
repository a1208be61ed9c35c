"""What a CUDA kernel allocates that the results of the CPU's do not show."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pytest_gpubudget.cards import Card
from pytest_gpubudget.predict import reductions

CONVOLUTIONS = "cuDNN convolution workspaces"
RNNS = "cuDNN RNNs"
ATTENTION = "cuDNN attention workspaces"
COLLECTIVES = "NCCL's buffers and streams"
COMPILED = "torch.compile graphs"


class Plan(NamedTuple):
    """Scratch is in bytes, and is freed when the operator ends."""

    #: Scratch that is allocated before the results, and after them.
    before: Sequence[int] = ()
    after: Sequence[int] = ()
    #: The size of results, by position, where it is not the CPU's.
    sizes: Mapping[int, int] = {}
    last_result_first: bool = False
    uses_cublas: bool = False
    #: What it allocates besides, which shapes do not tell.
    not_derived: str | None = None


#: Takes the arguments by name, the results, and the card.
Rule = Callable[[dict[str, Any], Sequence[Any], Card], Plan]

_LIBRARY_SCRATCH = (
    *("_linalg_", "linalg_cholesky", "linalg_eig", "linalg_inv", "linalg_l", "linalg_qr"),
    *("cholesky", "triangular_solve", "_fft_", "sort", "_unique", "unique_", "_ctc_loss"),
    *("_embedding_bag", "_native_multi_head", "_transformer_encoder", "_sparse_", "multinomial"),
)
_RULES: dict[str, Rule] = {}


def rule_for(func: Any) -> Rule | None:
    namespace, _, name = func.name().partition(".")[0].rpartition("::")
    if namespace in ("aten", "gpubudget") and not name.startswith(_LIBRARY_SCRATCH):
        return _RULES.get(name) or _RULES.get(name.removesuffix("_"))
    if namespace in ("profiler", "prim", "prims"):
        return None
    plan = Plan(not_derived=f"{namespace}::{name}" if namespace else name)
    if "c10d" in namespace or namespace == "fsdp":
        plan = Plan(not_derived=COLLECTIVES)
    return lambda *_: plan


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _wide(tensor: Tensor) -> int:
    """The bytes of the type in which its elements are summed."""
    return max(tensor.element_size(), 4)


def _copies(*tensors: Tensor | None) -> list[int]:
    return [_bytes(t) for t in tensors if t is not None and not t.is_contiguous()]


def _round_up(number: int, grain: int) -> int:
    return math.ceil(number / grain) * grain


@_rule("mm", "addmm", "_addmm_activation", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot")
@_rule("vdot", "_int_mm", "_scaled_mm")
def _product(given: dict[str, Any], results: Sequence[Any], card: Card) -> Plan:
    """cuBLAS takes a matrix that is row-major or column-major. Any other is copied."""
    names = ("mat1", "mat2", "batch1", "batch2", "mat")
    operands = [given[name] for name in names if name in given]
    if "beta" not in given:
        operands.insert(0, given["self"])
    copies = [_bytes(matrix) for matrix in operands if not _suits_cublas(matrix)]
    return Plan(after=copies, uses_cublas=results[0].numel() > 0)


def _suits_cublas(matrix: Tensor) -> bool:
    if matrix.dim() < 2 or matrix.is_contiguous():
        return True
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
    return (across == 1 and down >= columns) or (down == 1 and across >= rows)


def _reduction(total_bytes: Callable[[Tensor], int]) -> Rule:
    def rule(given: dict[str, Any], results: Sequence[Any], card: Card) -> Plan:
        source, dims = given["self"], given.get("dim")
        if "other" in given or not source.dim():
            return Plan()
        dims = [dims] if isinstance(dims, int) else dims or range(source.dim())
        copy = []
        is_widened = source.element_size() == 2 and results[0].dtype is torch.float32
        if "dtype" in given and source.dtype != results[0].dtype and not is_widened:
            copy = [source.numel() * results[0].element_size()]
        staging = reductions.scratch(
            tuple(zip(source.shape, source.stride(), strict=True)),
            tuple(dim % source.dim() for dim in dims),
            source.element_size(),
            # With an index, a total is a pair of a value and a 64-bit number.
            16 if "indices" in given or len(results) > 1 else total_bytes(results[0]),
            card,
        )
        return Plan(after=(*copy, *staging))

    return rule


_rule("sum", "nansum", "mean", "prod", "linalg_vector_norm")(_reduction(_wide))
_rule("max", "min", "amax", "amin", "any", "all")(_reduction(Tensor.element_size))
_rule("argmax", "argmin", "var", "std", "var_mean", "std_mean")(_reduction(lambda _: 16))


@_rule("_softmax", "_log_softmax")
def _softmax(given: dict[str, Any], results: Sequence[Any], card: Card) -> Plan:
    return Plan(after=_copies(given["self"]))


@_rule("_softmax_backward_data")
def _softmax_backward(given: dict[str, Any], results: Sequence[Any], card: Card) -> Plan:
    """It multiplies the gradient by the output before its kernel runs."""
    return Plan(after=[_bytes(given["output"]), *_copies(given["grad_output"])])


@_rule("_log_softmax_backward_data")
def _log_softmax_backward(given: dict[str, Any], results: Sequence[Any], card: Card) -> Plan:
    return Plan(after=_copies(given["grad_output"]))


@_rule("native_dropout")
def _dropout(given: dict[str, Any], results: Sequence[Any], card: Card) -> Plan:
    return Plan(last_result_first=True)


@_rule("log_sigmoid_forward")
def _log_sigmoid(given: dict[str, Any], results: Sequence[Any], card: Card) -> Plan:
    return Plan(sizes={1: 0})


def _statistics(source: Tensor, results: Sequence[Any]) -> dict[int, int]:
    return {n: results[n].numel() * _wide(source) for n in range(1, min(3, len(results)))}


@_rule("native_layer_norm", "_fused_rms_norm")
def _norm(given: dict[str, Any], results: Sequence[Any], card: Card) -> Plan:
    return Plan(before=_copies(given["input"]), sizes=_statistics(given["input"], results))


@_rule("native_layer_norm_backward", "_fused_rms_norm_backward")
def _norm_backward(given: dict[str, Any], results: Sequence[Any], card: Card) -> Plan:
    return Plan(before=_copies(given["input"]), after=_copies(given["grad_out"]))


@_rule("native_batch_norm", "_native_batch_norm_legit")
def _batch_norm(given: dict[str, Any], results: Sequence[Any], card: Card) -> Plan:
    source = given["input"]
    return Plan(before=_image_copies(source), sizes=_statistics(source, results))


@_rule("native_batch_norm_backward")
def _batch_norm_backward(given: dict[str, Any], results: Sequence[Any], card: Card) -> Plan:
    return Plan(before=_image_copies(given["grad_out"]))


def _image_copies(*images: Tensor) -> list[int]:
    """cuDNN takes channels first or last."""
    return _copies(*(i for i in images if i.dim() < 4 or not i.movedim(1, -1).is_contiguous()))


@_rule("convolution", "_convolution", "convolution_backward")
def _convolution(given: dict[str, Any], results: Sequence[Any], card: Card) -> Plan:
    images = [given[name] for name in ("input", "grad_output") if name in given]
    return Plan(before=_image_copies(*images), not_derived=CONVOLUTIONS)


@_rule("mkldnn_rnn_layer")
def _lstm(given: dict[str, Any], results: Sequence[Any], card: Card) -> Plan:
    """oneDNN's reserve depends on the processor. Any LSTM keeps four gates and the cell."""
    return Plan(sizes={3: 5 * _bytes(results[0]) if torch.is_grad_enabled() else 0})


@_rule("mse_loss", "smooth_l1_loss", "binary_cross_entropy", "huber_loss")
def _loss(given: dict[str, Any], results: Sequence[Any], card: Card) -> Plan:
    """The scalar is written over the element-wise losses, and so keeps their buffer."""
    if not given["reduction"]:
        return Plan()
    count = math.prod(torch.broadcast_shapes(given["self"].shape, given["target"].shape))
    size = count * results[0].element_size()
    if "delta" in given:  # huber_loss reduces into a tensor of its own.
        return Plan(before=[size])
    return Plan(sizes={0: size}, after=[] if "weight" in given else [size])


@_rule("embedding_dense_backward")
def _embedding_backward(given: dict[str, Any], results: Sequence[Any], card: Card) -> Plan:
    """Many indices are sorted, and their gradients summed ten rows at a time."""
    gradient, indices = given["grad_output"], given["indices"]
    copies, count = _copies(indices, gradient), indices.numel()
    if count <= 3072 and not given["scale_grad_by_freq"]:
        return Plan(before=copies)
    partial_sums = count // 10 + min(count, given["num_weights"])
    return Plan(
        before=[*copies, *[_bytes(indices)] * 2],
        after=[
            *[_bytes(indices)] * 3,
            partial_sums * indices.element_size(),
            partial_sums * gradient.shape[-1] * _wide(gradient),
        ],
    )


@_rule("_scaled_dot_product_flash_attention")
def _flash(given: dict[str, Any], results: Sequence[Any], card: Card) -> Plan:
    return Plan(sizes={6: 16, 7: 8})  # The state of the random numbers.


@_rule("_scaled_dot_product_efficient_attention")
def _efficient(given: dict[str, Any], results: Sequence[Any], card: Card) -> Plan:
    return Plan(sizes={2: 0, 3: 0})  # The state of the random numbers stays on the host.


@_rule("_scaled_dot_product_cudnn_attention")
def _cudnn(given: dict[str, Any], results: Sequence[Any], card: Card) -> Plan:
    return Plan(sizes={6: 8, 7: 8}, not_derived=ATTENTION)


@_rule("_scaled_dot_product_flash_attention_backward")
@_rule("_scaled_dot_product_cudnn_attention_backward")
def _flash_backward(given: dict[str, Any], results: Sequence[Any], card: Card) -> Plan:
    """The query's gradient is summed in float32; shared heads get a gradient for each user."""
    query, key = given["query"], given["key"]
    batch, heads, length, width = query.shape
    rows = batch * heads * _round_up(length, 128)
    shared = [_bytes(key) * heads // key.shape[1]] * 2 if heads != key.shape[1] else []
    return Plan(
        before=_copies(given["grad_out"].transpose(1, 2), given["out"].transpose(1, 2)),
        after=[4 * rows, 4 * rows * _round_up(width, 32 if width <= 192 else 256), *shared],
    )


@_rule("_scaled_dot_product_efficient_attention_backward")
def _efficient_backward(given: dict[str, Any], results: Sequence[Any], card: Card) -> Plan:
    """The query's gradient is summed in float32 tiles."""
    batch, heads, length, width = given["query"].shape
    tiles = 4 * batch * heads * _round_up(length, 64) * _round_up(width, 64)
    return Plan(
        before=_copies(given["grad_out_"].transpose(1, 2)),
        after=[4 * batch * heads * length, tiles],
    )
