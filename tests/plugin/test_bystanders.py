"""Tests that are not measured, in a run that predicts for others."""

from xml.etree import ElementTree

import pytest
import torch

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU is not stood in for")

MEASURED = """
    @pytest.mark.gpu_budget(mb=100)
    def test_measured(): mib(4, DEVICE)
"""

MIXED = f"""
    import unittest
    HAS_GPU = torch.cuda.is_available()
    DEVICE = "cuda" if HAS_GPU else "cpu"
    {MEASURED}
    @pytest.fixture(scope="session")
    def lock():
        os.mkdir("lock")
        yield
        os.rmdir("lock")

    def test_asks(lock): assert not torch.cuda.is_available() and not torch.cuda.device_count()
    def test_uses_the_choice(): assert (mib(1, DEVICE) + 1).device.type == DEVICE
    def test_knows_the_choice(lock): assert DEVICE == "cpu"
    def test_has_a_branch(): HAS_GPU and torch.ones(1).to("cuda:1")
    def test_is_broken(): assert DEVICE == "tpu"
    def test_expects_no_gpu():
        with pytest.raises((AssertionError, RuntimeError)): mib(1).cuda()
    def test_casts_nothing():
        with torch.autocast("cuda"): assert (torch.eye(2) @ torch.eye(2)).dtype is torch.float32

    @pytest.fixture
    def fails_with_a_gpu(): assert not HAS_GPU
    def test_set_up(fails_with_a_gpu): pass

    @pytest.mark.skipif(not HAS_GPU, reason="slow")
    def test_for_a_gpu(): open("ran", "w")
    @pytest.mark.skipif(HAS_GPU, reason="pointless")
    def test_for_a_cpu(): pass
    @unittest.skipUnless(HAS_GPU, "slow")
    class TestOld(unittest.TestCase):
        def test_old(self): open("ran", "w")
"""


def outcomes(suite, *args):
    result = suite.pytester.runpytest_inprocess("--junitxml=junit.xml", *args)
    cases = list(ElementTree.parse(suite.path / "junit.xml").iter("testcase"))
    found = {
        case.get("name"): [part.tag for part in case if part.tag != "properties"] for case in cases
    }
    assert len(found) == len(cases)
    return found, result


@pytest.mark.parametrize("spread", [(), ("-n2",)])
def test_they_end_as_under_plain_pytest(predicting, spread):
    predicting.write(MIXED.replace('"lock"', '"lock" + str(os.getpid())') if spread else MIXED)
    plain, _ = outcomes(predicting)
    assert [name for name, ends in plain.items() if ends == ["failure"]] == ["test_is_broken"]
    measuring, result = outcomes(predicting, "--gpu-budget", *spread)
    assert measuring == plain and not (predicting.path / "ran").exists()
    result.stdout.fnmatch_lines(
        ["*test_measured*4.0 MiB*", "5 tests without a budget*plain pytest"]
    )


def test_parameters_that_follow_the_gpu(predicting):
    predicting.write(f"""
        DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
        @pytest.mark.parametrize("device", sorted({{"cpu", DEVICE}}))
        def test_each(device): assert device == "cpu"
        @pytest.mark.parametrize("device", [DEVICE])
        def test_chosen(device): assert device == "cpu"
        {MEASURED.replace("    ", "        ", 2)}
    """)
    assert outcomes(predicting, "--gpu-budget")[0] == {
        "test_each[cpu]": [],
        "test_each[cuda]": ["skipped"],
        "test_chosen[cuda]": [],
        "test_measured": [],
    }


def test_the_first_real_failure_stops_the_run(predicting):
    predicting.write(MIXED)
    found, result = outcomes(predicting, "--gpu-budget", "-x")
    assert result.ret == 1 and list(found)[-1] == "test_is_broken"
    assert found["test_knows_the_choice"] == []


def test_the_session_is_started_once(predicting):
    predicting.pytester.makeconftest('def pytest_sessionstart(): open("log", "a").write("x")')
    predicting.write(MIXED)
    predicting.check("-k", "measured or knows").assert_outcomes(passed=2, deselected=10)
    assert (predicting.path / "log").read_text() == "x"


def test_a_suite_that_never_asks_needs_no_other_process(predicting):
    predicting.pytester.makeconftest('open("log", "a").write("x")')
    predicting.write("""
        def test_measured(profiler): mib(4, profiler.device)
        def test_plain(): assert not torch._C._len_torch_function_stack()
        def test_broken(): assert False
    """)
    predicting.check().assert_outcomes(passed=2, failed=1)
    assert (predicting.path / "log").read_text() == "x"


ASKING = {
    "cached": "@functools.cache\ndef device(): return choose()",
    "kept": "D = None\ndef device():\n    global D\n    D = D or choose()\n    return D",
    "imported": "D = choose()\ndef device(): return D",
    "each time": "device = choose",
}


@pytest.mark.parametrize("how", ASKING)
def test_an_earlier_test_does_not_decide_the_device_of_a_measured_one(predicting, how):
    choose = 'import functools\ndef choose(): return "cuda" if torch.cuda.is_available() else "cpu"'
    predicting.write(f"{choose}\n{ASKING[how]}", "project.py")
    predicting.write("""
        @pytest.fixture(scope="module")
        def data(): return mib(2, "cuda" if torch.cuda.is_available() else "cpu")
        def test_earlier(data):
            import project
            mib(1, project.device()) + data[0]
        @pytest.mark.gpu_budget(mb=100)
        def test_it(data):
            import project
            mib(4, project.device())
    """)
    result = predicting.check()
    assert (result.ret, result.tests["test_it"].peak) == (0, 6)


@pytest.mark.parametrize("file", ["conftest.py", "helpers/conftest.py", "helpers/test_other.py"])
def test_an_import_that_needs_a_real_gpu_takes_its_other_branch(predicting, file):
    predicting.write("if torch.cuda.is_available(): import fused_kernels", file)
    predicting.write("def test_it(profiler): mib(4, profiler.device)", "helpers/test_it.py")
    result = predicting.check()
    test = result.tests["test_it"]
    assert (result.ret, test.peak) == (0, 4)
    assert ["fused_kernels" in each for each in test.warnings] == [True] * ("conftest" in file)


def test_a_measured_test_whose_branch_needs_a_real_gpu_is_skipped_and_counted(predicting):
    predicting.write("""
        pytestmark = pytest.mark.gpu_budget(mb=100)
        def test_branch(): torch.cuda.is_available() and torch.ones(1).to("cuda:1")
        def test_always(): torch.ones(1).to("cuda:1")
    """)
    result = predicting.check()
    result.assert_outcomes(skipped=1, failed=1)
    result.stdout.fnmatch_lines(["*skipped: A predicted GPU cannot stand in for a second GPU*"])


def test_a_conftest_file_may_set_torch_up_before_importing_it(predicting):
    predicting.pytester.makeconftest("""
        import os, sys
        assert "torch" not in sys.modules
        os.environ["OMP_NUM_THREADS"] = "1"
        from pytest_gpubudget import Profiler
        import pytest, torch
        DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
        @pytest.fixture
        def device(): return DEVICE
    """)
    predicting.write("def test_it(profiler, device): mib(4, device)")
    assert predicting.check(fresh=True, device="auto").tests["test_it"].peak == 4


def test_a_conftest_file_that_hides_the_gpu_is_obeyed(predicting):
    predicting.pytester.makeconftest("import torch\ntorch.cuda.is_available = lambda: False")
    predicting.write("""
        def test_plain(): pass
        def test_it(profiler): assert not torch.cuda.is_available()
    """)
    predicting.check(fresh=True).assert_outcomes(passed=2)
