"""The first code that a worker runs, before pytest. It is run by path, and imports only the
standard library, as even this package must not be imported before pytest is.

On the other side of --gpu-budget-against, it makes imports find the revision's code.
"""

import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

_VARIABLE = "GPUBUDGET_WORKER"
_PACKAGE = Path(__file__).resolve().parents[1]


class RevisionFinder:
    """Makes imports find the revision: it moves the other finders' answers over to the checkout.

    That covers sys.path, .pth files and the import hooks of editable installs alike.
    """

    def __init__(self, top: str, checkout: str, ignored: Sequence[str]) -> None:
        #: To make another from: a worker's own has its class in `__main__`, and cannot be sent.
        self.arguments = top, checkout, ignored
        self._top, self._checkout = Path(top), Path(checkout)
        self._ignored = {Path(path) for path in ignored}
        self._prefix = Path(sys.prefix).resolve()

    def moved(self, path: str) -> str:
        """The checkout's counterpart of a path that belongs to the project."""
        real = Path(path).resolve()
        is_installed = real.is_relative_to(self._prefix) and not self._top.is_relative_to(
            self._prefix
        )
        if (
            is_installed
            or not real.is_relative_to(self._top)
            or real.is_relative_to(self._checkout)
        ):
            return path
        counterpart = self._checkout / real.relative_to(self._top)
        is_ignored = not self._ignored.isdisjoint((real, *real.parents))
        return path if is_ignored and not counterpart.exists() else str(counterpart)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == _PACKAGE.name:  # Both sides are measured by the same plugin.
            return PathFinder.find_spec(name, [str(_PACKAGE.parent)])
        if name.startswith(f"{_PACKAGE.name}."):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (f.find_spec(name, path, target) for f in later if hasattr(f, "find_spec"))
        spec = next((spec for spec in specs if spec is not None), None)
        if spec is None:
            return self._build_product(name, path)
        if not spec.has_location or spec.origin is None:
            if spec.submodule_search_locations:  # A namespace package.
                places = list(spec.submodule_search_locations)
                if (moved := [self.moved(place) for place in places]) != places:
                    spec.submodule_search_locations = moved
            return spec
        if (origin := self.moved(spec.origin)) == spec.origin:
            return spec
        folder = Path(origin).parents[spec.submodule_search_locations is not None]
        found = PathFinder.find_spec(name, [str(folder)])
        if found is None:
            raise ModuleNotFoundError(f"No module named {name!r} in the revision", name=name)
        return found

    def _build_product(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        """A generated or compiled module, which git ignores, exists only in the work tree."""
        places = [Path(place) for place in path or () if Path(place).is_relative_to(self._checkout)]
        originals = [str(self._top / place.relative_to(self._checkout)) for place in places]
        spec = PathFinder.find_spec(name, originals) if originals else None
        is_product = spec is not None and spec.origin and self.moved(spec.origin) == spec.origin
        return spec if is_product else None


def main() -> None:
    setup = json.loads(os.environ[_VARIABLE])
    # The pipes leave the standard streams before pytest captures those.
    setup["pipes"] = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    os.environ[_VARIABLE] = json.dumps(setup)

    plan = json.loads(Path(setup["folder"], "plan.json").read_text())
    sys.path[:], args = plan["path"], plan["args"]
    if plan["revision"] is not None:
        finder = RevisionFinder(**plan["revision"])
        sys.path[:] = [finder.moved(entry) for entry in sys.path]
        sys.meta_path.insert(0, finder)
        if "PYTHONPATH" in os.environ:  # For the processes that a test starts.
            entries = os.environ["PYTHONPATH"].split(os.pathsep)
            os.environ["PYTHONPATH"] = os.pathsep.join(map(finder.moved, entries))

    import pytest

    sys.exit(pytest.main(args))


if __name__ == "__main__":
    main()
