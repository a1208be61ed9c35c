"""How to start another pytest like this one."""

from __future__ import annotations

import os
import sys
from dataclasses import replace

import pytest

from pytest_gpubudget.plugin import options
from pytest_gpubudget.runs.pool import Launch


def of(config: pytest.Config) -> Launch:
    """Taken before any test has run, so that none of their changes reach a worker."""
    args = [str(arg) for arg in config.invocation_params.args]
    if config.pluginmanager.has_plugin("_cov"):
        args.insert(0, "--no-cov")
    path = [os.path.abspath(entry) for entry in sys.path]
    return Launch(args, config.invocation_params.dir, config.rootpath, _environ(), path)


def plain(launch: Launch) -> Launch:
    """With the variables that the session's start has set."""
    return replace(launch, environ=_environ() | {options.PLAIN_VARIABLE: "1"}, may_fork=False)


def _environ() -> dict[str, str]:
    dropped = ("PYTEST_XDIST", "COV_CORE", "COVERAGE_PROCESS")
    return {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
