"""Following what the user's code says about devices, when every device is the CPU.

`profiler.device` is an ordinary CPU device, so `x.to(device)` does nothing that an operator would
show. A function mode sees the call itself, and knows that device by its identity.
"""

from __future__ import annotations

import enum
import inspect
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext, _device_constructors

from pytest_gpubudget import frames
from pytest_gpubudget.errors import CannotPredict
from pytest_gpubudget.modes import function_mode, function_modes, hide_from_dynamo
from pytest_gpubudget.patching import in_new_threads, patched
from pytest_gpubudget.predict.operators import tensors_in
from pytest_gpubudget.predict.places import Places, memory_of

__tracebackhide__ = True


class Where(enum.Enum):
    DEVICE = enum.auto()
    HOST = enum.auto()
    #: The CPU, which may stand for either. What the tensor meets will tell.
    UNSURE = enum.auto()


#: `profiler.device`. It is equal to any other CPU device.
NAMED = torch.device("cpu")
_STANDING_FOR = {where: torch.device("cpu") for where in Where}
_MEANINGS = {id(device): where for where, device in _STANDING_FOR.items()}
_TENSOR_TYPE = re.compile(r"torch\.(cuda\.)?(\w+Tensor)")
#: The frames between a caller and this mode.
_PLUMBING = (
    *(frames.OWN + "predict", frames.TORCH + "overrides.py"),
    *(inspect.getfile(DeviceContext), frames.TORCH + "_dynamo"),
)


class _Call(threading.local):
    """The torch function that this thread is in."""

    #: Whether it named the device or the host; None if it named neither.
    on_device: bool | None = None
    args: tuple[Any, ...] = ()


CALL = _Call()


class Placer:
    """With `may_name_it`, the code has `profiler.device` at hand, so "cpu" may mean the host."""

    #: Whether "cuda" stands for the predicted device, in the whole process.
    redirects = False
    #: What it is called then. A rank has a card of its own.
    cuda = torch.device("cuda", 0)

    def __init__(self, places: Places, may_name_it: bool) -> None:
        self.places = places
        self._own_cpu = Where.UNSURE if may_name_it else Where.DEVICE
        self.call = torch.compiler.disable(self._call)
        #: Called with each torch function, before it runs.
        self.before: Callable[[Any], None] | None = None

    def has(self, tensor: Tensor) -> bool:
        is_there = self.places.was_given if self.redirects else self.places.has
        with torch._C.DisableTorchFunction():
            return any(is_there(owner) for owner, _ in memory_of(tensor))

    def saw_it_named(self) -> None:
        self._own_cpu = Where.HOST

    def meaning(self, device: object, skipping: tuple[str, ...] = _PLUMBING) -> Where | None:
        """None for a device that is neither the CPU nor stood in for."""
        if device is NAMED:
            self.saw_it_named()
            return Where.DEVICE
        if id(device) in _MEANINGS:
            return _MEANINGS[id(device)]
        kind, _ = _kind_and_index(device)
        if kind == "cuda" and self.redirects:
            check_card(device)
            return Where.DEVICE
        if kind != "cpu":
            return None
        if frames.is_users(frames.caller(skipping)):
            return Where.HOST if self.redirects else self._own_cpu
        # A library spells out "cpu" for the host, and has an object for the device that it chose.
        return Where.HOST if isinstance(device, str) or self.redirects else Where.UNSURE

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.before is not None:
            self.before(func)
        if handler := _HANDLERS.get(func):
            return handler(self, func, args, kwargs)
        device = kwargs.get("device")
        if device is None and torch._C._len_torch_function_stack():
            device = _default_device() if func in _device_constructors() else None
        if self.redirects and kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        if device is None or (where := self.meaning(device)) is None:
            return self._run(None, func, args, kwargs)
        kwargs = kwargs | {"device": _STANDING_FOR[where]}
        if func in (torch.as_tensor, torch.asarray) and args and isinstance(args[0], Tensor):
            return self._move(where, func, args, kwargs)
        return self._run(where is Where.DEVICE, func, args, kwargs)

    def _run(self, on_device: bool | None, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        outer = CALL.on_device, CALL.args
        CALL.on_device, CALL.args = on_device, args
        try:
            result = func(*args, **kwargs)
        finally:
            CALL.on_device, CALL.args = outer
        if on_device is None and self.places.follows_operators:
            return result
        made = [t for t in tensors_in((result,)) if not (args and t is args[0])]
        if made and (any(map(self.has, tensors_in(args))) if on_device is None else on_device):
            self._relocate(self.places.put, *made)
        return result

    def _relocate(self, change: Callable[[Any], None], *tensors: Tensor) -> None:
        with torch._C.DisableTorchFunction():
            for tensor in tensors:
                change(memory_of(tensor))

    def _move(self, where: Where, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A move is a copy, as on a GPU: the copy and its source have lives of their own."""
        tensor = args[0]
        with torch._C.DisableTorchFunction():
            is_weight = isinstance(tensor, torch.nn.Parameter) or (
                tensor.requires_grad and tensor.is_leaf
            )
        is_there = self.has(tensor)
        goes = where is Where.DEVICE or (where is Where.UNSURE and (is_there or is_weight))
        if goes and where is Where.DEVICE and isinstance(tensor, torch.nn.Parameter):
            self.places.saw_a_model_moved()
        result = self._run(goes, func, args, kwargs)
        if goes == is_there and (goes or where is Where.HOST):
            return result
        if result is tensor:
            # Where the device poses as the CPU, a weight stays the leaf that it is there.
            if is_weight and goes and not self.redirects:
                self._relocate(self.places.put, tensor)
                return tensor
            result = self._run(goes, Tensor.to, (tensor, tensor.dtype), {"copy": True})
        with torch._C.DisableTorchFunction():
            if goes != is_there and result.grad_fn is not None:
                back = Where.DEVICE if is_there else Where.HOST
                result.grad_fn.register_hook(partial(_move_gradient, back))
        return result

    def _to(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        target = args[1] if len(args) > 1 else kwargs.get("device", kwargs.get("other"))
        if isinstance(target, Tensor):
            return self._move(self._place_of(target), func, args, kwargs)
        is_device = isinstance(target, str | int | torch.device)
        if not is_device or (where := self.meaning(target)) is None:
            return self._run(None, func, args, kwargs)
        return self._move(where, func, *_naming(_STANDING_FOR[where], 1, args, kwargs))

    def _cpu(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self._move(Where.HOST, func, args, kwargs)

    def _cuda(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.redirects:
            return func(*args, **kwargs)
        device = args[1] if len(args) > 1 else kwargs.get("device")
        self.meaning(self.cuda if device is None else device)
        layout = {"memory_format": kwargs.get("memory_format", torch.preserve_format)}
        return self._move(Where.DEVICE, Tensor.to, (args[0], _STANDING_FOR[Where.DEVICE]), layout)

    def _type(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """As in `x.type(torch.cuda.FloatTensor)`."""
        kind = args[1] if len(args) > 1 else kwargs.get("dtype")
        name = f"{kind.__module__}.{kind.__name__}" if isinstance(kind, type) else str(kind)
        if kind is None and self._pretends() and self.has(args[0]):
            return func(args[0]).replace("torch.", "torch.cuda.", 1)
        if not (self.redirects and (named := _TENSOR_TYPE.fullmatch(name))):
            return self._run(None, func, args, kwargs)
        where = Where.DEVICE if named[1] else Where.HOST
        return self._move(where, Tensor.to, (args[0], getattr(torch, named[2]).dtype), {})

    def _lstm(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Whether oneDNN has a 16-bit LSTM depends on the processor, so it is never asked."""
        is_narrow = torch.is_autocast_enabled("cpu") or args[0].element_size() < 4
        was_enabled = torch._C._get_mkldnn_enabled()
        torch._C._set_mkldnn_enabled(was_enabled and not is_narrow)
        try:
            return self._run(None, func, args, kwargs)
        finally:
            torch._C._set_mkldnn_enabled(was_enabled)

    def _pin(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return args[0].clone() if self.redirects else func(*args, **kwargs)

    def _parse_to(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """`Module.to` would lose the device's identity here."""
        target, where = args[0] if args else kwargs.get("device"), None
        if isinstance(target, Tensor):
            where = self._place_of(target)
        elif isinstance(target, str | int | torch.device):
            where = self.meaning(target, skipping=(frames.OWN, frames.TORCH))
            args, kwargs = _naming(NAMED, 0, args, kwargs) if where else (args, kwargs)
        device, *rest = func(*args, **kwargs)
        if where is not None and device.type == "cpu":
            device = _STANDING_FOR[Where.DEVICE if where is Where.UNSURE else where]
            if where is Where.DEVICE and self._pretends():
                device = torch.device(target) if isinstance(target, str) else self.cuda
        return device, *rest

    def _new_device(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if len(args) == 1 and (args[0] is NAMED or id(args[0]) in _MEANINGS):
            return args[0]
        if self.redirects and len(args) == 1 and type(args[0]) is int:
            return func("cuda", args[0])
        return func(*args, **kwargs)

    def _like_its_source(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """For functions whose result is not made by an operator."""
        where = self.meaning(kwargs.get("device"))
        if where is not None:
            kwargs = kwargs | {"device": _STANDING_FOR[where]}
        return self._run(where is Where.DEVICE if where else self.has(args[0]), func, args, kwargs)

    def _place_of(self, tensor: Tensor) -> Where:
        if self.has(tensor):
            return Where.DEVICE
        return Where.HOST if self.redirects else Where.UNSURE

    def _device_of(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if (device := func(*args)).type != "cpu":
            return device
        where = self._place_of(args[0])
        return self.cuda if where is Where.DEVICE and self._pretends() else _STANDING_FOR[where]

    def _answer(self, func: Any, args: Any, kwargs: dict[str, Any], on_cuda: object) -> Any:
        return on_cuda if self._pretends() and self.has(args[0]) else func(*args)

    def _index_of(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self._answer(func, args, kwargs, on_cuda=self.cuda.index)

    def _pretends(self) -> bool:
        """torch itself is told the truth, so that it never reaches for CUDA."""
        if not self.redirects:
            return False
        return not frames.caller(_PLUMBING).startswith((frames.TORCH, frames.OWN))


_TENSOR: Any = Tensor
_HANDLERS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((Tensor.to, Tensor.type_as), Placer._to),
    **dict.fromkeys((Tensor.new_tensor, Tensor.new, Tensor.__deepcopy__), Placer._like_its_source),
    Tensor.cpu: Placer._cpu,
    Tensor.cuda: Placer._cuda,
    Tensor.type: Placer._type,
    torch.lstm: Placer._lstm,
    Tensor.pin_memory: Placer._pin,
    torch._C._nn._parse_to: Placer._parse_to,
    torch.device: Placer._new_device,
    _TENSOR.device.__get__: Placer._device_of,
    _TENSOR.is_cuda.__get__: partial(Placer._answer, on_cuda=True),
    _TENSOR.is_cpu.__get__: partial(Placer._answer, on_cuda=False),
    Tensor.get_device: Placer._index_of,
}


def _move_gradient(where: Where, gradients: tuple[Tensor | None, ...], _: object) -> Any:
    """A gradient goes back to where its tensor came from."""
    if (placer := _Mode.placer) is None or gradients[0] is None:
        return None
    return (placer.call(Tensor.to, (gradients[0], _STANDING_FOR[where]), {}),)


def _naming(device: torch.device, position: int, args: Any, kwargs: dict[str, Any]) -> Any:
    if len(args) > position:
        return (*args[:position], device, *args[position + 1 :]), kwargs
    return args, kwargs | {"device": device}


def _default_device() -> torch.device | None:
    contexts = [mode for mode in function_modes() if isinstance(mode, DeviceContext)]
    return contexts[-1].device if contexts else None


def for_the_user(device: torch.device) -> torch.device:
    """Where CUDA is redirected, tensors say that they are on it, and so does `profiler.device`."""
    return Placer.cuda if device is NAMED and Placer.redirects else device


def _kind_and_index(device: object) -> tuple[str, str]:
    kind, _, index = (f"cuda:{device}" if type(device) is int else str(device)).partition(":")
    return kind, index


def check_card(device: object) -> None:
    """A rank may also say card 0, as one does that is shown no card but its own."""
    kind, index = _kind_and_index(device)
    if kind == "cuda" and index not in ("", "0", str(Placer.cuda.index)):
        raise cannot_stand_in(f"a second GPU (cuda:{index})")


def cannot_stand_in(what: str) -> CannotPredict:
    line = frames.users_line()
    return CannotPredict(f"--gpu-budget-redirect-cuda cannot stand in for {what}, at {line}")


class _Mode(TorchFunctionMode):
    """Has no state of its own, as a thread that got it may outlive the test that started it."""

    placer: Placer | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return _in_a_graph(func, args, kwargs) if Placer.redirects else func(*args, **kwargs)
        placer = _Mode.placer
        return func(*args, **kwargs) if placer is None else placer.call(func, args, kwargs)


def _in_a_graph(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """All of redirection that torch.compile can trace."""
    if func is Tensor.cuda:
        return args[0]
    if func is Tensor.to and len(args) > 1 and _is_cuda(args[1]):
        args = (args[0], "cpu", *args[2:])
    if _is_cuda(kwargs.get("device")):
        kwargs = {**kwargs, "device": "cpu"}
    return func(*args, **kwargs)


def _is_cuda(value: object) -> bool:
    if isinstance(value, torch.device):
        return value.type == "cuda"
    return isinstance(value, str) and value.startswith("cuda")


@contextmanager
def placing(placer: Placer) -> Iterator[None]:
    """Hands the calls to `placer`, in place of an outer one."""
    with ExitStack() as stack:
        if _Mode.placer is None:
            hide_from_dynamo(_Mode)
            stack.enter_context(in_new_threads(partial(function_mode, _Mode)))
            stack.enter_context(_inside_torch())
        stack.enter_context(patched(_Mode, "placer", placer))
        stack.enter_context(function_mode(_Mode))
        yield


@contextmanager
def _inside_torch() -> Iterator[None]:
    """A mode is off while torch handles a call, and so in the user's code that torch calls back."""
    autograd: Any = torch.autograd
    hook_up, find_restore = saved_tensors_hooks.__init__, torch.serialization._get_restore_location
    tag = torch.serialization.location_tag

    def hook_up_placing(self: Any, pack_hook: Any, unpack_hook: Any) -> None:
        hooks = (pack_hook, unpack_hook)
        is_offloading = type(self).__module__ != "torch.utils.checkpoint"
        hook_up(self, *(_placed(h) if is_offloading and inspect.isroutine(h) else h for h in hooks))

    def tag_placed(storage: Any) -> str:
        placer = _Mode.placer
        if Placer.redirects and placer is not None and placer.places.was_given(storage.untyped()):
            return str(Placer.cuda)
        return str(tag(storage))

    def find_restore_placing(map_location: Any) -> Any:
        def restore(storage: Any, location: str) -> Any:
            target = location if map_location is None else map_location
            target = target.get(location, location) if isinstance(target, dict) else target
            placer = _Mode.placer
            if placer is None or (where := placer.meaning(target)) is None:
                return usual(storage, location)
            if where is Where.DEVICE:
                placer.places.put([(storage.untyped(), storage.nbytes())])
            return storage

        usual = find_restore(map_location)  # type: ignore[no-untyped-call]
        return usual if callable(map_location) else restore

    with (
        patched(autograd, "_engine_run_backward", _placed(autograd._engine_run_backward)),
        patched(saved_tensors_hooks, "__init__", hook_up_placing),
        patched(torch.serialization, "location_tag", tag_placed),
        patched(torch.serialization, "_get_restore_location", find_restore_placing),
    ):
        yield


def _placed(function: Callable[..., Any]) -> Callable[..., Any]:
    def with_the_mode(*args: Any, **kwargs: Any) -> Any:
        with function_mode(_Mode):
            return function(*args, **kwargs)

    return with_the_mode
