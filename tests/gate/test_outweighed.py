"""Changes that add to a counter or to a CPU's time, and are no regression."""

import pytest
import torch

from pytest_gpubudget.model.measurement import VIEWS

IMPROVED = """
    from torch.nn import functional as F
    TAKEN = os.getenv("TAKEN", "")

    @pytest.mark.gpu_budget(fake=True)
    def test_it(profiler):
        qkv, x = nn.Linear(512, 1536).cuda(), torch.ones(16, 1024, 512, device="cuda")
        def step():
            with torch.autocast("cuda", torch.bfloat16, enabled="autocast" in TAKEN):
                q, k, v = qkv(x).unflatten(2, (24, 64)).transpose(1, 2).chunk(3, 1)
                if "fused" in TAKEN:
                    y = F.scaled_dot_product_attention(q, k, v)
                else:
                    y = (q @ k.mT / 8).softmax(-1) @ v
            y.sum().backward()
            qkv.zero_grad()
            for _ in range(TAKEN.count("sync")):
                torch.cuda.synchronize()
        profiler(step, steps=2)
"""


@pytest.mark.parametrize(("taken", "counter"), [("autocast", "operators"), ("fused", "FLOPs")])
def test_taking_the_advice_is_green_unless_it_brings_syncs(predicting, taken, counter):
    predicting.write(IMPROVED.replace("fake=True", "fake=True, growth=None, work='3%'"))
    predicting.update()
    test = predicting.check("--gpu-budget-strict", TAKEN=taken).tests["test_it"]
    assert (test.outcome, test.verdicts["gpu_time"]) == ("passed", "improved")
    assert f"but in less time: {counter}" in test.by_kind["work"]["message"]
    for syncs, verdict in ((1, "pass"), (3, "fail")):
        test = predicting.check(TAKEN=taken + " sync" * syncs).tests["test_it"]
        assert test.verdicts["work"] == verdict


def test_a_slower_cpu_kernel_is_excused_by_a_faster_gpu_and_slower_python_is_not(predicting):
    predicting.ini()
    predicting.use_virtual_clock()
    predicting.write("""
        def test_it(profiler, spend, request):
            def slow(x):
                spend(knob("KERNEL_MS", 10))
                return x.clone()

            library = torch.library.Library("aten", "IMPL")
            request.addfinalizer(library._destroy)
            library.impl("sinh", slow, "CPU")
            x = torch.ones(8, device="cuda")
            def step():
                x.sinh(), spend(knob("PYTHON_MS", 1))
                if knob("UNPRICED", 0):
                    torch.fft.rfft(x)
                for _ in range(int(knob("LAUNCHES", 8))):
                    x + 1
            profiler(step, steps=30)
    """)
    predicting.update()
    for knobs, verdict in (
        ({"KERNEL_MS": 20}, "fail"),
        ({"KERNEL_MS": 20, "LAUNCHES": 2}, "inconclusive"),
        ({"KERNEL_MS": 20, "LAUNCHES": 2, "UNPRICED": 1}, "fail"),
        ({"PYTHON_MS": 11, "LAUNCHES": 2}, "fail"),
    ):
        assert predicting.check(**knobs).tests["test_it"].verdicts["time"] == verdict


def test_more_operators_in_less_measured_time_are_green(suite):
    suite.use_virtual_clock()
    suite.write("""
        def test_it(profiler, spend):
            x = torch.ones(8)
            step = lambda: ([x + 1 for _ in range(int(knob("ADDS", 4)))], spend(knob("MS", 20)))
            profiler(step, steps=30)
    """)
    suite.update()
    verdicts = [suite.check(ADDS=8, MS=ms).tests["test_it"].verdicts["work"] for ms in (20, 8)]
    assert verdicts == ["fail", "pass"]


def test_views_fail_only_once_they_double_the_operators(suite):
    suite.ini("gpubudget_rerun = false", "gpubudget_slowdown = none")
    suite.write("""
        def test_it(profiler):
            a = torch.ones(2, 8, 8)
            def step():
                for _ in range(10):
                    a.sin()
                for _ in range(int(knob("VIEWS", 0))):
                    a.permute(0, 2, 1)
            profiler(step, steps=2)
    """)
    suite.update()
    verdicts = [suite.check(VIEWS=n).tests["test_it"].verdicts["work"] for n in (9, 10)]
    assert verdicts == ["pass", "fail"]


def test_what_is_listed_as_a_view_is_one_to_torch():
    for label in VIEWS - {"aten::_unsafe_view"}:
        packet = getattr(torch.ops.aten, label.removeprefix("aten::"))
        overloads = [getattr(packet, name) for name in packet.overloads()]
        assert any(each.is_view or torch.Tag.inplace_view in each.tags for each in overloads), label


FEW_STEPS = """
    @pytest.mark.gpu_budget
    def test_it():
        model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(20))).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(int(knob("STEPS", 1))):
            loss = model(torch.ones(4, 64, device="cuda")).sum()
            loss.backward()
            for _ in range(int(knob("READS", 0))):
                loss.item()
            if knob("FLUSHES", 0):
                torch.cuda.empty_cache()
            optimizer.step()
"""


def test_a_lone_step_may_gain_an_assertion_but_no_read_in_each_layer(predicting):
    predicting.write(FEW_STEPS)
    predicting.update()
    verdicts = [predicting.check(READS=n).tests["test_it"].verdicts["work"] for n in (2, 20)]
    assert verdicts == ["pass", "fail"]


def test_the_second_of_two_steps_is_gated_and_is_not_compared_with_a_set_up(predicting):
    predicting.write(FEW_STEPS)
    predicting.update(STEPS=2)
    assert predicting.check(STEPS=2, FLUSHES=1).tests["test_it"].verdicts["work"] == "fail"
    lone = predicting.check(STEPS=1).tests["test_it"]
    assert lone.outcome == "passed" and "includes the set-up" in " ".join(lone.not_checked)
    predicting.update(STEPS=1)
    assert predicting.check(STEPS=1).tests["test_it"].verdicts["work"] == "pass"
