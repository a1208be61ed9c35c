"""Why torch sees no GPU on a machine that has one."""

import os
import re
import warnings
from contextlib import suppress
from pathlib import Path

import pynvml

from pytest_gpubudget.devices.cuda.nvml import explain, listed

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


def unusable_gpu() -> str | None:
    """None if torch can use a GPU, if there is none, or if all are hidden on purpose.

    On a machine without NVIDIA's driver, it does not import torch.
    """
    visible = os.environ.get(_VISIBLE)
    if visible is not None and not re.match(r"\s*([0-9]|GPU-|MIG-)", visible):
        return None
    names, failure = _ask_the_driver()
    if not (names or failure):
        return None
    import torch

    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return None
    if failure:
        cause = failure
    elif not torch.backends.cuda.is_built():
        cause = f"torch {torch.__version__} was built without CUDA"
    else:
        cause = str(said[0].message).partition(" (Triggered")[0] if said else _why_not_started()
        cause += f" ({_VISIBLE} is {visible!r})" if visible is not None else ""
    return (
        f"This machine has a GPU{f' ({names[0]})' if names else ''} that torch cannot use: {cause}"
    )


def _why_not_started() -> str:
    import torch

    try:
        torch.cuda.init()
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return "torch.cuda.is_available() is False"


def _ask_the_driver() -> tuple[list[str], str | None]:
    """The cards' names, or what is wrong with a driver that is installed."""
    try:
        return [name for _, name in listed()], None
    except pynvml.NVMLError_LibraryNotFound:
        return [], None
    except pynvml.NVMLError_DriverNotLoaded as error:  # Images for CPUs may have the library too.
        return [], explain(error) if _is_on_the_bus() else None
    except pynvml.NVMLError as error:
        return [], explain(error)


def _is_on_the_bus() -> bool:
    with suppress(OSError):
        return any(
            (device / "vendor").read_text().startswith(_NVIDIA)
            and (device / "class").read_text().startswith(_DISPLAY_CLASS)
            for device in _PCI_DEVICES.iterdir()
        )
    return False
