"""Loaded for tests/, examples/ and benchmarks/ alike."""

import pytest

# The plugin is named too, so that a checkout works before it is installed.
pytest_plugins = ["pytester", "pytest_gpubudget.plugin"]

# These run only when they are named, as `make test-cuda` does.
collect_ignore = ["tests/cuda"]


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
