"""`make test` collects this, so that pytest stores its rewritten form of each of our modules."""

import importlib
import pkgutil
from contextlib import suppress

import pytest_gpubudget

for module in pkgutil.walk_packages(pytest_gpubudget.__path__, "pytest_gpubudget."):
    if not module.name.endswith("__main__"):
        with suppress(ImportError):  # It needs a library that is optional.
            importlib.import_module(module.name)
