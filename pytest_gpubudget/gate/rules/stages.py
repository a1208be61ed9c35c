"""The predicted time before a test's loop and after it, against its baseline.

How much runs there is the test's choice, or chance's, as with the length of an episode. So it
fails only if no more arithmetic takes far longer, and that weighs on the whole test.
"""

from collections.abc import Mapping

from pytest_gpubudget.diagnose import gpu_time as causes
from pytest_gpubudget.model.baseline import StageBaseline
from pytest_gpubudget.model.checks import Finding
from pytest_gpubudget.model.gpu_time import GpuTime, When
from pytest_gpubudget.model.thresholds import THRESHOLDS

_REASONS = {"before": "slower_before", "after": "slower_after"}


def baseline_of(now: GpuTime) -> dict[When, StageBaseline]:
    return {
        when: StageBaseline(causes.in_ms(stage.cost), stage.flops, causes.stored_lines(stage.lines))
        for when, stage in now.stages.items()
    }


def has_moved(old: Mapping[When, StageBaseline], new: Mapping[When, StageBaseline]) -> bool:
    return old.keys() != new.keys() or any(old[when].ms != new[when].ms for when in old)


def slower(now: GpuTime, old: Mapping[When, StageBaseline], floor: float) -> tuple[Finding, ...]:
    """Of the first that fails: its figures, and their causes."""
    for when, stage in now.stages.items():
        if (then := old.get(when)) is None or stage.flops > then.flops:
            continue
        for figure, usual in ((1, now.step_s), (0, now.busy_s)):
            then_s, now_s = then.ms[figure] / 1e3, stage.cost[figure]
            is_far = now_s >= max(THRESHOLDS.stages, 1 + floor) * then_s > 0
            if is_far and now_s - then_s >= floor * (now.steps * usual.median + then_s):
                facts = {"then": then_s, "now": now_s, "ratio": now_s / then_s}
                finding = Finding(_REASONS[when], gpu=now.gpu, is_work=not figure, **facts)
                return finding, *causes.of_a_stage(stage, then, figure)
    return ()
