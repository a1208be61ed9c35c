import pytest
from trading.forecasting import TFTInt8Inference


@pytest.mark.gpu_budget(mb=125)
def test_tft_int8(profiler, bars, batch_scale):
    inference = TFTInt8Inference(bars, profiler.device, batch_scale)

    result = profiler(inference.step, steps=27, warmup=3, items=inference.batch_size)

    profiler.extra_info.update(data=bars.source, bars=len(bars), batch_size=inference.batch_size)
    error = inference.forecast() - inference.float_forecast
    assert error.norm() < 0.02 * inference.float_forecast.norm()
    assert result.losses[-1] < 0.6 * inference.untrained_loss
