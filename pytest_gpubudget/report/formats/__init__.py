"""The formats of a report, and writing one. A renderer is imported only when it is used."""

import os
import re
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pytest_gpubudget.model.errors import ReportError, SettingError
from pytest_gpubudget.system.files import write_atomically

#: By name: the module whose `render` makes the text. TensorBoard's writes a folder itself.
_MODULES = {
    "json": ".document",
    "md": "markdown",
    "html": "html",
    "chrome": "chrome",
    "tensorboard": "tensorboard",
    "pytest-benchmark": "pytest_benchmark",
    "github-action-benchmark": "action_benchmark",
}
NAMES = tuple(_MODULES)
_ALIASES = {"markdown": "md", "htm": "html"}


def parse(given: str, directory: Path) -> tuple[str, Path]:
    """The format and the path, from `[FORMAT:]PATH`. The error's message begins with `given`."""
    # Two letters or more, as one is a Windows drive.
    match = re.fullmatch(r"([A-Za-z][A-Za-z_-]+):(.*)", given)
    spelled, text = match.groups() if match else (Path(given).suffix[1:], given)
    name = _ALIASES.get(spelled.lower(), spelled.lower().replace("_", "-"))
    if name not in _MODULES:
        cause = f"unknown format {spelled!r}" if name else "the format cannot be told from the name"
        raise SettingError(
            f"{given}: {cause}; use a .json, .md or .html file, or FORMAT:PATH with one of "
            f"{', '.join(NAMES)}"
        )
    path = directory / os.path.expanduser(text)
    if name != "tensorboard" and os.path.isdir(path):
        raise SettingError(f"{given}: expected a file, not a directory")
    if name == "tensorboard" and (not text or os.path.isfile(path)):
        raise SettingError(f"{given}: expected a directory, as in tensorboard:runs/today")
    if name == "tensorboard" and find_spec("tensorboard") is None:
        raise SettingError(f"{given}: this format needs `pip install tensorboard`")
    return name, path


def write(name: str, path: Path, document: Mapping[str, Any]) -> None:
    module = import_module(f".{_MODULES[name]}", __package__)
    try:
        if name == "tensorboard":
            module.write(document, path)
        else:
            text = _without_the_home_path(module.render(document))
            write_atomically(path, text.encode(errors="backslashreplace"))
    except OSError as error:
        raise ReportError(f"Cannot write the report {path}: {error.strerror}") from None


def _without_the_home_path(text: str) -> str:
    """Reports are shared, and errors and skips may name files in full."""
    home = os.path.expanduser("~").rstrip("/")
    return re.sub(rf"(?<![\w./-]){re.escape(home)}(?=/)", "~", text) if home else text
