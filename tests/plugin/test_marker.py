"""The marker's keywords, and the kinds of test that it works on."""

import pytest


def test_a_budget_passes_at_its_limit_and_fails_past_it(suite):
    suite.write("""
        @pytest.mark.gpu_budget(mb=8)
        def test_at(): mib(8)
        @pytest.mark.gpu_budget(mb=8)
        def test_over(): mib(10)
        @pytest.mark.gpu_budget(mb=8, tolerance="25 %")
        def test_tolerated(): mib(10)
        @pytest.mark.gpu_budget(mb="8mb", tolerance="1 MiB")
        def test_past_tolerance(): mib(10)
    """)
    result = suite.check("--junitxml=junit.xml")
    assert result.ret == 1
    assert {name: test.outcome for name, test in result.tests.items()} == {
        "test_at": "passed",
        "test_over": "failed",
        "test_tolerated": "passed",
        "test_past_tolerance": "failed",
    }
    assert "10.0 MiB > 8.0 MiB (+2.0 MiB, +25.0%), CPU tensor bytes" in result.text
    assert "The tolerance allows up to 9.0 MiB" in result.text
    assert (suite.path / "junit.xml").read_text().count("<failure ") == 2


def test_the_closest_marker_wins_keyword_by_keyword(suite):
    suite.ini("gpubudget_mb = 1", "gpubudget_tolerance = 50%")
    suite.write("""
        pytestmark = pytest.mark.gpu_budget(mb=2)
        def test_module(): mib(3)
        @pytest.mark.gpu_budget(mb=4)
        class TestClass:
            def test_class(self): mib(6)
            @pytest.mark.gpu_budget(tolerance="0%")
            def test_own(self): mib(6)
            @pytest.mark.gpu_budget(mb=None)
            def test_off(self): mib(60)
        @pytest.mark.gpu_budget(mb=3)
        @pytest.mark.parametrize("n", [pytest.param(9, marks=pytest.mark.gpu_budget(mb=6)), 8])
        def test_case(n): mib(n)
    """)
    seen = {n: (t.budget_bytes, t.verdicts.get("budget")) for n, t in suite.check().tests.items()}
    assert seen == {
        "test_module": (2 << 20, "pass"),
        "TestClass::test_class": (4 << 20, "pass"),
        "TestClass::test_own": (4 << 20, "fail"),
        "TestClass::test_off": (None, None),
        "test_case[9]": (6 << 20, "pass"),
        "test_case[8]": (3 << 20, "fail"),
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("325", "keywords only"),
        ("tolerence='5%'", "did you mean 'tolerance'"),
        ("mb='lots'", "mb: expected a size"),
        ("mb=True", "mb: expected a size"),
        ("mb=0", "mb: must be above zero"),
        ("slowdown=0.1", "slowdown: expected a percentage"),
        ("metric='rss'", "metric: expected"),
        ("rerun='no'", "rerun: expected True or False"),
        ("gpu='A1000'", "unknown card 'A1000'"),
    ],
)
@pytest.mark.parametrize("mode", [[], ["--gpu-budget"]])
def test_a_bad_keyword_is_an_error_that_names_the_test(suite, arguments, message, mode):
    suite.write(f"""
        @pytest.mark.gpu_budget({arguments})
        def test_bad(): pass
        def test_other(): pass
    """)
    result = suite.run(*mode)
    result.assert_outcomes(errors=1, passed=1)
    result.stdout.fnmatch_lines([f"test_it.py::test_bad: bad gpu_budget marker: *{message}*"])


def test_a_bad_ini_value_is_a_usage_error(suite):
    suite.ini("gpubudget_growth = some")
    result = suite.run()
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "gpubudget_growth: expected a percentage or a size" in result.text


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="[tool.pytest] is new in pytest 9")
@pytest.mark.parametrize("value", ["2", "2.0", '"2 MiB"'])
def test_typed_toml_takes_numbers_and_strings(suite, value):
    (suite.path / "tox.ini").unlink()
    suite.pytester.makepyprojecttoml(
        f"[tool.pytest]\ngpubudget_mb = {value}\ngpubudget_rerun = false\n"
    )
    suite.write("def test_it(profiler): mib(3)")
    assert "3.0 MiB > 2.0 MiB" in suite.check("-p", "no:asyncio").text


def test_unittest_and_async_tests(suite):
    suite.write("""
        import asyncio, unittest
        pytestmark = pytest.mark.gpu_budget(mb=8)
        class Case(unittest.TestCase):
            @classmethod
            def setUpClass(cls): cls.shared = mib(2)
            def setUp(self): self.own = mib(1)
            def test_small(self): mib(4)
            def test_large(self): mib(6)
            def test_wrong(self): mib(9); self.fail("its own reason")
            def test_skips(self): mib(9); self.skipTest("no data")
        class Async(unittest.IsolatedAsyncioTestCase):
            async def test_large(self): await asyncio.sleep(0); mib(9)
        @pytest.mark.asyncio
        async def test_async(profiler):
            with profiler.measure():
                await asyncio.sleep(0)
                mib(10)
    """)
    result = suite.check()
    assert {name: (test.outcome, test.peak) for name, test in result.tests.items()} == {
        "Case::test_small": ("passed", 7),
        "Case::test_large": ("failed", 9),
        "Case::test_wrong": ("failed", 12),
        "Case::test_skips": ("skipped", 12),
        "Async::test_large": ("failed", 9),
        "test_async": ("failed", 10),
    }
    assert "its own reason" in result.tests["Case::test_wrong"].reason


def test_xfail_and_reruns(suite):
    suite.pytester.makeini("[pytest]\nasyncio_default_fixture_loop_scope = function")
    suite.write("""
        pytestmark = pytest.mark.gpu_budget(mb=8)
        @pytest.mark.xfail(strict=True)
        def test_known(): mib(9)
        sizes = [20, 4]
        @pytest.mark.flaky(reruns=1)
        def test_flaky(): mib(sizes.pop(0))
    """)
    result = suite.update()
    assert result.ret == 0
    assert result.tests["test_known"].outcome == "xfailed"
    assert (result.tests["test_flaky"].outcome, result.tests["test_flaky"].peaks) == ("passed", [4])
    (stored,) = suite.baselines().values()
    assert b"test_flaky" in stored and b"test_known" not in stored


def test_each_optimizer_step_ends_a_step(suite):
    suite.write("""
        class Wrapper(torch.optim.SGD):
            def step(self): return super().step()
        @pytest.mark.gpu_budget
        @pytest.mark.parametrize("kind", [torch.optim.SGD, Wrapper])
        def test_it(kind):
            model = nn.Linear(4, 4)
            optimizer = kind(model.parameters(), lr=0.1)
            for _ in range(7):
                model(torch.ones(4)).sum().backward()
                optimizer.step()
    """)
    tests = suite.check().tests.values()
    assert [len(test.measurements[0]["times_s"]) for test in tests] == [7, 7]


def test_what_cannot_be_checked_is_inconclusive(suite):
    suite.write("""
        @pytest.mark.gpu_budget(mb=1)
        def test_elsewhere(): torch.zeros(2**24, device="meta")
        @pytest.mark.gpu_budget(mb=1, metric="process")
        def test_process(): mib(0.5)
    """)
    result = suite.check()
    assert result.ret == 0
    assert [test.verdicts["budget"] for test in result.tests.values()] == ["inconclusive"] * 2
    assert result.tests["test_elsewhere"].peak is None
    assert "no tensor was seen" in result.text
    assert 'metric="process" cannot be checked' in result.text
    suite.check("--gpu-budget-fail-inconclusive").assert_outcomes(failed=2)


def test_host_memory_includes_spikes_and_children(suite):
    suite.write("""
        import subprocess, sys
        pytestmark = pytest.mark.gpu_budget(host_mb=100)
        def test_small(): b"x" * (20 << 20)
        def test_spike(): b"x" * int(knob("MIB", 200) * 2**20)
        @pytest.fixture
        def children():
            started = []
            yield started
            for child in started:
                child.communicate()
        def test_child(children):
            code = "data = b'x' * (200 << 20); print(flush=True); open(0).read()"
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            children.append(subprocess.Popen([sys.executable, "-c", code], **pipes))
            children[0].stdout.readline()
    """)
    result = suite.check()
    assert [test.verdicts["budget"] for test in result.tests.values()] == ["pass", "fail", "fail"]
    assert "Host memory budget (host_mb) exceeded" in result.text


@pytest.mark.parametrize(
    "style", ["def test_it():", "class T(unittest.TestCase):\n def test_it(_):"]
)
def test_the_hosts_out_of_memory_is_called_that_and_frees_the_tensors(suite, style):
    suite.write(f"""
import unittest, weakref
pytestmark = pytest.mark.gpu_budget(mb=64)
seen = []
{style}
    held = mib(12)
    seen.append(weakref.ref(held))
    torch.empty(2**60, dtype=torch.uint8)
def test_next():
    assert seen[0]() is None
    mib(1)
""")
    result = suite.check()
    first, second = result.tests.values()
    assert (first.verdicts, second.outcome, second.peak) == ({"budget": "fail"}, "passed", 1)
    assert first.reason.startswith("The host ran out of memory, not a GPU")
    assert "At test_it.py:" in result.text and "GPU budget exceeded" not in result.text
