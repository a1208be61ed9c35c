"""Keeping the trial runs of autotuning out of a GPU's peak.

cuDNN's search and the compilers try kernels on as much scratch as is free. That depends on the card
and on its other users, and only the first test of a process to meet a shape pays it.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial, wraps
from typing import Any

import torch

from pytest_gpubudget.devices.cuda.card_peaks import CardPeaks, Sizes
from pytest_gpubudget.system.patching import patched
from pytest_gpubudget.tracking import internals

_CONVOLUTIONS = (
    *("cudnn_convolution", "cudnn_convolution_transpose", "convolution_backward"),
    *("cudnn_convolution_relu", "cudnn_convolution_add_relu"),
)
#: What tries kernels after compiling, when they are first run: torch's methods, and Triton's.
_TUNERS, _TRITON = ("bench", "benchmark_sub_kernels"), "triton.runtime.autotuner"
#: Several times what seeing a convolution costs: it only ever excuses a slow step.
_CONVOLUTION_COST_S = 200e-6
#: cuDNN has other plans for memory that is aligned to fewer bytes.
_ALIGNMENT = 32


class Autotuning:
    """Hides the trial runs of cuDNN and the compilers from the cards' peaks."""

    def __init__(self, cards: Sequence[CardPeaks], release_workspaces: Callable[[], None]) -> None:
        self.overhead_s = 0.0
        self._cards, self._release_workspaces = cards, release_workspaces
        self._hooks = ExitStack()
        self._library: torch.library.Library | None = None
        self._tuners: set[str] = set()
        self._shapes: set[object] = set()
        #: The most that was allocated in a convolution that cuDNN searched for, and after one.
        self._during = self._after = 0

    @property
    def searched_bytes(self) -> int:
        """What the winners' workspaces add to that. A search may have another winner next time."""
        return self._during - self._after

    def restart(self) -> None:
        self._during = self._after = 0

    @property
    def sees_convolutions(self) -> bool:
        return self._library is not None

    def install(self) -> None:
        self._watch_the_flag()
        self._watch_compiling()
        self._watch_tuners()

    def remove(self) -> None:
        self._hooks.close()
        self._tuners.clear()
        if self._library is not None:
            internals.destroy(self._library)
            self._library = None

    @contextmanager
    def _trial(self, always_empties: bool = False) -> Iterator[None]:
        with ExitStack() as stack:
            for card in self._cards:
                stack.enter_context(card.leaving_out())
            before = self._in_use()
            yield
            grown = self._in_use().less(before)
            if _may_empty_the_cache():
                if grown.allocated > 0:  # cuBLAS may have been tried, and lost.
                    self._release_workspaces()
                if grown.reserved > 0 or always_empties:
                    torch.cuda.empty_cache()

    def _in_use(self) -> Sizes:
        return Sizes(*map(sum, zip(*(card.read("current") for card in self._cards), strict=True)))

    # Compilers

    def _watch_compiling(self) -> None:
        if (around := internals.find("install_callbacks")) is None:
            return

        # A callback of its own would be lost to `torch.compiler.reset()`.
        @contextmanager
        def around_compiling(*args: Any) -> Iterator[None]:
            keeps_memory = any(getattr(a, "name", "") == "CUDAGRAPH_RECORDING" for a in args)
            with nullcontext() if keeps_memory else self._trial(), around(*args):
                yield
            self._watch_tuners()

        self._hooks.enter_context(internals.replaced("install_callbacks", around_compiling))

    def _watch_tuners(self) -> None:
        """Those that have been imported by now."""
        tuners = [internals.place(name) for name in _TUNERS if internals.is_imported(name)]
        tuners.append((getattr(sys.modules.get(_TRITON), "Autotuner", None), "_bench"))
        for tuner, method in tuners:
            if hasattr(tuner, method) and method not in self._tuners:
                self._tuners.add(method)
                as_trial = self._as_trial(getattr(tuner, method))
                self._hooks.enter_context(patched(tuner, method, as_trial))

    def _as_trial(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def trial(*args: Any, **kwargs: Any) -> Any:
            with self._trial():
                return function(*args, **kwargs)

        return trial

    # cuDNN

    def _watch_the_flag(self) -> None:
        """Convolutions are left alone until `cudnn.benchmark` is set, in either of two ways."""
        set_flag = internals.find("set_cudnn_benchmark")

        def set_and_watch(is_on: bool) -> None:
            set_flag(is_on)
            self._watch_convolutions()

        attribute = vars(type(torch.backends.cudnn))["benchmark"]
        self._hooks.enter_context(patched(attribute, "setter", set_and_watch))
        self._hooks.enter_context(internals.replaced("set_cudnn_benchmark", set_and_watch))
        self._watch_convolutions()

    def _watch_convolutions(self) -> None:
        if self._library is None and internals.get_cudnn_benchmark():
            self._library = torch.library.Library("aten", "IMPL")
            for name in _CONVOLUTIONS:
                kernel = partial(self._convolve, getattr(torch.ops.aten, name).default)
                eager = torch.compiler.disable(kernel)
                self._library.impl(name, eager, "BackendSelect", with_keyset=True)

    def _convolve(self, operator: Any, keys: Any, *args: Any) -> Any:
        """A new shape is run twice: for the search, and for the workspace of its winner."""
        self.overhead_s += _CONVOLUTION_COST_S
        keys = keys.remove(internals.DispatchKey.BackendSelect)
        searches = keys.has(internals.DispatchKey.CUDA) and internals.get_cudnn_benchmark()
        if not searches or torch.cuda.is_current_stream_capturing():
            return operator.redispatch(keys, *args)
        with internals.DisableTorchFunction():
            shape, device = (id(operator), _settings(), *map(_describe, args)), args[0].device
        if shape not in self._shapes:
            self._shapes.add(shape)
            # The search empties the cache, so a test that is spared it has to as well.
            with self._trial(always_empties=True):
                operator.redispatch(keys, *args)
        card = next(each for each in self._cards if each.device == device)
        before = card.statistics()["allocated_bytes"]["all"]
        result = operator.redispatch(keys, *args)
        after = card.statistics()["allocated_bytes"]["all"]
        self._during = max(self._during, after["current"] + after["freed"] - before["freed"])
        self._after = max(self._after, after["current"])
        return result


def _describe(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        alignment = value.storage_offset() * value.element_size() % _ALIGNMENT
        return value.shape, value.stride(), value.dtype, value.device, alignment
    return tuple(value) if isinstance(value, list) else value


def _settings() -> object:
    """cuDNN searches again for each thread, and when one of these changes."""
    precision = None
    with suppress(RuntimeError):  # It was set for each kind of operator apart.
        precision = internals.get_cudnn_allow_tf32()
    deterministic = internals.get_cudnn_deterministic(), internals.get_deterministic_algorithms()
    return threading.get_ident(), precision, deterministic


def _may_empty_the_cache() -> bool:
    """Not under a CUDA graph's pool, where torch keeps cuDNN from doing so too."""
    is_allowed = internals.find("cuda_get_conv_benchmark_empty_cache") or (lambda: True)
    return is_allowed() and not torch.cuda.is_current_stream_capturing()
