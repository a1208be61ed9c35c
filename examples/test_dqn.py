import math

import pytest
from trading.dqn import DQNTraining


@pytest.mark.gpu_budget(mb=325, tolerance="20%")
def test_dqn(profiler, bars, batch_scale):
    training = DQNTraining(bars, profiler.device, batch_scale)
    before = training.mean_reward()

    result = profiler(training.step, steps=27, warmup=3, items=training.batch_size)

    after = training.mean_reward()
    profiler.extra_info.update(data=bars.source, bars=len(bars), batch_size=training.batch_size)
    assert all(map(math.isfinite, result.losses))
    # Even where prices cannot be predicted, an agent learns to stop paying for useless trades.
    assert after > before + 0.1
