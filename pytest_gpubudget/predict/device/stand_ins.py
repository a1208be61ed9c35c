"""Letting code that names CUDA run on the predicted device."""

import multiprocessing.spawn
import os
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.model.errors import CannotPredict, NeedsRealGpu
from pytest_gpubudget.predict.composites import graphs, packed, whereabouts
from pytest_gpubudget.predict.device import (
    cuda_module,
    custom_ops,
    distributed,
    pinning,
    presence,
)
from pytest_gpubudget.predict.device.graphs import stand_ins as cuda_graphs
from pytest_gpubudget.predict.device.intercepting import redirected_by
from pytest_gpubudget.predict.device.redirector import (
    ON_THE_CARD,
    Redirector,
    Where,
    default_device,
    meaning,
)
from pytest_gpubudget.predict.device.residence import TAGS
from pytest_gpubudget.predict.device.triton_kernels import launching as triton_kernels
from pytest_gpubudget.predict.tracer import Tracer
from pytest_gpubudget.system import after_import, roles
from pytest_gpubudget.system.patching import Shared, added, patched
from pytest_gpubudget.tracking import frames, internals
from pytest_gpubudget.tracking.compiled import COMPILES_UNDER_MODE

__tracebackhide__ = True

_HUB_KERNELS = "USE_HUB_KERNELS"
_NEEDS_A_GPU = re.compile(
    r"not compiled with CUDA|CUDA driver version"
    r"|no NVIDIA driver|no CUDA GPUs|CUDA_HOME|lib(cuda|cublas|nccl|nvrtc)"
    r"|(be|expected)( on)?( an?| the)? (CUDA|GPU)\b|is_cuda\b|torch\.cuda\.\w+Tensor|_cuda_\w+"
    r"|with arguments from the 'CPU' backend|active drivers|CUDA (is )?not available|\bNCCL\b"
    r"|dummy base class|requires CUDA support|compiled without CUDA|attribute '_scatter'"
    r"|device type could not be determined|only CUDA tensors",
    re.IGNORECASE,
)


def _on_the_cpu(device: Any) -> Any:
    return "cpu" if str(device).startswith("cuda") else device


def _replacements() -> Iterator[tuple[Any, str, Any]]:
    yield from cuda_module.replacements()
    yield from cuda_graphs.replacements()
    yield from whereabouts.replacements()
    yield from _mixed_precision()
    yield from _data()
    yield from _grouping()
    yield from _for_any_device("Event")
    yield from _for_any_device("Stream")
    yield from _defaults()
    yield from _loading()
    yield from _tensor_types()
    yield from _subclasses()
    yield from triton_kernels.replacements()
    yield from custom_ops.replacements()
    yield from _flex_attention()
    yield from _nested_attention()
    yield from _child_processes()


def _mixed_precision() -> Iterator[tuple[Any, str, Any]]:
    """In a test that is told of no GPU, CUDA's turns itself off, as under plain pytest."""
    autocast, scaler = torch.autocast.__init__, torch.amp.GradScaler.__init__
    is_enabled, get_dtype = torch.is_autocast_enabled, torch.get_autocast_dtype

    def casting_on(device: Any) -> Any:
        return _on_the_cpu(device) if presence.is_shown() else device

    @wraps(autocast)  # torch.compile reads its signature.
    def start_autocast(self: Any, device_type: Any, dtype: Any = None, *a: Any, **k: Any) -> None:
        if device_type == "cuda" and dtype is None:
            dtype = get_dtype("cpu" if is_enabled("cpu") else "cuda")
        autocast(self, casting_on(device_type), dtype, *a, **k)
        if device_type == "cpu" and _is_for_the_host_alone():
            self._enabled, self.fast_dtype = is_enabled("cpu"), get_dtype("cpu")

    @wraps(scaler)
    def start_scaler(self: Any, device: Any = "cuda", *args: Any, **kwargs: Any) -> None:
        scaler(self, casting_on(device), *args, **kwargs)

    def meant(device_type: str) -> Any:
        """torch.compile saves and restores each device's own state."""
        is_traced = torch.compiler.is_dynamo_compiling()
        if not is_traced and frames.caller((frames.OWN,)).startswith(frames.TORCH + "_"):
            return device_type
        return casting_on(device_type)

    def dtype_of(device_type: str = "cuda") -> torch.dtype:
        return get_dtype(meant(device_type) if is_enabled("cpu") else device_type)

    def is_on(device_type: str = "cuda") -> bool:
        return is_enabled(meant(device_type))

    yield torch.autocast, "__init__", start_autocast
    yield torch.amp.GradScaler, "__init__", start_scaler
    yield torch, "is_autocast_enabled", is_on
    yield torch, "get_autocast_dtype", dtype_of
    yield torch, "get_autocast_gpu_dtype", dtype_of
    _, capturable = internals.place("get_capturable_supported_devices")
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.optim.") and capturable in vars(module):
            yield module, capturable, _capturable_devices


def _capturable_devices(supports_xla: bool = True) -> list[str]:
    """TorchScript compiles this, for `torch.distributed.optim`."""
    return ["cpu", "cuda"]


def _is_for_the_host_alone() -> bool:
    """The code's own autocast("cpu") leaves a model on the card as it is."""
    if torch.compiler.is_compiling() or (tracer := Tracer.current) is None:
        return False
    return not tracer.placement.assumes_the_model and not frames.caller((frames.OWN,)).startswith(
        frames.TORCH
    )


class _CardsGenerator(torch.Generator):
    """So that `randn(..., generator=g, device=g.device)` is on the card."""

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return Redirector.cuda if presence.is_asked_from_outside() else ON_THE_CARD


def _data() -> Iterator[tuple[Any, str, Any]]:
    real = torch.Generator

    class Kind(type(real)):  # type: ignore[misc]
        def __call__(cls, device: Any = "cpu") -> Any:
            return _CardsGenerator() if meaning(device) is Where.DEVICE else real(device)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

    yield from pinning.for_loaders()
    if not torch.cuda.default_generators:  # Those of real cards stay.
        generators = (torch.default_generator,) * (Redirector.cuda.index + 1)
        yield torch.cuda, "default_generators", generators
    yield torch, "Generator", Kind("Generator", (real,), {})


def _grouping() -> Iterator[tuple[Any, str, Any]]:
    """Clipping and averaging move a number to each group's device, which C++ has named."""
    name = internals.place("group_tensors_by_device_and_dtype")[1]
    group = internals.find("group_tensors_by_device_and_dtype")

    def group_placed(*args: Any, **kwargs: Any) -> Any:
        groups = group(*args, **kwargs)
        if torch.compiler.is_compiling():
            return groups
        return {(each[0][0][0].device, dtype): each for (_, dtype), each in groups.items()}

    for module in (torch.nn.utils.clip_grad, torch.optim.swa_utils):
        yield module, name, group_placed


def _for_any_device(name: str) -> Iterator[tuple[Any, str, Any]]:
    """`torch.Event` or `torch.Stream`. `generate` makes one for the card."""
    real = getattr(torch, name)

    class Kind(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls.__bases__ != (real,):  # Someone's subclass of this stand-in.
                return super().__call__(*args, **kwargs)
            device = args[0] if args else kwargs.get("device")
            is_cuda = str(device).startswith("cuda") or (device is None and presence.is_shown())
            if is_cuda and not frames.caller((frames.OWN,)).startswith(frames.TORCH):
                return getattr(torch.cuda, name)()
            return real(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

        def __subclasscheck__(cls, kind: type) -> bool:
            return issubclass(kind, real)

    yield torch, name, Kind(name, (real,), {})


def _defaults() -> Iterator[tuple[Any, str, Any]]:
    get_device, get_module = torch.get_default_device, torch.get_device_module
    set_type = torch.set_default_tensor_type
    has_set_the_device = False

    def device_by_default() -> torch.device:
        is_the_card = presence.is_asked_from_outside() and str(default_device()).startswith("cuda")
        return Redirector.cuda if is_the_card else get_device()

    def module_of(device: Any = None) -> Any:
        is_the_card = device is None and presence.is_shown() and presence.is_asked_from_outside()
        return torch.cuda if is_the_card else get_module(device)

    def set_type_and_device(kind: Any) -> None:
        nonlocal has_set_the_device
        name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
        is_cuda = name.startswith("torch.cuda.")
        set_type(name.replace(".cuda", "") if is_cuda else kind)
        if is_cuda or has_set_the_device:
            torch.set_default_device(Redirector.cuda if is_cuda else None)
        has_set_the_device = is_cuda

    yield torch, "get_default_device", device_by_default
    yield torch, "get_device_module", module_of
    yield torch, "set_default_tensor_type", set_type_and_device


def _loading() -> Iterator[tuple[Any, str, Any]]:
    restore: Any = torch.serialization.default_restore_location

    def restore_on_the_card(storage: Any, location: str) -> Any:
        """Where a `map_location` function leaves a storage to torch, as Lightning's does."""
        if Redirector.current is None or not location.startswith("cuda"):
            return restore(storage, location)
        Redirector.current.residence.put([(storage.untyped(), storage.nbytes())])
        return storage

    def load_script(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        module = load(f, _on_the_cpu(map_location), *args, **kwargs)
        return module.to(map_location) if str(map_location).startswith("cuda") else module

    load: Any = torch.jit.load
    yield torch.serialization, "default_restore_location", restore_on_the_card
    yield torch.jit, "load", load_script


def _tensor_types() -> Iterator[tuple[Any, str, Any]]:
    class Kind(type):
        def __call__(cls, *args: Any) -> Any:
            return getattr(torch, cls.__name__)(*args).cuda()

        def __instancecheck__(cls, instance: Any) -> bool:
            is_alike = isinstance(instance, getattr(torch, cls.__name__))
            return is_alike and Redirector.current is not None and Redirector.current.has(instance)

    for stem in ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Byte", "Bool"):
        name = f"{stem}Tensor"
        yield torch.cuda, name, Kind(name, (), {"__module__": "torch.cuda"})


def _subclasses() -> Iterator[tuple[Any, str, Any]]:
    """No mode sees a wrapper being made. It is where the tensors inside it are."""
    make = internals.find("make_wrapper_subclass")

    def make_on_the_cpu(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = _on_the_cpu(kwargs["device"])
        return make(*args, **kwargs)

    yield *internals.place("make_wrapper_subclass"), staticmethod(make_on_the_cpu)


def _flex_attention() -> Iterator[tuple[Any, str, Any]]:
    """It refuses to train on the CPU, though its plain mathematics can."""
    validate = internals.find("validate_device")

    def validate_without_a_card(*parts: torch.Tensor) -> None:
        if not presence.is_shown():
            validate(*parts)

    if COMPILES_UNDER_MODE:
        yield *internals.place("validate_device"), validate_without_a_card


def _nested_attention() -> Iterator[tuple[Any, str, Any]]:
    """The CPU has no fused kernel for it, and its plain mathematics takes no causal mask."""
    select = internals.find("select_sdp_backend")
    names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "enable_gqa")

    def select_for_the_card(*args: Any) -> Any:
        card, redirector = _card(), Redirector.current
        is_there = torch.compiler.is_compiling() or (redirector and redirector.has(args[0]))
        given = dict(zip(names, args, strict=True))
        fused = packed.backend_for(card, given) if card and is_there else None
        return select(*args) if fused is None else fused

    packed.register_kernels()
    yield *internals.place("select_sdp_backend"), select_for_the_card


def _child_processes() -> Iterator[tuple[Any, str, Any]]:
    """A process that multiprocessing starts afresh may be handed the device."""
    prepare = multiprocessing.spawn.get_preparation_data
    start = {"gpubudget": after_import.WhenUnpickled("torch", f"{__name__}:redirect_for_good")}
    yield multiprocessing.spawn, "get_preparation_data", lambda name: prepare(name) | start


def redirect_for_good() -> None:
    _FOR_GOOD.enter_context(redirecting())


@contextmanager
def _without_downloaded_kernels() -> Iterator[None]:
    """transformers would fetch compiled CUDA code, and has the same layers in torch."""
    is_ours = _HUB_KERNELS not in os.environ
    os.environ.setdefault(_HUB_KERNELS, "0")
    try:
        yield
    finally:
        if is_ours:
            os.environ.pop(_HUB_KERNELS, None)


def _card() -> Card | None:
    return presence.shown_card() if Tracer.current is None else Tracer.current.card


@contextmanager
def _redirected() -> Iterator[None]:
    presence.show_dynamo_the_real_functions()
    with ExitStack() as stack:
        for owner, name, value in list(_replacements()):
            stack.enter_context(internals.known_to_torchscript(value, getattr(owner, name, None)))
            stack.enter_context(added(owner, name, value))
        stack.enter_context(distributed.standing_in())
        stack.enter_context(graphs.as_on_cuda(_card))
        stack.enter_context(_without_downloaded_kernels())
        own, _ = roles.local_place() or (0, 1)
        stack.enter_context(patched(Redirector, "cuda", torch.device("cuda", own)))
        stack.enter_context(redirected_by(Redirector(TAGS)))
        yield


_REDIRECTED: Shared[None] = Shared(_redirected)
_FOR_GOOD = ExitStack()


def redirecting() -> AbstractContextManager[None]:
    """Code may name CUDA. If it asks for a GPU, it is still told the truth."""
    return _REDIRECTED.held(None)


@contextmanager
def standing_in(card: Card) -> Iterator[None]:
    """Code finds this card, and may use it."""
    with presence.showing(card), redirecting():
        yield


def as_shown(device: torch.device) -> torch.device:
    """What the user's code calls the device that it is measured on."""
    return Redirector.cuda if device.type == "cpu" and presence.is_shown() else device


def explain(error: BaseException) -> str | None:
    """Where an error says that only a real GPU will do: a message with the user's line."""
    if isinstance(error, NeedsRealGpu):
        return str(error)
    if isinstance(error, CannotPredict) or not isinstance(error, Exception):
        return None
    said = str(error).strip().partition("\n")[0]
    is_users_assertion = type(error) is AssertionError and "not compiled" not in said
    if is_users_assertion or not _NEEDS_A_GPU.search(said):
        return None
    return (
        "A predicted GPU cannot stand in for what this needs, such as a CUDA extension, "
        f"at {frames.users_line(error.__traceback__)}\n"
        f"{type(error).__name__}: {said[:300]}"
    )
