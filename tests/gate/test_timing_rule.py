"""Sampling and the timing verdicts, on made-up and seeded numbers."""

import itertools
import math
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_gpubudget.devices import reference
from pytest_gpubudget.gate.rules import budgets, pairs, timing
from pytest_gpubudget.model.checks import Against
from pytest_gpubudget.model.measurement import Run, Step
from pytest_gpubudget.report.sentences import message
from pytest_gpubudget.stats import pace, sampling

AGAINST = Against("2.13")


def run(ms=10.0, machine=1.0, **changes):
    seconds, parts = ms * machine / 1e3, dict.fromkeys(pace.PARTS, 2e-4 * machine)
    return replace(Run(seconds, seconds, seconds, 1.0, parts), **changes)


def record(make=run):
    samples = timing.TimedRuns("x", make())
    while timing.update_needs_run(samples):
        samples.fresh.append(make())
    return timing.update(samples, 0.1, None, AGAINST)[0]


def judge(make, baseline, slowdown=0.1, against=AGAINST):
    samples = timing.TimedRuns("x", make())
    while timing.needs_run(samples, slowdown, baseline, against):
        samples.fresh.append(make())
    return timing.check(samples, slowdown, baseline, against)


def sitting(chance, ms, spread=0.03, drift=0.02):
    day, machine = chance.gauss(0, drift), chance.uniform(1, 1.6)
    return lambda: run(ms * chance.lognormvariate(day, spread), machine)


def rates(ms, count, slowdown=0.1):
    chance = random.Random(0)
    return Counter(
        judge(sitting(chance, ms), record(sitting(chance, 10, drift=0)), slowdown).verdict
        for _ in range(count)
    )


def test_repeated_looks_keep_the_error_rate_even_with_next_to_no_floor():
    assert rates(10, 2000, slowdown=0.001)["fail"] <= 3


def test_unchanged_code_passes_and_a_fifth_more_fails():
    assert rates(10, 300) == {"pass": 300}
    assert rates(12, 300)["fail"] >= 285


@pytest.mark.parametrize(
    ("first_ms", "later_ms", "verdict"), [(11.2, 10, "pass"), (11.2, 11.2, "fail"), (13, 1, "fail")]
)
def test_a_close_call_has_to_last_for_both_looks(first_ms, later_ms, verdict):
    times_ms = iter([first_ms] * (1 + timing.RUNS) + [later_ms] * timing.RUNS)
    assert judge(lambda: run(next(times_ms)), record()).verdict == verdict


def test_noise_is_inconclusive_and_says_what_could_have_been_seen():
    chance = random.Random(1)
    check = judge(sitting(chance, 13, spread=0.4), record(sitting(chance, 10, spread=0.2)))
    assert check.verdict == "inconclusive" and check.detectable > 0.3
    assert f"could have been seen is {check.detectable:.0%}" in message(check, AGAINST)


@pytest.mark.parametrize(
    ("changes", "verdict", "words"),
    [
        ({"disturbance": "the GPU was throttled", "busy": None}, "inconclusive", "throttled"),
        ({"least_s": 0.010}, "inconclusive", "waiting for a core"),
        ({"least_s": 0.015}, "fail", "+50.0%"),
    ],
)
def test_a_disturbed_run_fails_only_for_what_is_certain(changes, verdict, words):
    check = judge(lambda: run(20, **changes), record())
    assert check.verdict == verdict and words in message(check, AGAINST)


def test_a_baseline_from_a_busy_machine_cannot_give_a_pass():
    check = judge(run, record(lambda: run(30, least_s=0.001)))
    assert check.verdict == "inconclusive" and "record it again" in message(check, AGAINST)


def test_a_step_that_sleeps_is_not_rescaled_by_a_faster_machine():
    baseline = record(lambda: run(10, busy=0.0))
    assert judge(lambda: run(20, machine=0.5, busy=0.0), baseline).change == pytest.approx(0)


@pytest.mark.parametrize(
    ("factor", "changes", "against"),
    [(1.4, {}, Against("2.14")), (1.4, {"threads": 8}, AGAINST), (3, {}, AGAINST)],
)
def test_slowing_all_of_torch_fails_though_the_reference_slows_too(factor, changes, against):
    moved = pace.THREADED if changes else pace.PARTS[1:]
    parts = {part: 2e-4 * (factor if part in moved else 1) for part in pace.PARTS}
    slowed = run(10 * factor, reference_s=parts, **changes)
    assert judge(lambda: slowed, record(), against=against).verdict == "fail"


def test_the_users_modes_do_not_reach_the_reference_step():
    class Functions(TorchFunctionMode):
        def __torch_function__(self, *args):
            raise AssertionError

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, *args):
            raise AssertionError

    reference._parts.cache_clear()
    with torch.inference_mode(), torch.autocast("cpu"), Operators(), Functions():
        assert tuple(reference.time_reference()) == pace.PARTS
    assert tuple(reference.time_reference()) == pace.PARTS


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [({}, "fail"), ({"least_s": 0.009}, "inconclusive"), ({"overhead_s": 0.004}, "inconclusive")],
)
def test_step_ms_does_not_fail_for_noise_or_tracking(changes, verdict):
    assert budgets.check_ceiling(timing.TimedRuns("x", run(12, **changes)), 0.01).verdict == verdict


def steps(times_ms, **fields):
    return [Step(ms / 1e3, cpu_s=1e-3, **fields) for ms in times_ms]


@pytest.mark.parametrize(
    ("times_ms", "cost_ms"),
    [
        ([900, 50, 20] + [10] * 7, 10),
        ([10, 10, 900] + [10] * 17, 10),
        ([10] * 25 + [900] + [10] * 14, 10),
        (([10] * 9 + [30]) * 4, 12),
        (([30] + [10] * 9) * 4, 12),
    ],
)
def test_warmup_and_a_hiccup_do_not_count_and_a_regular_pause_does(times_ms, cost_ms):
    assert sampling.summarise(steps(times_ms)).cost_s == pytest.approx(cost_ms / 1e3)


def test_waiting_counts_only_when_other_processes_caused_it():
    waiting = steps([30] * 20, wait_s=0.02)
    for others_cpu_s, cost_s in ((0.4, 0.01), (0.0, 0.03)):
        blamed = sampling.blame_waits(waiting, others_cpu_s, on_gpu=False)
        assert sampling.summarise(blamed).cost_s == pytest.approx(cost_s)


def test_steps_whose_helpers_waited_are_left_out_or_give_bounds():
    disturbed = steps([50] * 20, helpers_wait_s=0.045)
    mixed = sampling.summarise(steps([10] * 10) + disturbed)
    assert (mixed.is_clear, mixed.cost_s) == (True, pytest.approx(0.01))
    bounds = sampling.summarise(disturbed)
    assert (bounds.least_s, bounds.cost_s) == pytest.approx((0.005, 0.05))


@pytest.mark.parametrize(
    ("times_ms", "count"),
    [([10] * 99, 30), ([500] * 99, 10), ([0.01] * 999, 300), ([40] * 15 + [10] * 99, 50)],
)
def test_when_sampling_stops(times_ms, count):
    taken = steps(times_ms)
    assert next(n for n in range(len(taken)) if sampling.is_enough(taken[:n])) == count


def test_turns_cancel_what_both_sides_feel():
    machine = [random.Random(n).uniform(10, 14) for n in range(40)]
    new_s, old_s = sampling.paired_costs(steps(1.05 * ms for ms in machine), steps(machine))
    assert new_s / old_s == pytest.approx(1.05)


def paired_rates(ratio, count, slowdown=0.03):
    chance, seen = random.Random(0), Counter()
    for _ in range(count):
        each = pairs.Pairs("x")
        while pairs.needs_pair(each, slowdown):
            load = chance.lognormvariate(0, 0.2)
            each.old_s.append(load)
            each.new_s.append(load * ratio * chance.lognormvariate(0, 0.015))
        seen[pairs.check(each, slowdown).verdict] += 1
    return seen


def test_pairs_see_five_percent_through_a_shared_load():
    assert paired_rates(1.05, 200)["fail"] >= 190
    assert paired_rates(1, 500)["pass"] >= 495
    assert paired_rates(1, 1000, slowdown=0.001)["fail"] <= 5


@pytest.mark.parametrize(
    ("ms", "machine", "verdict"),
    [(10, 0.6, "pass"), (10, 1.5, "pass"), (14, 1.5, "inconclusive"), (20, 1.5, "fail")],
)
def test_a_step_that_polls_a_clock_is_never_blamed_for_a_faster_machine(ms, machine, verdict):
    chance = random.Random(0)

    def polling(ms, machine):
        paces = (machine * chance.uniform(0.8, 1.2) for _ in range(30))
        return sampling.summarise(
            [Step(ms / 1e3, ms / 1e3, reference_s=run(machine=p).reference_s) for p in paces]
        )

    assert judge(lambda: polling(ms, machine), record(lambda: polling(10, 1))).verdict == verdict


def test_a_step_that_gained_less_than_the_reference_from_a_fast_machine_does_not_fail():
    check = judge(lambda: run(12.8, machine=0.5), record())
    assert check.verdict == "inconclusive" and "2.0 times as fast" in message(check, AGAINST)


def test_a_baseline_from_the_first_reference_step_still_gates_and_is_renewed():
    parts = dict.fromkeys(pace.PARTS, 0.2) | {"products": 0.6, "memory": 0.3}
    old = structs.replace(record(), reference_version=1, reference_ms=parts)
    assert [judge(lambda ms=ms: run(ms), old).verdict for ms in (10, 15)] == ["pass", "fail"]
    samples = timing.TimedRuns("x", run(), fresh=[run()] * timing.RUNS)
    assert timing.update(samples, 0.1, old, AGAINST)[0] == record()


def test_a_stray_run_is_replaced_in_a_baseline_and_hides_no_slowdown():
    def with_a_stray(ms):
        factors = itertools.chain([1, 1.01, 1.6], itertools.cycle([0.99, 1, 1.01]))
        return lambda: run(ms * next(factors))

    baseline = record(with_a_stray(10))
    assert len(baseline.runs_ms) == timing.RUNS and max(baseline.runs_ms) < 10.2
    assert judge(with_a_stray(12), baseline).verdict == "fail"


def test_runs_that_are_often_slow_are_no_strays():
    runs = [run(ms) for ms in (10, 10, 15, 10, 15, 10, 15, 10)]
    assert sampling.without_strays(runs) == runs


def test_a_slower_machine_is_allowed_for_in_the_t_test_but_not_taken_off_the_size_twice():
    assert judge(lambda: run(10, machine=3), record()).verdict != "fail"
    assert judge(lambda: run(11.4 / 1.45**0.05, machine=1.45), record()).verdict == "fail"


def on_gpu(ms, machine=1.0, **changes):
    """A GPU's step does not follow the machine's pace by itself."""
    return run(ms / machine, machine, **{"busy": None, "block": 10, "clock_mhz": 1980} | changes)


HOT = {"disturbance": "the GPU was throttled", "card_share": 0.25}


@pytest.mark.parametrize(
    ("today", "verdict", "words"),
    [
        ({"ms": 13, **HOT}, "inconclusive", "throttled"),
        ({"ms": 20, **HOT}, "fail", "+50.0%"),
        ({"ms": 10, **HOT}, "pass", ""),
        ({"ms": 13, "clock_mhz": 1520}, "inconclusive", "1520 MHz, and 1980 MHz for the baseline"),
        ({"ms": 13, "clock_mhz": 1950}, "fail", ""),
        ({"ms": 13, "clock_mhz": None}, "fail", ""),
        ({"ms": 13, "machine": 1.3}, "inconclusive", ""),
        ({"ms": 13, "machine": 1.3, "host_share": 0.25}, "inconclusive", ""),
        ({"ms": 13, "machine": 1.3, "host_share": 0.01}, "fail", ""),
    ],
)
def test_a_gpus_slowdown_is_excused_by_no_more_than_could_cause_it(today, verdict, words):
    check = judge(lambda: on_gpu(**today), record(lambda: on_gpu(10)))
    assert check.verdict == verdict and words in message(check, AGAINST)


@pytest.mark.parametrize(("waited_s", "is_clear"), [(60e-6, True), (400e-6, False)])
def test_waking_the_backward_thread_is_no_sign_of_a_busy_machine(waited_s, is_clear):
    taken = sampling.blame_waits(steps([1] * 30, helpers_wait_s=waited_s), 1.0, on_gpu=True)
    assert sampling.summarise(taken, on_gpu=True).is_clear == is_clear


@given(st.lists(st.tuples(*[st.floats(1e-5, 0.1)] * 2), min_size=1, max_size=10))
def test_the_steps_of_a_block_add_up_to_the_time_of_the_plain_loop(work):
    host = card = 0.0
    launched = []
    for host_s, card_s in work:
        card = max(card, host + host_s) + card_s
        launched.append((host, host + host_s, card))
        host += host_s
    for seen in (launched, [(began, ended, -math.inf) for began, ended, _ in launched]):
        times = sampling.overlapped(seen, wait=(host, card))
        assert sum(seconds for _, seconds in times.spans) == pytest.approx(card)
    idle_s = card - sum(card_s for _, card_s in work)
    assert sampling.overlapped(launched, (host, card)).exposed_s == pytest.approx(idle_s)
