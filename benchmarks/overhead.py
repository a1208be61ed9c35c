"""What the plugin costs, and that it changes nothing.

python benchmarks/overhead.py    # about three minutes on two cores
"""

import hashlib
import random
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
from harness import ROOT
from tabulate import tabulate

from pytest_gpubudget import Profiler, cards, stats
from pytest_gpubudget.measure import heap
from pytest_gpubudget.measure.cpu import CpuBackend
from pytest_gpubudget.measure.meter import Meter
from pytest_gpubudget.measure.predicted import PredictedBackend
from pytest_gpubudget.predict.redirect import standing_in

sys.path.insert(0, str(ROOT / "examples"))
from trading.bars import synthetic_bars
from trading.workloads import WORKLOADS

CPU = Profiler("cpu").device

# Whole pytest sessions with and without the wheel, in turns. Each is a fork of one process that
# has imported only pytest, which keeps the interpreter's own start out of the noise.
START_UP = """
import os, random, statistics, sys, time, pytest

def session(packages):
    began = time.perf_counter()
    if os.fork() == 0:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.path.append(os.path.abspath(packages))
        status = pytest.main(["test_it.py"])
        status = status or ("pytest_gpubudget" in sys.modules) != (packages == "with")
        os._exit(status or any(name in sys.modules for name in ("torch", "scipy")))
    assert os.wait()[1] == 0, "the session failed, or imported torch or scipy"
    return time.perf_counter() - began

sides, extra_ms = ["with", "without"], []
for _ in range(150):
    took = {packages: session(packages) for packages in random.sample(sides, 2)}
    extra_ms.append(1e3 * (took["with"] - took["without"]))
extra_ms.sort()
print(f"Unused: +{statistics.median(extra_ms):.1f} ms", end=" ")
print(f"(95% interval {extra_ms[62]:.1f} to {extra_ms[87]:.1f}), without torch or scipy")
"""


def start_up():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_it.py").write_text("def test_it(): pass")
        run = partial(subprocess.run, cwd=folder, check=True)
        # Installed as for a user: loading it with -p would add a search of all packages.
        python = Path(folder, "venv/bin/python")
        run([sys.executable, "-m", "venv", "venv"])
        install = [python, "-m", "pip", "install", "-q", "--disable-pip-version-check"]
        run([*install, f"pytest=={version('pytest')}"])
        run([*install, "--no-deps", "--target=with", ROOT])
        Path(folder, "without").mkdir()
        run([python, "-c", START_UP], env={})


def seconds(step):
    began = time.perf_counter()
    step()
    return time.perf_counter() - began


def tracking(build, backend, pairs=15):
    """Tracked over plain steps, taken in turns."""
    meter, times = Meter(backend), {True: [], False: []}
    with meter.active():
        recording = meter.begin("tracked")
        step = build().step
        step()
        for _ in range(pairs):
            for is_tracked in random.sample([True, False], 2):
                with nullcontext() if is_tracked else meter.backend.pause():
                    meter.begin_step(recording)
                    times[is_tracked].append(seconds(step))
                    meter.end_step(recording)
    return ratio(times[True], times[False])


def predicting(build, on_card, pairs=15):
    """Predicted steps, and steps that are only redirected, over plain ones, taken in turns."""
    card, plain = cards.find("A100"), build().step
    with standing_in(card):
        step = on_card().step

    def predicted():
        with standing_in(card), (meter := Meter(PredictedBackend(card))).active():
            recording = meter.begin("tracked")
            step()
            meter.begin_step(recording)
            return seconds(step)

    def redirected():
        with standing_in(card):
            step()
            return seconds(step)

    times = {predicted: [], redirected: [], lambda: (plain(), seconds(plain))[1]: []}
    for _ in range(pairs):
        for take in random.sample(list(times), 3):
            with heap.retaining():  # As in any measured step.
                times[take].append(take())
    *ours, theirs = times.values()
    return [ratio(each, theirs) for each in ours]


def ratio(ours, theirs):
    seen = stats.paired(ours, theirs)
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
    share = sum(result.times_s) / sum(inside[20:])
    return f"{result.step_ms:.0f} ms", f"{share:.4f}", measured == plain


def fingerprint(workload):
    tensors = [torch.get_rng_state(), *workload.model.state_dict().values()]
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def main():
    start_up()
    torch.set_num_threads(1)
    bars, rows = synthetic_bars(), []
    for name, workload in WORKLOADS.items():
        build = lambda: workload(bars, CPU, 1.0)  # noqa: B023, E731
        on_card = partial(workload, bars, torch.device("cuda"), 1.0)
        ratios = [tracking(build, CpuBackend()), *predicting(build, on_card)]
        rows.append((name, *ratios, *timed_and_identical(build)))
    headers = (
        "example",
        "CPU bytes",
        "predicting",
        "redirected",
        "step",
        "timed ÷ own clock",
        "bit-identical",
    )
    print(tabulate(rows, headers, disable_numparse=True))


if __name__ == "__main__":
    main()
