"""Adding up the time of launches, by line, layer, kernel or reason."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import TypeVar

from pytest_gpubudget.model.gpu_time import Cost, LineCost, Reason
from pytest_gpubudget.predict.time.launches import Launch
from pytest_gpubudget.tracking import frames
from pytest_gpubudget.tracking.ledger import Line

#: The lines, layers and kernels that are kept.
_KEPT = 30

K = TypeVar("K", bound=Hashable)
#: A launch with its line, its layer and its phase.
Placed = tuple[Launch, Line | None, str | None, str]
#: That with its calls, and the idle time that is due to them.
Account = tuple[Placed, list[float]]


class Totals(defaultdict[K, list[float]]):
    """The card's work, and that with its idle time."""

    def __init__(self) -> None:
        super().__init__(lambda: [0.0, 0.0])

    def add(self, key: K, busy_s: float, idle_s: float) -> None:
        total = self[key]
        total[0] += busy_s
        total[1] += busy_s + idle_s

    def add_reasons(self: "Totals[Reason]", launch: Launch, calls: float, idle_s: float) -> None:
        for reason, seconds in launch.reasons.items():
            self.add(reason, calls * seconds, 0.0)
        self.add(launch.link_reason if launch.link_s else launch.host_reason, 0.0, idle_s)

    def costliest(self, steps: int) -> dict[K, Cost]:
        """Means of a step. Either figure can earn a place, as the host hides the card's work."""
        ranks: dict[K, int] = {}
        for figure in (1, 0):
            for rank, key in enumerate(sorted(self, key=lambda key: -self[key][figure])):
                ranks[key] = min(rank, ranks.get(key, rank))
        kept = sorted(ranks, key=ranks.__getitem__)[:_KEPT]
        return {key: Cost(*(rounded(s / steps) for s in self[key])) for key in kept}


def line_cost(at: Line, cost: Cost, reasons: Mapping[Reason, Cost]) -> LineCost:
    return LineCost(frames.place(*at), frames.source(*at), cost, spent(reasons))


def spent(costs: Mapping[Reason, Cost]) -> dict[Reason, Cost]:
    return {reason: cost for reason, cost in costs.items() if cost.step_s}


def rounded(seconds: float) -> float:
    return round(seconds, 9)
