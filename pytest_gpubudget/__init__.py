"""GPU memory budgets and timing baselines for PyTorch test suites."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_gpubudget.model.comparison import Comparison
    from pytest_gpubudget.profiler.profiler import Profiler
    from pytest_gpubudget.profiler.result import Result

__version__ = "0.1.0"
__all__ = ["Comparison", "Profiler", "Result", "__version__"]


def __getattr__(name: str) -> Any:
    # pytest imports this package at every start, and Profiler imports torch.
    if name in ("Comparison", "Profiler", "Result"):
        import_module("torch")  # First, for a plugin that waits for it.
        folder = "model" if name == "Comparison" else "profiler"
        return getattr(import_module(f"{__name__}.{folder}.{name.lower()}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
