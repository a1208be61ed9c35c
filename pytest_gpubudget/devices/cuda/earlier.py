"""Which of the tensors that were on a GPU before the test it uses, however it reaches them.

Following the operators would change the peak. Instead each such tensor is given a subclass of its
own class, until anything looks at it. Every operator does, to ask for `__torch_function__`.
"""

import gc
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from pytest_gpubudget.devices.cuda.card_peaks import CardPeaks
from pytest_gpubudget.tracking import internals, reach
from pytest_gpubudget.tracking.internals import tree_leaves
from pytest_gpubudget.tracking.reach import reachable
from pytest_gpubudget.tracking.storages import Buffer, buffers_of

#: By id, the storages that importing the tests made. A test has these even when it runs alone.
_IMPORTED: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
#: By the id of a tensor that is watched: the tensor, and what to call at its first use.
_WATCHED: dict[int, tuple[weakref.ref[torch.Tensor], Callable[[], None]]] = {}


def note_imported() -> None:
    if internals.has_started_cuda():
        _IMPORTED.update((id(block.owner), block.owner) for _, block in _on_cards())


@dataclass
class _Storage:
    card: CardPeaks
    address: int
    size_bytes: int
    #: Tells when it is freed.
    reference: weakref.ref[Any]


class EarlierTensors:
    def __init__(self, cards: Sequence[CardPeaks]) -> None:
        #: By card, the bytes that the test has been seen to use.
        self.used_bytes = {card.device: 0 for card in cards}
        self._cards = {card.device: card for card in cards}
        self._storages: dict[int, _Storage] = {}
        #: The gradients of the weights that were used. Backward reaches them unseen.
        self._gradients: set[int] = set()
        self._graphs = internals.get_sequence_nr()
        self._settled: set[torch.device] = set()
        self._wholes: dict[int, list[list[weakref.ref[Any]]]] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            # A search by a profiler inside a measured test would look like use to that test.
            if not _WATCHED and any(card.foreign.allocated for card in self._cards.values()):
                stack.callback(self._close)
                self._watch_all()
                stack.enter_context(_looking_into_compiled_calls())
            yield

    def look_at_gradients(self) -> None:
        if self._gradients and internals.get_sequence_nr() != self._graphs:  # The test trains.
            while self._gradients:
                self._use(self._gradients.pop())

    def _watch_all(self) -> None:
        found = [(t, b) for t, b in _on_cards() if self._cards[b.device].is_foreign(b)]
        if any(id(block.owner) not in _IMPORTED for _, block in found):
            self._wholes = reach.wholes()
        keys = {id(tensor): id(block.owner) for tensor, block in found}
        with internals.DisableTorchFunction():
            gradients = [keys.get(id(t.grad)) if _is_weight(t) else None for t, _ in found]
        for (tensor, block), gradient in zip(found, gradients, strict=True):
            key = id(block.owner)
            freed = weakref.ref(block.owner, lambda _, key=key: self._freed(key))  # type: ignore[misc]
            card, address = self._cards[block.device], block.owner.data_ptr()
            self._storages[key] = _Storage(card, address, block.size_bytes, freed)
            _watch(tensor, lambda key=key, gradient=gradient: self._use(key, gradient))  # type: ignore[misc]

    def _use(self, key: int, gradient: int | None = None) -> None:
        if gradient is not None:
            self._gradients.add(gradient)
        if (storage := self._storages.pop(key, None)) is None:
            return
        card = storage.card
        # Run alone, the test would have made it only now.
        if key not in _IMPORTED and card.device not in self._settled:
            self._settled.add(card.device)
            card.settle()
        self.used_bytes[card.device] += card.claim_at(storage.address, storage.size_bytes)
        if key not in _IMPORTED:  # Run alone, the test would have made the rest too.
            rest = {id(each()) for whole in self._wholes.pop(key, ()) for each in whole}
            for other in (rest & self._storages.keys()).difference(_IMPORTED):
                self._wholes.pop(other, None)
                self._use(other)

    def _freed(self, key: int) -> None:
        if key in self._gradients:
            self._use(key)
        elif storage := self._storages.pop(key, None):
            storage.card.forget(storage.address, storage.size_bytes)

    def _close(self) -> None:
        self._storages.clear()
        while _WATCHED:
            if (tensor := _WATCHED.popitem()[1][0]()) is not None:
                _unwatch(tensor)


def _on_cards() -> list[tuple[torch.Tensor, Buffer]]:
    """Each tensor that has a storage of its own on a card. A wrapper's parts are such tensors."""
    tensors = [thing for thing in gc.get_objects() if issubclass(type(thing), torch.Tensor)]
    found = {}
    with internals.DisableTorchFunction():
        while tensors:
            tensor = tensors.pop()
            with suppress(Exception):  # The heap has tensors of any kind, and half-made ones.
                if tensor.is_cuda and _is_weight(tensor) and tensor.grad is not None:
                    tensors.append(tensor.grad)
                for block in buffers_of(tensor) if tensor.is_cuda else ():
                    if block.owner is tensor.untyped_storage():
                        found[id(tensor)] = tensor, block
    return list(found.values())


def _is_weight(tensor: torch.Tensor) -> bool:
    return tensor.is_leaf and tensor.requires_grad


def _watch(tensor: torch.Tensor, on_use: Callable[[], None]) -> None:
    with suppress(TypeError):  # Its class takes no subclass.
        object.__setattr__(tensor, "__class__", _watched_class(type(tensor)))
        _WATCHED[id(tensor)] = weakref.ref(tensor), on_use


def _unwatch(tensor: torch.Tensor) -> None:
    if original := vars(type(tensor)).get("_gpubudget_original"):
        object.__setattr__(tensor, "__class__", original)


@cache
def _watched_class(original: Any) -> type:
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def get_attribute(tensor: torch.Tensor, name: str) -> Any:
        if name == "__class__":  # `isinstance` asks, in any search of the heap.
            return original
        _unwatch(tensor)
        if entry := _WATCHED.pop(id(tensor), None):
            entry[1]()
        if name == "__torch_function__" and original is torch.Tensor:
            # torch asks only subclasses, and takes any other answer for an override.
            return internals.disabled_torch_function_impl
        return getattr(tensor, name)

    members = {
        "__getattribute__": get_attribute,
        "__module__": original.__module__,
        "__slots__": (),
        "_gpubudget_original": original,
    }
    watched: type = type(original)(original.__name__, (original,), members)
    return watched


@contextmanager
def _looking_into_compiled_calls() -> Iterator[None]:
    """Compiled code checks a tensor's class without a look at it, and would compile again."""
    enter, seen = internals.find("maybe_set_eval_frame"), set()

    def look_then_enter(callback: Any) -> Any:
        if callback and _WATCHED:
            call = sys._getframe(1).f_locals
            roots = [call.get("fn"), call.get("args"), call.get("kwargs")]
            if id(roots[0]) in seen:
                roots = [leaf for leaf in tree_leaves(roots) if isinstance(leaf, torch.Tensor)]
            seen.add(id(call.get("fn")))
            reachable(roots, through_globals=True)  # It looks at each.
        return enter(callback)

    with internals.replaced("maybe_set_eval_frame", look_then_enter):
        yield
