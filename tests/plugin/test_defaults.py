"""What must be red, green or left alone with no option set."""

import json
import shutil

import pytest

STRICT = "--gpu-budget-strict"


@pytest.mark.parametrize("keyword", ["mb=8 * 2**30", "mb='8589934592'", "host_mb=8 * 2**30"])
def test_bytes_for_mib_are_refused(suite, keyword):
    suite.write(f"@pytest.mark.gpu_budget({keyword})\ndef test_it(): mib(1)")
    result = suite.check()
    assert result.ret == 1 and 'looks like bytes: write "8192.0 MiB"' in result.text
    suite.write("@pytest.mark.gpu_budget(mb='2 TiB')\ndef test_it(): mib(1)")
    assert suite.check().ret == 0


def test_a_test_has_to_fit_a_card_that_was_named(predicting):
    predicting.write("""
        pytestmark = pytest.mark.gpu_budget(fake=True)
        def test_default(): mib(50_000, "cuda")
        @pytest.mark.gpu_budget(gpu="A100")
        def test_marked(): mib(50_000, "cuda")
    """)
    result = predicting.check()
    assert [test.outcome for test in result.tests.values()] == ["passed", "failed"]
    result.stdout.fnmatch_lines(["*warning: does not fit the A100*", "*It does not fit the A100*"])
    predicting.check("--gpu-budget-gpu=T4").assert_outcomes(failed=2)
    predicting.check("--gpu-budget-gpu=H100").assert_outcomes(passed=1, failed=1)


def test_strict_fails_a_budget_that_cannot_be_checked(predicting):
    predicting.write("@pytest.mark.gpu_budget(mb=1)\ndef test_it(): mib(8)")
    assert predicting.check().ret == 0
    predicting.check(STRICT).stdout.fnmatch_lines([f"*cannot be checked*(inconclusive; {STRICT})"])


@pytest.mark.parametrize(("version", "verdict"), [("{}+other", "fail"), ("1.0", "inconclusive")])
def test_counters_hold_across_builds_of_a_release(suite, version, verdict):
    suite.write("""
        @pytest.mark.gpu_budget(rerun=False)
        def test_it(profiler):
            profiler(lambda: [mib(1).sum().item() for _ in range(int(knob("N", 1)))], steps=12)
    """)
    suite.update()
    (path,) = (suite.path / "baselines/memory").rglob("*.json")
    recorded = json.loads(path.read_text())["tests"]["test_it"]["default"]["torch"]
    path.write_text(path.read_text().replace(recorded, version.format(recorded.partition("+")[0])))
    assert suite.check(N=9).tests["test_it"].verdicts["work"] == verdict


@pytest.mark.parametrize(("ms", "verdict"), [(15, "inconclusive"), (50, "fail")])
def test_a_slowdown_beyond_noise_needs_no_fresh_run(predicting, ms, verdict):
    predicting.ini()
    predicting.use_virtual_clock()
    predicting.write("""
        def test_it(profiler, spend):
            if knob("MS", 0):
                os.mkdir("once")
            profiler(lambda: (mib(1, profiler.device), spend(knob("MS", 10))), steps=30)
    """)
    predicting.update()
    assert predicting.check(MS=ms).tests["test_it"].verdicts["time"] == verdict


def test_prune_spares_what_this_run_cannot_know(suite):
    suite.write("def test_it(profiler): mib(1)", "tests/test_it.py")
    suite.ini("gpubudget_rerun = false")
    suite.update()
    shutil.copytree(suite.path / "baselines/memory/cpu", suite.path / "baselines/memory/other")
    before = suite.baselines()
    prune = ("--gpu-budget-prune", "--gpu-budget-baselines=baselines")
    suite.update(*prune, "--rootdir=tests", "tests/typo.py")
    suite.update(*prune, "--rootdir=tests")
    suite.update(*prune, "--rootdir=..")
    suite.write("@pytest.mark.skip\ndef test_other(profiler): pass", "tests/test_it.py")
    suite.update(*prune)
    assert before.items() <= suite.baselines().items()


def test_a_very_deep_graph(predicting):
    predicting.write("""
        def test_it(profiler):
            x = torch.ones(1, device=profiler.device, requires_grad=True)
            for _ in range(60_000):
                x = x.neg()
            x.backward()
    """)
    predicting.check(fresh=True).assert_outcomes(passed=1)


def test_an_optimizer_that_steps_late_is_waited_for(predicting):
    predicting.write("""
        import itertools
        @pytest.fixture
        def step():
            model, calls = nn.Linear(1024, 1024).cuda(), itertools.count(1)
            late, busy = torch.optim.Adam([model.weight]), torch.optim.SGD([model.bias])
            def step():
                model(model.bias).sum().backward()
                busy.step()
                if next(calls) % 32 == 0:
                    late.step()
                    late.zero_grad()
            return step

        def test_loop(profiler, step): [step() for _ in profiler.steps(range(66))]
        def test_default(profiler, step): profiler(step)
        def test_counted(profiler, step): profiler(step, steps=60)
        @pytest.mark.gpu_budget(fake=True)
        def test_fake(profiler, step): profiler(step)
    """)
    loop, *others = (test.peak for test in predicting.check().tests.values())
    assert others == [loop] * 3 and loop > 5 * 4


def test_reports_do_not_hold_the_home_path(suite):
    suite.write("def test_it(profiler): open(os.path.expanduser('~/data.bin'))")
    result = suite.check("--gpu-budget-report=r.html", "--gpu-budget-report=r.md")
    assert "'~/data.bin'" in result.tests["test_it"].reason
    for name in ("report.json", "r.html", "r.md"):
        assert str(suite.path) not in (suite.path / name).read_text()


def test_work_in_a_child_process_is_not_passed_unseen(predicting):
    predicting.write("""
        import multiprocessing, subprocess, sys
        from torch.utils.data import DataLoader
        pytestmark = pytest.mark.gpu_budget(mb=30)
        def in_child(*args):
            mib(1, "cuda")
            child = multiprocessing.get_context("fork").Process(target=mib, args=args)
            child.start(), child.join()
            assert child.exitcode == 0
        def test_fork(): in_child(100, "cuda")
        def test_program():
            mib(1, "cuda")
            subprocess.run([sys.executable, "-c", "import torch, time; time.sleep(1)"], check=True)
        def test_fork_on_the_host(): in_child(100)
        @pytest.mark.parametrize("how", ["fork", "spawn"])
        def test_loader(how):
            for batch in DataLoader(torch.ones(4, 9), num_workers=1, multiprocessing_context=how):
                batch.cuda()
    """)
    result = predicting.check(fresh=True)
    verdicts = [test.verdicts["budget"] for test in result.tests.values()]
    assert verdicts == ["inconclusive"] * 2 + ["pass"] * 3
    assert "a child process used torch" in result.text


def test_a_peak_outside_the_measured_call_is_named(predicting):
    predicting.write("""
        @pytest.mark.gpu_budget(mb=30)
        @pytest.mark.parametrize("when", ["before", "after", "never"])
        def test_it(profiler, when):
            torch.ones(100 * (when == "before"), 2**18, device="cuda")
            profiler(lambda: mib(2, "cuda"), steps=3)
            torch.ones(100 * (when == "after"), 2**18, device="cuda")
    """)
    result = predicting.check()
    before, after, never = (" ".join(test.warnings) for test in result.tests.values())
    assert "(100.0 MiB from test_it.py:15), over its budget" in before and before in result.text
    assert "(100.0 MiB from test_it.py:17)" in after and not never
