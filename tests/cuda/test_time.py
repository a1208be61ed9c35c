"""Step times on a GPU. The virtual card's kernels take known times, and the margins are wide."""

import json

import pytest

pytestmark = pytest.mark.usefixtures("quiet_host")

# 20 ms on the host and 20 ms on the card, which overlap unless the step waits.
STEP = """
    @pytest.fixture
    def step(gpubudget_device):
        held = torch.ones(8, device=gpubudget_device)
        def step():
            time.sleep(knob("HOST_MS", 20) / 1e3)
            torch.cuda._sleep(int(knob("CARD_MS", 20) * 1_980_000))
            if knob("WAITS", 0): torch.cuda.synchronize()
            return held[0]
        return step
"""
GATED = (
    STEP
    + """
    @pytest.mark.gpu_budget(slowdown="25%", work=None)
    def test_it(profiler, step): profiler(step, steps=10, warmup=1)
"""
)


def time_of(result):
    return result.tests["test_it"].by_kind["time"]


def test_host_and_card_overlap_in_every_way_to_measure(suite, virtual_gpu):
    virtual_gpu(cards=2, spin=False)
    suite.ini("gpubudget_rerun = false")
    suite.write(
        STEP
        + """
    def test_call(profiler, step): assert len(profiler(step, steps=25).losses) == 28
    def test_until_stable(profiler, step): profiler(step)
    def test_loop(profiler, step):
        for _ in profiler.steps(range(25)): step()
    @pytest.mark.gpu_budget
    def test_marker(step):
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        for _ in range(25):
            step()
            optimizer.step()
        torch.cuda._sleep(500 * 1_980_000)  # No part of any step.
    def test_side_stream(profiler, step):
        def aside(stream=torch.cuda.Stream()):
            with torch.cuda.stream(stream): torch.cuda._sleep(20 * 1_980_000)
        profiler(aside, steps=20)
    def test_other_card(profiler, step):
        held = torch.ones(8, device="cuda:1")
        def elsewhere():
            with torch.cuda.device(1): step()
        profiler(elsewhere, steps=20)
    def test_compare(profiler, step):
        found = profiler.compare(
            {"free": lambda: step, "waits": lambda: lambda: step().item()}, steps=20
        )
        print("variants", *(round(each.step_ms) for each in found.variants.values()))

    def test_losses(profiler):
        values = [torch.tensor(n, dtype=kind).cuda() for n in range(9)
                  for kind in (torch.float16, torch.float64, torch.int32)]
        left = iter(values)
        result = profiler(lambda: 0.5 if (v := next(left)) is values[4] else v, steps=24)
        assert result.losses == [0.5 if n == 4 else n // 3 for n in range(27)]
    """
    )
    result = suite.check("-s", device="cuda", fresh=True)
    result.assert_outcomes(passed=8)
    for name in ("call", "until_stable", "loop", "marker", "side_stream", "other_card"):
        measurement = result.tests[f"test_{name}"].measurements[0]
        assert 19 < measurement["step_ms"] < 30, name
        assert max(measurement["times_s"]) < 0.2, name
    free, waits = map(int, result.text.partition("variants ")[2].split()[:2])
    assert 19 < free < 30 < 39 < waits


def test_a_lost_overlap_fails_and_a_time_from_step_by_step_does_not(suite, virtual_gpu):
    virtual_gpu(throttle_bits=0x200 | 0x400, spin=False).neighbour(100, busy=False)
    suite.write(GATED)
    assert time_of(suite.update(device="cuda", fresh=True))["verdict"] == "pass"
    assert time_of(suite.check(device="cuda", fresh=True))["verdict"] == "pass"
    assert time_of(suite.check(device="cuda", fresh=True, WAITS=1))["verdict"] == "fail"

    # The file as it was when the card was waited for after each step.
    ((name, text),) = suite.baselines("time/**/*.json").items()
    stored = json.loads(text)
    entry = stored["tests"]["test_it"]["default"]
    del entry["block"], entry["clock_mhz"]
    entry["runs_ms"] = entry["raw_ms"] = [40.5, 40.6] * 4
    (suite.path / "baselines" / name).write_text(json.dumps(stored))
    strictly = ("--gpu-budget-strict", "--gpu-budget-fail-inconclusive")
    unchanged = time_of(suite.check(*strictly, device="cuda", fresh=True))
    assert unchanged["verdict"] == "pass" and unchanged["value"] > 0.04
    # In blocks this takes less than the stored time.
    assert time_of(suite.check(device="cuda", fresh=True, CARD_MS=38))["verdict"] == "fail"
    assert "now timed in blocks" in time_of(suite.update(device="cuda", fresh=True))["message"]


@pytest.mark.parametrize("pid_offset", [0, 5000], ids=["on the host", "in a container"])
def test_the_gate_gives_way_only_to_what_can_explain_the_slowdown(suite, virtual_gpu, pid_offset):
    machine = virtual_gpu(pid_offset=pid_offset, spin=False)
    machine.neighbour(100, busy=False)
    suite.write("""
        import virtual_gpu
        pytestmark = pytest.mark.gpu_budget(step_ms=8, rerun=False)
        machine = virtual_gpu.current()

        def run(profiler, ms, bits=0, mhz=1980, then=lambda step: None):
            machine.set(throttle_bits=bits, sm_clock_mhz=mhz)
            held = torch.ones(8, device="cuda")
            for step in profiler.steps(range(30)):
                then(step)
                torch.cuda._sleep(ms * 1_980_000)

        def test_beside_an_idle_process(profiler): run(profiler, 10)
        def test_harmless_bits(profiler): run(profiler, 10, 0x1 | 0x2 | 0x4 | 0x100 | 0x200 | 0x400)
        def test_waking_up(profiler):
            run(profiler, 10, 0x8, then=lambda step: step == 10 and machine.set(throttle_bits=0))
        def test_slower_than_the_heat_explains(profiler): run(profiler, 10, 0x20, 1320)
        def test_hot(profiler): run(profiler, 5, 0x20, 990)
        def test_braked(profiler): run(profiler, 10, 0x80)
        def test_beside_a_busy_process(profiler): run(profiler, 5)
    """)
    tests = suite.check("-k", "not busy", device="cuda", fresh=True).tests
    machine.neighbour(100, busy=True)
    tests |= suite.check("-k", "busy", device="cuda", fresh=True).tests
    excused = {
        name: test.by_kind["budget"]["message"].partition("but ")[2]
        for name, test in tests.items()
        if test.verdicts["budget"] != "fail"
    }
    assert len(tests) == 7 and excused == {
        "test_hot": "the GPU was throttled (software thermal slowdown)",
        "test_braked": "the GPU was throttled (power brake)",
        "test_beside_a_busy_process": "another process was using the GPU",
    }
    assert tests["test_hot"].measurements[0]["run"]["clock_mhz"] == 990


def test_a_section_waits_for_the_card_but_not_in_the_runs_that_are_gated(suite, virtual_gpu):
    virtual_gpu(spin=False)
    suite.write(
        STEP
        + """
    @pytest.mark.gpu_budget(step_ms=32)
    def test_it(profiler, step):
        def in_a_section():
            with profiler.section("all"): step()
        assert profiler(in_a_section, steps=20).sections["all"].mean_s > 0.04
    """
    )
    test = suite.check(device="cuda", fresh=True).tests["test_it"]
    assert (test.outcome, test.verdicts["budget"]) == ("passed", "pass")
