"""The baseline format and folder, on generated input."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpubudget.baselines.format import BaselineFile, decode, encode
from pytest_gpubudget.baselines.store import Key, Store
from pytest_gpubudget.model.baseline import (
    CompositionBaseline,
    GarbageBaseline,
    GpuTimeBaseline,
    LineCountsBaseline,
    MemoryBaseline,
    ProfileBaseline,
    TimeBaseline,
    WorkBaseline,
)
from pytest_gpubudget.model.details import CATEGORIES
from pytest_gpubudget.model.errors import BaselineError
from pytest_gpubudget.model.measurement import COUNTERS, LINE_COUNTERS

names = st.text(min_size=1, max_size=12) | st.sampled_from(["[\n1]", "a[b]", "<<<<<<<"])
sizes = st.integers(1, 2**50)
times = st.floats(1e-6, 1e7)
ranges = st.lists(st.integers(0, 2**50), min_size=3, max_size=3).map(lambda c: tuple(sorted(c)))
line_counts = st.builds(LineCountsBaseline, ranges, st.dictionaries(names, times, max_size=2))
works = st.builds(
    WorkBaseline,
    steps=st.integers(1, 200),
    **dict.fromkeys(COUNTERS, ranges | st.integers(0, 2**50)),
    calls=st.dictionaries(names, times, max_size=2),
    torch=names,
    recompiles=st.none() | st.integers(0, 9),
    by_line=st.none() | st.dictionaries(st.sampled_from(LINE_COUNTERS), line_counts, max_size=2),
)
compositions = st.builds(
    CompositionBaseline,
    st.dictionaries(st.sampled_from(CATEGORIES), sizes),
    st.dictionaries(names, sizes, max_size=2),
)
spreads = st.tuples(times) | st.tuples(times, times, times).map(lambda ms: tuple(sorted(ms)))
costs = st.dictionaries(names, st.tuples(times, times), max_size=2)
gpu_times = st.builds(
    GpuTimeBaseline, names, names, st.integers(1, 200), spreads, spreads, *[costs] * 4
)
memories = st.builds(
    MemoryBaseline,
    *(sizes, names, st.none() | sizes, st.none(), st.none() | works),
    gpu_time=st.none() | gpu_times,
    composition=st.none() | compositions,
    leak_bytes=st.none() | st.dictionaries(st.sampled_from(["device", "host"]), sizes),
    garbage=st.none() | st.builds(GarbageBaseline, sizes, sizes),
    formerly=st.none() | names,
)
runs = st.lists(times, min_size=2, max_size=8).map(tuple)
parts = st.fixed_dictionaries({"python": times}, optional={"memory": times})
tables = st.dictionaries(names, times, max_size=2)
profiles = st.none() | st.builds(ProfileBaseline, *[tables] * 4, st.dictionaries(names, names))
shares = st.integers(0, 100).map(lambda percent: percent / 100)
timings = st.builds(
    TimeBaseline,
    *(runs, runs, parts, parts, st.integers(1, 9), names, st.booleans()),
    *(st.integers(1, 2), profiles, st.none() | shares),
    own_threads=st.none() | st.integers(1, 9),
    speedup=st.none() | times,
    coarse=st.booleans(),
)


def files(baselines):
    entries = st.dictionaries(names, baselines, min_size=1, max_size=2)
    return st.builds(BaselineFile, names, st.dictionaries(names, entries, min_size=1, max_size=2))


any_file = st.tuples(st.just("memory"), files(memories)) | st.tuples(
    st.just("time"), files(timings)
)


@given(any_file)
def test_a_file_reads_back_whole_and_its_text_ignores_order(case):
    kind, file = case
    assert decode(encode(file), kind) == file
    assert encode(BaselineFile(file.module, dict(reversed(file.tests.items())))) == encode(file)


@given(any_file, st.data())
def test_a_mangled_file_is_read_or_explained(case, data):
    kind, file = case
    node = document = json.loads(encode(file))
    while True:
        key = data.draw(st.sampled_from(sorted(node)))
        if not (isinstance(node[key], dict) and node[key] and data.draw(st.integers(0, 5))):
            break
        node = node[key]
    node[key] = data.draw(st.sampled_from([None, True, -1, 0, 1.5, "x", [], [1], {}, float("nan")]))
    try:
        read = decode(json.dumps(document).encode(), kind)
    except BaselineError as error:
        assert any(
            word in str(error)
            for word in ("should", "Expected", "missing", "python is needed", "schema")
        )
    else:
        assert decode(encode(read), kind) == read


modules = st.text(min_size=1, max_size=300).filter(lambda text: "::" not in f"{text}:")
odd_modules = st.sampled_from(["../../x.py", "/etc/x.py", "..", "a/../..", "C:\\x.py", ".py"])


@given(st.lists(modules | odd_modules, min_size=1, max_size=3, unique=True))
def test_any_module_stays_in_the_folder_and_keeps_the_others(module_names):
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "a", "baselines")
        entries = {
            Key("memory", "cpu", f"{module}::test"): {"default": MemoryBaseline(number + 1, "2")}
            for number, module in enumerate(module_names)
        }
        for key, entry in entries.items():
            assert Store(root).save({key: entry}) == []
        assert {key: Store(root).get(key) for key in entries} == entries
        assert all(root in path.parents for path in Path(folder).rglob("*.json"))


WRITER = """
import os, sys
from pathlib import Path
from pytest_gpubudget.baselines.store import Key, Store
from pytest_gpubudget.model.baseline import MemoryBaseline
root, name, count = sys.argv[1:]
if name == "killed":
    os.fsync = lambda file: (os.ftruncate(file, 20), os.kill(os.getpid(), 9))
for n in range(int(count)):
    entry = {"x": MemoryBaseline(1, "2")}
    Store(Path(root)).save({Key("memory", "cpu", f"t.py::{name}{n}"): entry})
"""


def writer(root, name, count):
    return subprocess.Popen([sys.executable, "-c", WRITER, root, name, str(count)])


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL and flock")
def test_a_kill_in_mid_write_and_two_writers_lose_nothing(tmp_path):
    path = tmp_path / "memory/cpu/t.json"
    writer(tmp_path, "first", 1).wait()
    before = path.read_bytes()
    assert writer(tmp_path, "killed", 1).wait() == -signal.SIGKILL
    assert path.read_bytes() == before

    for process in [writer(tmp_path, name, 25) for name in "ab"]:
        process.wait()
    assert len(json.loads(path.read_bytes())["tests"]) == 51
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("kind", ["memory", "time"])
def test_a_released_file_is_read_and_written_whole(kind):
    (path,) = (Path(__file__).parents[1] / "data/5b30b1b/baselines" / kind).rglob("*.json")
    assert json.loads(encode(decode(path.read_bytes(), kind))) == json.loads(path.read_bytes())


def test_a_whole_number_may_be_written_with_a_point():
    figures = {"peak_allocated_bytes": 1024.0, "torch": "2"}
    text = json.dumps({"module": "t.py", "schema": 1.0, "tests": {"t": {"x": figures}}})
    assert decode(text.encode(), "memory").tests == {"t": {"x": MemoryBaseline(1024, "2")}}
