"""Cards for the child processes of a test. The test's own process needs none."""

import os
from importlib import metadata
from pathlib import Path

import pytest
from virtual_gpu import Machine

ROOT = Path(__file__).parent.parent.parent


@pytest.fixture
def virtual_gpu(tmp_path_factory, monkeypatch):
    """`virtual_gpu(cards=2, kernel_us=1000)` makes a `Machine`, and children then run on it.

    It is virtual even beside a real card. Without a CUDA build or a compiler the test skips.
    """
    machines = []

    def start(cards=1, **knobs):
        machine = Machine.create(tmp_path_factory.getbasetemp(), cards, **knobs)
        machines.append(machine)
        for name, value in machine.environment().items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        return machine

    yield start
    for machine in machines:
        machine.close()


@pytest.fixture
def gpu(virtual_gpu):
    """None if there is a real card, which children then use; else a default virtual `Machine`."""
    import torch

    is_real = "VIRTUAL_GPU" not in os.environ and torch.cuda.is_available()
    return None if is_real else virtual_gpu()


QUIET_HOST = """
from pytest_gpubudget.system import clock
from pytest_gpubudget.devices import reference

parts = ("python", "dispatch", "products", "memory")
clock.Scheduler.waits = lambda self: clock.Waits()
reference.time_reference = lambda: dict.fromkeys(parts, 2e-4)
"""


@pytest.fixture
def quiet_host(suite):
    """A host of even pace, so that no verdict depends on what else this machine does."""
    suite.pytester.makeconftest(QUIET_HOST)


@pytest.fixture(autouse=True)
def plugin_for_children(monkeypatch):
    """On a borrowed GPU machine the checkout may not be installed, and then has no entry point."""
    try:
        metadata.distribution("pytest-gpubudget")
    except metadata.PackageNotFoundError:
        monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        monkeypatch.setenv("PYTEST_PLUGINS", "pytest_gpubudget.plugin")
