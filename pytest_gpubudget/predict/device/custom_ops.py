"""Operators that are written in Python, as those around Triton's kernels are."""

from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

from pytest_gpubudget.predict.device.intercepting import redirected_by
from pytest_gpubudget.predict.device.redirector import Redirector
from pytest_gpubudget.predict.device.residence import TAGS, memory_of
from pytest_gpubudget.tracking import frames, internals
from pytest_gpubudget.tracking.operators import tensors_in

__tracebackhide__ = True


def replacements() -> Iterator[tuple[Any, str, Any]]:
    """Each is an owner, a name, and what to put there."""
    kind = internals.find("CustomOpDef")
    register = kind.register_kernel

    def register_for_the_card(operator: Any, devices: Any, kernel: Any = None, /) -> Any:
        """The kernel that an operator is defined with, if CUDA would run it, is the CPU's too."""
        names = [devices] if devices is None or isinstance(devices, str) else list(devices)
        is_the_first = frames.caller((frames.OWN,)).startswith(frames.TORCH + "_library")
        if not (is_the_first and {None, "cuda"} & {*names}):
            return register(operator, devices, kernel)
        if kernel is None:
            return partial(register_for_the_card, operator, devices)
        register(operator, devices and sorted({*names, "cpu"}), _told_of_the_card(kernel))
        return kernel

    yield kind, "register_kernel", register_for_the_card


def _told_of_the_card(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """No mode is on inside an operator, so its code would find every tensor on the host."""

    @wraps(kernel)
    def run(*args: Any, **kwargs: Any) -> Any:
        if (outer := Redirector.current) is None:
            return kernel(*args, **kwargs)
        with internals.DisableTorchFunction():
            for tensor in filter(outer.has, tensors_in((*args, *kwargs.values()))):
                TAGS.put(memory_of(tensor))
        with internals.EnableTorchFunction(), redirected_by(Redirector(TAGS)):
            return kernel(*args, **kwargs)

    return run
