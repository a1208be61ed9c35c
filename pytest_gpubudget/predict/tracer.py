"""Follows operators on the CPU, and makes of the allocator model the requests that CUDA would."""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pytest_gpubudget import frames
from pytest_gpubudget.cards import Card
from pytest_gpubudget.census import Census
from pytest_gpubudget.patching import patched
from pytest_gpubudget.predict import autocast, kernels, tuning
from pytest_gpubudget.predict.allocator import Allocator, Block
from pytest_gpubudget.predict.host import kernel_for
from pytest_gpubudget.predict.operators import IN_PLACE_IN_BACKWARD, RELEASE, by_name, tensors_in
from pytest_gpubudget.predict.placement import CALL
from pytest_gpubudget.predict.places import MARKS, Owned, memory_of

__tracebackhide__ = True

#: These take tensors from both sides. Any other operator needs all of its tensors on one.
_CROSSING = {
    *("copy_", "_foreach_copy_", "set_", "resize_as_", "is_same_size", "is_set_to"),
    *("_pack_padded_sequence", "_has_compatible_shallow_copy_type"),
}
#: Their second argument, the indices, may stay on the host.
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"}
#: A weight that goes into one of these is being used, not built.
_LAYERS = {
    *("mm", "addmm", "bmm", "mv", "addmv", "convolution", "embedding", "_embedding_bag"),
    *("_embedding_bag_forward_only", "_rnn", "native_layer_norm", "native_batch_norm"),
}
#: These releases keep one for cuBLASLt. Later ones lend it cuBLAS's.
_HAS_LT_WORKSPACE, _LT_WORKSPACE_BYTES = (2, 9) <= RELEASE < (2, 13), 2**20
_NO_PLAN = kernels.Plan()
_UNUSUAL = "sparse, nested and subclass tensors"


class _Operator(NamedTuple):
    #: Kept so that its id stays taken.
    func: Any
    run: Callable[..., Any]
    name: str
    is_view: bool
    rule: kernels.Rule | None


_OPERATORS: dict[int, _Operator] = {}


def _describe(func: Any) -> _Operator:
    is_aten = isinstance(func, torch._ops.OpOverload)
    name = func.overloadpacket.__name__ if is_aten else ""
    operator = _Operator(
        func, kernel_for(func), name, is_aten and func.is_view, kernels.rule_for(func)
    )
    return _OPERATORS.setdefault(id(func), operator)


class _Entry(weakref.ref[Any]):
    """A storage on the device."""

    __slots__ = ("block", "is_inferred", "key", "size_bytes")
    key: int
    #: On the CPU, to notice a resize.
    size_bytes: int
    block: Block | None
    #: Nothing put it there: it was needed there.
    is_inferred: bool


class _Stream(threading.local):
    number = 0


STREAM = _Stream()


class Tracer:
    follows_operators = True
    #: Of the test that is running, for code that asks the redirected device about its memory.
    current: Tracer | None = None

    def __init__(self, card: Card, census: Census) -> None:
        self.card = card
        self._census = census
        settings = tuning.from_environment(os.environ)
        self.allocator = Allocator(settings)
        self.tune(settings)
        #: The peaks that the user's code reads and resets.
        self.users_mark = self.allocator.watermark()
        #: The allocated peak without cuDNN's workspaces, and at a convolution with its largest.
        self.least_bytes = self.most_bytes = 0
        #: Operators whose memory is not derived.
        self.not_derived: set[str] = set()
        self.other_devices: set[str] = set()
        #: The first lines at which a model that was never moved, and a host tensor, were counted.
        self.unmoved_model: str | None = None
        self.mixed: str | None = None
        self._workspace_bytes = tuning.cublas_workspace_bytes(card, os.environ)
        self._workspaces: dict[tuple[str, str, int], Block] = {}
        self._entries: dict[int, _Entry] = {}
        #: Storages die at any moment, so the allocator hears of it at the next operator.
        self._freed: deque[_Entry] = deque()
        #: A result, and the input whose block it takes over if that is gone by then.
        self._undecided: tuple[_Entry, _Entry] | None = None
        self._weights: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        #: While the test has put nothing on the device, a model that it uses is taken to be there.
        self.assumes_the_model = True
        #: How often what was counted so far has turned out to be the host's.
        self.restarts = 0
        self.mark = self.allocator.watermark()
        self._has_own_weights = False
        self._lock = threading.RLock()

    def tune(self, settings: tuning.Tuning) -> None:
        total = self.card.memory_bytes
        self.allocator.tuning = settings
        self.allocator.capacity = min(total - self.card.context_bytes, settings.share * total)

    def has(self, owner: object) -> bool:
        return id(owner) in self._entries or MARKS.has(owner)

    def was_given(self, owner: object) -> bool:
        entry = self._entries.get(id(owner))
        return MARKS.has(owner) or (entry is not None and not entry.is_inferred)

    def doubt(self, what: str) -> None:
        self.not_derived.add(what)

    def would_run_there(self, tensors: Sequence[Tensor]) -> bool:
        with torch._C.DisableTorchFunction():
            if any(self.has(owner) for tensor in tensors for owner, _ in memory_of(tensor)):
                return True
            is_training = any(tensor.requires_grad for tensor in tensors)
            return is_training and self.assumes_the_model

    def put(self, memory: Iterable[Owned], is_inferred: bool = False) -> None:
        with self._lock:
            self.settle()
            for owner, size in memory:
                if not is_inferred:
                    self._stop_assuming()
                self._enter(owner, size, size, is_inferred and not MARKS.has(owner))

    def _stop_assuming(self) -> None:
        """The test does use the device. So what it ran on the host until now is the host's."""
        if not self.assumes_the_model or self.mixed is not None:
            return
        self.assumes_the_model = False
        if self.unmoved_model is None:
            return
        self.unmoved_model = None
        while self._entries:
            self._free(self._entries.popitem()[1].block)
        self.release_workspaces()
        self.allocator.synchronize()
        self.allocator.empty_cache()
        self.allocator.reset(self.users_mark)
        self.reset_peaks()
        self.not_derived.clear()
        self.restarts += 1

    def reset_peaks(self) -> None:
        self.settle().reset(self.mark)
        self.least_bytes = self.most_bytes = self.allocator.allocated
        self._census.reset_peak()

    def memory(self) -> list[Owned]:
        """All that the code has put on the device."""
        found = [(entry(), entry.size_bytes) for entry in list(self._entries.values())]
        return [
            (owner, size) for owner, size in found if owner is not None and self.was_given(owner)
        ]

    def share_with_a_stream(self, tensor: Tensor) -> None:
        for owner, _ in memory_of(tensor):
            if (entry := self._entries.get(id(owner))) and entry.block:
                entry.block.is_shared = True

    def settle(self) -> Allocator:
        """Brings the allocator up to date."""
        with self._lock:
            if self._undecided is not None:
                (result, source), self._undecided = self._undecided, None
                if source() is None:
                    result.block, source.block = source.block, None
                    if result.block is not None:
                        self._census.leave(result.block)
                        self._census.enter(result.block, result.block.size, result())
                else:
                    result.block = self._allocate(result.size_bytes, result())
            while self._freed:
                self._free(self._freed.popleft().block)
        return self.allocator

    def release_workspaces(self) -> None:
        while self._workspaces:
            self._free(self._workspaces.popitem()[1])

    def close(self) -> None:
        self.settle()
        self._entries.clear()

    def run(self, func: Any, args: Any, kwargs: dict[str, Any], call: Callable[..., Any]) -> Any:
        operator = _OPERATORS.get(id(func)) or _describe(func)
        with torch._C.DisableTorchFunction():
            inputs = tensors_in((*args, *kwargs.values()) if kwargs else args)
            memory = [memory_of(tensor) for tensor in inputs]
            with self._lock:
                self.settle()
                on_device = self._place_inputs(operator, args, inputs, memory)
            result = call(operator.run, args, kwargs)
            results = result if isinstance(result, tuple | list) else (result,)
            for tensor in tensors_in(results):
                if not (tensor.is_cpu or tensor.is_meta):
                    self.other_devices.add(tensor.device.type)
            if on_device and not operator.is_view:
                plan = self._plan(operator, args, kwargs, inputs, results)
                with self._lock:
                    self._carry_out(plan, operator, results, memory)
                    if _HAS_LT_WORKSPACE and _adds_a_bias(operator, args):
                        self._need_workspace("cuBLASLt", _LT_WORKSPACE_BYTES)
        return result

    def _place_inputs(
        self, operator: _Operator, args: Any, inputs: list[Tensor], memory: list[list[Owned]]
    ) -> bool:
        """Whether the operator runs on the device, where its inputs then have to be."""
        on_device = is_given = False
        if self.assumes_the_model and (
            CALL.on_device or any(MARKS.has(owner) for parts in memory for owner, _ in parts)
        ):
            self._stop_assuming()
        for tensor, parts in zip(inputs, memory, strict=True):
            is_weight = type(tensor) is torch.nn.Parameter
            for owner, size in parts:
                if self.has(owner):
                    on_device, entry = True, self._enter(owner, size, size, False)
                    self._has_own_weights |= is_weight and not entry.is_inferred
                    is_given = is_given or not entry.is_inferred
                elif self._uses_unmoved_weight(operator, tensor, owner):
                    on_device, self.unmoved_model = True, self.unmoved_model or frames.users_line()
        if CALL.on_device is not None:
            return CALL.on_device
        if not inputs:  # Such as a buffer that a function or its derivative makes for itself.
            return self.would_run_there(tensors_in(CALL.args))
        if operator.name in _CROSSING:
            return on_device and operator.name != "_pack_padded_sequence"
        if on_device and not operator.is_view:
            indices = tensors_in(args[1:2]) if operator.name in _INDEXING else ()
            for tensor, parts in zip(inputs, memory, strict=True):
                # A number on the host can go into any operator.
                is_number = not tensor.dim() and not tensor.requires_grad
                if not is_number and not any(tensor is index for index in indices):
                    for owner, size in parts:
                        if is_given and size and not self.has(owner):
                            self.mixed = self.mixed or frames.users_line()
                            # Only a target, say, was moved. The rest of the model follows it.
                            is_output = tensor.requires_grad and not tensor.is_leaf
                            self.assumes_the_model |= is_output and not self._has_own_weights
                        self._enter(owner, size, size, True)
        return on_device

    def _uses_unmoved_weight(self, operator: _Operator, tensor: Tensor, owner: object) -> bool:
        if not self.assumes_the_model:
            return False
        if type(tensor) is torch.nn.Parameter or (tensor.requires_grad and tensor.is_leaf):
            self._weights[id(owner)] = owner
        if operator.is_view or id(owner) not in self._weights:
            return False
        is_training = tensor.requires_grad and torch.is_grad_enabled()
        return is_training or operator.name in _LAYERS or autocast.is_casting()

    def _plan(
        self, operator: _Operator, args: Any, kwargs: Any, inputs: list[Tensor], results: Any
    ) -> kernels.Plan:
        if any(map(_is_unusual, inputs)):
            return kernels.Plan(not_derived=_UNUSUAL)
        if operator.rule is None:
            return _NO_PLAN
        given = by_name(operator.func, args, kwargs) if operator.name else {}
        return operator.rule(given, results, self.card)

    def _carry_out(
        self, plan: kernels.Plan, operator: _Operator, results: Any, inputs: list[list[Owned]]
    ) -> None:
        if plan.not_derived:
            self.not_derived.add(plan.not_derived)
        scratch = [self._allocate(size) for size in plan.before]
        taken = {id(owner) for parts in inputs for owner, _ in parts}
        in_backward = torch._C._current_graph_task_id() != -1
        # What comes only of a model that was never moved is on the device no more than that.
        owners = [owner for parts in inputs for owner, _ in parts]
        is_given = CALL.on_device or any(map(self.was_given, owners or _owners(CALL.args)))
        source = None
        if in_backward and operator.name in IN_PLACE_IN_BACKWARD and len(inputs[0]) == 1:
            source = self._entries.get(id(inputs[0][0][0]))
        for position, value in list(enumerate(results))[:: -1 if plan.last_result_first else 1]:
            for owner, size in (m for tensor in tensors_in((value,)) for m in memory_of(tensor)):
                is_new = id(owner) not in taken
                if is_new and source is not None and source.size_bytes == size:
                    self._undecided = self._enter(owner, size, 0, not is_given), source
                elif is_new or id(owner) in self._entries:
                    self._enter(owner, size, plan.sizes.get(position, size), not is_given)
        scratch += [self._allocate(size) for size in plan.after]
        if (workspace := plan.cudnn_workspace) is not None:
            self.most_bytes = max(self.most_bytes, self.allocator.allocated + workspace.most_bytes)
            with patched(self, "least_bytes", self.least_bytes):
                scratch.append(self._allocate(workspace.likely_bytes))
        if plan.uses_cublas:
            self._need_workspace("cuBLAS", self._workspace_bytes)
        for block in reversed(scratch):
            self._free(block)

    def _need_workspace(self, library: str, size: int) -> None:
        """One for each thread and stream. On a GPU, backward has a thread of its own."""
        is_main = threading.current_thread() is threading.main_thread()
        in_backward = torch._C._current_graph_task_id() != -1
        key = (
            library,
            "backward" if in_backward else "main" if is_main else "other",
            STREAM.number,
        )
        if key not in self._workspaces and (block := self._allocate(size)):
            self._workspaces[key] = block

    def _enter(self, owner: object, size: int, on_cuda: int, is_inferred: bool) -> _Entry:
        entry = self._entries.get(id(owner))
        if entry is None:
            entry = self._entries[id(owner)] = _Entry(owner, self._release)
            entry.key, entry.size_bytes, entry.is_inferred = id(owner), size, is_inferred
            entry.block = self._allocate(on_cuda, owner)
        elif entry.size_bytes != size:
            old, entry.block, entry.size_bytes = entry.block, self._allocate(on_cuda, owner), size
            self._free(old)
        return entry

    def _release(self, entry: Any) -> None:
        if self._entries.pop(entry.key, None) is not None:
            self._freed.append(entry)
            self._census.garbage.note_death(entry.block.size if entry.block else 0)

    def _allocate(self, size: int, owner: object = None) -> Block | None:
        if not size:
            return None
        block = self.allocator.allocate(size, STREAM.number)
        self.least_bytes = max(self.least_bytes, self.allocator.allocated)
        self._census.enter(block, block.size, owner)
        self._census.mark_peak()
        return block

    def _free(self, block: Block | None) -> None:
        if block is not None:
            self._census.leave(block)
            self.allocator.free(block)


def _adds_a_bias(operator: _Operator, args: Any) -> bool:
    """Such a product goes to cuBLASLt."""
    is_product = operator.name in ("addmm", "_addmm_activation")
    return is_product and args[0].dim() == 1 and min(args[2].shape) > 1


def _owners(args: Any) -> list[Any]:
    return [owner for tensor in tensors_in(args) for owner, _ in memory_of(tensor)]


def _is_unusual(tensor: Tensor) -> bool:
    has_own_operators = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return has_own_operators or tensor.layout is not torch.strided or tensor.is_nested
