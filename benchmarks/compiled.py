"""Predictions for torch.compile: peaks against the virtual GPU, and times against an H100.

    .venv-cuda/bin/python benchmarks/compiled.py    # about 5 minutes

On the virtual GPU, Inductor generates its code for CUDA, and the plugin measures nothing.
Convolutions are left out, as cuDNN's workspaces there are invented.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from harness import ROOT, run_gate, run_pytest
from tabulate import tabulate

sys.path.insert(0, str(ROOT / "tests"))
from virtual_gpu import Machine

MIB = 2**20


def predicted(folder, tests):
    options = ("--gpu-budget", "--gpu-budget-gpu=H100", "-o", "gpubudget_rerun=false", "-k", tests)
    report = run_gate(folder, folder, *options, CUDA_VISIBLE_DEVICES="")
    assert report["status"] == 0, [test["reason"] for test in report["tests"]]
    return {each["name"]: each for test in report["tests"] for each in test["measurements"]}


def peaks(folder):
    machine = Machine.create(folder, 1, spin=False)
    settings = machine.environment() | {"TORCHINDUCTOR_COMPILE_THREADS": 1}
    status, _ = run_pytest(folder, "-k", "test_real", **settings)
    machine.close()
    assert status == 0
    truths = dict(map(json.loads, (folder / "real.jsonl").read_text().splitlines()))
    ours = predicted(folder, "test_predicted")
    rows = [
        (name, real / MIB, ours[name]["memory"]["peak_allocated_bytes"] / real - 1)
        for name, real in truths.items()
    ]
    print(tabulate(rows, ("model", "real peak, MiB", "error"), floatfmt=("", ".1f", "+.1%")))


def times(folder):
    saved = json.loads((ROOT / "tests/data/selfcheck-h100-torch-2.11.json").read_text())["steps"]
    rows = []
    for name, ours in predicted(folder, "test_timed").items():
        busy_ms, step_ms = saved[name]["profiled"]["busy_ms"], saved[name]["plain"]["wall_ms"]
        busy_s, step_s = (ours["gpu_time"][figure][1] for figure in ("busy_s", "step_s"))
        rows.append(
            (name, busy_ms, busy_s * 1e3 / busy_ms - 1, step_ms, step_s * 1e3 / step_ms - 1)
        )
    headers = ("step", "card's work, ms", "error", "step, ms", "error")
    print(tabulate(sorted(rows), headers, floatfmt=("", ".3f", "+.0%", ".3f", "+.0%")))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copy(ROOT / "benchmarks/compiled_suite.py", Path(scratch, "test_it.py"))
        peaks(Path(scratch))
        times(Path(scratch))
