"""Answering the torch functions that turn a tensor into Python's values, or check it for NaN."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pytest_gpubudget.model.errors import CannotPredict
from pytest_gpubudget.predict.fake import assumed
from pytest_gpubudget.predict.fake.reading import arrays, branches, readers, unknown
from pytest_gpubudget.predict.fake.reading.unknown import Unknown
from pytest_gpubudget.predict.fake.rebinding import Pair
from pytest_gpubudget.predict.fake.storages import Doubt, Storages
from pytest_gpubudget.system.patching import patched
from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.modes import function_mode, unseen
from pytest_gpubudget.tracking.operators import tensors_in

__tracebackhide__ = True


class _Reading(threading.local):
    #: A function is reading a number only so that a mode above sees it wait for the card.
    is_for_show = False


_READING = _Reading()


class Readings(TorchFunctionMode):
    """Has no state of its own, as a thread that got it may outlive the test that started it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (storages := Storages.current) is None or not args:
            return func(*args, **kwargs)
        if func in _ANSWERS and isinstance(args[0], Tensor):
            with internals.DisableTorchFunction():
                doubt = storages.doubt(args[0])
            if doubt is not Doubt.NONE:
                return _ANSWERS[func](_Call(func, args, kwargs, storages, doubt))
        result = func(*args, **kwargs)
        if func in _TAKING_LISTS or Unknown in map(type, args):
            _spread_doubt(storages, (*args, *kwargs.values()), result)
        return result


@contextmanager
def answering() -> Iterator[None]:
    """Also in the backward pass, for which torch turns the mode off."""
    run_backward = internals.find("engine_run_backward")

    def run_with_the_mode(*args: Any, **kwargs: Any) -> Any:
        with function_mode(Readings):
            return run_backward(*args, **kwargs)

    internals.skip_code(Readings.__torch_function__.__code__)
    with internals.replaced("engine_run_backward", run_with_the_mode), function_mode(Readings):
        yield


def for_assert_close() -> Pair:
    """torch would report a refusal inside it as a fault of its own."""
    compare = torch.testing.assert_close

    @wraps(compare)
    def compare_or_refuse(*args: Any, **kwargs: Any) -> None:
        try:
            compare(*args, **kwargs)
        except RuntimeError as error:
            if isinstance(error.__cause__, CannotPredict):
                raise error.__cause__ from None
            raise

    return compare, compare_or_refuse


def _spread_doubt(storages: Storages, args: Any, result: Any) -> None:
    """A tensor that is made with an unknown number, as `torch.tensor(losses)` is, has no values."""

    def is_doubtful(value: Any) -> bool:
        if type(value) in (list, tuple):
            return not {*map(type, value)} <= {int, bool} and any(map(is_doubtful, value))
        if isinstance(value, Tensor):
            return storages.lacks_data(value)
        return isinstance(value, arrays.UnknownArray) or unknown.is_unknown(value)

    with internals.DisableTorchFunction():
        if any(is_doubtful(each) for each in args if not isinstance(each, Tensor)):
            storages.forget(*tensors_in(args[:1] if result is None else (result,)))


class _Call:
    """A call that reads a tensor whose values are in doubt."""

    def __init__(self, func: Any, args: Any, kwargs: Any, storages: Storages, doubt: Doubt) -> None:
        self._func, self._args, self._kwargs = func, args, kwargs
        self._tensor, self._storages, self._doubt = args[0], storages, doubt

    def _run(self) -> Any:
        """With whatever the memory holds."""
        with patched(_READING, "is_for_show", True):
            return self._func(*self._args, **self._kwargs)

    def _wait(self) -> None:
        """As reading any of its values would."""
        if self._tensor.numel() and self._tensor.layout is torch.strided:
            with patched(_READING, "is_for_show", True):
                self._tensor.detach().as_strided((), ()).item()

    def _goes_by_assumption(self) -> bool:
        """Choices and counts may steer a model. A score that is made of them is not reported."""
        if self._doubt is not Doubt.ASSUMED or self._tensor.is_floating_point():
            return False
        return _may_assume()

    def condition(self) -> bool:
        held = bool(self._run())
        return held if self._goes_by_assumption() else branches.decide("a condition", held)

    def item(self) -> Any:
        held = self._run()
        return held if self._goes_by_assumption() else Unknown()

    def whole_number(self) -> Any:
        if self._doubt is not Doubt.ASSUMED or not _may_assume():
            readers.refuse("reading a number")
        return self._run()

    def plain_float(self) -> float:
        self._run()
        return unknown.as_plain_float()

    def as_list(self) -> Any:
        if self._goes_by_assumption():
            return self._run()
        if self._tensor.dim() and readers.find().is_users:
            readers.refuse(".tolist()")
        self._wait()
        return (
            arrays.of(tuple(self._tensor.shape), float).tolist()
            if self._tensor.dim()
            else Unknown()
        )

    def as_array(self) -> Any:
        if readers.find().is_users:
            readers.refuse(".numpy()")
        array = self._run()
        if self._goes_by_assumption():
            return array
        return arrays.of(array.shape or (1,), array.dtype).reshape(array.shape)

    def exported(self) -> Any:
        if readers.find().is_users:
            readers.refuse("DLPack")
        return self._run()

    def formatted(self) -> str:
        if self._tensor.dim():
            return self.described()
        self._wait()
        return format(Unknown(), self._args[1])

    def described(self) -> str:
        self._wait()
        return f"tensor(..., size={tuple(self._tensor.shape)}, dtype={self._tensor.dtype})"

    def checked(self) -> Tensor:
        """It finds no NaN and no infinity. The check runs all the same, for its memory."""
        result: Tensor = self._func(*self._args, **self._kwargs)
        with unseen():
            self._storages.know(result, torch.tensor(_FINITE[self._func], device="cpu"))
        return result


def _may_assume() -> bool:
    reader = readers.find()
    if reader.may_go_by_assumptions:
        readers.name(assumed.ROUTING if reader.is_in_a_model else assumed.CHOICES)
    return reader.may_go_by_assumptions


def read_by_operator(storages: Storages, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`equal`, `allclose`, and a number that torch's own C++ reads."""
    tensors = tensors_in(args)
    doubt = max(map(storages.doubt, tensors))
    if len(tensors) == 1 and _READING.is_for_show:
        return func(*args) if doubt is not Doubt.NO_DATA else args[0].new_ones(()).item()
    if doubt is Doubt.ASSUMED and _may_assume():
        return func(*args, **kwargs)
    if len(tensors) == 1:
        if tensors[0].dtype is not torch.bool:
            readers.refuse("reading a number")
        return branches.decide("a condition", doubt is Doubt.NO_DATA or func(*args))
    if tensors[0].shape != tensors[1].shape and func.name() == "aten::equal":
        return False
    return tensors[0].is_set_to(tensors[1]) or branches.decide(func.name(), False)


_FINITE: dict[Any, bool] = {
    **dict.fromkeys((torch.isnan, torch.isinf, Tensor.isnan, Tensor.isinf), False),
    **dict.fromkeys((torch.isposinf, Tensor.isposinf), False),
    **dict.fromkeys((torch.isfinite, Tensor.isfinite), True),
}
_TAKING_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_ANSWERS: dict[Any, Callable[[_Call], Any]] = {
    **dict.fromkeys(_FINITE, _Call.checked),
    **dict.fromkeys((Tensor.__int__, Tensor.__index__), _Call.whole_number),
    **dict.fromkeys((Tensor.numpy, Tensor.__array__), _Call.as_array),
    Tensor.__bool__: _Call.condition,
    Tensor.__dlpack__: _Call.exported,
    Tensor.__float__: _Call.plain_float,
    Tensor.__format__: _Call.formatted,
    Tensor.__repr__: _Call.described,
    Tensor.item: _Call.item,
    Tensor.tolist: _Call.as_list,
}
