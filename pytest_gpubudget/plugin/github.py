"""What a run on GitHub Actions leaves behind, with no set-up."""

import os
import uuid
from collections.abc import Iterator
from pathlib import Path

import pytest

from pytest_gpubudget.model.errors import ReportError
from pytest_gpubudget.report import github
from pytest_gpubudget.report.summary import Json

_ACCEPTING = (
    "If the changes are intended, copy the candidate baselines from this run's artifact over "
    "your baseline folder, and commit them. A budget that is exceeded has to be raised as well."
)


def write_summary(document: Json, candidates: Path | None) -> None:
    try:
        if name := os.environ.get("GITHUB_STEP_SUMMARY"):
            with open(name, "ab") as file:  # The step may have written to it before.
                room_bytes = github.SUMMARY_BYTES - file.tell()
                file.write(github.summary(document, room_bytes, _ACCEPTING if candidates else None))
        if candidates is not None and (name := os.environ.get("GITHUB_OUTPUT")):
            with open(name, "a", encoding="utf-8") as outputs:
                outputs.write(
                    f"gpubudget-candidates<<{(end := uuid.uuid4())}\n{candidates}\n{end}\n"
                )
    except OSError as error:
        raise ReportError(f"Cannot write to GitHub's file {name}: {error.strerror}") from None


def commands(document: Json, config: pytest.Config) -> Iterator[str]:
    workspace = Path(os.environ.get("GITHUB_WORKSPACE") or config.rootpath).resolve()

    def locate(test: Json, culprit: str | None) -> tuple[str, int] | None:
        """The culprit's line, or else the test's own."""
        places = []
        if culprit is not None:
            file, _, line = culprit.rpartition(":")
            beside_the_test = (config.rootpath / test["nodeid"].partition("::")[0]).parent
            folders = (config.invocation_params.dir, beside_the_test, config.rootpath)
            places += [(folder / file, int(line)) for folder in folders]
        if test["location"]:
            places.append((config.rootpath / test["location"][0], test["location"][1]))
        for path, number in places:
            if os.path.isfile(path) and path.resolve().is_relative_to(workspace):
                return path.resolve().relative_to(workspace).as_posix(), number
        return None

    return github.commands(document, locate)
