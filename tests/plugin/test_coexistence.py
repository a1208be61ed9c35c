"""Beside other plugins, coverage and debuggers."""

import json
from xml.etree import ElementTree

TIMED = """
    import sys

    @pytest.mark.gpu_budget(mb=9, step_ms=99)
    def test_it(profiler, spend):
        ms = knob("MS", 10) * (knob("TRACED", 20) if sys.gettrace() else 1)
        profiler(lambda: (mib(1), spend(ms)))
"""


def test_all_the_plugins_at_once(suite):
    suite.use_virtual_clock()
    suite.pytester.makeini("[pytest]\nasyncio_default_fixture_loop_scope = function")
    suite.write(
        TIMED
        + """
    attempts = []

    @pytest.mark.gpu_budget(mb=9)
    def test_flaky():
        attempts.append(0)
        mib(20 if len(attempts) == 1 else 2)

    def test_benchmark(benchmark):
        benchmark.pedantic(lambda: None)
    """
    )
    others = ("--cov=.", "--timeout=200", "-p", "randomly", "--reruns=1", "--junitxml=junit.xml")
    result = suite.update(*others, fresh=True)
    assert result.parseoutcomes()["passed"] == 3 and result.parseoutcomes()["rerun"] == 1
    assert all(
        word in result.text for word in ("TOTAL", "randomly-seed", "timeout: 200", "benchmark: 1")
    )
    assert result.tests["test_flaky"].peak == 2
    last = ElementTree.parse(suite.path / "junit.xml").findall(".//testcase[@name='test_flaky']")[
        -1
    ]
    assert [p.get("value") for p in last.iter("property") if "peak" in p.get("name")] == ["2.0"]
    (times,) = suite.baselines("time/**/*.json").values()
    assert set(json.loads(times)["tests"]["test_it"]["default"]["runs_ms"]) == {10}

    # The run under coverage is twenty times as slow, or as fast, and neither counts.
    for knobs, verdict in (({}, "pass"), ({"MS": 20, "TRACED": 0.5}, "fail")):
        test = suite.check(
            "--cov=.", "-k", "test_it and not flaky and not bench", fresh=True, **knobs
        ).tests["test_it"]
        assert (test.verdicts["time"], test.verdicts["budget"]) == (verdict, "pass")


def test_a_debugger_in_every_process_gives_no_verdict_and_no_baseline(suite):
    suite.use_virtual_clock()
    suite.write(
        TIMED
        + """
    @pytest.fixture(autouse=True)
    def debugger():
        before = sys.gettrace()
        sys.settrace((lambda *_: None) if knob("DEBUG", 0) else None)
        yield
        sys.settrace(before)
    """
    )
    assert "under coverage or a debugger" in suite.update(DEBUG=1).text
    assert not suite.baselines("time/**/*.json")
    suite.update()
    test = suite.check(DEBUG=1).tests["test_it"]
    assert (test.outcome, test.verdicts["budget"]) == ("passed", "inconclusive")
    assert (test.verdicts["time"], test.by_kind["time"]["change"]) == ("inconclusive", None)
