"""Leaks and patterns of memory."""

import gc
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpubudget.stats import trend
from pytest_gpubudget.system import heap

PRELUDE = """
import collections, functools, itertools
KEPT = []
@functools.cache
def table(n, device): return torch.ones(8, device=device)

class Trainer:
    def __init__(self, device):
        self.model = nn.Linear(8, 8).to(device)
        self.model.register_buffer("running", torch.zeros(8, device=device))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.history, self.recent, self.total = [], collections.deque(maxlen=500), 0
        self.joined = torch.zeros(0, device=device)

class Node:
    def __init__(self, value): self.value, self.itself = value, self

def build(device, extra):
    trainer, count = Trainer(device), itertools.count()
    def step():
        output = trainer.model(torch.ones(4, 8, device=device))
        loss = output.sum()
        loss.backward()
        trainer.optimizer.step()
        trainer.optimizer.zero_grad()
        if knob("LEAK", 1):
            extra(trainer, loss, output, next(count))
    return step
"""
FORMS = {
    "call": "profiler(step)",
    "loop": "[step() for _ in profiler.steps(range(40))]",
    "body": "[step() for _ in range(40)]",
}


def write(suite, cases, form="call", marker='leaks="any"'):
    tests = (
        f"def extra_{n}(t, loss, output, n):\n    {code}\n"
        f"@pytest.mark.gpu_budget(mb=100, growth=None, work=None, {marker})\n"
        f"def test_{n}(profiler):\n"
        f"    step = build(profiler.device, extra_{n})\n    {FORMS[form]}\n"
        for n, code in enumerate(cases)
    )
    suite.write(PRELUDE + "".join(tests))


def checks(result):
    return [test.by_kind["leak"] for test in result.tests.values()]


LEAKS = {
    "t.history.append(loss.detach() * 2)": ("512 B a step on the device", "Trainer.history"),
    "t.history.append({'loss': loss.detach() * 2})": ("512 B a step", "Trainer.history"),
    "KEPT.append(loss.detach().clone())": ("512 B a step", "the global test_it.KEPT"),
    "t.joined = torch.cat([t.joined, output.new_ones(128)])": ("512 B a step", "Trainer.joined"),
    "t.history.append(t.model(output).sin().sum())": ("graph is kept", "Trainer.history"),
    "t.total += loss": ("an autograd graph is kept", "Trainer.total"),
    "t.model.running = t.model.running + output[0]": ("graph is kept", "Linear.running"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_leak_gives_its_rate_its_line_and_its_holder(predicting, form):
    write(predicting, LEAKS, form)
    for check, (code, (rate, holder)) in zip(
        checks(predicting.check()), LEAKS.items(), strict=True
    ):
        assert check["verdict"] == "fail", code
        first, line, held, *_ = check["message"].splitlines()
        assert (rate in first, code in line, held) == (True, True, f"  held by {holder}"), code


def test_other_holders(predicting, request):
    request.addfinalizer(gc.enable)
    gc.disable()
    hook = (
        "kept = []; n or t.model.register_forward_hook(lambda *a: kept.append(a[2].detach() * 2))"
    )
    both = "t.recent.append(output.detach() * 2)\n    t.history.append(loss.detach() * 2)"
    cycles = ["Node(output.detach() * 2)", "Node(output.sin())"]
    write(predicting, ["table(n, loss.device)", hook, both, *cycles])
    cached, hooked, beside, *cycles = (check["message"] for check in checks(predicting.check()))
    assert "held by Trainer.history" in beside
    assert "held by the cache of table()" in cached
    assert "held by the variable kept of the hook <lambda>()" in hooked
    assert ["held by Node.value, in a reference cycle" in each for each in cycles] == [True] * 2


def test_one_number_a_step_is_seen_and_the_steps_left_are_given(suite):
    suite.ini("gpubudget_rerun = false")
    write(suite, ["t.history.append(loss.detach())"])
    test = suite.check().tests["test_0"]
    assert (test.by_kind["leak"]["value"], test.measurements[0]["pattern"]["kind"]) == (
        4,
        "leaking",
    )
    left = int((100 - test.peak) * 2**20 / 4)
    assert f"would be hit after {left:,} more steps" in test.by_kind["leak"]["message"]


@pytest.mark.skipif(heap.used_bytes() is None, reason="needs glibc")
def test_a_leak_on_the_host_alone(predicting):
    write(predicting, ["t.history.append(torch.ones(2**16))", "t.history.append(bytearray(2**18))"])
    tensors, plain = checks(predicting.check())
    assert [tensors["value"], plain["value"]] == pytest.approx([2**18] * 2, rel=0.1)
    assert "a step on the host" in plain["message"] and plain["verdict"] == "fail"
    assert "held by Trainer.history" in tensors["message"]


HARMLESS = [
    "t.history.append(loss.item())",
    "t.recent.append(loss.detach() * 2)",
    "n < 30 and t.history.append(loss.detach() * 2)",
    "table(n % 12, loss.device)",
    "t.total = loss",
    "t.total = output.new_ones(n * 37 % 11 * 1000)",
]


@pytest.mark.parametrize("form", FORMS)
def test_what_levels_off_is_no_leak(predicting, form):
    write(predicting, HARMLESS, form)
    verdicts = dict(zip(HARMLESS, (c["verdict"] for c in checks(predicting.check())), strict=True))
    assert verdicts == dict.fromkeys(HARMLESS, "pass")


def test_by_default_only_a_new_leak_or_a_kept_graph_fails(predicting):
    write(predicting, ["t.history.append(loss.detach())", "t.history.append(loss)"], marker="")

    def verdicts(result):
        return [check["verdict"] for check in checks(result)]

    result = predicting.check()
    assert verdicts(result) == ["pass", "fail"] and "warning: Memory leaks: 512 B" in result.text
    assert verdicts(predicting.update(LEAK=0)) == ["pass", "pass"]
    assert verdicts(predicting.check()) == ["fail", "fail"]
    assert verdicts(predicting.update()) == ["pass", "fail"]
    assert verdicts(predicting.check()) == ["pass", "fail"]
    assert predicting.check("-o", "gpubudget_leaks=none").ret == 0


def test_too_few_steps_are_no_silent_pass(predicting):
    predicting.write('@pytest.mark.gpu_budget(leaks="any")\ndef test_it(): pass')
    assert predicting.check().tests["test_it"].verdicts["leak"] == "inconclusive"


def test_patterns(predicting):
    sizes = {
        "stable": "10",
        "spiking": "30 if n % 10 == 5 else 10",
        "thrashing": "30 if n % 2 else 10",
        "growing": "10 + 2 * n",
    }
    tests = (
        f"def test_{kind}(profiler):\n    for n in profiler.steps(range(20)):\n"
        f"        mib({size}, profiler.device)\n"
        for kind, size in sizes.items()
    )
    predicting.write("".join(tests))
    result = predicting.check("--gpu-budget-gpu=none")
    stable, spiking, thrashing, _ = found = [
        test.measurements[0]["pattern"] for test in result.tests.values()
    ]
    assert [pattern["kind"] for pattern in found] == list(sizes)
    assert (spiking["spikes"], spiking["largest_spike_bytes"]) == (2, 20 * 2**20)
    assert (thrashing["swings"], thrashing["largest_swing_bytes"]) == (18, 20 * 2**20)
    assert stable["stability"] == 1 > spiking["stability"]


def test_a_full_buffer_keeps_the_true_peak(predicting):
    predicting.write("""
        @pytest.mark.gpu_budget(samples=16, sample_every=3)
        def test_it(profiler):
            for n in profiler.steps(range(500)):
                mib(20 if n == 136 else 0.5, profiler.device)
    """)
    series = predicting.check().tests["test_it"].measurements[0]["series"]
    assert len(series) <= 16 and series[-1]["step"] == 500
    highest = max(series, key=lambda sample: sample["peak_bytes"])
    assert highest["peak_bytes"] == highest["categories"]["inputs"] == 20 * 2**20


@given(st.integers(8, 200), st.integers(1, 10**6), st.integers(0, 10**9))
def test_a_steady_rise_is_found_and_one_that_has_ended_is_not(count, rate, start):
    assert trend.rise([(n, start + rate * n) for n in range(count)]) == rate
    assert trend.rise([(n, start + rate * min(n, count - 2)) for n in range(count)]) is None


def test_noise_is_hardly_ever_a_rise():
    chance = random.Random(0)
    found = [trend.rise([(n, chance.random()) for n in range(20)]) for _ in range(2000)]
    assert found.count(None) >= 1994


def test_losses_that_only_a_mock_holds_are_no_leak(predicting):
    predicting.write("""
        from unittest import mock
        @pytest.mark.gpu_budget
        @pytest.mark.parametrize("spy", [mock.MagicMock(), mock.Mock().logger.log, [].append])
        def test_it(spy):
            model = nn.Linear(2, 1).cuda()
            optimizer = torch.optim.SGD(model.parameters())
            for _ in range(10):
                spy({"loss": model(torch.ones(2).cuda()).sum()})
                optimizer.step()
    """)
    verdicts = [test.verdicts["leak"] for test in predicting.check().tests.values()]
    assert verdicts == ["pass", "pass", "fail"]
