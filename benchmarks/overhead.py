"""What the plugin costs, and that it changes nothing.

python benchmarks/overhead.py    # about 13 minutes on two cores
"""

import hashlib
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import torch
from harness import ROOT
from tabulate import tabulate
from torch import nn
from torch.distributed._tools.mem_tracker import MemTracker
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_gpubudget import Profiler
from pytest_gpubudget.devices.cpu import CpuBackend
from pytest_gpubudget.devices.predicted import PredictedBackend
from pytest_gpubudget.measure.meter import Meter
from pytest_gpubudget.model import cards
from pytest_gpubudget.predict.device.stand_ins import standing_in
from pytest_gpubudget.stats import ttest
from pytest_gpubudget.system import heap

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


def in_turns(build, on_card, others, pairs):
    """The seconds of predicted steps, of those under each of `others`, and of plain ones."""
    card, plain = cards.find("A100"), build().step
    with standing_in(card):
        step = on_card().step

    def predicted():
        with standing_in(card), (meter := Meter(PredictedBackend(card))).active():
            recording = meter.begin("tracked")
            step()
            meter.begin_step(recording)
            return seconds(lambda: (step(), meter.backend.peaks()))  # With all its bookkeeping.

    def under(mode):
        with standing_in(card) if mode == "redirected" else mode():
            (own := step if mode == "redirected" else plain)()
            return seconds(own)

    times = {take: [] for take in (predicted, *(partial(under, m) for m in (*others, nullcontext)))}
    for _ in range(pairs):
        for take in random.sample(list(times), len(times)):
            with heap.retaining():  # As in any measured step.
                times[take].append(take())
    return list(times.values())


def predicting(build, on_card, pairs=25):
    *ours, plain = in_turns(build, on_card, ["redirected"], pairs)
    return [ratio(each, plain) for each in ours]


class Bare(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def tiny_layers(optimizer, device):
    layers = [part for _ in range(100) for part in (nn.Linear(16, 16), nn.ReLU())]
    model, batch = nn.Sequential(*layers).to(device), torch.randn(4, 16, device=device)
    optimizer = optimizer(model.parameters(), lr=1e-3)

    def step():
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()

    return SimpleNamespace(step=step)


class Peer(MemTracker):
    """It refuses a second pass through a model, unless it is told to forget the first."""

    def _pre_fw_hook(self, module, inputs):
        if isinstance(module, nn.Sequential):
            self.reset_mod_stats()
        super()._pre_fw_hook(module, inputs)


def tiny_operators(optimizer):
    """What each adds to a plain step, as a multiple of what a mode that does nothing adds."""
    builds = (partial(tiny_layers, optimizer, device) for device in ("cpu", "cuda"))
    ours, peer, bare, plain = map(statistics.median, in_turns(*builds, [Peer, Bare], pairs=40))
    multiples = (f"{(each - plain) / (bare - plain):.2f}" for each in (ours, peer))
    return optimizer.__name__, f"{plain * 1e3:.1f} ms", f"{(bare - plain) * 1e3:.1f} ms", *multiples


def ratio(ours, theirs):
    seen = ttest.paired(ours, theirs)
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
    headers = ("100 tiny layers", "step", "a bare mode adds", "predicting ÷ that", "MemTracker")
    print(tabulate(map(tiny_operators, (torch.optim.SGD, torch.optim.Adam)), headers))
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
