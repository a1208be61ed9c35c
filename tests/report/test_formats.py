"""Every format of a report, read back by the program that it is for."""

import json
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pytest_gpubudget.model.details import Span
from pytest_gpubudget.report import formats
from pytest_gpubudget.report.formats import chrome

EARLIER = Path(__file__).parents[1] / "data/5b30b1b/report.json"
TRAINING = """
    @pytest.mark.gpu_budget(mb=60, rerun=False)
    @pytest.mark.parametrize("size", [8, 16])
    def test_it(profiler, size):
        model = nn.Sequential(nn.Linear(64, 64), nn.ReLU()).to(profiler.device)
        optimizer = torch.optim.Adam(model.parameters())

        def step():
            with profiler.section("outer"), profiler.section("inner"):
                loss = model(torch.ones(size, 64, device=profiler.device)).sum()
            loss.backward()
            optimizer.step()
            return loss

        profiler(step, steps=4, warmup=0)
"""


def every_format(folder):
    return [f"{name}:{folder}/{name}" for name in formats.NAMES]


@pytest.fixture
def run(predicting):
    predicting.write(TRAINING)
    asked = (f"--gpu-budget-report={each}" for each in every_format("out"))
    result = predicting.check(*asked, "--junitxml=out/junit")
    result.out, result.first = predicting.path / "out", result.tests["test_it[8]"]
    return result


def test_a_saved_report_gives_the_same_files_as_the_run(run, gpubudget):
    assert gpubudget("report", "report.json", *every_format("again"))[0] == 0
    for path in Path("again").rglob("*"):
        twin = run.out / path.relative_to("again")
        if path.name == "json":
            assert json.loads(path.read_text()) == json.loads(twin.read_text())
        else:
            assert path.is_dir() or path.read_bytes() == twin.read_bytes(), path
    assert "test_it.py::test_it[16]" in gpubudget("report", "report.json")[1]


def test_the_trace_has_phases_and_sections_inside_their_steps(run):
    events = [
        e for e in json.loads((run.out / "chrome").read_text())["traceEvents"] if e["pid"] == 1
    ]
    spans = defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        spans[event["cat"]].append((event["ts"], event["ts"] + event["dur"], event["name"]))
    start, end, _ = spans["steps"][2]
    assert (end - start) / 1e6 == pytest.approx(run.first.measurements[0]["times_s"][2], abs=2e-6)
    phases, sections = (
        [n for a, b, n in spans[t] if start <= a <= b <= end] for t in ("phases", "sections")
    )
    assert [name for name in phases if name != "optimizer"] == ["data", "forward", "backward"]
    assert phases[-1] == "optimizer" and sections == ["outer", "outer/inner"]
    counter = "predicted for A100-40GB: MiB at the peak of the step"
    peaks = [sum(e["args"].values()) for e in events if e["name"] == counter]
    assert len(peaks) == 4 and max(peaks) == pytest.approx(run.first.peak)


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 9))))
def test_spans_in_one_lane_nest_or_follow_each_other(pairs):
    spans = [Span("collectives", "x", start, start + length) for start, length in pairs]
    lanes = chrome._lanes(spans)
    assert sorted(span for lane in lanes for span in lane) == sorted(spans)
    for lane in lanes:
        assert not any(a.start_s < b.start_s < a.end_s < b.end_s for a in lane for b in lane)


def scalars(folder):
    reader = EventAccumulator(str(folder)).Reload()
    return {tag: [each.value for each in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}


def test_tensorboard_reads_its_file(run):
    found, (measurement,) = scalars(run.out / "tensorboard"), run.first.measurements
    assert found["test_it.py::test_it[8]/by step/loss"] == pytest.approx(measurement["losses"])
    peak = found["test_it.py::test_it[8]/peak allocated, predicted for A100-40GB (MiB)"]
    assert peak == pytest.approx([run.first.peak], abs=1e-3)


def test_pytest_benchmark_compares_its_files(run):
    for name in ("0001_old.json", "0002_new.json"):
        shutil.copy(run.out / "pytest-benchmark", name)
    command = [
        sys.executable,
        "-m",
        "pytest_benchmark",
        "compare",
        "0001_old.json",
        "0002_new.json",
    ]
    subprocess.run([*command, "--columns=median,rounds", "--csv=table.csv"], check=True)
    rows = [line.split(",") for line in Path("table.csv").read_text().splitlines()]
    medians = [float(row[-2]) for row in rows if "test_it[8]" in row[0]]
    assert medians == pytest.approx([run.first.measurements[0]["statistics"]["median_s"]] * 2)


def test_dashboards_and_junit_get_numbers_that_say_what_they_are(run):
    entries = {e["name"]: e for e in json.loads((run.out / "github-action-benchmark").read_text())}
    entry = entries["test_it.py::test_it[8]: peak allocated, predicted for A100-40GB"]
    assert (entry["unit"], entry["value"]) == ("MiB", round(run.first.peak, 4))
    case = ElementTree.parse(run.out / "junit").find(".//testcase")
    found = {each.get("name"): each.get("value") for each in case.iter("property")}
    assert float(found["gpubudget.predicted_peak_allocated_mb"]) == entry["value"]
    assert (found["gpubudget.budget_mb"], found["gpubudget.check.budget"]) == ("60.0", "pass")


ODD = [
    "<img src=x onerror=alert(1)>",
    "a|b `c` **d** [e](f)",
    "\n::error::x ##[error]y",
    "../../up/\\",
    "🔥\ud800\x1b[0m",
    "L" * 1000,
]


def test_odd_ids_and_notes_stay_text_and_write_nowhere_else(suite, monkeypatch, tmp_path):
    suite.ini("disable_test_id_escaping_and_forfeit_all_rights_to_community_support = true")
    suite.write(f"""
        ODD = {ODD!r}

        @pytest.mark.gpu_budget(mb=knob("MB", 9), rerun=False)
        @pytest.mark.parametrize("odd", ODD, ids=[o.encode(errors="replace").decode() for o in ODD])
        def test_it(profiler, odd):
            profiler.extra_info[odd] = odd
            with profiler.measure(odd), profiler.section(odd):
                mib(2)
    """)
    before = set(suite.path.parent.rglob("*"))
    suite.update("-p", "no:cacheprovider").assert_outcomes(passed=len(ODD))
    written = {p for p in set(suite.path.parent.rglob("*")) - before if p.is_file()}
    assert written == {suite.path / "report.json", suite.path / "baselines/memory/cpu/test_it.json"}

    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    asked = [f"--gpu-budget-report={each}" for each in every_format(tmp_path)]
    result = suite.check(
        *asked, f"--junitxml={tmp_path}/junit", MB=1, GITHUB_STEP_SUMMARY=tmp_path / "job"
    )
    assert {test.verdicts["memory"] for test in result.tests.values()} == {"pass"}
    ours = result.stdout.str().partition("= GPU budgets =")[2].partition("short test summary")[0]
    commands = [line for line in ours.splitlines() if line.lstrip().startswith("::")]
    assert len(commands) == len(ODD) and all(
        c.startswith("::error file=test_it.py,") for c in commands
    )
    assert not any("##[" in line for line in ours.splitlines() if line not in commands)
    for name in ("md", "job"):
        page = MarkdownIt("gfm-like", {"linkify": False}).render((tmp_path / name).read_text())
        assert not any(tag in page for tag in ("<img", "<strong", "<a ", "\x1b"))
        assert page.count("a|b `c` **d** [e](f)") >= 3
    page = (tmp_path / "html").read_text()
    assert "<img" not in page and "&lt;img src=x" in page and "🔥" in page
    for name in ("chrome", "pytest-benchmark", "github-action-benchmark"):
        assert ODD[-1] in json.dumps(json.loads((tmp_path / name).read_text()))
    assert len({tag.partition("/")[0] for tag in scalars(tmp_path / "tensorboard")}) == len(ODD)
    assert len(os.listdir(tmp_path / "tensorboard")) == 1
    assert len(ElementTree.parse(tmp_path / "junit").findall(".//properties")) == len(ODD)


LEAST = {
    "schema": 1,
    "environment": {},
    "tests": [
        {
            "nodeid": "test_x.py::test_dqn",
            "outcome": "failed",
            "measurements": [
                {
                    "name": "default",
                    "memory": {"source": "predicted", "peak_allocated_bytes": 2**20},
                }
            ],
            "checks": [{"kind": "budget", "verdict": "fail", "message": "over"}],
        }
    ],
}


@pytest.mark.parametrize("text", [EARLIER.read_text(), json.dumps(LEAST)], ids=["earlier", "least"])
def test_a_report_with_fewer_keys_opens_whole(gpubudget, tmp_path, text):
    (path := tmp_path / "saved.json").write_text(text)
    assert gpubudget("report", path, *every_format(tmp_path))[0] == 0
    assert all("predicted for" in (tmp_path / name).read_text() for name in ("md", "html"))

    def holds(new, old):
        if isinstance(old, dict):
            return all(holds(new[key], each) for key, each in old.items())
        return (
            all(map(holds, new, old)) and len(new) == len(old)
            if isinstance(old, list)
            else new == old
        )

    assert holds(json.loads((tmp_path / "json").read_text()), json.loads(text))


def places(value, path=()):
    children = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else ()
    )
    return [path] * bool(path) + [p for key, child in children for p in places(child, (*path, key))]


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(places(json.loads(EARLIER.read_text()))),
    st.sampled_from([None, 0, -1, 1e999, "<x>", [], {}, True, ...]),
)
@example(("tests", 0, "measurements", 0, "memory", "peak_allocated_bytes"), None)
@example(("tests", 0, "measurements", 0, "memory", "efficiency"), [])
@example(("tests", 0, "measurements", 0, "work", "steps"), 0)
@example(("tests", 0, "measurements", 0, "work", "counts", "flops", "low"), -1)
@example(("tests", 0, "measurements", 0, "step_ms"), None)
def test_a_damaged_report_is_shown_or_refused_but_never_a_traceback(
    gpubudget, tmp_path, place, value
):
    inner = report = json.loads(EARLIER.read_text())
    for key in place[:-1]:
        inner = inner[key]
    if value is ...:
        del inner[place[-1]]
    else:
        inner[place[-1]] = value
    (tmp_path / "in").mkdir(exist_ok=True)
    (path := tmp_path / "in/saved.json").write_text(json.dumps(report))
    assert gpubudget("report", path, *every_format(tmp_path))[0] in (0, 2)
    assert "<x>" not in ((tmp_path / "html").read_text() if (tmp_path / "html").exists() else "")
    assert gpubudget("compare", EARLIER, path)[0] in (0, 1, 2)
    assert gpubudget("history", path.parent)[0] in (0, 2)


@pytest.mark.parametrize(
    ("text", "output", "words"),
    [
        ('{"schema": 2}', "x.md", "newer than this pytest-gpubudget"),
        ("[]", "x.md", "should be a JSON object"),
        (
            '{"schema": 1, "tests": [{"nodeid": 3}]}',
            "x.md",
            "Expected `str`, got `int` - at `$.nodeid`",
        ),
        (json.dumps(LEAST), "x.pdf", "unknown format 'pdf'"),
        (json.dumps(LEAST), "saved.json", "is being read"),
        (json.dumps(LEAST), "tensorboard:saved.json", "expected a directory"),
    ],
)
def test_bad_input_is_named(gpubudget, tmp_path, monkeypatch, text, output, words):
    monkeypatch.chdir(tmp_path)
    Path("saved.json").write_text(text)
    status, said = gpubudget("report", "saved.json", output)
    assert status == 2 and words in said and Path("saved.json").read_text() == text
