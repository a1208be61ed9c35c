"""The published steps as tests. Run by gpu_times.py, which reads the kernels that each leaves."""

import csv
import os
import pickle
from pathlib import Path

import pytest
from gpu_times_steps import BUILDERS

from pytest_gpubudget.predict.time.timeline import GpuSteps


def cases():
    for file in BUILDERS:
        with Path(os.environ["GPU_TIMES"], f"{file}.csv").open(encoding="utf-8") as rows:
            for number, row in enumerate(csv.DictReader(rows)):
                marker = pytest.mark.gpu_budget(gpu=row["gpu"], fake=True)
                if not Path(os.environ["KEPT"], f"{file}-{number}").exists():
                    yield pytest.param(file, row, id=f"{file}-{number}", marks=marker)


@pytest.mark.parametrize(("file", "row"), list(cases()))
def test_step(profiler, monkeypatch, request, file, row):
    add, begin_step, steps = GpuSteps.add, GpuSteps.begin_step, [[]]

    def adding(self, placed):
        steps[-1] += [(launch.label, launch.kernels) for launch, *_ in placed]
        add(self, placed)

    monkeypatch.setattr(GpuSteps, "add", adding)
    monkeypatch.setattr(GpuSteps, "begin_step", lambda self: (begin_step(self), steps.append([])))
    result = profiler(BUILDERS[file](row), warmup=int(row["mode"] == "train"), steps=1)
    time, launches = result.gpu_time, [step for step in steps if step][-1]
    found = file, row, launches, result.gpu_step_ms / 1e3, (time.least_s, time.most_s)
    Path(os.environ["KEPT"], request.node.callspec.id).write_bytes(pickle.dumps(found))
