"""What judging gives: checks and what they found. `report.sentences` puts them into words."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from pytest_gpubudget.model.units import Margin

Kind = Literal["budget", "memory", "time", "gpu_time", "leak", "work"]
Verdict = Literal["pass", "fail", "improved", "inconclusive", "no-baseline"]


@dataclass(init=False)
class Finding:
    """A reason, by its name, and the facts that go with it. A fact may be a finding too."""

    reason: str
    facts: dict[str, Any]

    def __init__(self, reason: str, /, **facts: Any) -> None:
        self.reason, self.facts = reason, facts


@dataclass(frozen=True)
class Check:
    """One figure, held against its budget or its baseline."""

    kind: Kind
    verdict: Verdict
    finding: Finding
    #: The name of the measurement; None for a check of the whole test.
    measurement: str | None = None
    #: What was seen and what it was held against: bytes, or seconds for a time.
    value: float | None = None
    reference: float | None = None
    #: The relative change that was judged, and its 95% interval, which is a point if it is exact.
    change: float | None = None
    interval: tuple[float, float] | None = None
    #: For a time: the one-sided p, and the smallest slowdown that could have failed.
    p: float | None = None
    detectable: float | None = None
    #: For an inconclusive one: noise is the reason, so another run may tell.
    is_noise: bool = False
    #: What else there is to say. Causes come in order, and have the fact `line` where it is known.
    notes: tuple[Finding, ...] = ()

    @property
    def line(self) -> str | None:
        """The culprit of a failure, as in `model.py:41`."""
        lines = (note.facts.get("line") for note in self.notes if self.verdict == "fail")
        return next(filter(None, lines), None)

    def as_noise(self, finding: Finding) -> "Check":
        """A failure that chance may explain, as `finding` says."""
        return replace(self, verdict="inconclusive", finding=finding, is_noise=True, notes=())


@dataclass(frozen=True)
class Against:
    """What a measurement is compared with."""

    #: The torch version that runs now.
    torch: str
    #: The name of a revision or of a report; None for the stored baseline.
    revision: str | None = None

    def is_other_torch(self, torch: str) -> bool:
        """Another release may run other operators for the same code. Its builds do not."""
        return torch.partition("+")[0] != self.torch.partition("+")[0]


@dataclass(frozen=True)
class Strictness:
    """Which checks fail a test besides those that say `fail`."""

    no_baseline: bool = False
    #: Inconclusive ones: for another reason than noise, and for any.
    unchecked: bool = False
    inconclusive: bool = False

    def fails(self, check: Check) -> bool:
        if check.verdict == "inconclusive":
            return self.inconclusive or (self.unchecked and not check.is_noise)
        return check.verdict == "fail" or (check.verdict == "no-baseline" and self.no_baseline)


def verdict_of_change(old: float, new: float, margin: Margin) -> Verdict:
    """Whether an exact figure grew or shrank by the margin: for the gate and a history alike."""
    if new == old or abs(new - old) < max(margin.of(old) * (1 - 1e-9), old * 1e-12):
        return "pass"
    return "fail" if new > old else "improved"
