"""Keeping baselines' names the same however pytest was called."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest

_WITH_A_VALUE = tuple(
    f"--gpu-budget-{name}"
    for name in ("report", "baselines", "candidates", "against", "device", "gpu", "level")
)


def id_of(node: pytest.Item | pytest.Collector) -> str:
    """Outside the root directory, pytest names a file by the argument that led to it, or not."""
    root = node.config.rootpath
    if node.path.is_relative_to(root) or node.path.drive != root.drive:
        return node.nodeid
    _, separator, name = node.nodeid.partition("::")
    return f"{Path(os.path.relpath(node.path, root)).as_posix()}{separator}{name}"


def set_id(item: Any, nodeid: str) -> None:
    if hasattr(item, "_id"):  # From pytest 9.2.
        item._id = item._id.parse(nodeid)
    else:
        item._nodeid = nodeid


def start_again_if_misled(config: pytest.Config, args: list[str]) -> bool:
    """pytest picks its root directory before it knows our options, and takes a path for a test."""
    given = [str(arg) for arg in config.invocation_params.args]
    added = shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))
    if (_joined(given), _joined(added)) == (given, added):
        return False
    args.clear()
    early = config.known_args_namespace
    vars(early).update(vars(config._parser.parse_known_args([])), noconftest=True)
    config.pluginmanager.register(_Again(_joined(given), _joined(added)))
    return True


def _joined(args: Sequence[str]) -> list[str]:
    joined: list[str] = []
    for arg in args:
        if joined and joined[-1] in _WITH_A_VALUE and os.path.exists(arg):
            joined[-1] += f"={arg}"
        else:
            joined.append(arg)
    return joined


class _Again:
    def __init__(self, args: list[str], added: list[str]) -> None:
        self._args, self._added = args, added

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> int:
        config._ensure_unconfigure()  # Ends its capturing.
        with pytest.MonkeyPatch.context() as patch:
            if self._added:
                patch.setenv("PYTEST_ADDOPTS", shlex.join(self._added))
            return pytest.main(self._args, config.invocation_params.plugins)
