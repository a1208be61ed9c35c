import pytest
from trading.mamba2 import Mamba2Training


@pytest.mark.gpu_budget(mb=400, tolerance="20%")
def test_mamba2(profiler, bars, batch_scale):
    training = Mamba2Training(bars, profiler.device, batch_scale)
    before = training.held_out_loss()

    result = profiler(training.step, steps=27, warmup=3, items=training.batch_size)

    after = training.held_out_loss()
    profiler.extra_info.update(data=bars.source, bars=len(bars), batch_size=training.batch_size)
    assert result.losses[-1] < result.losses[0]
    assert after < 0.6 * before
