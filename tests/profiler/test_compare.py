"""gpubudget compare."""

import json
from pathlib import Path

TIMED = """
    @pytest.mark.gpu_budget(mb=20)
    def test_it(profiler, spend):
        profiler(lambda: (mib(knob("SIZE", 4)), spend(knob("MS", 10))))
"""


def verdicts(report):
    return {check["kind"]: check["verdict"] for check in report["tests"][0]["checks"]}


def compared(gpubudget, *args):
    status, text = gpubudget("compare", *args, "-o", "judged.json")
    return status, verdicts(json.loads(Path("judged.json").read_text())), text


def test_the_verdicts_are_those_of_the_gate(suite, gpubudget):
    suite.use_virtual_clock()
    suite.write(TIMED)
    suite.update("--gpu-budget-report=old.json")
    for knobs, failing in (
        ({"PACE": 1.5}, set()),
        ({"MS": 12}, {"time"}),
        ({"SIZE": 30}, {"budget", "memory", "work"}),
        ({"SIZE": 30, "MS": 3}, {"budget", "memory"}),
    ):
        gate = suite.check(**knobs)
        status, found, text = compared(gpubudget, "old.json", "report.json")
        assert (status, found) == (gate.ret, verdicts(gate.report))
        assert {kind for kind, verdict in found.items() if verdict == "fail"} == failing
    assert "Memory grew against old.json: 4.0 MiB → 30.0 MiB" in text and "test_it.py:6" in text


def test_single_runs_fail_only_beyond_doubt_and_full_runs_decide(suite, gpubudget):
    suite.use_virtual_clock()
    suite.write(TIMED)
    suite.check("--gpu-budget-report=old.json")
    for ms, verdict in ((10.2, "pass"), (30, "fail"), (3, "improved"), (13, "inconclusive")):
        suite.check(MS=ms)
        status, found, text = compared(gpubudget, "old.json", "report.json")
        assert (status, found["time"]) == (verdict == "fail", verdict)
    assert "--gpu-budget-full-runs" in text
    assert gpubudget("compare", "old.json", "report.json", "--fail-inconclusive")[0] == 1
    suite.check("--gpu-budget-report=old.json", "--gpu-budget-full-runs")
    suite.check("--gpu-budget-full-runs", MS=13)
    assert compared(gpubudget, "old.json", "report.json")[1]["time"] == "fail"


def test_what_cannot_be_compared_is_never_silently_green(suite, gpubudget):
    source = (
        "@pytest.mark.gpu_budget(mb=99, growth='60%')\n"
        "def test_{}(gpubudget_device): mib({}, gpubudget_device); {}\n"
    )
    suite.write(source.format("a", 4, "") + source.format("gone", 4, ""))
    suite.check("--gpu-budget-report=old.json")
    suite.write(source.format("a", 6, "") + source.format("new", 4, ""))
    suite.check()
    status, text = gpubudget("compare", "old.json", "report.json")
    assert status == 0 and "Only in old.json: test_it.py::test_gone" in text
    assert "1 test: it is not in old.json" in text
    assert gpubudget("compare", "old.json", "report.json", "--strict")[0] == 1

    suite.write(source.format("a", 4, "1 / 0"))
    suite.check()
    status, text = gpubudget("compare", "old.json", "report.json")
    assert status == 1 and "ZeroDivisionError" in text

    suite.write(source.format("a", 40, ""))
    suite.check("--gpu-budget-gpu=T4")
    status, text = gpubudget("compare", "old.json", "report.json")
    assert status == 2 and "not comparable: they are CPU tensor bytes" in text
    assert gpubudget("compare", "old.json", "missing.json")[0] == 2
