"""torch's settings that hold for a whole process, and change what a step costs."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.backends import cuda

from pytest_gpubudget.plugin.alone import once
from pytest_gpubudget.tracking import internals

State = dict[str, Any]
_TF32 = "tf32|matmul_precision|fp32_precision"
#: Lightning and transformers set the first for deterministic algorithms.
VARIABLES = (
    *("CUBLAS_WORKSPACE_CONFIG", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"),
    "CUDA_LAUNCH_BLOCKING",
)
_VALIDATION, _DEVICE = "validation of distributions", "default device"


class Switch(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]
    #: A pattern that the source of a module matches, if that sets it.
    words: str


def _precisions() -> dict[str, Switch]:
    """Each after those that it inherits from."""
    kinds = (("generic", "all"), *(("cuda", kind) for kind in ("all", "matmul", "conv", "rnn")))
    return {
        "float32 precision of " + " ".join(kind): Switch(
            partial(internals.get_fp32_precision_getter, *kind),
            partial(internals.set_fp32_precision_setter, *kind),
            _TF32,
        )
        for kind in kinds
    }


def _set_variable(name: str, value: str) -> None:
    os.environ[name] = value
    if not value:
        del os.environ[name]


def _default_device() -> str:
    """`torch.get_default_device` would make a tensor there."""
    context = getattr(internals.GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return "" if context is None else str(context.device)


#: They are written in this order, as torch's older names for TF32 set its newer ones too.
SWITCHES = {
    "float32 matmul precision": Switch(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, _TF32
    ),
    "cudnn.allow_tf32": Switch(
        internals.get_cudnn_allow_tf32, internals.set_cudnn_allow_tf32, _TF32
    ),
    **(_precisions() if internals.RELEASE >= (2, 9) else {}),
    "cudnn.enabled": Switch(
        internals.get_cudnn_enabled, internals.set_cudnn_enabled, "cudnn.enabled"
    ),
    "cudnn.benchmark": Switch(
        internals.get_cudnn_benchmark, internals.set_cudnn_benchmark, "cudnn.benchmark"
    ),
    "cudnn.deterministic": Switch(
        internals.get_cudnn_deterministic, internals.set_cudnn_deterministic, "determinis"
    ),
    "mkldnn.enabled": Switch(internals.get_mkldnn_enabled, internals.set_mkldnn_enabled, "mkldnn"),
    "deterministic algorithms": Switch(
        torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode, "determinis"
    ),
    "anomaly detection": Switch(torch.is_anomaly_enabled, torch.set_anomaly_enabled, "anomaly"),
    **{
        f"{name} attention": Switch(
            getattr(cuda, f"{name}_sdp_enabled"), getattr(cuda, f"enable_{name}_sdp"), "_sdp"
        )
        for name in ("flash", "mem_efficient", "cudnn", "math")
    },
    _VALIDATION: Switch(
        partial(internals.find, "validate_args"),
        torch.distributions.Distribution.set_default_validate_args,
        "validate_args|torch.compile",
    ),
    "threads": Switch(torch.get_num_threads, torch.set_num_threads, "num_threads"),
    **{
        name: Switch(partial(os.getenv, name, ""), partial(_set_variable, name), name)
        for name in VARIABLES
    },
    # What any module has made on import depends on these.
    _DEVICE: Switch(_default_device, lambda name: torch.set_default_device(name or None), ""),
    "default dtype": Switch(torch.get_default_dtype, torch.set_default_dtype, ""),
    "gradients": Switch(torch.is_grad_enabled, torch.set_grad_enabled, ""),
}


def read() -> State:
    return {name: _value(switch) for name, switch in SWITCHES.items()}


def _value(switch: Switch) -> Any:
    with suppress(RuntimeError):  # An older name for TF32, once a newer one contradicts it.
        return switch.read()
    return None


def write(state: Mapping[str, Any]) -> None:
    for name, switch in SWITCHES.items():
        if state[name] is not None and _value(switch) != state[name]:
            switch.write(state[name])


def changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> State:
    return {name: value for name, value in after.items() if value != before[name]}


@contextmanager
def set_to(state: Mapping[str, Any]) -> Iterator[None]:
    """Afterwards each is as it was, unless the block has changed it."""
    before = read()
    write(state)
    began = read()
    for name in changes(before, began):
        once.forget(SWITCHES[name].words)
    is_undone = began[_VALIDATION] and not before[_VALIDATION]
    try:
        with _compiling_anew() if is_undone and internals.is_imported("patch") else nullcontext():
            yield
    finally:
        changed = changes(began, read())
        if changed.get(_DEVICE, "").startswith("cuda") and not torch.cuda.is_available():
            del changed[_DEVICE]  # The predicted GPU may be gone by the next test.
        write(before | changed)


@contextmanager
def _compiling_anew() -> Iterator[None]:
    """torch.compile turns the validation of distributions off, but only once in a process."""
    patch = internals.find("patch")

    @cache
    def patch_again() -> None:
        patch()
        SWITCHES[_VALIDATION].write(False)

    with internals.replaced("patch", staticmethod(patch_again)):
        yield
