"""gpubudget history, and its rule on seeded numbers."""

import json
import random
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpubudget.cli.history.cases import Cases
from pytest_gpubudget.cli.history.trends import Point, analyse
from pytest_gpubudget.model.measurement import Numbered
from pytest_gpubudget.model.units import Margin

TEN_PERCENT = Margin(0.1)


def noisy(levels, seed, spread=0.03):
    chance = random.Random(seed)
    values = (level * chance.lognormvariate(0, spread) for level in levels)
    return analyse([Point(str(n), v, is_noisy=True) for n, v in enumerate(values)], TEN_PERCENT)


@pytest.mark.parametrize("count", [2, 5, 40])
def test_noise_and_a_stray_are_stable(count):
    found = [noisy([10] * count, seed) for seed in range(200)]
    found += [noisy([14 if n == at else 10 for n in range(count)], at) for at in range(count)]
    assert sum(each.trend != "stable" or bool(each.steps) for each in found) <= 2


def test_a_step_in_noise_is_found_at_its_point():
    found = [noisy([10] * 12 + [13] * 8, seed) for seed in range(100)]
    assert sum((list(e.steps), e.drift, e.trend) == ([12], None, "degrading") for e in found) >= 95


def test_slow_drift_in_noise_is_no_step():
    found = [noisy([10 * 1.01**n for n in range(30)], seed) for seed in range(100)]
    assert sum(not e.steps and 0.2 < (e.drift or 0) < 0.45 for e in found) >= 95


@pytest.mark.parametrize(
    ("values", "trend", "steps", "has_drift"),
    [
        ([100], "stable", [], False),
        ([100, 104, 108, 112], "degrading", [], True),
        ([100, 100, 70], "improving", [2], False),
        ([100, 150, 100], "stable", [1, 2], False),
        ([100, 108, 116, 50], "improving", [3], True),
    ],
)
def test_exact_figures(values, trend, steps, has_drift):
    found = analyse([Point("", value) for value in values], TEN_PERCENT)
    assert (found.trend, list(found.steps), found.drift is not None) == (trend, steps, has_drift)


def test_a_near_tie_does_not_change_the_bottleneck():
    parts = [{"a": 5, "b": 4.9}, {"a": 4.9, "b": 5}, {}, {"a": 3, "b": 7}]
    assert analyse([Point("", 1, each) for each in parts], TEN_PERCENT).bottlenecks == {
        0: "a",
        3: "b",
    }


def git(*args):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    return subprocess.check_output(["git", *identity, *args], text=True).strip()


def series_of(gpubudget, folder):
    status, text = gpubudget("history", folder, "-o", "series.json")
    assert status == 0, text
    found = json.loads(Path("series.json").read_text())["series"]
    return {(each["test"].partition("::")[2], each["figure"]): each for each in found}, text


def test_commits_and_reports_tell_the_same_story(suite, gpubudget):
    suite.use_virtual_clock()
    suite.write("""
        N = knob("N", 0)

        @pytest.mark.gpu_budget()
        def test_creeps(): mib(100 + 1.5 * N)

        def test_steps(profiler, spend):
            profiler(lambda: (mib(1), spend(10 if N < 2 else 15)), steps=30)
    """)
    git("init", "-q")
    commits = []
    for n, pace in enumerate((1, 1, 1.6, 1)):
        git("commit", "-qm", f"change {n}", "--allow-empty")
        # The names are not in the order of the dates.
        suite.update(f"--gpu-budget-report=runs/{9 - n}.json", N=n, PACE=pace)
        report = json.loads((path := Path(f"runs/{9 - n}.json")).read_text())
        path.write_text(json.dumps(report | {"date": f"2026-01-0{n + 1}T00:00:00+00:00"}))
        git("add", "baselines")
        git("commit", "-qm", f"::error::accept {n}")
        commits.append([git("rev-parse", ref)[:7] for ref in ("HEAD", "HEAD~")])
    Path("runs/other.json").write_text("{}")

    for which, folder in enumerate(("baselines", "runs")):
        series, text = series_of(gpubudget, folder)
        creeps, steps = series["test_creeps", "memory"], series["test_steps", "time"]
        assert (creeps["trend"], creeps["steps"]) == ("degrading", [])
        assert creeps["drift"] == pytest.approx(0.045) and "drifted by +4.5%" in text
        assert [step["at"] for step in steps["steps"]] == [commits[2][which]]
        assert steps["change"] == pytest.approx(0.5, abs=0.05)
        assert series["test_steps", "memory"]["trend"] == "stable"
        assert not any(line.lstrip().startswith("::") for line in text.splitlines())
    assert "warning: Cannot use the report runs/other.json" in text


@pytest.mark.parametrize(
    ("folder", "words"),
    [
        ("missing", "not a folder"),
        ("empty", "no figure is in 0 reports"),
        ("baselines", "cannot be read"),
    ],
)
def test_a_folder_without_history_says_so(suite, gpubudget, folder, words):
    Path("empty").mkdir()
    Path("baselines/memory/cpu").mkdir(parents=True)
    Path("baselines/memory/cpu/test_it.json").write_text("{}")
    status, text = gpubudget("history", folder)
    assert status == 2 and words in text


def test_a_numbered_case_keeps_its_series_when_its_id_shifts(suite, gpubudget):
    suite.write("""
        SHAPES = [[(10,), (40,)], [(90,), (10,), (40,)], [(90,), (20,), (40,)], [(40,), (20,)]]

        @pytest.mark.parametrize("shape", SHAPES[int(knob("N", 0))])
        @pytest.mark.gpu_budget()
        def test_it(shape): mib(shape[0])
    """)
    git("init", "-q")
    for n in range(4):
        suite.update(f"--gpu-budget-report=runs/{n}.json", N=n)
        git("add", "baselines")
        git("commit", "-qm", f"accept {n}")

    for folder in ("baselines", "runs"):
        series, _ = series_of(gpubudget, folder)
        mibs = {
            test.partition(" until ")[:2]: [point["value"] / 2**20 for point in each["points"]]
            for (test, figure), each in series.items()
            if figure == "memory"
        }
        assert mibs == {
            ("test_it[shape0]", ""): [40, 40, 40, 40],
            ("test_it[shape1]", ""): [10, 10, 20, 20],
            ("test_it[shape0]", " until "): [90, 90],
        }


@given(st.lists(st.lists(st.sampled_from("abcde"), min_size=1, unique=True), max_size=8))
def test_cases_of_one_point_never_share_a_series_and_unedited_ones_keep_theirs(points):
    cases, later = Cases(), {}
    for at, values in enumerate(points):
        among = "".join(sorted(values))
        ids = {value: f"a.py::test_it[x{n}]" for n, value in enumerate(values)}
        names = cases.names({ids[v]: Numbered(v, among, len(values)) for v in values}, str(at))
        now = {value: names[ids[value]] for value in values}
        assert len(set(now.values())) == len(values)
        assert all(now[value] == later[value] for value in now.keys() & later)
        later = now
