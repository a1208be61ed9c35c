"""Kills, full disks, read-only folders, and files that are too large or too deep."""

import ctypes
import json
import os
import random
import re
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpubudget.baselines.format import decode
from pytest_gpubudget.system import jsonfile

GROWING = """
    @pytest.mark.gpu_budget(mb=99)
    @pytest.mark.parametrize("n", range(20))
    def test_it(n): mib(knob("SIZE", 1))
"""

WRITER = """
import itertools, pathlib, sys
from pytest_gpubudget.baselines.store import Key, Store
from pytest_gpubudget.model.baseline import MemoryBaseline
for size in itertools.count(1):
    entry = {"default": MemoryBaseline(size, torch="2")}
    keys = (Key("memory", "cpu", f"test_{m}.py::t{n}") for m in range(5) for n in range(30))
    assert not Store(pathlib.Path(sys.argv[1])).save(dict.fromkeys(keys, entry))
    if size == 1:
        print(flush=True)
"""


def test_twenty_kills_while_writing_leave_every_file_whole(tmp_path):
    chance = random.Random(0)
    for _ in range(20):
        with subprocess.Popen(
            [sys.executable, "-c", WRITER, tmp_path], stdout=subprocess.PIPE
        ) as it:
            assert it.stdout.readline()
            time.sleep(chance.uniform(0, 0.05))
            it.kill()
        files = [decode(path.read_bytes(), "memory") for path in tmp_path.rglob("*.json")]
        assert [len(file.tests) for file in files] == [30] * 5
        assert len(list(tmp_path.rglob("*.tmp"))) <= 1


def without_roots_privilege():
    """Root writes to a read-only folder, unless it gives that up (CAP_DAC_OVERRIDE)."""
    if os.geteuid() == 0:
        ctypes.CDLL(None).prctl(24, 1)


def test_a_read_only_folder_is_named_and_the_new_baselines_are_kept(suite, tmp_path):
    suite.write(GROWING)
    suite.update()
    before = suite.baselines()
    (suite.path / "baselines/memory/cpu").chmod(0o555)
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "--update-baselines",
            "--gpu-budget-gpu=none",
            "-k",
            "[3]",
        ],
        cwd=suite.path,
        env=os.environ | {"SIZE": "5", "TMPDIR": str(tmp_path)},
        preexec_fn=without_roots_privilege,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "test_it.json: Permission denied" in done.stdout
    assert suite.baselines() == before
    rescued = Path(re.search(r"The new baselines are in (\S+):", done.stdout)[1])
    tests = decode((rescued / "memory/cpu/test_it.json").read_bytes(), "memory").tests
    assert len(tests) == 20 and tests["test_it[3]"]["default"].peak_allocated_bytes == 5 * 2**20


def test_a_full_disk_is_named_and_leaves_the_old_files(suite, monkeypatch):
    suite.write(GROWING)
    suite.update("--gpu-budget-report=old.html")
    before = suite.baselines(), (suite.path / "old.html").read_bytes()

    def fill_up(descriptor):
        os.ftruncate(descriptor, 10)
        Path("/dev/full").write_bytes(b"x")

    monkeypatch.setattr(os, "fsync", fill_up)
    result = suite.update("--gpu-budget-report=old.html", SIZE=5)
    assert result.ret == 1
    for name in ("test_it.json", "old.html"):
        assert f"{name}: No space left on device" in result.text
    assert (suite.baselines(), (suite.path / "old.html").read_bytes()) == before
    assert not list(suite.path.rglob("*.tmp"))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: os.truncate(path, 2**36), "larger than the limit of {size} MiB"),
        (lambda path: path.write_text("[" * 40 + "]" * 40), "the limit is {depth} levels"),
        (lambda path: path.write_text('{"a":' * 10**6), "the limit is {depth} levels"),
    ],
)
def test_a_file_past_a_limit_is_refused(suite, gpubudget, spoil, words):
    suite.write(GROWING)
    suite.update("-k", "[3]")
    spoil(path := suite.path / "baselines/memory/cpu/test_it.json")
    result = suite.check("-k", "[3]")
    assert result.ret == 1 and words.format(size=32, depth=16) in result.text
    status, text = gpubudget("report", path)
    assert status == 2 and words.format(size=256, depth=32) in text
    path.unlink()


TEXT = st.text('[]{}"\\ a')
JSON = st.recursive(TEXT | st.none(), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner))


def depth_of(value):
    children = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth_of, children), default=0) if isinstance(value, dict | list) else 0


@given(JSON, st.integers(0, 4), st.sampled_from([1, 2, 3, 7, 1000]))
def test_depth_is_told_without_parsing(value, limit, piece):
    with mock.patch.object(jsonfile, "_PIECE", piece):
        assert jsonfile.is_deeper(json.dumps(value), limit) == (depth_of(value) > limit)


def test_a_conflict_that_leaves_brackets_open_is_still_called_one():
    hunk = '<<<<<<< ours\n"a": {\n=======\n"b": {\n>>>>>>> theirs\n},\n'
    with pytest.raises(ValueError, match="merge conflict at line 2"):
        jsonfile.parse(("{\n" + hunk * 20).encode(), jsonfile.Limits(1, 16))
