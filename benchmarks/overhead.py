"""What the plugin costs, and that it changes nothing.

python benchmarks/overhead.py    # about four minutes on two cores
"""

import hashlib
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import torch
from harness import ROOT
from tabulate import tabulate

from pytest_gpubudget import Profiler, stats
from pytest_gpubudget.measure.cpu import CpuBackend
from pytest_gpubudget.measure.meter import Meter

sys.path.insert(0, str(ROOT / "examples"))
from trading.bars import synthetic_bars
from trading.workloads import WORKLOADS

CPU = torch.device("cpu")

# Times the plugin's own import and hooks inside a real pytest run. A difference between whole
# runs would drown a few milliseconds in their noise.
START_UP = """
import sys, time, pytest
from _pytest.config import PytestPluginManager as Manager
from _pytest.fixtures import FixtureManager
spent, depth = 0.0, 0

def timed(function, is_ours):
    def wrapper(*args, **kwargs):
        global spent, depth
        ours = is_ours(*args) and not depth
        depth, began = depth + ours, time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            depth, spent = depth - ours, spent + ours * (time.perf_counter() - began)
    return wrapper

ours = lambda thing: "gpubudget" in str(thing)
Manager.import_plugin = timed(Manager.import_plugin, lambda self, name, *_: ours(name))
FixtureManager.pytest_plugin_registered = timed(
    FixtureManager.pytest_plugin_registered, lambda self, plugin, *_: ours(plugin)
)
FixtureManager.pytest_plugin_registered.__signature__ = __import__("inspect").signature(
    lambda self, plugin, plugin_name: None
)

class Hooks:
    def pytest_plugin_registered(self, plugin, manager):
        for caller in manager.get_hookcallers(plugin) if ours(plugin) else ():
            for hook in caller.get_hookimpls():
                if hook.plugin is plugin and not hook.wrapper:
                    hook.function = timed(hook.function, lambda *_: True)

assert pytest.main(["-q", "-p", "pytest_gpubudget.plugin"], [Hooks()]) == 0
print(spent * 1e3, sorted({"torch", "scipy"} & set(sys.modules)))
"""


def start_up():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_it.py").write_text("def test_it(): pass")
        environ = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        lines = [
            subprocess.check_output(
                [sys.executable, "-c", START_UP], cwd=folder, env=environ, text=True
            ).splitlines()[-1]
            for _ in range(15)
        ]
    median = statistics.median(float(line.split()[0]) for line in lines)
    print(f"Unused: {median:.1f} ms; heavy modules imported: {lines[-1].partition(' ')[2]}\n")


def seconds(step):
    began = time.perf_counter()
    step()
    return time.perf_counter() - began


def tracking(step, pairs=20):
    """Tracked over plain steps, taken in turns."""
    meter, times = Meter(CpuBackend()), {True: [], False: []}
    with meter.active():
        step()
        for _ in range(pairs):
            for is_tracked in random.sample([True, False], 2):
                with nullcontext() if is_tracked else meter.backend.pause():
                    times[is_tracked].append(seconds(step))
    seen = stats.paired(times[True], times[False])
    low, high = seen.interval
    return f"{1 + seen.change:.3f} ({1 + low:.3f}–{1 + high:.3f})"


def timed_and_identical(build):
    """What profiler(step) reports over what the step clocks itself, and the same run unmeasured."""
    workload, inside = build(), []

    def step():
        assert len(inside) < 20 or torch._C._len_torch_dispatch_stack() == 0
        began = time.perf_counter()
        loss = workload.step()
        inside.append(time.perf_counter() - began)
        return loss

    result = Profiler(CPU, meter=Meter(CpuBackend(), with_reference=True))(step, steps=5, warmup=20)
    measured = result.losses, fingerprint(workload)
    workload = build()
    plain = [float(workload.step()) for _ in inside], fingerprint(workload)
    ratio = sum(result.times_s) / sum(inside[20:])
    return f"{result.step_ms:.0f} ms", f"{ratio:.4f}", measured == plain


def fingerprint(workload):
    tensors = [torch.get_rng_state(), *workload.model.state_dict().values()]
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def main():
    start_up()
    torch.set_num_threads(1)
    bars, rows = synthetic_bars(), []
    for name, workload in WORKLOADS.items():
        build = lambda: workload(bars, CPU, 1.0)  # noqa: B023, E731
        rows.append((name, tracking(build().step), *timed_and_identical(build)))
    headers = ("example", "tracked ÷ plain", "step", "timed ÷ own clock", "bit-identical")
    print(tabulate(rows, headers, disable_numparse=True))


if __name__ == "__main__":
    main()
