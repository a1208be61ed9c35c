"""Sections, phases, layers, the cause of a slowdown, convergence and comparisons."""

import math
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpubudget.diagnose import steps
from pytest_gpubudget.report import causes
from pytest_gpubudget.stats.tallies import RunningTally

TRAINING = """
    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, spend):
            ctx.spend = spend
            return x.clone()
        @staticmethod
        def backward(ctx, above):
            above = above.clone()
            ctx.spend(3)
            return above.clone(), None

    class Layer(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            self.spend(self.ms)
            return x.relu()

    @pytest.mark.gpu_budget(rerun=bool(knob("RERUN", 0)))
    def test_it(profiler, spend):
        model = nn.Sequential(*(Layer(4, 4) for _ in range(6))).to(profiler.device)
        for index, layer in enumerate(model):
            layer.spend, layer.ms = spend, knob("MS", 10) if index == 2 else 1
        optimizer = torch.optim.SGD(model.parameters())
        def step():
            spend(0, 5)
            batch = torch.ones(2, 4, device=profiler.device)
            Slow.apply(model(batch), spend).sum().backward()
            optimizer.step()
        with torch.autograd.set_detect_anomaly(bool(knob("ANOMALY", 0))):
            profiler(step, steps=30, warmup=0, items=2)
"""


@pytest.fixture
def timed(predicting):
    predicting.use_virtual_clock()
    return predicting


def test_phases_need_no_marks_and_layers_need_the_detailed_level(timed):
    timed.write(TRAINING)
    (measurement,) = timed.check().tests["test_it"].measurements
    phases = {name: round(s * 1e3, 3) for name, s in measurement["profile"]["phases_s"].items()}
    assert phases == {"data": 5, "forward": 15, "backward": 3, "optimizer": 0, "synchronisation": 0}
    assert measurement["profile"]["layers"] == []
    assert measurement["statistics"]["parameters_per_s"] == pytest.approx(6 * 20 / 0.023)

    result = timed.check("--gpu-budget-level=detailed", "--gpu-budget-report=r.md")
    (measurement,) = result.tests["test_it"].measurements
    layers = {layer["name"]: layer for layer in measurement["profile"]["layers"]}
    assert layers["Sequential.2"]["forward"]["mean_s"] == pytest.approx(0.01)
    assert layers["Sequential.2"]["backward"]["count"] == 19
    assert layers["Sequential.2"]["memory_bytes"] >= 2 * 512
    (bottleneck,) = measurement["bottlenecks"]
    assert (bottleneck["layer"], bottleneck["most_gain"]) == (
        "Sequential.2",
        pytest.approx(10 / 23),
    )
    for output in (result.text, (timed.path / "r.md").read_text()):
        assert "moderate, at most 43% to gain" in output and "Utilisation: " in output


def test_a_slowdown_names_the_phase_the_layer_and_the_setting(timed):
    timed.write(TRAINING)
    timed.update(RERUN=1)
    message = timed.check(RERUN=1, MS=30, ANOMALY=1).tests["test_it"].by_kind["time"]["message"]
    rows = [line.split() for line in message.splitlines()]
    assert ["setting", "anomaly", "detection:", "False", "→", "True"] in rows
    assert ["phase", "+20.0", "ms", "forward"] in rows
    assert ["layer", "+20.0", "ms", "Sequential.2"] in rows


def test_a_forward_pass_inside_the_optimizers_step_is_forward(timed):
    timed.write("""
        def test_it(profiler, spend):
            model = nn.Linear(4, 4).to(profiler.device)
            optimizer = torch.optim.SGD(model.parameters())
            def closure():
                output = model(model.bias)
                spend(4)
                with torch.no_grad():
                    output.abs()
                output.sum().backward()
            phases = profiler(optimizer.step, closure, steps=3).profile.phases_s
            assert phases["forward"] == pytest.approx(0.004) == sum(phases.values())
    """)
    timed.check().assert_outcomes(passed=1)


def test_a_line_that_only_waits_is_named(predicting):
    predicting.write("""
        def fetch():
            time.sleep(0.05)
            return torch.ones(4)

        @pytest.mark.gpu_budget(step_ms=10, rerun=True, slowdown=None)
        def test_it(profiler):
            model = nn.Linear(4, 4).to(profiler.device)
            profiler(lambda: model(fetch().to(profiler.device)), steps=4, warmup=1)
    """)
    result = predicting.check()
    result.stdout.fnmatch_lines(["  line * test_it.py:13  time.sleep(0.05)  (only waits)"])
    assert "load data in more workers" in result.text


def test_sections_records_and_snapshots(timed):
    timed.write("""
        def test_it(profiler, spend):
            def step():
                with profiler.section("load"):
                    spend(1)
                with profiler.section("train"):
                    held = mib(2, profiler.device)
                    profiler.snapshot("held")
                    for ms in (2, 4):
                        with profiler.section("part"):
                            spend(ms)
                profiler.record("remote", 0.005)
            result = profiler(step, steps=5, warmup=2)
            assert list(result.sections) == ["load", "train/part", "train", "remote"]
            part = result.sections["train/part"]
            figures = part.count, part.total_s, part.mean_s, part.min_s, part.max_s
            assert figures == pytest.approx((10, 0.03, 0.003, 0.002, 0.004))
            assert result.slowest_section in ("train", "train/part")
            assert result.snapshots["held"].device_bytes == 2 * 2**20
            assert result.statistics.p95_s == pytest.approx(0.007)
            with pytest.raises(ValueError, match="seconds"):
                profiler.record("remote", -1)
    """)
    timed.check().assert_outcomes(passed=1)
    timed.run().assert_outcomes(skipped=1)


COMPARING = """
    from itertools import cycle
    def test_it(profiler, spend):
        def variant(size, *times_ms):
            def build():
                held, times = mib(size, profiler.device), cycle(times_ms)
                return lambda: (held, spend(next(times)))
            return build

        variants = {"usual": variant(40, 10), "a|<b>": variant(80, 4, 6)}
        variants["lean"] = variant(10, 19, 21)
        found = profiler.compare(variants, baseline="usual", steps=20)
        assert (found.fastest, found.leanest, found.most_stable) == ("a|<b>", "lean", "usual")
        lean = found["lean"]
        assert (lean.speed, lean.memory, lean.efficiency) == pytest.approx((0.5, 0.25, 2))
        assert lean.speed_interval == pytest.approx((0.5, 0.5))
        with pytest.raises(ValueError, match="not one of usual"):
            profiler.compare(variants, baseline="other")
"""


def test_a_comparison_keeps_memory_apart_and_has_a_table(timed):
    timed.write(COMPARING)
    result = timed.check("--gpu-budget-report=r.md")
    assert (result.ret, result.tests["test_it"].peaks) == (0, [40, 80, 10])
    result.stdout.fnmatch_lines(
        ["  lean * 20.0 ms * 10.0 MiB * ×0.50 (0.50–0.50) * ×0.25 * ×2.00*"]
    )
    assert "| `a\\|<b>` |" in " ".join((timed.path / "r.md").read_text().split())
    timed.run().assert_outcomes(skipped=1)


def test_convergence_and_a_loss_that_is_not_finite(predicting):
    predicting.write("""
        def test_it(profiler):
            losses = iter([9, 7, 5, 3, float("nan")])
            found = profiler(lambda: next(losses), steps=5, warmup=0).convergence
            assert (found.rate, found.stability) == pytest.approx((2, 1))
    """)
    result = predicting.check()
    assert result.ret == 0 and "warning: the loss was nan in step 5" in result.text


@given(st.lists(st.floats(), min_size=1, max_size=20))
def test_any_losses_have_a_convergence(losses):
    found = steps.convergence_of(losses)
    assert (found.first_not_finite_step is None) == all(map(math.isfinite, losses))
    assert found.stability is None or 0 <= found.stability <= 1


@given(st.lists(st.floats(0, 100), min_size=2, max_size=30))
def test_a_running_tally_is_that_of_all_the_values(values):
    running = RunningTally()
    for value in values:
        running.add(value)
    tally = running.tally()
    expected = (sum(values), min(values), max(values), statistics.stdev(values))
    found = (tally.total_s, tally.min_s, tally.max_s, tally.deviation_s)
    assert found == pytest.approx(expected, abs=1e-6)


@given(st.lists(st.integers(1, 60), min_size=1, max_size=30))
def test_a_failure_fits_in_forty_lines_and_keeps_each_headline(lengths):
    messages = ["\n".join(f"{n}.{line}" for line in range(size)) for n, size in enumerate(lengths)]
    lines = causes.fitted(messages).splitlines()
    assert len(lines) <= 40 and all(f"{n}.0" in lines for n in range(len(lengths)))


def test_with_the_marker_alone_a_pause_is_placed_between_two_lines(suite):
    suite.use_virtual_clock()
    suite.write("""
        @pytest.mark.gpu_budget
        def test_it(spend):
            model = nn.Linear(8, 8)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for _ in range(8):
                loss = model(torch.ones(8)).sum()
                loss.backward()
                spend(knob("EARLY_MS", 1))
                optimizer.step()
                spend(knob("MS", 10))
    """)
    suite.update()
    message = suite.check(MS=100).tests["test_it"].by_kind["time"]["message"]
    assert "after test_it.py:20 and before test_it.py:17, where no operator runs" in message
    message = suite.check(EARLY_MS=100).tests["test_it"].by_kind["time"]["message"]
    assert " ms  before test_it.py:20, where no operator runs" in message
