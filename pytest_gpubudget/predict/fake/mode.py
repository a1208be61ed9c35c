"""The dispatch mode that skips computing, and all that is in force together with it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pytest_gpubudget.predict.fake import checkpoints, compiling, libraries, storages
from pytest_gpubudget.predict.fake.operators import Operators
from pytest_gpubudget.predict.fake.reading import functions, unknown
from pytest_gpubudget.predict.fake.rebinding import rebound
from pytest_gpubudget.predict.fake.storages import Storages
from pytest_gpubudget.system.patching import in_new_threads, patched
from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.internals import TorchDispatchMode
from pytest_gpubudget.tracking.modes import (
    constructing_subclasses,
    following_parts,
    function_mode,
)
from pytest_gpubudget.tracking.operators import are_ordinary, in_parts, is_composite

__tracebackhide__ = True


class NoData(TorchDispatchMode):
    """The mode that skips computing. Each test has one, which its fixtures and its body share."""

    supports_higher_order_operators = True
    current: NoData | None = None

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.storages = Storages()
        self._operators = Operators(self.storages)
        self._files = checkpoints.Guard()

    @contextmanager
    def active(self) -> Iterator[None]:
        with (
            compiling.eagerly(),
            checkpoints.without_data(self._files) as for_files,
            unknown.in_math() as for_math,
            rebound([*for_files, *for_math, functions.for_assert_close()]),
            libraries.adapted(),
            # It draws again until every value is within bounds.
            internals.replaced("no_grad_trunc_normal_", lambda t, *_, **__: _drawn(t)),
            internals.replaced("validate_args", False),
            _making_current(self),
            storages.resizable(),
            constructing_subclasses(),
            functions.answering(),
            in_new_threads(self._in_this_thread),
            self,
        ):
            yield

    @staticmethod
    def suspended() -> AbstractContextManager[None]:
        """Tensors that are made in this block have their data."""
        return _making_current(None)

    @contextmanager
    def _in_this_thread(self) -> Iterator[None]:
        """Beneath the modes that it has already, which are to see each operator first."""
        count = internals.len_torch_dispatch_stack()
        others = [internals.pop_torch_dispatch_stack(None) for _ in range(count)]
        for mode in (self, *reversed(others)):
            internals.push_on_torch_dispatch_stack(mode)
        try:
            with function_mode(functions.Readings):
                yield
        finally:  # The thread is at its end, and the others each take one off.
            internals.pop_torch_dispatch_stack(None)

    def lacks_data(self, tensor: Tensor) -> bool:
        return self.storages.lacks_data(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if NoData.current is not self or not isinstance(func, internals.OpOverload):
            return func(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # The subclass goes first, and its own operators come here.
        if is_composite(func) and are_ordinary(args):
            return following_parts(self, func, partial(in_parts, func), args, kwargs)
        with internals.DisableTorchFunction():
            return self._operators.run(func, args, kwargs)


@contextmanager
def _making_current(mode: NoData | None) -> Iterator[None]:
    with patched(NoData, "current", mode), patched(Storages, "current", mode and mode.storages):
        yield


def _drawn(tensor: Tensor) -> Tensor:
    with torch.no_grad():
        return tensor.normal_()
