"""Errors whose message is written for the user."""


class GpuBudgetError(Exception):
    """Base of this package's errors."""


class SettingError(GpuBudgetError, ValueError):
    """A keyword, option or argument has a value that cannot be used."""


class BaselineError(GpuBudgetError):
    """A baseline file cannot be read or written."""


class NotWritten(BaselineError):
    """The system refused to write a baseline file."""


class ReportError(GpuBudgetError):
    """A report cannot be read or written."""


class RankError(GpuBudgetError):
    """A rank raised, died or hung."""


class RunError(GpuBudgetError):
    """A run in a fresh process gave no timing."""

    @staticmethod
    def kind_for(said: str) -> "type[RunError]":
        """By CUDA's own words. The card's mode does not tell, as MPS lets others in."""
        return ShutOut if "busy or unavailable" in said else RunError


class ShutOut(RunError):
    """The GPU has refused a fresh process a context."""


class NoSuchTest(RunError):
    """A fresh process collected no test with the id that was asked for."""


class CannotPredict(GpuBudgetError):
    """The test needs a real GPU, or real values, at the line that the message names."""


class NeedsRealGpu(CannotPredict):
    """The predicted GPU cannot stand in for what the test uses."""
