"""Following what the user's code says about devices, when every device is the CPU.

`x.to("cuda")` copies within the CPU's memory, and the copy is noted as being on the card. The
user's code is told `cuda:0` for it. torch itself is told the truth, so it never reaches for CUDA.
"""

from __future__ import annotations

import enum
import inspect
import os
import re
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pytest_gpubudget.model.errors import NeedsRealGpu
from pytest_gpubudget.predict import host
from pytest_gpubudget.predict.device import pinning, presence
from pytest_gpubudget.predict.device.residence import Residence, memory_of
from pytest_gpubudget.system.patching import patched
from pytest_gpubudget.tracking import frames, internals
from pytest_gpubudget.tracking.internals import DeviceContext, device_constructors, tree_map_only
from pytest_gpubudget.tracking.modes import function_modes, unseen
from pytest_gpubudget.tracking.operators import are_ordinary, in_parts, tensors_in

__tracebackhide__ = True


class Where(enum.Enum):
    DEVICE = enum.auto()
    HOST = enum.auto()


#: What torch is told of a tensor on the card. It is equal to any CPU device, and torch hands this
#: very object on, as in `empty(3, device=x.device)`.
ON_THE_CARD = torch.device("cpu")
_STANDING_FOR = {Where.DEVICE: ON_THE_CARD, Where.HOST: torch.device("cpu")}
#: That of a tensor on the host which is counted as if it had been moved.
_AS_IF_THERE = torch.device("cpu")
_TENSOR_TYPE = re.compile(r"torch\.(cuda\.)?(\w+Tensor)")
#: The frames between a caller and this mode.
PLUMBING = (
    *(frames.OWN + "predict", frames.TORCH + "overrides.py"),
    *(inspect.getfile(DeviceContext), frames.TORCH + "_dynamo"),
)
#: These parts of torch move tensors to the card and back, or insist on one. So they are told what
#: the user's code is.
_TOLD_OF_THE_CARD = tuple(
    frames.TORCH + name.replace("/", os.sep)
    for name in (
        *("distributed/fsdp", "distributed/_composable", "distributed/utils.py"),
        *("distributed/tensor/_api.py", "distributed/tensor/parallel", "nn/modules/batchnorm.py"),
        *("nn/utils/rnn.py", "amp/autocast_mode.py"),
    )
)
_ATTENTION_WEIGHTS = "a gradient for MultiheadAttention's weights"
_LINEAR_IN_PARTS = partial(in_parts, torch.ops.aten.linear.default)
#: These read each tensor in a list as a number. Only the start of a long one is searched.
_FROM_LISTS, _LOOKED_AT = {torch.tensor, torch.as_tensor, torch.asarray}, 256
_MAY_HOLD_TENSORS = (Tensor, tuple, list)


class _Call(threading.local):
    """The torch function that this thread is in."""

    #: Whether it named the device or the host; None if it named neither.
    on_device: bool | None = None
    args: tuple[Any, ...] = ()
    #: It named the device of a tensor that is only taken to be on the card.
    is_assumed = False


CALL = _Call()


class Redirector:
    """Runs a torch call on the CPU, and notes where the code meant its results to be."""

    #: What the predicted device is called. A rank has a card of its own.
    cuda = torch.device("cuda", 0)
    current: Redirector | None = None

    def __init__(self, residence: Residence) -> None:
        self.residence = residence
        #: Called before each torch function.
        self.before: Callable[[], None] | None = None
        self._widener = host.Widener()

    def has(self, *tensors: Tensor) -> bool:
        """Whether any of them is on the card."""
        is_there = self.residence.was_given
        with internals.DisableTorchFunction():
            for tensor in tensors:
                for owner, _ in memory_of(tensor):
                    if is_there(owner):
                        return True
        return False

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.before is not None:
            self.before()
        if handler := _HANDLERS.get(func):
            return handler(self, func, args, kwargs)
        if kwargs.get("pin_memory"):
            return pinning.marked(self.call(func, args, kwargs | {"pin_memory": False}))
        if func in _FROM_LISTS and args and type(args[0]) in (list, tuple):
            self._read_back(*(each for each in args[0][:_LOOKED_AT] if isinstance(each, Tensor)))
        device = kwargs.get("device")
        if device is None and internals.len_torch_function_stack():
            device = default_device() if func in device_constructors() else None
        if device is None or (where := meaning(device)) is None:
            return self._run(None, func, args, kwargs)
        if device is _AS_IF_THERE:
            with patched(CALL, "is_assumed", True):
                return self._run(None, func, args, kwargs)
        if where is Where.HOST and _is_from_cpp(func, device):
            return self._run(None, func, args, kwargs)
        kwargs = kwargs | {"device": _STANDING_FOR[where]}
        if func in (torch.as_tensor, torch.asarray) and args and isinstance(args[0], Tensor):
            return self._move(where, func, args, kwargs)
        return self._run(where is Where.DEVICE, func, args, kwargs)

    def _run(self, on_device: bool | None, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.residence.follows_operators:
            outer = CALL.on_device, CALL.args
            CALL.on_device, CALL.args = on_device, args
            try:
                result = func(*args, **kwargs)
            finally:
                CALL.on_device, CALL.args = outer
            if on_device is None:
                return result
        else:
            result = self._widener.run(func, args, kwargs)
        if not isinstance(result, _MAY_HOLD_TENSORS) or (args and result is args[0]):
            return result
        made = tensors_in((result,))
        if made and on_device is None:
            on_device = self.has(*tensors_in((*args, *kwargs.values()) if kwargs else args))
        if on_device:
            self._put(*made)
        return result

    def _put(self, *tensors: Tensor) -> None:
        with internals.DisableTorchFunction():
            for tensor in tensors:
                self.residence.receive(memory_of(tensor))

    def _move(self, where: Where, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A move is a copy, as on a GPU: the copy and its source have lives of their own."""
        tensor = args[0]
        is_there, goes = self.has(tensor), where is Where.DEVICE
        result = self._run(goes, func, args, kwargs)
        if goes == is_there:
            return result
        if result is tensor:
            is_later = any(arg is True for arg in args[1:]) or kwargs.get("non_blocking", False)
            how = {"copy": True, "non_blocking": is_later}
            result = self._run(goes, Tensor.to, (tensor, tensor.dtype), how)
        with internals.DisableTorchFunction():
            if result.grad_fn is not None:
                back = Where.DEVICE if is_there else Where.HOST
                result.grad_fn.register_hook(partial(_move_gradient, back))
        return result

    def _to(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        target = args[1] if len(args) > 1 else kwargs.get("device", kwargs.get("other"))
        if isinstance(target, Tensor):
            return self._move(self._place_of(target), func, args, kwargs)
        is_device = isinstance(target, str | int | torch.device)
        if not is_device or (where := meaning(target)) is None:
            return self._run(None, func, args, kwargs)
        return self._move(where, func, *_naming(_STANDING_FOR[where], 1, args, kwargs))

    def _cpu(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self._move(Where.HOST, func, args, kwargs)

    def _cuda(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        device = args[1] if len(args) > 1 else kwargs.get("device")
        check_card(device)
        how = {
            "memory_format": kwargs.get("memory_format", torch.preserve_format),
            "non_blocking": args[2] if len(args) > 2 else kwargs.get("non_blocking", False),
        }
        return self._move(Where.DEVICE, Tensor.to, (args[0], ON_THE_CARD), how)

    def _type(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """As in `x.type(torch.cuda.FloatTensor)`."""
        kind = args[1] if len(args) > 1 else kwargs.get("dtype")
        name = f"{kind.__module__}.{kind.__name__}" if isinstance(kind, type) else str(kind)
        if kind is None and _pretends() and self.has(args[0]):
            return func(args[0]).replace("torch.", "torch.cuda.", 1)
        if not (named := _TENSOR_TYPE.fullmatch(name)):
            return self._run(None, func, args, kwargs)
        where = Where.DEVICE if named[1] else Where.HOST
        return self._move(where, Tensor.to, (args[0], getattr(torch, named[2]).dtype), {})

    def _rnn(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Few processors have 16-bit RNNs, so a step that is only timed takes float32's."""
        is_cast = torch.is_autocast_enabled("cpu")
        if self.residence.follows_operators or not presence.is_shown():
            return self._run(None, func, args, kwargs)
        dtype = torch.get_autocast_dtype("cpu") if is_cast else args[0].dtype
        if dtype.itemsize > 2:
            return self._run(None, func, args, kwargs)

        with internals.DisableAutocast():
            wide = tree_map_only(Tensor, partial(host.converted, dtype=torch.float32), args)
            results = tuple(result.to(dtype) for result in func(*wide, **kwargs))
        if self.has(args[0]):
            self._put(*results)
        return results

    def _linear(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Where CUDA's parts are the CPU's, the commonest call is spared its kernel in Python."""
        is_usual = self.residence.follows_operators and not internals.is_any_autocast_enabled()
        if is_usual and len(args) == 3 and are_ordinary(args):
            source, weight, bias = args
            if bias is not None and source.dim() == weight.dim() == 2:
                func, args = torch.addmm, (bias, source, weight.t())
            elif source.is_contiguous():
                func = _LINEAR_IN_PARTS
        return self._run(None, func, args, kwargs)

    def _index(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Indices in a list or an array are copied to the card, where backward keeps them."""
        parts = args[1] if type(args[1]) is tuple else (args[1],)
        if any(map(_are_positions, parts)) and self.has(args[0]):
            make = partial(self._run, True, torch.tensor, kwargs={"device": ON_THE_CARD})
            args = args[0], tuple(make((p,)) if _are_positions(p) else p for p in parts), *args[2:]
        return self._run(None, func, args, kwargs)

    def _inexact(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Its parts are operators that are right elsewhere, so only this call can name it."""
        if self.has(*tensors_in(args)):
            self.residence.doubt(f"torch.{func.__name__}")
        return self._run(None, func, args, kwargs)

    def _attend(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        output, weights = self._run(None, func, args, kwargs)
        if weights is not None and weights.requires_grad and self.has(weights):
            doubt = weakref.WeakMethod(self.residence.doubt)
            weights.register_hook(lambda _: (name := doubt()) and name(_ATTENTION_WEIGHTS))
        return output, weights

    def _read(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """No operator shows these reads, but for that of a number which is formatted."""
        if self.residence.follows_operators:
            with internals.DisableTorchFunction():
                is_unseen = func is not Tensor.__format__ or args[0].dim()
                if is_unseen and not frames.caller(PLUMBING).startswith(frames.OWN):
                    self._read_back(args[0])
        return self._run(None, func, args, kwargs)

    def _ctc_loss(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """It needs its lengths on the host."""
        named = (kwargs.get(name) for name in ("input_lengths", "target_lengths"))
        if self.residence.follows_operators:
            self._read_back(*(each for each in (*args[2:4], *named) if isinstance(each, Tensor)))
        return self._run(None, func, args, kwargs)

    def _packing(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Its second result, the batch sizes or the lengths, is on the host."""
        sequences, sizes = self._run(None, func, args, kwargs)
        with unseen():
            return sequences, sizes.clone()

    def _read_back(self, *tensors: Tensor) -> None:
        with internals.DisableTorchFunction():
            for tensor in tensors:
                size = tensor.numel() * tensor.element_size()
                self.residence.read_back((owner, size) for owner, _ in memory_of(tensor)[:1])

    def _pin(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return pinning.pin(args[0])

    def _is_pinned(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return pinning.holds(args[0])

    def _module_to(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """`Module.to` would lose the device's identity here."""
        target, where = args[0] if args else kwargs.get("device"), None
        if isinstance(target, Tensor):
            where = self._place_of(target)
        elif isinstance(target, str | int | torch.device):
            where = meaning(target)
            args, kwargs = _naming(ON_THE_CARD, 0, args, kwargs) if where else (args, kwargs)
        device, *rest = func(*args, **kwargs)
        if where is not None and device.type == "cpu":
            device = _STANDING_FOR[where]
            if where is Where.DEVICE and _pretends():
                device = torch.device(target) if isinstance(target, str) else self.cuda
        return device, *rest

    def _new_device(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if len(args) == 1 and args[0] is ON_THE_CARD:
            return args[0]
        if len(args) == 1 and type(args[0]) is int:
            return func("cuda", args[0])
        return func(*args, **kwargs)

    def _like_its_source(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """For functions whose result is not made by an operator."""
        where = meaning(kwargs.get("device"))
        if where is not None:
            kwargs = kwargs | {"device": _STANDING_FOR[where]}
        return self._run(where is Where.DEVICE if where else self.has(args[0]), func, args, kwargs)

    def _place_of(self, tensor: Tensor) -> Where:
        return Where.DEVICE if self.has(tensor) else Where.HOST

    def _device_of(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if (device := func(*args)).type != "cpu":
            return device
        if self.has(args[0]):
            return self.cuda if _pretends() else ON_THE_CARD
        with internals.DisableTorchFunction():
            is_assumed = any(self.residence.has(owner) for owner, _ in memory_of(args[0]))
        return _AS_IF_THERE if is_assumed else _STANDING_FOR[Where.HOST]

    def _answer(self, func: Any, args: Any, kwargs: dict[str, Any], on_cuda: object) -> Any:
        return on_cuda if _pretends() and self.has(args[0]) else func(*args)

    def _index_of(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self._answer(func, args, kwargs, on_cuda=self.cuda.index)


def _is_from_cpp(func: Any, device: object) -> bool:
    """A subclass hands a derivative's arguments on, in which the card's device is the CPU."""
    is_new = type(device) is not str and device is not _STANDING_FOR[Where.HOST]
    return is_new and isinstance(func, internals.OpOverload)


def _are_positions(index: Any) -> bool:
    if type(index).__name__ == "ndarray":
        return bool(index.ndim) and index.dtype.kind in "bi"
    return type(index) is list and bool(index) and all(type(each) is int for each in index)


def _pretends() -> bool:
    return is_told_of_the_card(frames.caller(PLUMBING))


def is_told_of_the_card(file: str) -> bool:
    return not file.startswith((frames.TORCH, frames.OWN)) or file.startswith(_TOLD_OF_THE_CARD)


_TENSOR: Any = Tensor
_HANDLERS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((Tensor.to, Tensor.type_as), Redirector._to),
    **dict.fromkeys(
        (Tensor.new_tensor, Tensor.new, Tensor.__deepcopy__), Redirector._like_its_source
    ),
    Tensor.cpu: Redirector._cpu,
    Tensor.cuda: Redirector._cuda,
    Tensor.type: Redirector._type,
    **dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), Redirector._rnn),
    torch.nn.functional.linear: Redirector._linear,
    Tensor.__getitem__: Redirector._index,
    **dict.fromkeys((torch.isclose, Tensor.isclose, torch.unravel_index), Redirector._inexact),
    **dict.fromkeys((torch.native_batch_norm, torch.native_group_norm), Redirector._inexact),
    torch.nn.functional.multi_head_attention_forward: Redirector._attend,
    **dict.fromkeys((Tensor.tolist, Tensor.__repr__, Tensor.__format__), Redirector._read),
    **dict.fromkeys((torch.ctc_loss, torch.nn.functional.ctc_loss), Redirector._ctc_loss),
    **dict.fromkeys(
        (internals.pack_padded_sequence, internals.pad_packed_sequence), Redirector._packing
    ),
    Tensor.pin_memory: Redirector._pin,
    Tensor.is_pinned: Redirector._is_pinned,
    internals.parse_to: Redirector._module_to,
    torch.device: Redirector._new_device,
    _TENSOR.device.__get__: Redirector._device_of,
    _TENSOR.is_cuda.__get__: partial(Redirector._answer, on_cuda=True),
    _TENSOR.is_cpu.__get__: partial(Redirector._answer, on_cuda=False),
    Tensor.get_device: Redirector._index_of,
}


def _move_gradient(where: Where, gradients: tuple[Tensor | None, ...], _: object) -> Any:
    """A gradient goes back to where its tensor came from."""
    if (redirector := Redirector.current) is None or gradients[0] is None:
        return None
    return (redirector.call(Tensor.to, (gradients[0], _STANDING_FOR[where]), {}),)


def _naming(device: torch.device, position: int, args: Any, kwargs: dict[str, Any]) -> Any:
    if len(args) > position:
        return (*args[:position], device, *args[position + 1 :]), kwargs
    return args, kwargs | {"device": device}


def default_device() -> torch.device | None:
    contexts = [mode for mode in function_modes() if isinstance(mode, DeviceContext)]
    return contexts[-1].device if contexts else None


def meaning(device: object) -> Where | None:
    """None for a device that is neither the CPU nor stood in for."""
    if device is ON_THE_CARD:
        return Where.DEVICE
    kind, _ = _kind_and_index(device)
    if kind == "cuda":
        check_card(device)
        return Where.DEVICE
    return Where.HOST if kind == "cpu" else None


def _kind_and_index(device: object) -> tuple[str, str]:
    kind, _, index = (f"cuda:{device}" if type(device) is int else str(device)).partition(":")
    return kind, index


def check_card(device: object) -> None:
    """A rank may also say card 0, as one does that is shown no card but its own."""
    kind, index = _kind_and_index(device)
    if kind == "cuda" and index not in ("", "0", str(Redirector.cuda.index)):
        raise cannot_stand_in(f"a second GPU (cuda:{index})")


def cannot_stand_in(what: str) -> NeedsRealGpu:
    return NeedsRealGpu(f"A predicted GPU cannot stand in for {what}, at {frames.users_line()}")
