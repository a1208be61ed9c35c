"""The same seeded random programs on the virtual GPU, and predicted for its card."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_gpubudget import cards

COUNT = 2


def peaks(card, first_seed, **variables):
    done = subprocess.run(
        [sys.executable, "-m", "data.operators.programs", card, str(first_seed), str(COUNT)],
        cwd=Path(__file__).parent.parent,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("card", "first_seed", "settings"),
    [("A100", 12, ""), ("H100", 100, "roundup_power2_divisions:[1:2,8:4,>:8]"), ("T4", 200, "")],
)
def test_random_programs_have_the_predicted_peaks(
    card, first_seed, settings, virtual_gpu, monkeypatch
):
    model = cards.find(card)
    virtual_gpu(capability=model.capability, multiprocessors=model.multiprocessors, kernel_us=0)
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", settings)
    measured, predicted = peaks(card, first_seed), peaks(card, first_seed, CUDA_VISIBLE_DEVICES="")
    for program, (allocated, reserved, _) in measured.items():
        ours, ours_reserved, named = predicted[program]
        assert named == [], program
        assert ours == pytest.approx(allocated, rel=0.001), program
        # A kernel's scratch is modelled at its peak, which may take another segment.
        share = 0.05 if program.startswith("training") else 0
        assert ours_reserved == pytest.approx(reserved, rel=share), program
