"""Cases whose ids are their positions, when the list is edited."""

import subprocess

import pytest

SOURCE = """
    class Config:
        def __init__(self, size): self.size = size

    @pytest.mark.gpu_budget
    @pytest.mark.parametrize("times", [1, 2])
    @pytest.mark.parametrize("case", {cases})
    def test_it(case, times):
        mib(times * knob("SCALE", 1) * {size})
"""
KINDS = {
    "tuples": ("({}, 'a')", "case[0]"),
    "objects": ("Config({})", "case.size"),
    "lambdas": ("lambda: {}", "case()"),
    "tensors": ("torch.rand({})", "len(case)"),
}


def write(suite, sizes, kind="tuples"):
    case, size = KINDS[kind]
    suite.write(SOURCE.format(cases=f"[{', '.join(map(case.format, sizes))}]", size=size))


def verdicts(result):
    return [test.verdicts["memory"] for test in result.tests.values()][::2]


@pytest.mark.parametrize("kind", KINDS)
def test_each_case_keeps_its_own_baseline_when_one_is_put_in_front(suite, kind):
    write(suite, [4, 8], kind)
    suite.update()
    write(suite, [16, 4, 8], kind)
    assert verdicts(suite.check()) == ["no-baseline", "pass", "pass"]
    assert verdicts(suite.check(SCALE=2)) == ["no-baseline", "fail", "fail"]
    suite.update()
    result = suite.check("--gpu-budget-strict")
    assert verdicts(result) == ["pass"] * 3 and "warning" not in result.text


def test_cases_may_be_removed_and_reordered_but_an_edited_one_is_held(suite):
    write(suite, [4, 8, 12])
    suite.update()
    for sizes, expected in (([8, 12], "pass"), ([12, 8, 4], "pass"), ([6, 8, 12], "fail")):
        write(suite, sizes)
        assert verdicts(suite.check()) == [expected] + ["pass"] * (len(sizes) - 1)


def test_a_renamed_test_keeps_the_baselines_of_its_cases(suite):
    write(suite, [4, 8])
    suite.update()
    path = suite.path / "test_it.py"
    path.write_text(path.read_text().replace("def test_it", "def test_renamed"))
    assert verdicts(suite.check(SCALE=2)) == ["fail", "fail"]


def test_methods_that_are_generated_for_unittest_are_followed_too(suite):
    suite.write("""
        import unittest

        class TestIt(unittest.TestCase): pass

        def expand(function):
            def case(size): return lambda self: function(size)
            for number, size in enumerate([16, 4, 8][int(knob("FROM", 1)):]):
                setattr(TestIt, f"test_{function.__name__}_{number}", case(size))

        @expand
        def size(size): mib(size)

        @expand
        def size2(size): mib(2 * size)
    """)
    suite.update("--gpu-budget-all")
    tests = suite.check("--gpu-budget-all", FROM=0).tests.values()
    assert [test.verdicts["memory"] for test in tests] == ["no-baseline", "pass", "pass"] * 2


def test_a_shifted_case_is_not_held_to_a_revision_or_a_report(suite, gpubudget):
    write(suite, [4, 8])
    identity = ("-c", "user.name=t", "-c", "user.email=t@example.com")
    for command in (("init", "-q"), ("add", "."), (*identity, "commit", "-qm", "first")):
        subprocess.run(["git", *command], cwd=suite.path, check=True)
    suite.check("--gpu-budget-report=old.json")
    write(suite, [4, 16, 8])
    result = suite.run("--gpu-budget-against=HEAD", "--gpu-budget-report=new.json", "-k", "1]")
    assert [test.verdicts["memory"] for test in result.tests.values()] == [
        *("pass", "no-baseline", "no-baseline")
    ]
    assert "this id had other parameters" in result.text
    assert gpubudget("compare", "old.json", "new.json")[0] == 0


def test_what_a_module_draws_as_it_is_imported_is_the_same_in_each_run(suite):
    suite.write("""
        import random, numpy

        SIZES = [random.random(), numpy.random.rand(), torch.rand(()).item()]

        @pytest.mark.gpu_budget
        @pytest.mark.parametrize("size", [(each,) for each in SIZES])
        def test_it(size): mib(1 + 20 * size[0])
    """)
    first, second = ([t.peak for t in suite.check(fresh=True).tests.values()] for _ in range(2))
    assert first == second and len(set(first)) == 3
