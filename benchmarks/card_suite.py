"""The steps of a record as tests. Run by card_errors.py and card_verdicts.py."""

import json
import os
from pathlib import Path

import card_changes
import card_steps
import pytest


@pytest.mark.gpu_budget(fake=True, leaks=None)
@pytest.mark.parametrize("name", json.loads(Path(os.environ["NAMES"]).read_text()))
def test_step(profiler, name, monkeypatch):
    case = card_changes.before(name) if os.environ.get("BEFORE") else name
    for variable, value in card_changes.environ(case).items():
        monkeypatch.setenv(variable, value)
    steps = 2 if name.startswith(("change", "operator")) else 1
    profiler(card_steps.build(case), name=name, warmup=1, steps=steps)
