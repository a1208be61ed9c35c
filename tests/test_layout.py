"""The shape of the package. `lint-imports` checks the direction of its imports."""

from pathlib import Path

import pytest_gpubudget

PACKAGE = Path(pytest_gpubudget.__file__).parent


def test_no_module_is_loose_and_no_folder_is_crowded():
    assert {path.name for path in PACKAGE.glob("*.py")} == {"__init__.py", "__main__.py"}
    folders = [path.parent for path in PACKAGE.rglob("*.py")]
    assert {folder for folder in folders if folders.count(folder) > 20} == set()
