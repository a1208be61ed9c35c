"""Work that has moved between the host and the card.

The predicted time leaves out what the host computes. By that alone, a layer that is left on the
host would be a gain, and one that is brought to the card a loss.
"""

from pytest_gpubudget.gate.rules import steps
from pytest_gpubudget.model.baseline import WorkBaseline
from pytest_gpubudget.model.measurement import VIEWS, Measurement, Work


def share_brought_over(now: Work | None, old: WorkBaseline | None) -> float:
    """By how much the card's work may have grown through what the host no longer does."""
    if now is None or old is None:
        return 0.0
    before, after = _on_the_card(old), _on_the_card(now)
    if before["operators"] < 1:  # Its model was only taken to be there.
        return 0.0
    shares = (
        min(then - now.on_host.get(name, 0), after[name] - before[name]) / before[name]
        for name, then in old.on_host.items()
        if before[name] > 0
    )
    return max([0.0, *shares])


def _on_the_card(work: Work | WorkBaseline) -> dict[str, float]:
    amounts: dict[str, float] = {name: count.median for name, count in work.counts.items()}
    amounts["operators"] = sum(calls for name, calls in work.calls.items() if name not in VIEWS)
    return amounts | {name: amounts[name] - own for name, own in work.on_host.items()}


def only_handles_data(now: Measurement, old: WorkBaseline | None) -> bool:
    """On the host, with no model and no product before or now, as a collate function does."""
    flops = (each.counts["flops"].high for each in (now.work, old) if each)
    return now.memory.on_host == "tensors" and not any(flops)


def without_moves(changes: dict[str, steps.Change]) -> dict[str, steps.Change]:
    """The changes of counters, less those that say nothing of their own."""
    if (host := changes.get("host_flops")) is None:
        return changes
    plain, silent = changes["plain_flops"], set()
    if host.then >= changes["flops"].then:  # No FLOP was on the card, so none has left it.
        silent.add("host_flops")
    elif 0 < plain.now - plain.then <= host.then - host.now:
        silent.add("plain_flops")
    return {name: change for name, change in changes.items() if name not in silent}
