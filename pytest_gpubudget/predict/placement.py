"""Which storages count as on the card: what the code has put there, and what is taken to be."""

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import Parameter

from pytest_gpubudget.predict.composites import autocast
from pytest_gpubudget.predict.device.redirector import CALL
from pytest_gpubudget.predict.device.residence import TAGS, Owned, memory_of
from pytest_gpubudget.predict.requests import Request, Requests
from pytest_gpubudget.predict.unmoved import UnmovedModels
from pytest_gpubudget.tracking import frames, internals
from pytest_gpubudget.tracking.ledger import Ledger, Storage, Use
from pytest_gpubudget.tracking.operators import Operator, are_ordinary, tensors_in

__tracebackhide__ = True

#: These take tensors from both sides. Any other operator needs all of its tensors on one.
_CROSSING = {
    *("copy_", "_foreach_copy_", "set_", "resize_as_", "is_same_size", "is_set_to"),
    *("_pack_padded_sequence", "_has_compatible_shallow_copy_type"),
}
#: These arguments, indices and lengths, may stay on the host.
_ON_EITHER_SIDE = {
    **dict.fromkeys(("index", "index_put", "index_put_", "_index_put_impl_"), slice(1, 2)),
    "_unsafe_index": slice(1, 2),
    "_ctc_loss": slice(2, 4),
    "_ctc_loss_backward": slice(3, 5),
}
#: A weight that goes into one of these is being used, not built.
_LAYERS = {
    *("mm", "addmm", "bmm", "mv", "addmv", "convolution", "embedding", "_embedding_bag"),
    *("_embedding_bag_forward_only", "_rnn", "native_layer_norm", "native_batch_norm"),
}


class Placement:
    """`allocate` requests blocks for storages, and `settle` carries out all that was requested."""

    def __init__(
        self,
        ledger: Ledger,
        requests: Requests,
        lock: "threading.RLock",
        allocate: Callable[[list[Request]], None],
        settle: Callable[[], None],
    ) -> None:
        self._ledger, self._requests, self._lock = ledger, requests, lock
        self._allocate, self._settle = allocate, settle
        #: While the test has put nothing on the device, a model that it uses is taken to be there.
        self.assumes_the_model = True
        #: Until then, the host's other tensors take blocks too, though nothing runs on the card.
        self.holds_the_host = False
        #: The first lines at which a model that was never moved, and a host tensor, were counted.
        self.unmoved_model: str | None = None
        self.mixed: str | None = None
        #: How often what was counted so far has turned out to be the host's.
        self.restarts = 0
        #: The code has moved a weight, and used it there.
        self.has_own_weights = False
        #: Compiled code is running that has nothing on the card, so its buffers are the host's.
        self.is_in_a_hosts_graph = False
        self._models = UnmovedModels()
        self._weights: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def has(self, owner: object) -> bool:
        storage = self._ledger.storages.get(id(owner))
        return (storage is not None and storage.counted_bytes >= 0) or TAGS.has(owner)

    def was_given(self, owner: object) -> bool:
        storage = self._ledger.storages.get(id(owner))
        is_counted = storage is not None and storage.counted_bytes >= 0 and not storage.is_inferred
        return is_counted or TAGS.has(owner)

    def would_run_there(self, tensors: Sequence[Tensor]) -> bool:
        with internals.DisableTorchFunction():
            if self._has_any(tensors):
                return True
            if not self.assumes_the_model:
                return False
            return any(tensor.requires_grad for tensor in tensors) or (
                self._assume_the_running_model() and self._has_any(tensors)
            )

    def _has_any(self, tensors: Sequence[Tensor]) -> bool:
        for tensor in tensors:
            for owner, _ in memory_of(tensor):
                if self.has(owner):
                    return True
        return False

    def are_the_hosts(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the code has left them there, though it uses the device."""
        if self.assumes_the_model:
            return False
        return are_ordinary(tensors) and not self.would_run_there(tensors)

    def put(self, memory: Iterable[Owned], is_inferred: bool) -> None:
        for owner, size in memory:
            if not is_inferred:
                self._stop_assuming()
            storage = self._ledger.storage_of(owner, size, "cpu")
            self._enter(storage, is_inferred and not TAGS.has(owner))

    def _stop_assuming(self) -> None:
        """The test does use the device. So what it ran on the host until now is the host's."""
        if not self.assumes_the_model or self.mixed is not None:
            return
        self.assumes_the_model = False
        if self.unmoved_model is not None or self.holds_the_host:
            self.unmoved_model = None
            self._start_again()

    def see_asked(self) -> None:
        """A test that asks about the card's memory means the card, and the host's is left out."""
        if self.holds_the_host and self.unmoved_model is None:
            self._start_again()

    def _start_again(self) -> None:
        with self._lock:
            self._settle()
            storages = list(self._ledger.storages.values())[::-1]
            self._requests.start_again([each for each in storages if each.block is not None])
            for each in storages:
                each.counted_bytes, each.held_bytes = -1, 0
            if self.holds_the_host:
                self.holds_the_host, self._ledger.garbage.collected_bytes = False, 0
            self.restarts += 1

    def hold(self, storages: Iterable[Storage]) -> None:
        """Gives blocks to what operators have made on the host. numpy's memory is not torch's."""
        new = []
        for each in storages:
            is_the_hosts = each.counted_bytes < 0 and each.device == "cpu"
            if is_the_hosts and each.held_bytes != each.size_bytes:
                each.held_bytes = each.size_bytes
                new.append((each, each.size_bytes))
        self._allocate(new)

    def place_inputs(self, operator: Operator, args: Any, uses: list[Use]) -> tuple[bool, bool]:
        """Whether the operator runs on the device, and whether that is by the code's own doing."""
        inputs = [use for use in uses if use[1].device == "cpu"]
        on_device = is_given = False
        tagged = [storage for _, storage in inputs if TAGS.has(storage())]
        if self.assumes_the_model and (CALL.on_device or tagged):
            self._stop_assuming()
        named = (CALL.is_assumed and self.assumes_the_model) or CALL.on_device
        if self.assumes_the_model and not operator.is_view:
            is_unplaced = named is False or any(each.counted_bytes < 0 for _, each in inputs)
            if is_unplaced and self._assume_the_running_model() and self.mixed is None:
                named = None if named is None else True  # It names the device of such a tensor.
        for tensor, storage in inputs:
            if storage.counted_bytes >= 0 or TAGS.has(storage()):
                on_device = True
                self._enter(storage, False)
                self.has_own_weights |= type(tensor) is Parameter and not storage.is_inferred
                is_given = is_given or not storage.is_inferred
            elif self.assumes_the_model and self._uses_unmoved_weight(operator, tensor, storage()):
                on_device, self.unmoved_model = True, self.unmoved_model or frames.users_line()
        # What comes only of a model that was never moved is on the device no more than that.
        is_own = is_given or bool(tagged) or bool(CALL.on_device)
        if not inputs:
            owners = (owner for each in tensors_in(CALL.args) for owner, _ in memory_of(each))
            is_own = is_own or any(map(self.was_given, owners))
        if named is not None:
            return named, is_own
        if not uses and not tensors_in(args):  # Such as a buffer that a function makes for itself.
            return self.would_run_there(tensors_in(CALL.args)), is_own
        if operator.name in _CROSSING:
            return on_device, is_own
        if on_device and not operator.is_view:
            self._bring_along(operator, args, inputs, is_given)
        return on_device, is_own

    def _bring_along(
        self, operator: Operator, args: Any, inputs: list[Use], is_given: bool
    ) -> None:
        """The inputs of an operator on the device have to be there."""
        indices = tensors_in(args[_ON_EITHER_SIDE.get(operator.name, slice(0))])
        for tensor, storage in inputs:
            # A number on the host can go into any operator.
            is_number = not tensor.dim() and not tensor.requires_grad
            if storage.counted_bytes >= 0 or is_number or any(tensor is i for i in indices):
                continue
            if is_given and storage.size_bytes:
                self.mixed = self.mixed or frames.users_line()
                # Only a target, say, was moved. The rest of the model follows it.
                is_output = tensor.requires_grad and not tensor.is_leaf
                self.assumes_the_model |= is_output and not self.has_own_weights
            self._enter(storage, True)

    def _assume_the_running_model(self) -> bool:
        """Counts it and its arguments, as if the test had moved them. False outside a model."""
        if (tensors := self._models.in_use()) is None:
            return False
        self.unmoved_model = self.unmoved_model or frames.users_line()
        with self._lock:
            self._settle()
            for _, storage in self._ledger.look_at(tensors):
                if storage.device == "cpu":
                    self._enter(storage, True)
        return True

    def _uses_unmoved_weight(self, operator: Operator, tensor: Tensor, owner: object) -> bool:
        if type(tensor) is Parameter or (tensor.requires_grad and tensor.is_leaf):
            self._weights[id(owner)] = owner
        if operator.is_view or id(owner) not in self._weights:
            return False
        is_training = tensor.requires_grad and torch.is_grad_enabled()
        return is_training or operator.name in _LAYERS or autocast.is_casting()

    def _enter(self, storage: Storage, is_inferred: bool) -> None:
        """Counts a storage that is new on the device, or has been resized."""
        if storage.counted_bytes != storage.size_bytes:
            if storage.counted_bytes < 0:
                storage.is_inferred = is_inferred
            storage.counted_bytes, held_bytes = storage.size_bytes, storage.held_bytes
            storage.held_bytes = 0
            if not held_bytes or held_bytes != storage.size_bytes:
                self._allocate([(storage, storage.size_bytes)])
