"""The timing gate with nothing set: torch's own threads, a marker alone, and the heap."""

import json
import platform

import pytest

from pytest_gpubudget import Profiler
from pytest_gpubudget.devices import reference
from pytest_gpubudget.devices.cpu import CpuBackend
from pytest_gpubudget.measure.meter import Meter
from pytest_gpubudget.model.measurement import Manner

THREADED = """
    def test_it(profiler, spend):
        torch.set_num_threads(int(knob("THREADS", 2)))
        def step():
            spend(knob("SERIAL", 10) + knob("SHARED", 0) / torch.get_num_threads())
        try:
            profiler(step)
            assert torch.get_num_threads() == knob("THREADS", 2)
        finally:
            torch.set_num_threads(1)
"""


@pytest.fixture
def timed(suite):
    suite.use_virtual_clock()
    return suite


def stored(suite):
    (text,) = suite.baselines("time/*/*.json").values()
    return json.loads(text)["tests"]["test_it"]["default"]


def verdict(result):
    return result.tests["test_it"].verdicts.get("time")


def test_a_step_that_threads_help_little_is_timed_on_one(timed):
    timed.write(THREADED)
    assert "17.0 ms ±0.0% on one thread" in timed.update(SERIAL=8, SHARED=9).text
    assert [stored(timed)[key] for key in ("threads", "own_threads", "speedup")] == [1, 2, 1.36]

    result = timed.check(SERIAL=8, SHARED=9)
    assert verdict(result) == "pass" and len(timed.processes("ran")) == 1
    assert "12.5 ms (+0.0%)" in result.text
    assert verdict(timed.check(SERIAL=8 + 0.2 * 12.5, SHARED=9)) == "fail"
    result = timed.check(SERIAL=8, SHARED=9, THREADS=1)
    assert verdict(result) == "fail" and "torch had 2 threads then, 1 now" in result.text


def test_a_step_that_threads_help_much_is_timed_on_all(timed):
    timed.write(THREADED)
    knobs = {"THREADS": 8, "SHARED": 800}
    timed.update(**knobs)
    assert (stored(timed)["threads"], stored(timed)["raw_ms"][0]) == (8, 110)
    assert verdict(timed.check(**knobs)) == "pass"
    assert verdict(timed.check(**knobs, SERIAL=10 + 0.2 * 110)) == "fail"


@pytest.mark.parametrize("size, runs", [(31, 1), (32, 3)])
def test_a_first_look_clears_no_step_whose_buffers_are_mapped_anew(timed, size, runs):
    timed.write(f"""
        def test_it(profiler, spend):
            profiler(lambda: (spend(100), torch.empty({size} * 2**18)), steps=25, warmup=0)
    """)
    timed.update()
    assert verdict(timed.check()) == "pass" and len(timed.processes("ran")) == runs


@pytest.mark.parametrize("is_former", [False, True])
def test_threads_are_woken_unless_the_baseline_was_taken_without(monkeypatch, is_former):
    woken = []
    monkeypatch.setattr(reference, "wake_threads", woken.append)
    manners = {"default": Manner(is_former=is_former)}
    meter = Meter(CpuBackend(), tracks=False, with_reference=True, manners=manners)
    Profiler("cpu", meter=meter)(lambda: None, steps=5, warmup=0)
    assert len(woken) == (0 if is_former else 5)


def test_a_time_on_all_threads_from_an_earlier_release_still_holds(timed):
    timed.write(THREADED)
    timed.update(SERIAL=1, SHARED=18)
    (path,) = (timed.path / "baselines/time").rglob("*.json")
    file = json.loads(path.read_text())
    for key in ("own_threads", "speedup"):
        del file["tests"]["test_it"]["default"][key]
    path.write_text(json.dumps(file))
    assert verdict(timed.check(SERIAL=1, SHARED=18)) == "pass"
    assert verdict(timed.check(SERIAL=6, SHARED=18)) == "fail"


@pytest.mark.parametrize(
    "test",
    [
        "@pytest.mark.gpu_budget(mb=9)\ndef test_it(spend):\n"
        "    for _ in range(int(knob('N', 8))): step(spend)",
        "@pytest.mark.gpu_budget(rerun=False)\ndef test_it(profiler, spend): profiler(step, spend)",
    ],
    ids=["marker", "rerun-off"],
)
def test_a_test_that_is_not_run_again_fails_beyond_noise(timed, test):
    timed.write(
        "optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])\n"
        "def step(spend): mib(1); spend(knob('MS', 10)); optimizer.step()\n" + test
    )
    timed.update()
    recorded = timed.baselines()
    for harmless in ({"MS": 25}, {"PACE": 6}, {"MS": 1}):
        assert timed.check("--gpu-budget-strict", **harmless).ret == 0
    result = timed.check(MS=50)
    assert verdict(result) == "fail" and "10.0 ms → 50.0 ms, ×5.0" in result.text
    assert len(timed.processes("ran")) == 1

    timed.update(MS=15)
    assert timed.baselines() == recorded
    timed.update(MS=50)
    assert timed.check(MS=50).ret == 0


def test_one_step_may_be_all_set_up_and_is_not_gated(timed):
    timed.write("@pytest.mark.gpu_budget\ndef test_it(spend): mib(1); spend(knob('MS', 10))")
    timed.update()
    assert timed.check(MS=5000).ret == 0


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="about glibc's heap")
def test_buffers_one_after_the_other_do_not_pile_up(suite):
    """Those under 32 MiB are not mapped, and pile up by chance without the plugin too."""
    suite.write("""
        import psutil
        @pytest.mark.gpu_budget
        def test_it():
            before = psutil.Process().memory_info().rss
            sums = [torch.ones(64 * 2**18).sum() for _ in range(40)]
            print("grew", (psutil.Process().memory_info().rss - before) >> 20, len(sums))
    """)
    runs = suite.run("-s", fresh=True), suite.check("-s", fresh=True)
    plain, measured = (int(run.text.split("grew ")[1].split()[0]) for run in runs)
    assert measured < plain + 200


def test_timed_optimizers_keep_their_state_on_the_gpu(predicting):
    predicting.ini()
    predicting.write("""
        @pytest.mark.gpu_budget(step_ms=1e-6, slowdown=None)
        @pytest.mark.parametrize("kind, given", [("Adam", {}), ("SGD", {"momentum": 0.9})])
        def test_it(profiler, kind, given):
            model = nn.Linear(8, 8).cuda()
            optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.1, **given)
            def closure():
                model(torch.ones(1, 8).cuda()).sum().backward()
            profiler(lambda: (optimizer.step(closure), optimizer.zero_grad()), steps=30)
            assert all(t.is_cuda for t in optimizer.state[model.weight].values() if t.dim())
    """)
    for test in predicting.check().tests.values():
        assert len(test.measurements[0]["fresh_runs"]) == 3
