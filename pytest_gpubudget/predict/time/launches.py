"""What one call costs the host and the card, from its operator and its shapes."""

import copy
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.model.gpu_time import BLOCKING, GRAPHS, Launching, Reason
from pytest_gpubudget.predict.kernels.checked import CHECKED
from pytest_gpubudget.predict.kernels.cudnn import allows_tf32
from pytest_gpubudget.predict.time import (  # noqa: F401
    convolutions,
    losses,
    passes,
    products,
    roofline,
    rows,
    solvers,
    windows,
)
from pytest_gpubudget.predict.time.kernel import RULES, Call, Kernel
from pytest_gpubudget.predict.time.roofline import Constants
from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.ledger import Use
from pytest_gpubudget.tracking.operators import Known, Operator, by_name

#: Goes up in each release whose rules predict another time for any code.
VERSION = 7
#: Assumed, as no published step shows them. The host's time for each tensor in a list; from the
#: card's last kernel until a waiting host goes on; and to free a segment and request it again.
_LISTED_S, _WAKING_S, _SEGMENT_S = 0.5e-6, 10e-6, 200e-6
#: Assumed too: the share of the bus or link that data gets, the host's own rate in staging a
#: copy of pageable memory, and the latency of one hop of a collective.
PAYLOAD, _STAGING_GB_PER_S, _HOP_S = 0.8, 12, 5e-6
#: CUDA takes so much pageable memory along with the call.
_INLINE_BYTES = 2**16
#: With `cudnn.benchmark`, torch has ten plans tried. Each is taken to run twice.
_TRIAL_RUNS = 20
#: On a card, the host also waits for these.
_WAITING_SOLVERS = {
    *("_ctc_loss", "_ctc_loss_backward", "linalg_lstsq", "linalg_matrix_exp"),
    *("_linalg_check_errors", "_linalg_svd", "_linalg_eigh", "linalg_eig", "linalg_pinv"),
}
_OF_LISTS = ("_foreach_", "_amp_foreach", "_fused_ada", "_fused_sgd")
_CUDNN = {"convolution", "convolution_backward", "_rnn", "_rnn_backward"}
#: Their memory traffic is the least of what they do.
_SOLVERS = ("linalg_", "_linalg_", "_fft_", "cholesky", "triangular_solve")
#: Their rules give only the least that they take.
_AT_LEAST = {
    *(*solvers.COSTS, *products.PACKED),
    *("_cdist_forward", "_cdist_backward", "_ctc_loss", "_ctc_loss_backward"),
}
_UNUSUAL = "sparse, nested and subclass tensors"
_SEARCH = "the search of cudnn.benchmark for new shapes"


class Invocation(NamedTuple):
    """A call of an operator as the tracer saw it."""

    operator: Operator
    args: Any
    kwargs: Any
    result: Any
    inputs: list[Use]
    outputs: list[Use]
    known: Known

    @property
    def given(self) -> dict[str, Any]:
        return by_name(self.operator.func, self.args, self.kwargs)


class Launch:
    """The cost of one call. Equal calls share one of these."""

    __slots__ = (
        *("busy_s", "counts", "host_reason", "host_s", "kernels", "label", "largest", "link_s"),
        *("flops", "is_prefetched", "link_reason", "not_derived", "reasons", "waits"),
        *("is_debugged", "manner", "_others"),
    )

    def __init__(self, label: str, host_s: float, reasons: dict[Reason, float]) -> None:
        self.label, self.host_s = label, host_s
        #: The card's work, by reason and in all.
        self.reasons, self.busy_s = reasons, sum(reasons.values())
        self.host_reason: Reason = "launches"
        self.kernels: tuple[Kernel, ...] = ()
        #: Without the padding of its kernels' tiles.
        self.flops = 0
        #: The host goes on only once the card has done this and all before it.
        self.waits = False
        #: It is a wait that `torch.cuda.set_sync_debug_mode` tells of.
        self.is_debugged = False
        #: Of a collective or a copy, which the card's kernels do not have to wait for.
        self.link_s = 0.0
        self.link_reason: Reason = "link"
        #: It need not wait for the kernels that were launched before it.
        self.is_prefetched = False
        #: What it adds to the counters.
        self.counts: dict[str, int] = {}
        self.not_derived: str | None = None
        #: The elements of its largest tensor, the length of that one's rows, and their width.
        self.largest = (0, 0, 0)
        self.manner: Launching | None = None
        self._others: dict[Launching, Launch] = {}

    def launched(self, manner: Launching) -> "Launch":
        """The same work, where a CUDA graph launches it, or where the host waits for each."""
        if self.waits or self.link_s or not (self.busy_s or manner == GRAPHS):
            return self
        if manner not in self._others:
            other = self._others[manner] = copy.copy(self)
            other.manner, other._others = manner, {}
            if manner == BLOCKING:
                other.waits, other.host_reason = True, "syncs"
                other.host_s += _WAKING_S
            else:
                other.host_s = 0.0
        return self._others[manner]

    def waiting(self, is_debugged: bool = True) -> "Launch":
        self.waits, self.host_reason, self.is_debugged = True, "syncs", is_debugged
        self.host_s += _WAKING_S
        self.counts["gpu_syncs"] = 1
        return self


class Launches:
    """Prices calls for one card. If its speeds are not known, they only have their counts."""

    def __init__(self, card: Card, constants: Constants = roofline.FITTED) -> None:
        self.card, self.constants = card, constants
        host_us = card.speeds.launch_us if card.speeds else None
        self.launch_s = (host_us or constants.launch_us) / 1e6
        self.of_a_graph = Launch("CUDA graph", self.launch_s, {})

    def seconds(self, kernel: Kernel) -> float:
        speeds = self.card.speeds
        return roofline.seconds(kernel, self.card, speeds, self.constants) if speeds else 0.0

    def of_operator(self, seen: Invocation) -> Launch:
        launch: Launch = seen.known.launch or self.priced(seen, seen.given)
        seen.known.launch = launch
        return launch

    def priced(self, seen: Invocation, given: dict[str, Any]) -> Launch:
        operator = seen.operator
        is_cudnns = operator.name in _CUDNN and internals.get_cudnn_enabled()
        inputs, outputs = ([use[0] for use in uses] for uses in (seen.inputs, seen.outputs))
        has_tf32 = allows_tf32("conv" if is_cudnns else "matmul")
        launch = self.of_call(operator, Call(given, inputs, outputs, self.card, has_tf32))
        if operator.flops is not None:
            launch.flops = operator.flops(seen.args, seen.result)
            if "tensor_cores" not in launch.reasons:
                launch.counts["plain_flops"] = launch.flops
        return launch

    def of_call(self, operator: Operator, call: Call) -> Launch:
        name = operator.name.removesuffix("_")
        is_listed = name.startswith(_OF_LISTS) and name not in RULES
        rule = passes.listed if is_listed else RULES.get(name, passes.elementwise)
        tensors = [*call.inputs, *call.outputs]
        is_empty = not any(tensor.numel() for tensor in call.outputs or tensors)
        launch = self.of_kernels(operator.label or name, () if is_empty else rule(call))
        launch.host_s += is_listed * _LISTED_S * len(tensors)
        if not is_empty:
            largest = max(tensors, key=torch.Tensor.numel)
            launch.largest = largest.numel(), (1, *largest.shape)[-1], largest.element_size()
        if not _is_derived(operator, name):
            launch.not_derived = operator.label
        if transposes := sum(kernel.kind == "transpose" for kernel in launch.kernels):
            launch.counts["transposes"] = transposes
        return launch.waiting() if _waits(operator, name, call) else launch

    def of_kernels(self, label: str, kernels: Iterable[Kernel]) -> Launch:
        kernels, reasons = tuple(kernels), defaultdict[Reason, float](float)
        for kernel in kernels:
            usual = kernel._replace(elements=0) if kernel.is_unaligned else kernel
            reasons[roofline.reason_for(kernel)] += self.seconds(usual)
            if kernel.is_unaligned:
                reasons["unaligned"] += self.seconds(kernel) - self.seconds(usual)
        launch = Launch(label, self.launch_s, dict(reasons))
        launch.kernels = kernels
        return launch

    def of_one_pass(self, label: str, size_bytes: int) -> Launch:
        return self.of_kernels(label, [Kernel("stream", size_bytes)])

    def of_unusual(self, seen: Invocation) -> Launch:
        """Their shapes do not tell what is computed, so it is one pass over their storages."""
        operator = seen.operator
        sizes = [storage.size_bytes for _, storage in (*seen.inputs, *seen.outputs)]
        sparse_bytes = sum(each.size_bytes for tensor, each in seen.inputs if tensor.is_sparse)
        if sparse_bytes and operator.name.endswith("_"):  # It updates only the rows that it names.
            sizes = [min(size, sparse_bytes) for size in sizes]
        launch = self.of_one_pass(operator.label or operator.name, sum(sizes))
        launch.not_derived = _UNUSUAL
        return launch

    def of_transfer(
        self, label: str, size_bytes: int, waits: bool = True, is_pinned: bool = False
    ) -> Launch:
        """The host stages pageable memory itself, and so waits for all but a small copy."""
        gb_per_s = self.card.speeds.bus * PAYLOAD if self.card.speeds else _STAGING_GB_PER_S
        if not is_pinned:
            gb_per_s = min(gb_per_s, _STAGING_GB_PER_S)
        if is_staged := not (waits or is_pinned) and size_bytes > _INLINE_BYTES:
            label = f"{label}, of memory that is not pinned"
        launch = Launch(label, self.launch_s, {"bus": size_bytes / gb_per_s / 1e9})
        launch.counts["bus_bytes"] = size_bytes
        return launch.waiting(is_debugged=waits) if waits or is_staged else launch

    def of_search(self, convolution: Launch) -> Launch:
        """cuDNN times its plans for a new shape. None is faster than the one that it takes."""
        reasons: dict[Reason, float] = {"autotuning": _TRIAL_RUNS * convolution.busy_s}
        launch = Launch("cudnn.benchmark", _TRIAL_RUNS * self.launch_s, reasons).waiting(False)
        launch.host_reason, launch.not_derived = "autotuning", _SEARCH
        return launch

    def of_wait(self, label: str, is_debugged: bool = True) -> Launch:
        return Launch(label, 0.0, {}).waiting(is_debugged)

    def of_flush(self, segments: int) -> tuple[Launch, Launch]:
        """It waits for the card, which is then idle while segments are freed and requested again.

        The call counts even if it frees none, as in a test whose tensors all share one segment.
        """
        call = Launch("empty_cache", self.launch_s, {})
        freeing = Launch("empty_cache", segments * _SEGMENT_S, {})
        call.waits, call.counts = segments > 0, {"cache_flushes": 1, "segments": segments}
        call.host_reason = freeing.host_reason = "segments"
        return call, freeing

    def of_collective(self, kind: str, ranks: int, size_bytes: float, overlaps: bool) -> Launch:
        """By the ring algorithm, with all the cards on one link."""
        link, seconds = self.card.speeds and self.card.speeds.link, 0.0
        if link and ranks > 1:
            seconds = size_bytes / (link * 1e9 * PAYLOAD) + _HOP_S * (ranks - 1).bit_length()
        launch = Launch(kind, self.launch_s, {} if overlaps else {"link": seconds})
        launch.link_s = seconds * overlaps
        if not link and ranks > 1:
            launch.not_derived = "collectives on a card without a link speed"
        return launch


def switch_of(operator: Operator) -> Callable[[], Hashable] | None:
    """Reads those of torch's settings that decide the operator's kernels, if any do."""
    if operator.name in _CUDNN:
        return lambda: (internals.get_cudnn_enabled(), allows_tf32("conv"), allows_tf32("matmul"))
    if operator.name.removesuffix("_") in passes.SCATTERS:
        return torch.are_deterministic_algorithms_enabled
    is_a_product = operator.flops is not None or "mm" in operator.name
    return partial(allows_tf32, "matmul") if is_a_product else None


def _is_derived(operator: Operator, name: str) -> bool:
    if name in RULES:
        return name not in _AT_LEAST
    if operator.syncs or name == "_linalg_check_errors":
        return True
    is_plain = name in CHECKED or torch.Tag.pointwise in operator.func.tags
    is_plain = is_plain or name.startswith(("_foreach_", "_fused_", "_amp_", "_assert", "_thnn"))
    return operator.func.namespace == "aten" and is_plain and not name.startswith(_SOLVERS)


def _waits(operator: Operator, name: str, call: Call) -> bool:
    if name == "equal":
        return call.inputs[0].shape == call.inputs[1].shape
    if name == "histc":  # It has to find its range first.
        return bool(call.given["min"] == call.given["max"])
    if name == "segment_reduce":
        return not call.given["unsafe"] and call.given["lengths"] is not None
    if name == "repeat_interleave":
        return call.given["output_size"] is None
    return operator.syncs or name in _WAITING_SOLVERS
