"""The campaign's own test suite, which reaches the plugin as a user does: through pytest."""

import json
import os
import shutil
from pathlib import Path

from pytest_gpubudget.cli.selfcheck import workloads
from pytest_gpubudget.cli.selfcheck.runner import Record
from pytest_gpubudget.model.errors import RunError

_IMPORTS = """\
import os
import pytest, torch
from workloads import loops, trainings

"""


def write(folder: Path, source: str) -> Path:
    """A project with this one test module, which can use the workloads."""
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(workloads.__file__).parent, folder / "workloads", ignore=ignored)
    (folder / "pytest.ini").write_text("[pytest]\n")
    (folder / "test_selfcheck_suite.py").write_text(_IMPORTS + source)
    return folder


def run(folder: Path, *options: str) -> list[Record]:
    """The tests of the JSON report. It takes over the process, so it is for a job of its own."""
    import pytest

    os.chdir(folder)
    for name in [name for name in os.environ if name.startswith("PYTEST_")]:
        del os.environ[name]
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    report = folder / f"report-{os.getpid()}.json"
    plugins = ("-p", "pytest_gpubudget.plugin", "-p", "no:cacheprovider", "--assert=plain")
    outputs = (f"--gpu-budget-report={report}", "--gpu-budget-no-github", "--tb=short", "-q")
    crash = _Crash()
    status = pytest.main([*plugins, *outputs, *options], plugins=[crash])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise RunError(f"pytest ended with status {int(status)}. {crash.cause}")
    tests: list[Record] = json.loads(report.read_text())["tests"]
    for test in tests:
        if test["outcome"] != "passed" and all(c["verdict"] != "fail" for c in test["checks"]):
            raise RunError(f"the test {test['outcome']}: {test['reason']}")
    return tests


class _Crash:
    """A pytest plugin that keeps the end of an internal error."""

    cause = ""

    def pytest_internalerror(self, excrepr: object) -> None:
        self.cause = str(excrepr)[-400:]
