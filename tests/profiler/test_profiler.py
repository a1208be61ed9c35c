"""The profiler fixture's forms."""

import gc
import threading
import weakref

import pytest
import torch
from torch.optim import optimizer as optimizers
from torch.utils._python_dispatch import _get_current_dispatch_mode

from pytest_gpubudget import Profiler
from pytest_gpubudget.model.errors import GpuBudgetError, SettingError
from pytest_gpubudget.profiler.repeating import WINDOW


def mib(size):
    return torch.zeros(size * 2**20, dtype=torch.uint8)


@pytest.mark.parametrize(("steps", "warmup"), [(1, 0), (7, 2), (22, 0), (60, 3), (6, 30)])
def test_steps_and_warmup_are_the_exact_number_of_calls(steps, warmup):
    calls = []

    def step(offset):
        calls.append(None)
        return torch.tensor(offset + len(calls))

    result = Profiler("cpu")(step, 100.0, steps=steps, warmup=warmup, items=8)
    assert result.losses == [101.0 + call for call in range(steps + warmup)]
    assert len(result.times_s) == steps
    assert result.items_per_s == pytest.approx(8000 / result.step_ms)
    assert (result.reserved_mb, result.process_mb, result.gpu) == (None, None, None)


def test_timed_steps_run_without_tracking():
    tracked = []

    def step():
        tracked.append(_get_current_dispatch_mode() is not None)
        mib(8 if len(tracked) == 10 else 1)

    result = Profiler("cpu")(step)
    assert result.peak_mb == 8
    assert tracked[:WINDOW] == [True] * WINDOW
    assert not any(tracked[WINDOW:])
    assert 0 < len(result.times_s) < len(tracked) - WINDOW


def test_tracking_goes_on_while_the_peak_rises():
    kept = []
    assert Profiler("cpu")(lambda: kept.append(mib(1)), steps=50, warmup=0).peak_mb == 50


def test_a_script_counts_what_the_step_holds():
    _unused, held = mib(32), mib(4)
    assert Profiler("cpu")(lambda: (len(held), mib(1)), steps=2).peak_mb == 5


def test_loops_blocks_and_names(suite):
    suite.write("""
        @pytest.mark.gpu_budget(mb=12, rerun=False)
        def test_it(profiler):
            mib(50)
            model = mib(2)
            for size in profiler.steps([1, 5, 2], name="train"):
                mib(size)
            with profiler.measure("outer") as outer:
                mib(20)
                with profiler.measure("inner"):
                    mib(3)
            for _ in range(2):
                for size in profiler.steps(range(1, 100)):
                    mib(size)
                    if size == 4:
                        break
            assert outer.peak_mb == 22 and len(profiler.results["train"].times_s) == 3
    """)
    result = suite.check()
    test = result.tests["test_it"]
    names = [(m["name"], len(m["times_s"])) for m in test.measurements]
    assert names == [("train", 3), ("inner", 1), ("outer", 1), ("default", 4), ("default#2", 4)]
    assert test.peaks == [7, 5, 22, 6, 6]
    assert "[outer] GPU budget exceeded: 22.0 MiB > 12.0 MiB" in result.text


def test_the_loop_does_not_keep_a_batch_alive():
    for batch in Profiler("cpu").steps(mib(1) for _ in range(2)):
        reference = weakref.ref(batch)
        del batch
        assert reference() is None


def test_the_fixture_from_other_fixtures_and_on_demand(suite):
    suite.ini("gpubudget_rerun = false")
    suite.write("""
        @pytest.fixture
        def trained(profiler): return profiler(lambda: mib(3), steps=2)
        def test_in_setup(trained): assert trained.peak_mb == 3
        def test_on_demand(request): request.getfixturevalue("profiler")(lambda: mib(4), steps=2)
        class TestOwn:
            @pytest.fixture
            def profiler(self): return "someone else's"
            def test_own(self, profiler): mib(1)
    """)
    result = suite.check()
    result.assert_outcomes(passed=3)
    assert {n: t.peaks for n, t in result.tests.items()} == {
        "test_in_setup": [3],
        "test_on_demand": [4],
    }


def test_without_an_option_tests_are_ordinary(suite):
    suite.write("""
        pytestmark = pytest.mark.gpu_budget(mb=1)
        def test_calls(profiler):
            calls = []
            profiler(lambda: calls.append(mib(2)))
            assert len(calls) == 1
            assert profiler(lambda: 0.5, steps=3, warmup=2).losses == [0.5] * 3
            assert list(profiler.steps("ab")) == ["a", "b"]
        @pytest.mark.parametrize("figure", ["peak_mb", "step_ms", "times_s", "losses"])
        def test_reads(profiler, figure):
            getattr(profiler(lambda: 1.0), figure)
    """)
    result = suite.pytester.runpytest_inprocess("-rs")
    result.assert_outcomes(passed=1, skipped=4)
    result.stdout.fnmatch_lines(["gpubudget: budgets were not checked for 5 tests*"])
    result.stdout.fnmatch_lines(["*test_it.py*peak_mb is measured only with --gpu-budget*"])
    assert not (suite.path / "baselines").exists()


async def coroutine():
    pass


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        (torch.ones(1), {}, "pass step, not step"),
        (coroutine, {}, "async"),
        (list, {"steps": 0}, "steps: expected a whole number of at least 1"),
        (list, {"warmup": 1.5}, "warmup: expected a whole number"),
        (list, {"items": "8"}, "items: expected a number"),
        (list, {"name": 3}, "name: expected a string"),
    ],
)
def test_bad_arguments(step, options, message):
    with pytest.raises(SettingError, match=message):
        Profiler("cpu")(step, **options)


def test_a_result_is_not_readable_before_its_end():
    with Profiler("cpu").measure() as result, pytest.raises(GpuBudgetError, match="until"):
        _ = result.peak_mb


def global_state():
    return (
        _get_current_dispatch_mode(),
        threading.Thread._bootstrap_inner,
        [thread for thread in threading.enumerate() if "gpubudget" in thread.name],
        dict(optimizers._global_optimizer_pre_hooks),
        dict(optimizers._global_optimizer_post_hooks),
        getattr(torch._dynamo.eval_frame, "_stance", None),
        gc.isenabled(),
        torch.get_rng_state().tolist(),
    )


@pytest.mark.parametrize("failing_call", [1, WINDOW + 3])
def test_everything_is_put_back_after_an_exception(suite, failing_call):
    import torch._dynamo  # noqa: F401

    suite.write(f"""
        def test_it(profiler):
            calls = []
            def step():
                calls.append(1)
                assert len(calls) < {failing_call}
            profiler(step)
    """)
    before = global_state()
    suite.check().assert_outcomes(failed=1)
    assert global_state() == before
