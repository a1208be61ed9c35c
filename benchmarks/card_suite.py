"""The steps of a record as tests. Run by card_errors.py."""

import json
import os

import card_steps
import pytest


@pytest.mark.gpu_budget(fake=True, leaks=None)
@pytest.mark.parametrize("name", json.loads(os.environ["NAMES"]))
def test_step(profiler, name):
    profiler(card_steps.build(name), name=name, warmup=1, steps=1)
