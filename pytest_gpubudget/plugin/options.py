"""The command line."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    import torch

    from pytest_gpubudget.profiler.spawn.spawner import Spawner
    from pytest_gpubudget.system.git import Revision
    from pytest_gpubudget.system.roles import World

#: Set for a worker that is to ignore the options that measure.
PLAIN_VARIABLE = "GPUBUDGET_PLAIN"


def add_to(parser: pytest.Parser) -> None:
    group = parser.getgroup("gpubudget", "GPU memory budgets and timing baselines")
    group.addoption(
        "--gpu-budget",
        dest="gpubudget",
        action="store_true",
        help="Measure, enforce budgets and compare with baselines. Never writes a baseline.",
    )
    group.addoption(
        "--update-baselines",
        "--gpu-budget-update",
        dest="gpubudget_update",
        action="store_true",
        help="Measure, enforce budgets, and write the baselines of the tests that pass.",
    )
    group.addoption(
        "--gpu-budget-all",
        dest="gpubudget_all",
        action="store_true",
        help="Measure every collected test as if it had a bare gpu_budget marker.",
    )
    group.addoption(
        "--gpu-budget-against",
        dest="gpubudget_against",
        metavar="REF",
        help="Compare with a git revision, measured now, side by side. Needs no stored baseline.",
    )
    group.addoption(
        "--gpu-budget-timeout",
        dest="gpubudget_timeout",
        metavar="SECONDS",
        help="When a fresh run counts as hung. Default: 60 plus ten times the test's own time. It"
        " also limits a test on several ranks, for which the default is 600.",
    )
    group.addoption(
        "--gpu-budget-device",
        dest="gpubudget_device",
        default="auto",
        metavar="DEVICE",
        help="auto (the default), cpu, cuda or cuda:N. A missing device is a usage error.",
    )
    group.addoption(
        "--gpu-budget-gpu",
        dest="gpubudget_gpu",
        metavar="NAME",
        help="Card to predict for without a GPU: A100 (the default), H100, T4, RTX4090... 'none' "
        "judges plain CPU tensor bytes.",
    )
    group.addoption(
        "--gpu-budget-redirect-cuda",
        dest="gpubudget_redirect",
        action="store_true",
        help="Without a GPU, every test finds the predicted one: also tests that are not "
        "measured, and in a run that measures nothing.",
    )
    group.addoption(
        "--gpu-budget-level",
        dest="gpubudget_level",
        default="basic",
        choices=("basic", "detailed"),
        type=str.lower,
        help="detailed adds per-layer figures and call stacks to passing tests too.",
    )
    group.addoption(
        "--gpu-budget-strict",
        dest="gpubudget_strict",
        action="store_true",
        help="A missing baseline fails, and so do a check that is inconclusive for another reason"
        " than noise, and a run that measured nothing.",
    )
    group.addoption(
        "--gpu-budget-fail-inconclusive",
        dest="gpubudget_fail_inconclusive",
        action="store_true",
        help="An inconclusive check fails too: for a quiet, dedicated runner.",
    )
    group.addoption(
        "--gpu-budget-baselines",
        dest="gpubudget_baselines",
        metavar="DIR",
        help="Where baselines are kept. Default: baselines/ under the root directory.",
    )
    group.addoption(
        "--gpu-budget-prune",
        dest="gpubudget_prune",
        action="store_true",
        help="With --update-baselines: drop the baselines of tests that no longer exist.",
    )
    group.addoption(
        "--gpu-budget-report",
        dest="gpubudget_report",
        action="append",
        default=[],
        metavar="[FORMAT:]PATH",
        help="Write a report; repeatable. FORMAT is json, md or html, which a file's ending can "
        "give, or chrome, tensorboard, pytest-benchmark or github-action-benchmark.",
    )
    group.addoption(
        "--gpu-budget-candidates",
        dest="gpubudget_candidates",
        metavar="DIR",
        help="With --gpu-budget: write the baselines that would accept the failures there.",
    )
    group.addoption(
        "--gpu-budget-full-runs",
        dest="gpubudget_full_runs",
        action="store_true",
        help="Take eight fresh runs of every timed test, for `gpubudget compare` to go by.",
    )
    group.addoption(
        "--gpu-budget-no-github",
        dest="gpubudget_no_github",
        action="store_true",
        help="On GitHub Actions, write no job summary, annotations or candidate baselines.",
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
    if option.gpubudget_candidates is not None:
        if (folder := _path(config, option.gpubudget_candidates)).is_file():
            raise pytest.UsageError(f"--gpu-budget-candidates: {folder} is not a directory")
        if folder.resolve().is_relative_to(baselines(config).resolve()):
            raise pytest.UsageError(
                "--gpu-budget-candidates: choose a folder outside the baselines"
            )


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
    from pytest_gpubudget.model.errors import SettingError
    from pytest_gpubudget.system.git import resolve

    ref = config.option.gpubudget_against
    try:
        return None if ref is None else resolve(ref, config.rootpath)
    except SettingError as error:
        raise pytest.UsageError(f"--gpu-budget-against: {error}") from None


def timeout_s(config: pytest.Config) -> float | None:
    given = config.option.gpubudget_timeout
    if given is None:
        return None
    seconds = given.rstrip("s ")
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]*)?", seconds) or not float(seconds):
        raise pytest.UsageError(f"--gpu-budget-timeout: expected seconds above zero, got {given!r}")
    return float(seconds)


def limit_s(given_s: float | None, took_s: float) -> float:
    """How long a fresh process may take for what took this one `took_s`."""
    return given_s or 60 + 10 * took_s


def world() -> World | None:
    """Asked at every start, so it imports nothing unless torchrun has set its variables."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    from pytest_gpubudget.system import roles

    return roles.world()


def device_name(config: pytest.Config) -> str:
    return str(value_of(config, "gpubudget_device")).strip().lower()


def device(config: pytest.Config) -> torch.device:
    from pytest_gpubudget.devices.backend import resolve_device
    from pytest_gpubudget.devices.cuda.backend import cards_from
    from pytest_gpubudget.model.errors import SettingError

    try:
        found = resolve_device(value_of(config, "gpubudget_device"))
        if found.type == "cuda" and ":" not in device_name(config) and (rank := world()):
            return cards_from(found, rank.local_rank + 1)[-1]
        return found
    except SettingError as error:
        raise pytest.UsageError(f"--gpu-budget-device: {error}") from None


def refuse_an_unusable_gpu(config: pytest.Config) -> None:
    """Predicting instead would leave all of that GPU's baselines unchecked."""
    from pytest_gpubudget.devices.cuda.unusable import unusable_gpu

    if device_name(config) == "auto" and (cause := unusable_gpu()):
        raise pytest.UsageError(f"{cause}\nTo go on without it, pass --gpu-budget-device=cpu")


def asks_to_measure(config: pytest.Config) -> bool:
    """As `is_measuring`, before the conftest files have been loaded."""
    return any(value_of(config, f"gpubudget{name}") for name in ("", "_update", "_against"))


def leaves_the_card_open(config: pytest.Config) -> bool:
    """Whether it measures on a GPU that the command does not name."""
    return asks_to_measure(config) and device_name(config) in ("auto", "cuda")


def spawner(config: pytest.Config) -> Spawner:
    from pytest_gpubudget.profiler.spawn.spawner import Spawner

    return Spawner(timeout_s(config))


def on_github(config: pytest.Config) -> bool:
    is_wanted = is_measuring(config) and not config.option.gpubudget_no_github
    return is_wanted and os.environ.get("GITHUB_ACTIONS") == "true"


def candidates(config: pytest.Config) -> Path | None:
    if mode(config) != "check":
        return None
    if (given := config.option.gpubudget_candidates) is not None:
        return _path(config, given)
    if on_github(config):
        return Path(os.environ.get("RUNNER_TEMP") or config.rootpath, "gpubudget-candidates")
    return None


def baselines(config: pytest.Config) -> Path:
    given = config.option.gpubudget_baselines
    return _path(config, given) if given else config.rootpath / "baselines"


def reports(config: pytest.Config) -> list[tuple[str, Path]]:
    """The format and path of each report."""
    from pytest_gpubudget.model.errors import SettingError
    from pytest_gpubudget.report import formats

    try:
        directory = config.invocation_params.dir
        return [formats.parse(given, directory) for given in config.option.gpubudget_report]
    except SettingError as error:
        raise pytest.UsageError(f"--gpu-budget-report={error}") from None


def _path(config: pytest.Config, given: str) -> Path:
    return config.invocation_params.dir / os.path.expanduser(given)
