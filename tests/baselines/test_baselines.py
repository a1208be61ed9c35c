"""Recording and comparing memory baselines, through pytest."""

import json

import pytest

FILE = "memory/cpu/test_it.json"
TWO_TESTS = """
    pytestmark = pytest.mark.gpu_budget(mb=200)
    def test_a(): mib(knob("A", 100))
    def test_b(): mib(knob("B", 10))
"""


def stored(suite, name=FILE):
    tests = json.loads(suite.baselines()[name])["tests"]
    return {test: entry["default"]["peak_allocated_bytes"] / 2**20 for test, entry in tests.items()}


@pytest.fixture
def recorded(suite):
    suite.write(TWO_TESTS)
    assert "memory none → 100.0 MiB" in suite.update().text
    return suite


@pytest.mark.parametrize(
    ("a", "b", "verdicts"),
    [
        (100, 10, ["pass", "pass"]),
        (101.9, 10.9, ["pass", "pass"]),
        (102, 11, ["fail", "fail"]),
        (90, 9.5, ["improved", "pass"]),
    ],
)
def test_growth_has_to_pass_two_percent_and_one_mib(recorded, a, b, verdicts):
    before = recorded.baselines()
    result = recorded.check(A=a, B=b)
    assert [test.verdicts["memory"] for test in result.tests.values()] == verdicts
    assert result.ret == ("fail" in verdicts)
    assert ("100.0 MiB → 102.0 MiB (+2.0 MiB, +2.0%)" in result.text) == ("fail" in verdicts)
    assert ("Keep it with --update-baselines" in result.text) == ("improved" in verdicts)
    assert recorded.baselines() == before


def test_growth_can_be_set_or_turned_off(recorded):
    assert recorded.check("-o", "gpubudget_growth=none", A=150).ret == 0
    assert recorded.check("-o", "gpubudget_growth=64 KiB", B=10.1).ret == 1


def test_a_subset_keeps_the_rest_and_shows_old_and_new(recorded):
    result = recorded.run("--gpu-budget-update", "-k", "test_b", A=1, B=20)
    assert stored(recorded) == {"test_a": 100, "test_b": 20}
    assert "memory 10.0 MiB → 20.0 MiB" in result.text


def test_a_figure_that_did_not_really_change_is_not_rewritten(recorded):
    path = recorded.path / "baselines" / FILE
    path.write_text(json.dumps(json.loads(path.read_text())))
    before = recorded.baselines()
    assert "memory unchanged at 100.0 MiB" in recorded.update(A=100.01).text
    assert recorded.baselines() == before


def test_only_tests_that_pass_are_written(suite):
    suite.write("""
        pytestmark = pytest.mark.gpu_budget(mb=4)
        @pytest.fixture
        def breaks():
            yield
            raise OSError
        def test_good(): mib(1)
        def test_over(): mib(5)
        def test_raises(): mib(1); assert False
        def test_teardown(breaks): mib(1)
        def test_skips(): mib(1); pytest.skip()
        def test_subtest(subtests):
            with subtests.test():
                assert not mib(1).numel()
        def test_interrupted(): mib(1); pytest.exit("stop")
    """)
    suite.update()
    assert stored(suite) == {"test_good": 1}


def test_strict_needs_a_baseline_and_a_measurement(suite):
    suite.write(TWO_TESTS + "    @pytest.mark.skip\n    def test_skipped(): pass\n")
    lenient = suite.check()
    assert lenient.ret == 0 and "2 tests: no memory baseline" in lenient.text
    suite.check("--gpu-budget-strict").assert_outcomes(failed=2, skipped=1)
    suite.update("--gpu-budget-strict").assert_outcomes(passed=2, skipped=1)
    assert suite.check("--gpu-budget-strict").ret == 0
    for nothing in (["--gpu-budget", "-k", "skipped"], []):
        result = suite.run("--gpu-budget-strict", *nothing)
        assert result.ret == 1 and "nothing was measured" in result.text


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), indent="\t").encode(),
        lambda text: text.replace("104857600", "1.048576e8").encode(),
        lambda text: text.replace('"schema": 1', '"schema": 1.0').encode(),
    ],
)
def test_a_file_saved_another_way_is_the_same(recorded, resave):
    path = recorded.path / "baselines" / FILE
    path.write_bytes(resave(path.read_text()))
    result = recorded.check(A=110)
    assert [test.verdicts["memory"] for test in result.tests.values()] == ["fail", "pass"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:60], "not valid JSON"),
        (lambda text: "", "empty"),
        (lambda text: f"<<<<<<< HEAD\n{text}=======\n>>>>>>> main\n", "merge conflict at line 1"),
        (lambda text: text.replace('"schema": 1', '"schema": 9'), "version 9, which is newer"),
        (lambda text: text.replace(" 104857600,", ' "100",'), "Expected `int`, got `str`"),
        (lambda text: text.replace(" 104857600,", " NaN,"), "Expected `int`, got `float`"),
        (lambda text: text.replace('"inputs"', '"input"'), "Invalid enum value 'input'"),
        (lambda text: text.replace("test_b", "test_a"), "appears twice"),
        (
            lambda text: text.replace("peak_allocated", "peak_alocated"),
            "unknown field `peak_alocated_bytes`",
        ),
        (lambda text: "[" * 100_000, "nested too deeply"),
    ],
)
def test_a_damaged_file_is_explained_and_never_overwritten(recorded, damage, cause):
    path = recorded.path / "baselines" / FILE
    path.write_text(damage(path.read_text()))
    before = recorded.baselines()
    for result in (recorded.check(), recorded.update("--gpu-budget-prune", A=50)):
        assert result.ret == 1
        result.stdout.fnmatch_lines([f"Cannot use the baseline {path}: *{cause}*"])
    assert recorded.baselines() == before


def test_another_torch_version_is_reported(recorded):
    path = recorded.path / "baselines" / FILE
    document = json.loads(path.read_text())
    document["tests"]["test_a"]["default"]["torch"] = "2.5.0"
    path.write_text(json.dumps(document))
    assert "the baseline is from torch 2.5.0" in recorded.check(A=110).text


def test_prune_drops_only_what_is_gone(suite):
    source = """
        pytestmark = pytest.mark.gpu_budget
        def test_stays(): mib(1)
        @pytest.mark.parametrize("n", range(int(knob("N", 2))))
        def test_cases(n): mib(1)
        class TestGroup:
            def test_inside(self): mib(1)
        if knob("N", 2) == 2:
            def test_goes(): mib(1)
    """
    for name in ("test_it.py", "test_unselected.py", "test_deleted.py"):
        suite.write(source, name)
    suite.update()
    (suite.path / "test_deleted.py").unlink()
    suite.update("test_it.py", N=1)
    assert len(stored(suite)) == 5
    result = suite.update("--gpu-budget-prune", "test_it.py::test_stays", N=1)
    assert set(stored(suite)) == {"test_stays", "test_cases[0]", "TestGroup::test_inside"}
    assert len(stored(suite, "memory/cpu/test_unselected.json")) == 5
    assert "memory/cpu/test_deleted.json" not in suite.baselines()
    assert "Pruned test_it.py::test_goes" in result.text

    suite.write("raise ImportError")
    suite.update("--gpu-budget-prune")
    assert len(stored(suite)) == 3


def test_a_folder_that_cannot_be_written_fails_the_update(suite):
    suite.write(TWO_TESTS)
    (suite.path / "baselines").mkdir()
    (suite.path / "baselines/memory").symlink_to("nowhere")
    result = suite.update()
    assert result.ret == 1 and "Cannot write the baseline" in result.text
