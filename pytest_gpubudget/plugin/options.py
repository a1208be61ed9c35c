"""The command line."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    import torch

    from pytest_gpubudget.runs.revision import Revision

_FORMATS = {"json": "json", "md": "md", "markdown": "md"}


def add_to(parser: pytest.Parser) -> None:
    add = parser.getgroup("gpubudget", "GPU memory budgets and timing baselines").addoption
    add(
        "--gpu-budget",
        action="store_true",
        dest="gpubudget",
        help="Measure, enforce budgets and compare with baselines. Never writes a baseline.",
    )
    add(
        "--update-baselines",
        "--gpu-budget-update",
        action="store_true",
        dest="gpubudget_update",
        help="Measure, enforce budgets, and write the baselines of the tests that pass.",
    )
    add(
        "--gpu-budget-against",
        dest="gpubudget_against",
        metavar="REF",
        help="Compare with a git revision, measured now, side by side. Needs no stored baseline.",
    )
    add(
        "--gpu-budget-timeout",
        dest="gpubudget_timeout",
        metavar="SECONDS",
        help="When a fresh run counts as hung. Default: 60 plus ten times the test's own time.",
    )
    add(
        "--gpu-budget-device",
        default="auto",
        dest="gpubudget_device",
        metavar="DEVICE",
        help="auto (the default), cpu, cuda or cuda:N. A missing device is a usage error.",
    )
    add(
        "--gpu-budget-gpu",
        dest="gpubudget_gpu",
        metavar="NAME",
        help="Card to predict for without a GPU: A100 (the default), H100, T4, RTX4090... "
        "'none' judges plain CPU tensor bytes.",
    )
    add(
        "--gpu-budget-redirect-cuda",
        action="store_true",
        dest="gpubudget_redirect",
        help="Without a GPU, code that names CUDA runs on the predicted device.",
    )
    add(
        "--gpu-budget-level",
        default="basic",
        choices=("basic", "detailed"),
        type=str.lower,
        dest="gpubudget_level",
        help="detailed adds per-layer figures and call stacks to passing tests too.",
    )
    add(
        "--gpu-budget-strict",
        action="store_true",
        dest="gpubudget_strict",
        help="A missing baseline, or a run that measured nothing, fails.",
    )
    add(
        "--gpu-budget-fail-inconclusive",
        action="store_true",
        dest="gpubudget_fail_inconclusive",
        help="An inconclusive check fails too: for a quiet, dedicated runner.",
    )
    add(
        "--gpu-budget-baselines",
        dest="gpubudget_baselines",
        metavar="DIR",
        help="Where baselines are kept. Default: baselines/ under the root directory.",
    )
    add(
        "--gpu-budget-prune",
        action="store_true",
        dest="gpubudget_prune",
        help="With --update-baselines: drop the baselines of tests that no longer exist.",
    )
    add(
        "--gpu-budget-report",
        action="append",
        default=[],
        dest="gpubudget_report",
        metavar="[FORMAT:]PATH",
        help="Write a report; repeatable. FORMAT is json or md, or comes from the file's ending.",
    )


def validate(config: pytest.Config) -> None:
    option = config.option
    if option.gpubudget_prune and not option.gpubudget_update:
        raise pytest.UsageError("--gpu-budget-prune needs --update-baselines")
    if option.gpubudget_update and option.gpubudget_against is not None:
        raise pytest.UsageError("--gpu-budget-against cannot be combined with --update-baselines")
    if device_name(config) not in ("auto", "cpu"):
        device(config)
    if is_measuring(config) and (folder := baselines(config)).exists() and not folder.is_dir():
        raise pytest.UsageError(f"--gpu-budget-baselines: {folder} is not a directory")


def value_of(config: pytest.Config, name: str) -> Any:
    """An option's value, also before the conftest files have been loaded."""
    early = getattr(config, "known_args_namespace", None)
    return getattr(early, name) if hasattr(early, name) else getattr(config.option, name)


def is_measuring(config: pytest.Config) -> bool:
    return mode(config) != "off"


def mode(config: pytest.Config) -> str:
    option = config.option
    if option.gpubudget_against is not None:
        return "against"
    return "update" if option.gpubudget_update else "check" if option.gpubudget else "off"


def revision(config: pytest.Config) -> Revision | None:
    from pytest_gpubudget.errors import SettingError
    from pytest_gpubudget.runs.revision import resolve

    ref = config.option.gpubudget_against
    try:
        return None if ref is None else resolve(ref, config.rootpath)
    except SettingError as error:
        raise pytest.UsageError(f"--gpu-budget-against: {error}") from None


def timeout_s(config: pytest.Config) -> float | None:
    given = config.option.gpubudget_timeout
    if given is None:
        return None
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]*)?", seconds := given.rstrip("s ")) or not float(
        seconds
    ):
        raise pytest.UsageError(f"--gpu-budget-timeout: expected seconds above zero, got {given!r}")
    return float(seconds)


def device_name(config: pytest.Config) -> str:
    return str(config.option.gpubudget_device).strip().lower()


def device(config: pytest.Config) -> torch.device:
    from pytest_gpubudget.errors import SettingError
    from pytest_gpubudget.measure.backend import resolve_device

    try:
        return resolve_device(value_of(config, "gpubudget_device"))
    except SettingError as error:
        raise pytest.UsageError(f"--gpu-budget-device: {error}") from None


def baselines(config: pytest.Config) -> Path:
    given = config.option.gpubudget_baselines
    return _path(config, given) if given else config.rootpath / "baselines"


def reports(config: pytest.Config) -> list[tuple[str, Path]]:
    """The format and path of each report."""
    found = []
    for given in config.option.gpubudget_report:
        # Two letters or more, as one is a Windows drive.
        match = re.fullmatch(r"([A-Za-z][A-Za-z-]+):(.*)", given)
        name, path = match.groups() if match else (Path(given).suffix[1:], given)
        if name.lower() not in _FORMATS:
            cause = (
                f"unknown format {name!r}" if name else "the format cannot be told from the name"
            )
            raise pytest.UsageError(
                f"--gpu-budget-report={given}: {cause}; "
                "use a .json or .md file, or json:PATH or md:PATH"
            )
        if _path(config, path).is_dir():
            raise pytest.UsageError(
                f"--gpu-budget-report={given}: expected a file, not a directory"
            )
        found.append((_FORMATS[name.lower()], _path(config, path)))
    return found


def _path(config: pytest.Config, given: str) -> Path:
    return config.invocation_params.dir / os.path.expanduser(given)
