"""Checking that the revision's side really ran the revision's code."""

import sys
from collections.abc import Sequence
from pathlib import Path

from pytest_gpubudget.runs.bootstrap import RevisionFinder


def foreign_import(top: str, checkout: str, ignored: Sequence[str]) -> str | None:
    """Names a module of the project that came from somewhere other than the checkout."""
    finder = RevisionFinder(top, checkout, ignored)
    projects = _projects(Path(checkout))
    packages = {
        path.parent.name
        for project in projects
        for layout in ("", "src/")
        for path in project.glob(f"{layout}*/__init__.py")
    } | {path.stem for project in projects for path in project.glob("src/*.py")}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or name.startswith(("pytest_gpubudget", "__main__", "__mp_")):
            continue
        if file.startswith(top) and "-packages" not in file and finder.moved(file) != file:
            return f"it imported {name} from the work tree ({file}), and not its own copy"
        if name in packages and "-packages" in file and not file.startswith(checkout):
            return (
                f"both sides import {name} from an installed copy ({file}); "
                "install the project with `pip install -e`"
            )
    return None


def _projects(checkout: Path) -> set[Path]:
    """In a monorepo: where pytest runs, the folders above that, and any that can be installed."""
    here = Path.cwd()
    above = {folder for folder in (here, *here.parents) if folder.is_relative_to(checkout)}
    files = (file for name in ("pyproject.toml", "setup.py") for file in checkout.rglob(name))
    return {checkout, *above, *(file.parent for file in files)}
