"""Loaded for tests/, examples/ and benchmarks/ alike."""

# The plugin is named too, so that a checkout works before it is installed.
pytest_plugins = ["pytester", "pytest_gpubudget.plugin"]

# These run only when they are named, as `make test-cuda` does.
collect_ignore = ["tests/cuda"]
