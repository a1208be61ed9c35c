"""cuDNN's workspace in a predicted peak, and the range that it leaves open."""

import pytest

# The image and the result are 12 MiB each in 16 bits, at eight channels.
CONVOLUTION = """
    @pytest.mark.gpu_budget(mb=knob("MB", 1000), fake=True)
    @pytest.mark.parametrize("case", {cases!r})
    def test_it(profiler, case):
        dtype, channels, size, groups, layout = case.split()
        like = {{"device": profiler.device, "dtype": getattr(torch, dtype)}}
        layout = torch.channels_last if layout == "last" else torch.contiguous_format
        image = torch.empty(3, int(channels), 512, 512, memory_format=layout, **like)
        weight = torch.empty(int(channels), int(channels) // int(groups), *[int(size)] * 2, **like)
        nn.functional.conv2d(image, weight, padding=int(size) // 2, groups=int(groups))
"""
#: The least, the predicted and the most, in MiB.
RANGES = {
    "float16 8 3 1 first": (24, 48, 48),
    "float16 8 3 1 last": (24, 24, 24),
    "bfloat16 4 3 1 last": (12, 36, 36),
    "float16 8 1 1 first": (24, 24, 48),
    "float16 8 3 8 first": (24, 24, 24),
    "float16 3 3 1 first": (9, 9, 33),
    "float16 12 3 4 last": (36, 84, 84),
    "float32 8 3 1 first": (48, 96, 96),
    "float64 8 3 1 first": (96, 96, 96),
}


def test_tensor_cores_need_copies_with_channels_last(predicting):
    predicting.write(CONVOLUTION.format(cases=list(RANGES)))
    for test, expected in zip(predicting.check().tests.values(), RANGES.values(), strict=True):
        prediction = test.measurements[0]["memory"]["prediction"]
        below, above = (prediction[f"{side}_bytes"] / 2**20 for side in ("below", "above"))
        found = (test.peak - below, test.peak, test.peak + above)
        assert found == pytest.approx(expected, abs=0.01), test.nodeid


def test_float32_is_not_copied_where_tf32_is_no_faster(predicting):
    predicting.write(CONVOLUTION.format(cases=["float32 8 3 1 first"]))
    (test,) = predicting.check("--gpu-budget-gpu=RTX 4090").tests.values()
    assert test.peak == pytest.approx(48, abs=0.01)


@pytest.mark.parametrize(("mb", "verdict"), [(20, "fail"), (30, "inconclusive"), (50, "pass")])
def test_a_budget_inside_the_range_is_neither_green_nor_red(predicting, mb, verdict):
    predicting.write(CONVOLUTION.format(cases=["float16 8 3 1 first", "float16 8 1 1 first"]))
    for test in predicting.check(MB=mb).tests.values():
        budget = test.by_kind["budget"]
        assert budget["verdict"] == verdict
        assert ("between 24.0 MiB and 48.0 MiB" in budget["message"]) == (mb == 30)
