"""A model's work before a test's loop and after it, such as a single rollout or an evaluation."""

from collections import defaultdict
from collections.abc import Iterable

from pytest_gpubudget.model.gpu_time import Cost, LineCost, Reason, Stage
from pytest_gpubudget.predict.time.accounts import Account, Totals, line_cost, rounded
from pytest_gpubudget.tracking.ledger import Line
from pytest_gpubudget.tracking.steps.lone import Assertions

#: The lines that are kept.
_KEPT = 6


def of(accounts: Iterable[Account]) -> Stage | None:
    """From the first launch in a module on. None if no module computed anything."""
    assertions, flops, has_begun = Assertions(), 0, False
    lines, reasons = Totals[Line | None](), defaultdict[Line | None, Totals[Reason]](Totals)
    for (launch, line, layer, _), (calls, idle_s) in accounts:
        has_begun = has_begun or layer is not None
        if has_begun and (layer is not None or line is None or line not in assertions):
            flops += round(calls * launch.flops)
            lines.add(line, calls * launch.busy_s, idle_s)
            reasons[line].add_reasons(launch, calls, idle_s)
    if not flops:
        return None
    cost = Cost(*(rounded(sum(each)) for each in zip(*lines.values(), strict=True)))
    kept: list[LineCost] = [
        line_cost(at, own, reasons[at].costliest(1)) for at, own in lines.costliest(1).items() if at
    ]
    return Stage(cost, flops, tuple(kept[:_KEPT]))
